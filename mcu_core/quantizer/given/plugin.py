"""Registers the quantizer of models that bring their own scales."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mcu_core.base.arrays import Calibration
from mcu_core.stages.context import Context
from mcu_core.stages.hooks import hookimpl
from mcu_core.stages.quantizer import Quantizer

if TYPE_CHECKING:
    from mcu_core.stages.programs import FloatProgram, QuantizedProgram


class GivenQuantizer(Quantizer):
    name = "given"
    description = "The scales of a model that is already quantized, by ONNX or by PT2E"

    def accepts(self, program: FloatProgram) -> bool:
        roundings = (
            "quantize_per_tensor",
            "dequantize_per_tensor",
            "fake_quantize_per_tensor_affine",
        )
        return not program.operator_counts().keys().isdisjoint(roundings)

    def quantize(
        self, program: FloatProgram, calibration: Calibration, context: Context
    ) -> QuantizedProgram:
        from mcu_core.quantizer.given.stage import keep_scales

        return keep_scales(program, calibration, context)


@hookimpl
def mcu_quantizers() -> list[Quantizer]:
    return [GivenQuantizer()]
