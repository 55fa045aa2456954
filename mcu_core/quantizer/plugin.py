"""Registers the core's quantizer, as any plugin would."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mcu_core.base.arrays import Calibration
from mcu_core.quantizer import quantize
from mcu_core.stages.context import Context
from mcu_core.stages.hooks import hookimpl
from mcu_core.stages.quantizer import Quantizer

if TYPE_CHECKING:
    from mcu_core.stages.programs import FloatProgram, QuantizedProgram


class CalibratedQuantizer(Quantizer):
    """Its options are `QuantizeOptions`, which backends declare so as to set their own defaults."""

    name = "calibrated"
    description = "Ranges measured on calibration samples, or learned in training"
    priority = -100

    def accepts(self, program: FloatProgram) -> bool:
        return True

    def quantize(
        self, program: FloatProgram, calibration: Calibration, context: Context
    ) -> QuantizedProgram:
        return quantize(program, calibration, context)


@hookimpl
def mcu_quantizers() -> list[Quantizer]:
    return [CalibratedQuantizer()]
