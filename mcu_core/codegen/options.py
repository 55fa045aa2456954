"""The options of C generation."""

from dataclasses import dataclass
from typing import Literal

from mcu_core.base.options import option


@dataclass(frozen=True)
class CodegenOptions:
    optimize: Literal["speed", "size"] = option(
        "speed", "Prefer the fastest kernels, or the smallest."
    )
    ram: int | None = option(
        None, "A budget in bytes for the arena plus the state. The stack is not counted."
    )
    flash: int | None = option(
        None, "A budget in bytes for the bundle's code and constants, on the target."
    )
