"""Finds the user's own prebuilt CMSIS-NN."""

import os
from dataclasses import dataclass
from pathlib import Path

from mcu_core.base.errors import MissingToolError
from mcu_core.model.targets import Target
from mcu_core.stages.simulation import Tool
from mcu_simulators.firmware.compiler import file_stamp

_HEADER = "arm_nnfunctions.h"
_ARCHIVE = "libcmsis-nn.a"
_FIX = (
    f"Set MCU_CMSIS_NN, or the option cmsis_nn, to a folder that holds Include/{_HEADER} "
    f"and lib/<target>/{_ARCHIVE}."
)


@dataclass(frozen=True)
class Library:
    """A prebuilt static library and its headers."""

    include: Path
    archive: Path

    @property
    def stamp(self) -> str:
        return "\n".join(map(file_stamp, [self.archive, *sorted(self.include.rglob("*.h"))]))


def _headers(folder: str | None) -> Path:
    named = folder or os.environ.get("MCU_CMSIS_NN")
    if not named:
        raise MissingToolError(f"This build calls CMSIS-NN, which was not found. {_FIX}")
    for name in ("Include", "include"):
        include = Path(named).expanduser().absolute() / name
        if (include / _HEADER).is_file():
            return include
    raise MissingToolError(f"The CMSIS-NN folder {named} has no Include/{_HEADER}. {_FIX}")


def find_cmsis_nn(folder: str | None, target: Target) -> Library:
    """Looks in `folder`, or else in MCU_CMSIS_NN. Raises MissingToolError."""
    include = _headers(folder)
    core = target.chip.core if target.chip else target.name
    names = (core, target.instruction_set)
    for place in (*(f"lib/{name}" for name in names), *names, "lib", "build", "."):
        if (archive := include.parent / place / _ARCHIVE).is_file():
            return Library(include, archive)
    raise MissingToolError(
        f"The CMSIS-NN folder {include.parent} has no {_ARCHIVE} for {core}. {_FIX}"
    )


def cmsis_nn_tool() -> Tool:
    try:
        root = _headers(None).parent
    except MissingToolError:
        return Tool("CMSIS-NN", None, _FIX, optional=True)
    return Tool("CMSIS-NN", str(root) if any(root.rglob(_ARCHIVE)) else None, _FIX, optional=True)
