"""The stages that all integer-graph backends share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mcu_core.base.arrays import Calibration
from mcu_core.codegen.options import CodegenOptions
from mcu_core.ir import Graph
from mcu_core.ir.storage import graph_artifact
from mcu_core.model.artifacts import Artifact
from mcu_core.quantizer.options import QuantizeOptions
from mcu_core.stages.backend import Backend
from mcu_core.stages.context import Context

if TYPE_CHECKING:
    from mcu_core.stages.programs import FloatProgram, QuantizedProgram


@dataclass(frozen=True)
class IntegerOptions(QuantizeOptions, CodegenOptions):
    """The options of quantization and of C generation."""


class IntegerBackend(Backend[Graph]):
    """The core's quantizer, integer graph and C bundle. A subclass says which targets it serves."""

    Options: type[Any] = IntegerOptions
    simulators: tuple[str, ...] = ("qemu", "host", "reference")

    def quantize(
        self, program: FloatProgram, calibration: Calibration, context: Context
    ) -> QuantizedProgram:
        from mcu_core.quantizer import quantize

        return quantize(program, calibration, context)

    def passes(self, program: QuantizedProgram, context: Context) -> Graph:
        from mcu_core.lowering import lower

        return lower(program, context)

    def serialize(self, lowered: Graph, context: Context) -> Sequence[Artifact]:
        from mcu_core.codegen.serialize import serialize_c

        return [serialize_c(lowered, context), graph_artifact(lowered)]
