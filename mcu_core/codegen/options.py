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
    self_test: bool = option(False, "Add a function that checks the model on a golden input.")
    stage_weights: bool = option(
        False, "Copy each layer's weights into the arena before it runs, for slow flash."
    )
