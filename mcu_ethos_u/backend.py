"""The core's integer graph on an Ethos-U NPU, as C and as an ExecuTorch program."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING

from mcu_core.base.arrays import Calibration
from mcu_core.base.errors import McuError, unknown_name
from mcu_core.compiler.integer_backend import IntegerBackend
from mcu_core.ir import Graph
from mcu_core.model.artifacts import Artifact
from mcu_core.model.targets import Target
from mcu_core.stages.context import Context
from mcu_core.stages.registry import registry
from mcu_ethos_u.options import EthosUOptions
from mcu_ethos_u.passes import PASSES
from mcu_ethos_u.targets import INSTRUCTION_SETS, host_core
from mcu_ethos_u.vela import Vela

if TYPE_CHECKING:
    from mcu_core.stages.programs import FloatProgram, QuantizedProgram

# The conformance cases that hold layers which the NPU does not run.
_HOST_CASES = {
    "An embedding's table lookup runs": ("operator.embedding", "network.embedding_tokens"),
    "FFTs run": ("operator.*stft", "operator.*rfft", "operator.log_mel", "operator.mfcc"),
    "atan2 runs": ("operator.phase",),
    "Counters and computed indices run": (
        *("control.integer_arithmetic", "control.counter", "control.mask_from_position"),
        *("control.ring_buffer", "control.attention_cache", "control.scatter", "control.gather"),
        *("control.negative_indices", "control.index_two_axes"),
    ),
    "Ranking runs": ("control.topk*", "control.*sort*", "control.nms*"),
    "Branches are decided": ("control.cond*",),
}


class EthosUBackend(IntegerBackend):
    name = "ethos-u"
    description = "Vela's command streams, in C for Arm's driver and in an ExecuTorch .pte"
    Options = EthosUOptions
    simulators = ("npu", "tosa", "qemu", "reference")
    graph_passes = PASSES
    expected_failures = MappingProxyType(
        {case: f"{what} on the host core" for what, cases in _HOST_CASES.items() for case in cases}
    )

    def supports(self, target: Target) -> bool:
        return target.instruction_set in INSTRUCTION_SETS

    def quantize(
        self, program: FloatProgram, calibration: Calibration, context: Context
    ) -> QuantizedProgram:
        _check_options(context)  # before the slow work
        from mcu_core.frontend.decompose import UnsupportedOperatorsError
        from mcu_ethos_u.foreign.wrapping import with_float_calls

        program = replace(program, keeps_layers=True)
        while True:
            try:
                return super().quantize(program, calibration, context)
            except UnsupportedOperatorsError as error:
                if (wrapped := with_float_calls(error.program, error.nodes)) is None:
                    raise
                program = wrapped

    def serialize(self, lowered: Graph, context: Context) -> Sequence[Artifact]:
        from mcu_ethos_u.serialize import serialize

        _check_options(context)
        return serialize(lowered, context)


def _check_options(context: Context) -> None:
    Vela.configure(context.target, context.options)
    host_core(context.options.host_core)
    kinds = {operator.op.kind for operator in registry().operators.values()}
    for kind in context.options.host_kinds - kinds:
        raise McuError(unknown_name("kind of layer", kind, kinds))
