"""The stages that all integer-graph backends share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from mcu_core.base.arrays import Calibration
from mcu_core.codegen.options import CodegenOptions
from mcu_core.compiler.budget_trials import ram_error
from mcu_core.compiler.graph_passes import run_passes, shared_passes
from mcu_core.ir import Graph
from mcu_core.ir.storage import graph_artifact
from mcu_core.lowering import lower
from mcu_core.model.artifacts import Artifact
from mcu_core.quantizer.options import QuantizeOptions
from mcu_core.stages.backend import Backend
from mcu_core.stages.context import Context
from mcu_core.stages.passes import Pass
from mcu_core.stages.registry import registry

if TYPE_CHECKING:
    from mcu_core.stages.programs import FloatProgram, QuantizedProgram


@dataclass(frozen=True)
class IntegerOptions(QuantizeOptions, CodegenOptions):
    """The options of quantization and of C generation."""


class IntegerBackend(Backend[Graph]):
    """The core's quantizer, integer graph and C bundle. A subclass says which targets it serves."""

    Options: type[Any] = IntegerOptions
    simulators: tuple[str, ...] = ("qemu", "host", "reference")
    # What this backend's serializer needs done, after the passes that all backends share.
    graph_passes: tuple[Pass, ...] = ()

    def quantize(
        self, program: FloatProgram, calibration: Calibration, context: Context
    ) -> QuantizedProgram:
        known = registry().quantizers
        if name := context.compile_options.quantizer:
            quantizer = known[name]
        else:
            quantizer = next(each for each in known.by_priority() if each.accepts(program))
        if context.chip or getattr(context.options, "ram", None):
            context = replace(context, ram_error=partial(ram_error, self, context))
        return quantizer.quantize(program, calibration, context)

    def passes(self, program: QuantizedProgram, context: Context) -> Graph:
        return self.run_passes(lower(program, context), context)

    def run_passes(self, graph: Graph, context: Context) -> Graph:
        """Takes a lowered or imported graph to the one that is serialized."""
        return run_passes(graph, [*shared_passes(context), *self.graph_passes], context)

    def serialize(self, lowered: Graph, context: Context) -> Sequence[Artifact]:
        from mcu_core.codegen.serialize import serialize_c

        return [serialize_c(lowered, context), graph_artifact(lowered)]
