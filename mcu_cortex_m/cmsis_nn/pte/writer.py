"""Writes `model.pte`: the graph's operators, its boundary and its state."""

from dataclasses import replace
from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.base.errors import ModelError
from mcu_core.codegen.plan.aliasing import assign_views
from mcu_core.codegen.plan.schedule import BlockPart
from mcu_core.model.artifacts import Artifact, Fallback
from mcu_core.model.memory_format import TensorSpec
from mcu_cortex_m.cmsis_nn.binding import bind
from mcu_cortex_m.cmsis_nn.calls import InstructionSet
from mcu_cortex_m.cmsis_nn.faults import known_fault
from mcu_cortex_m.cmsis_nn.pte import floats, portable
from mcu_cortex_m.cmsis_nn.pte.builder import Builder, Value
from mcu_cortex_m.cmsis_nn.pte.conversion import QUANTIZED, dequantize, quantize
from mcu_cortex_m.cmsis_nn.pte.file import PteContents, program_bytes
from mcu_cortex_m.cmsis_nn.pte.operators import emit_call, has_operator
from mcu_cortex_m.cmsis_nn.pte.recurrent import emit_recurrent
from mcu_cortex_m.cmsis_nn.pte.rewrites import rewrite

_VIEWS = (ir.Reshape, ir.Slice, ir.Transpose)


def serialize_pte(graph: ir.Graph, isa: InstructionSet, *, float_io: bool) -> Artifact:
    inputs, outputs = (
        tuple(_as_float(spec) if float_io else spec for spec in specs)
        for specs in (graph.input_specs, graph.output_specs)
    )
    macs = {op.name: op.macs for op in graph.ops}
    kinds = {op.name: op.kind for op in graph.ops}
    ops = tuple(step for op in graph.ops for step in rewrite(op, isa))
    graph = replace(graph, ops=ops, input_specs=inputs, output_specs=outputs)
    # Sharing memory with slices and the parts of a concat saves copies, but can cost RAM.
    writers = [_Writer(graph, isa, share_parts) for share_parts in (True, False)]
    writer = min(writers, key=lambda candidate: candidate.program.peak_bytes)
    program = writer.program
    layers = [
        {
            "name": name,
            "operator": kinds.get(name, "boundary"),
            "modules": list(modules),
            "macs": macs.pop(name, 0),
        }
        for name, modules in writer.owners
    ]
    details: dict[str, Any] = {
        "instruction_set": isa.value,
        "operators": program.operators,
        "arena_bytes": program.arena_bytes,
        "state_bytes": program.state_bytes,
        "layers": layers,
    }
    files = {"model.pte": program_bytes(program, {"get_instruction_set": isa.value})}
    return Artifact("pte", files, inputs, outputs, details, tuple(writer.fallbacks))


def _as_float(spec: TensorSpec) -> TensorSpec:
    is_real = spec.scale is not None and np.dtype(spec.dtype).kind == "f"
    if is_real and spec.storage in QUANTIZED:
        return replace(spec, storage="float32", grid=spec.storage)
    return spec


def _why_float(op: ir.Op) -> str:
    if fault := known_fault(op):
        return fault
    if isinstance(op, ir.AvgPool):
        return "cortex_m's average pool takes neither uneven padding nor dilation"
    if isinstance(op, ir.Add | ir.Mul | ir.Requantize | ir.Prelu | ir.ReduceSum | ir.Matmul):
        wide = [t.dtype for t in (*op.inputs, *op.outputs) if t.dtype != "int8"]
        lacking = f"for {wide[0]}" if wide else "with these multipliers"
        return f"ExecuTorch has no integer {op.kind} {lacking}"
    return f"ExecuTorch has no integer {op.kind}"


def _contains(outer: BlockPart, inner: BlockPart) -> bool:
    start = inner.offset - outer.offset
    return outer.block is inner.block and 0 <= start <= outer.nbytes - inner.nbytes


class _Writer:
    def __init__(self, graph: ir.Graph, isa: InstructionSet, share_parts: bool) -> None:
        self.fallbacks: list[Fallback] = []
        self.owners: list[tuple[str, tuple[str, ...]]] = []  # for each instruction
        self._builder = builder = Builder()
        self._isa = isa
        views = assign_views(graph, share_parts)
        self._values = {
            tensor: Value(view.block, tensor.shape or (1,), tensor.dtype, view.offset)
            for tensor, view in views.items()
        }
        inputs = list(map(self._input, graph.inputs, graph.input_specs))
        for op in graph.ops:
            self._operator(op)
            self._own(op.name, op.origin.modules)
        outputs = list(map(self._output, graph.outputs, graph.output_specs))
        self._store_states(graph.states)
        states = [self._values[state.read] for state in graph.states]
        self.program = PteContents(builder.instructions, inputs, outputs, states)

    def _own(self, name: str, modules: tuple[str, ...] = ()) -> None:
        self.owners += [(name, modules)] * (len(self._builder.instructions) - len(self.owners))

    def _input(self, tensor: ir.Tensor, spec: TensorSpec) -> Value:
        value = self._values[tensor].reshape(spec.physical_shape)
        if spec.storage == value.dtype:
            return value
        assert spec.scale is not None
        real = self._builder.temporary(value.shape)
        quantize(self._builder, real, spec.scale, spec.zero_point, value)
        self._own(f"quantize {spec.name}")
        return real

    def _output(self, tensor: ir.Tensor, spec: TensorSpec) -> Value:
        value = self._values[tensor].reshape(spec.physical_shape)
        if spec.storage != value.dtype:
            assert spec.scale is not None
            value = dequantize(self._builder, value, spec.scale, spec.zero_point)
            self._own(f"dequantize {spec.name}")
        elif value.block.region != "arena":
            value = self._copied(value)
            self._own(f"copy {spec.name}")
        return value

    def _copied(self, value: Value) -> Value:
        return self._builder.copy(value, self._builder.temporary(value.shape, value.dtype))

    def _store_states(self, states: tuple[ir.State, ...]) -> None:
        pairs = [(self._values[state.write], self._values[state.read]) for state in states]
        # A new value that still lies in some state must leave it before any state is written.
        moves = [
            (self._copied(new) if new.block.region == "state" else new, old)
            for new, old in pairs
            if new.view != old.view
        ]
        for new, old in moves:
            self._builder.copy(new, old)
        self._own("store state")

    def _operator(self, op: ir.Op) -> None:
        builder = self._builder
        inputs, outputs = ([self._values[t] for t in side] for side in (op.inputs, op.outputs))
        out = outputs[0]
        if isinstance(op, _VIEWS) and _contains(inputs[0].view, out.view):
            return
        call = bind(op, self._isa)
        if call is not None and has_operator(call):
            emit_call(builder, call, inputs, out, self._isa)
            return
        if type(op) in portable.EMITTERS:
            portable.EMITTERS[type(op)](builder, op, inputs, out)
            return
        if isinstance(op, ir.Recurrent):
            emit_recurrent(builder, op, inputs, outputs)
        elif type(op) in floats.EMITTERS:
            floats.EMITTERS[type(op)](builder, op, inputs, out)
        else:
            where = f" ({op.origin.line})" if op.origin.line else ""
            raise ModelError(
                f"The layer '{op.name}'{where} cannot go into a .pte file: {_why_float(op)}. "
                "Make it smaller, or use the cortex-m backend."
            )
        self.fallbacks.append(Fallback("pte", op.kind, _why_float(op), op.origin.line))
