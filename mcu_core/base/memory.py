"""Frees memory, and tells running out of it from a fault in the model or its data."""

import ctypes
import gc
import platform
from collections.abc import Iterable, Sequence

from mcu_core.base.errors import ModelError

# Torch raises a plain RuntimeError with one of these.
_SIGNS = ("can't allocate memory", "bad_alloc", "not enough memory")
# A collection takes a tenth of a second once torch is imported.
_WORTH_A_COLLECTION = 2_000_000


def free_discarded_graphs(weight_count: int) -> None:
    """Graphs refer to themselves, so their weights stay until Python looks for such circles."""
    if weight_count > _WORTH_A_COLLECTION:
        gc.collect()
        if platform.libc_ver()[0] == "glibc":  # which keeps freed memory unless it is asked
            ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in _SIGNS)


def too_large_for_memory(input_shapes: Iterable[Sequence[int]]) -> ModelError:
    shapes = " and ".join("x".join(map(str, shape)) for shape in input_shapes)
    return ModelError(
        f"This computer ran out of memory{f' with an input of {shapes}' if shapes else ''}. "
        "A microcontroller has far less, so make the model or its example input smaller. Images "
        "are resized to the example."
    )
