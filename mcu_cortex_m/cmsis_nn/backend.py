"""The core's integer graph, as C that calls CMSIS-NN and as an ExecuTorch program."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Literal

from mcu_core.base.errors import ModelError
from mcu_core.base.options import option
from mcu_core.compiler.integer_backend import IntegerBackend, IntegerOptions
from mcu_core.ir import Graph
from mcu_core.ir.storage import graph_artifact
from mcu_core.model.artifacts import Artifact
from mcu_core.model.targets import Target
from mcu_core.stages.context import Context
from mcu_cortex_m.backend import CortexMBackend
from mcu_cortex_m.cmsis_nn.calls import InstructionSet

# The conformance cases that hold each operator which the .pte runs in float.
_FLOAT_CASES = {
    "layer norm": ("operator.layer_norm", "network.transformer_encoder"),
    "log-softmax": ("operator.log_softmax", "network.mnist_log_softmax"),
    "bilinear resizing": (
        "operator.upsample_bilinear",
        "operator.upsample_corners",
        "network.unet_bilinear",
    ),
    "LSTM": ("operator.lstm", "network.lstm", "network.random_0", "network.random_3"),
    "GRU": ("operator.gru*", "network.gru_cell_explicit_state"),
    "FFT": ("operator.*stft", "operator.*rfft", "operator.log_mel", "operator.mfcc"),
    "sum of squares": ("operator.magnitude*", "operator.frame_energy", "network.anomaly_score"),
    "add for int16": ("control.nms*", "control.state_in_parameter"),
    "atan2": ("operator.phase",),
}


@dataclass(frozen=True)
class CmsisNnOptions(IntegerOptions):
    io: Literal["float", "int8"] = option(
        "float", "Whether model.pte takes and returns floats, or quantized integers as c/ does."
    )


class CmsisNnBackend(IntegerBackend):
    name = "cmsis-nn"
    description = "An ExecuTorch .pte of cortex_m operators, and C that calls CMSIS-NN"
    Options = CmsisNnOptions
    simulators = ("qemu", "pte", "reference")
    expected_failures = MappingProxyType(
        {
            case: f"ExecuTorch has no integer {operator}, so the .pte runs it in float"
            for operator, cases in _FLOAT_CASES.items()
            for case in cases
        }
    )

    def supports(self, target: Target) -> bool:
        return CortexMBackend().supports(target)

    def serialize(self, lowered: Graph, context: Context) -> Sequence[Artifact]:
        from mcu_core.codegen.serialize import serialize_c
        from mcu_cortex_m.cmsis_nn.kernels import CmsisNnKernels

        instruction_set = InstructionSet.of(context.target)
        c_context = replace(context, kernel_libraries=(CmsisNnKernels(instruction_set),))
        return [
            serialize_c(lowered, c_context, requires=("cmsis-nn",)),
            *_pte_if_possible(lowered, instruction_set, context),
            graph_artifact(lowered),
        ]


def _pte_if_possible(graph: Graph, isa: InstructionSet, context: Context) -> list[Artifact]:
    """A model that must keep its bytes gets a .pte only if no float arithmetic is in it."""
    from mcu_cortex_m.cmsis_nn.pte import serialize_pte

    float_io = context.options.io == "float" and not context.keep_bytes
    try:
        pte = serialize_pte(graph, isa, float_io=float_io)
    except ModelError as error:
        reason = str(error)
    else:
        if not (context.keep_bytes and pte.fallbacks):
            return [pte]
        operators = ", ".join(dict.fromkeys(each.operator for each in pte.fallbacks))
        reason = f"ExecuTorch would run {operators} in float, and so change the model's bytes."
    context.diagnostics.warn(f"This build has its C, but no model.pte. {reason}")
    return []
