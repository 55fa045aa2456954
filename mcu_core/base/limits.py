"""Sizes past which input is refused before it is read. All are far above a microcontroller's."""

from pathlib import Path

from mcu_core.base.errors import McuError, ModelError

MAX_MANIFEST_BYTES = 64 << 20
MAX_BUILD_BYTES = 2 << 30
MAX_MODEL_FILE_BYTES = 320 << 20
# Counted as float32, whatever their type. So many compile within 4 GB of address space.
MAX_WEIGHT_BYTES = 256 << 20
MAX_GRAPH_NODES = 20_000
# Files that are parsed whole: CSV tables, .npz members, and results in one JSON file.
MAX_DATA_BYTES = 4 << 30


def check_size(what: str | Path, size: int, limit: int, error: type[McuError], fix: str) -> None:
    if size > limit:
        raise error(f"{what} is {size >> 20:,} MiB, and the limit is {limit >> 20:,} MiB. {fix}")


def check_weight_count(count: int) -> None:
    if count > MAX_WEIGHT_BYTES // 4:
        raise ModelError(
            f"The model has {count:,} weights, and the limit is {MAX_WEIGHT_BYTES // 4:,}. "
            "No microcontroller holds that: use a smaller model."
        )
