"""Writes `model.pte`: the graph's boundary and state, around the operators that a backend emits."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mcu_core import ir
from mcu_core.codegen.plan.aliasing import assign_views
from mcu_core.codegen.plan.schedule import BlockPart
from mcu_core.codegen.plan.updates import find_updates
from mcu_core.codegen.pte.builder import Builder, Value
from mcu_core.codegen.pte.control import only_if
from mcu_core.codegen.pte.file import PteContents
from mcu_core.ir.analysis.branches import guards
from mcu_core.ir.ops.scatter import Scatter
from mcu_core.model.memory_format import TensorSpec

QUANTIZED = ("int8", "int16")
_VIEWS = (ir.Reshape, ir.Slice, ir.Transpose)


def with_float_boundary(graph: ir.Graph) -> ir.Graph:
    """For a file that takes and returns floats, and converts them itself."""
    inputs, outputs = (tuple(map(_as_float, x)) for x in (graph.input_specs, graph.output_specs))
    return replace(graph, input_specs=inputs, output_specs=outputs)


def _as_float(spec: TensorSpec) -> TensorSpec:
    is_real = spec.scale is not None and np.dtype(spec.dtype).kind == "f"
    if is_real and spec.storage in (*QUANTIZED, "int32"):
        return replace(spec, storage="float32", grid=spec.storage)
    return spec


def _contains(outer: BlockPart, inner: BlockPart) -> bool:
    start = inner.offset - outer.offset
    return outer.block is inner.block and 0 <= start <= outer.nbytes - inner.nbytes


class PteWriter(ABC):
    """With `share_parts`, slices and the parts of a concat share memory with the whole."""

    def __init__(self, graph: ir.Graph, share_parts: bool) -> None:
        self.owners: list[tuple[str, tuple[str, ...]]] = []  # for each instruction
        self.builder = builder = Builder()
        in_place, guarded = find_updates(graph), guards(graph)
        graph = in_place.graph
        scattered = {op.output for op in graph.ops if isinstance(op, Scatter)}
        overwrites = {new: old for new, old in in_place.overwrites.items() if new in scattered}
        views = assign_views(graph, share_parts, overwrites)
        self._values = {
            tensor: Value(view.block, tensor.shape or (1,), tensor.dtype, view.offset)
            for tensor, view in views.items()
        }
        self.inputs = list(map(self._input, graph.inputs, graph.input_specs))
        for op in graph.ops:
            with only_if(builder, [(self._values[x], side) for x, side in guarded.get(op, ())]):
                self._operator(op)
            self._own(op.name, op.origin.modules)
        outputs = list(map(self._output, graph.outputs, graph.output_specs))
        self._store_states(graph.states)
        states = [self._values[state.read] for state in graph.states]
        self.program = PteContents(builder.instructions, self.inputs, outputs, states)

    @abstractmethod
    def emit(self, op: ir.Op, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        """Adds the instructions of an operator to `builder`."""

    @abstractmethod
    def quantize(self, source: Value, scale: float, zero_point: int, out: Value) -> None: ...

    @abstractmethod
    def dequantize(self, source: Value, scale: float, zero_point: int) -> Value: ...

    def _own(self, name: str, modules: tuple[str, ...] = ()) -> None:
        self.owners += [(name, modules)] * (len(self.builder.instructions) - len(self.owners))

    def _input(self, tensor: ir.Tensor, spec: TensorSpec) -> Value:
        value = self._values[tensor].reshape(spec.physical_shape)
        if spec.storage == value.dtype:
            return value
        assert spec.scale is not None
        real = self.builder.temporary(value.shape)
        if value.dtype == "int32":
            self._to_fixed_point(real, spec.scale, value)
        else:
            self.quantize(real, spec.scale, spec.zero_point, value)
        self._own(f"quantize {spec.name}")
        return real

    def _to_fixed_point(self, real: Value, scale: float, out: Value) -> None:
        steps = self.builder.binary("mul", real, 1 / scale)
        # The upper limit is the largest float32 that fits int32.
        self.builder.call("aten::clamp.out", steps, -(2.0**31), 2.0**31 - 128, out=steps)
        rounded = self.builder.temporary(steps.shape)
        self.builder.cast(self.builder.call("aten::round.out", steps, out=rounded), out)

    def _output(self, tensor: ir.Tensor, spec: TensorSpec) -> Value:
        value = self._values[tensor].reshape(spec.physical_shape)
        if spec.storage != value.dtype:
            assert spec.scale is not None
            value = self.dequantize(value, spec.scale, spec.zero_point)
            self._own(f"dequantize {spec.name}")
        elif value.block.region != "arena":
            value = self._copied(value)
            self._own(f"copy {spec.name}")
        return value

    def _copied(self, value: Value) -> Value:
        return self.builder.copy(value, self.builder.temporary(value.shape, value.dtype))

    def _store_states(self, states: tuple[ir.State, ...]) -> None:
        pairs = [(self._values[state.write], self._values[state.read]) for state in states]
        # A new value that still lies in some state must leave it before any state is written.
        moves = [
            (self._copied(new) if new.block.region == "state" else new, old)
            for new, old in pairs
            if new.view != old.view
        ]
        for new, old in moves:
            self.builder.copy(new, old)
        self._own("store state")

    def _operator(self, op: ir.Op) -> None:
        inputs, outputs = ([self._values[t] for t in side] for side in (op.inputs, op.outputs))
        if not (isinstance(op, _VIEWS) and _contains(inputs[0].view, outputs[0].view)):
            self.emit(op, inputs, outputs)
