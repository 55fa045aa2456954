"""From the quantized torch graph to the integer graph. Torch is imported on the first call."""

from __future__ import annotations

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from mcu_core.ir import Graph
    from mcu_core.stages.context import Context
    from mcu_core.stages.programs import QuantizedProgram

__all__ = ["lower"]

# These import torch. Operators name their functions, so each loads when it is first used.
__getattr__, _, _ = lazy_loader.attach(
    __name__, ["control", "elementwise", "movement", "normalization", "pooling", "weighted"]
)


def lower(program: QuantizedProgram, context: Context) -> Graph:
    """The Passes stage of backends that lower to the integer graph."""
    from mcu_core.lowering.stage import lower_program

    return lower_program(program)
