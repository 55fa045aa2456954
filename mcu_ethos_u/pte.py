"""Writes `model.pte`: jobs for ExecuTorch's Ethos-U delegate, between its portable kernels."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from mcu_core import ir
from mcu_core.codegen.pte import integers, portable
from mcu_core.codegen.pte.builder import DelegateCall, Dtype, Value
from mcu_core.codegen.pte.file import program_bytes
from mcu_core.codegen.pte.phase import emit_phase
from mcu_core.codegen.pte.powers import emit_power
from mcu_core.codegen.pte.recurrent import emit_recurrent
from mcu_core.codegen.pte.rings import emit_ring
from mcu_core.codegen.pte.writer import PteWriter, with_float_boundary
from mcu_core.ir.ops.power import Power
from mcu_core.ir.ops.ring import RingOp
from mcu_core.ir.ops.sound import Phase
from mcu_core.model.artifacts import Artifact
from mcu_ethos_u.foreign.op import FloatCall
from mcu_ethos_u.job import NpuJob
from mcu_ethos_u.vela import Vela

# These give the reference's bytes, and none needs CMSIS-NN.
_EMITTERS: dict[type[ir.Op], Callable[..., None]] = {
    **portable.EMITTERS,
    **integers.EMITTERS,
    Power: emit_power,
    Phase: emit_phase,
}
_OTHERS = (NpuJob, FloatCall, RingOp, ir.Recurrent, ir.Reshape)


def lacks_kernel(op: ir.Op) -> bool:
    return not isinstance(op, _OTHERS) and type(op) not in _EMITTERS


def serialize_pte(graph: ir.Graph, vela: Vela, float_io: bool) -> Artifact:
    graph = with_float_boundary(graph) if float_io else graph
    writer = _Writer(graph, vela)
    program = replace(writer.program, plans_inputs=False)
    kinds = {op.name: op.kind for op in graph.ops}
    layers = [
        {"name": name, "operator": kinds.get(name, "boundary"), "modules": list(modules)}
        for name, modules in writer.owners
    ]
    details = {"operators": program.operators, "layers": layers}
    files = {"model.pte": program_bytes(program, {})}
    return Artifact("pte", files, graph.input_specs, graph.output_specs, details)


def _grid_arguments(value: Value, scale: float, zero_point: int) -> tuple[object, ...]:
    limits = np.iinfo(value.dtype)
    return float(scale), zero_point, int(limits.min), int(limits.max), Dtype(value.dtype)


def _without_unit_axes(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size > 1]


class _Writer(PteWriter):
    def __init__(self, graph: ir.Graph, vela: Vela) -> None:
        self._vela = vela
        super().__init__(graph, share_parts=False)

    def quantize(self, source: Value, scale: float, zero_point: int, out: Value) -> None:
        arguments = (source, *_grid_arguments(out, scale, zero_point))
        operator = "quantized_decomposed::quantize_per_tensor.out"
        self.builder.call(operator, *arguments, out=out.reshape(source.shape))

    def dequantize(self, source: Value, scale: float, zero_point: int) -> Value:
        arguments = (source, *_grid_arguments(source, scale, zero_point), None)
        operator = "quantized_decomposed::dequantize_per_tensor.out"
        return self.builder.call(operator, *arguments, out=self.builder.temporary(source.shape))

    def emit(self, op: ir.Op, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        if isinstance(op, NpuJob):
            self._delegate(op, inputs, outputs)
        elif isinstance(op, RingOp):
            emit_ring(self.builder, op, inputs, outputs)
        elif isinstance(op, ir.Recurrent):
            emit_recurrent(self.builder, op, inputs, outputs)
        elif isinstance(op, FloatCall):
            from mcu_ethos_u.foreign.pte import emit_float_call

            emit_float_call(self, op, inputs, outputs[0])
        else:
            _EMITTERS[type(op)](self.builder, op, inputs, outputs[0])

    def _delegate(self, op: NpuJob, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        shapes = (*op.tosa.input_shapes, *op.tosa.output_shapes)
        arguments = tuple(map(self._shaped, (*inputs, *outputs), shapes))
        specs = {
            "compile_flags": " ".join(self._vela.flags),
            "output_format": "vela",
            "target": self._vela.accelerator,
            # The format does not say where a delegate's outputs start. The runtime ignores this.
            "input_count": str(len(inputs)),
        }
        encoded = {key: value.encode() for key, value in specs.items()}
        self.builder.instructions.append(
            DelegateCall("EthosUBackend", op.compiled.blob, encoded, arguments)
        )

    def _shaped(self, value: Value, shape: Sequence[int]) -> Value:
        """An input of the program stays in the caller's buffer if it is passed as it came."""
        for given in self.inputs:
            if given.view == value.view and _without_unit_axes(given.shape) == _without_unit_axes(
                shape
            ):
                return given
        return value.reshape(shape)
