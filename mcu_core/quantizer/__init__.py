"""Chooses the integers of a float graph. Torch is imported on the first call."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.fx import GraphModule

    from mcu_core.base.arrays import Calibration
    from mcu_core.stages.context import Context
    from mcu_core.stages.programs import FloatProgram, QuantizedProgram

__all__ = ["calibrate", "quantize"]


def quantize(program: FloatProgram, calibration: Calibration, context: Context) -> QuantizedProgram:
    """The Quantize stage of backends that lower to the integer graph."""
    from mcu_core.quantizer.stage import quantize_program

    return quantize_program(program, calibration, context)


def calibrate(
    observed: GraphModule, program: FloatProgram, calibration: Calibration, context: Context
) -> None:
    """For other quantizers: feeds the observers that `prepare_pt2e` put in the program's graph.

    State carries over from sample to sample. Thin calibration gives a warning, and none a
    DataError.
    """
    from mcu_core.quantizer.calibration import run_calibration

    run_calibration(observed, program, calibration, context)
