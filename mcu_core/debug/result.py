"""What debugging found, and the folder that records it."""

import csv
import dataclasses
import io
import itertools
import os
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.base.errors import McuError
from mcu_core.base.strict_json import to_json
from mcu_core.debug.diagnosis import Finding
from mcu_core.debug.rows import Cause, LayerRow
from mcu_core.results import metrics


@dataclass(frozen=True)
class DebugResult:
    """The outputs decide `failures`. `finding` names the first layer at fault, if there is one."""

    simulator: str
    samples: int
    outputs: dict[str, dict[str, Any]]
    failures: list[str]
    finding: Finding | None
    rows: list[LayerRow] = field(repr=False)
    tensors: list[dict[str, Array]] = field(repr=False)  # for each row, by side, on sample 0
    inputs: dict[str, Array] = field(repr=False)
    files: dict[str, bytes] = field(repr=False)
    causes: list[Cause] = field(default_factory=list, repr=False)  # of loss, the largest first
    compared_with: str = "float"  # or "reference", for a build with no float model

    @property
    def passed(self) -> bool:
        return not self.failures

    def summary(self) -> dict[str, Any]:
        keys = ("passed", "simulator", "samples", "failures", "finding", "outputs", "causes")
        return {key: getattr(self, key) for key in (*keys, "compared_with")}

    def save(self, parent: str | os.PathLike[str]) -> Path:
        """Writes a new timestamped folder under `parent`, and returns it."""
        files = {
            "layers.csv": _as_csv(self.rows).encode(),
            "summary.json": to_json(self.summary()).encode(),
            **self.files,
        }
        for index, (name, values) in enumerate(self.inputs.items()):
            files[f"inputs/{index}_{_file_name(name)}.npy"] = _as_npy(values)
        for index, (row, sides) in enumerate(zip(self.rows, self.tensors, strict=True)):
            for side, values in sides.items():
                files[f"{side}/{index:03}_{_file_name(row.name)}.npy"] = _as_npy(values)
        try:
            folder = _new_folder(Path(parent))
            for path, data in files.items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_bytes(data)
        except OSError as error:
            raise McuError(
                f"Cannot write in {parent}: {error.strerror}. Choose another folder."
            ) from None
        return folder


def _new_folder(parent: Path) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for suffix in itertools.chain([""], (f"-{count}" for count in itertools.count(2))):
        try:
            (folder := parent / f"{stamp}{suffix}").mkdir()
            break
        except FileExistsError:
            continue
    return folder


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:80]


def _as_npy(values: Array) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, values, allow_pickle=False)
    return buffer.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, tuple | list):
        value = ("; " if value and isinstance(value[0], str) else "x").join(map(str, value))
    # A spreadsheet would run a name that starts like a formula.
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]", value) else value


def _as_csv(rows: list[LayerRow]) -> str:
    names = [each.name for each in dataclasses.fields(LayerRow)]
    at = names.index("metrics")
    columns = [*names[:at], *metrics.NAMES, *names[at + 1 :]]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    for row in rows:
        values = row.metrics | vars(row)
        writer.writerow(_cell(values.get(column)) for column in columns)
    return text.getvalue()
