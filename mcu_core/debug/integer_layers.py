"""Rows for a build that has an integer graph: one for each output of each operator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.codegen.layout import BundleLayout
from mcu_core.debug.graph_values import GraphValues, laid_out
from mcu_core.debug.rows import LayerRow, Probe
from mcu_core.ir.analysis.branches import guards, is_met, taken_ops
from mcu_core.model.memory_format import inverse, quantize
from mcu_core.runtime.build import Build


@dataclass(frozen=True)
class FailingPiece:
    """The operators that one wrong kernel ran, and the inputs on which it was wrong."""

    ops: tuple[ir.Op, ...]
    inputs: dict[ir.Tensor, Array]


def _is_quantized(tensor: ir.Tensor) -> bool:
    return tensor.dtype != "int32"


def _stored(values: Array, tensor: ir.Tensor) -> Array:
    if _is_quantized(tensor):
        return quantize(values, tensor.scale, tensor.zero_point, tensor.dtype)
    return values.astype(tensor.dtype)


def _changes_only_layout(op: ir.Op) -> bool:
    grids = {(t.dtype, t.scale, t.zero_point) for t in (*op.inputs, *op.outputs)}
    return isinstance(op, ir.Reshape | ir.Transpose) and len(grids) == 1


class IntegerLayers:
    def __init__(self, build: Build, graph: ir.Graph, simulator: str, exact: bool) -> None:
        """`exact` says whether the simulator promises the reference's bytes."""
        self.graph = graph
        self.failing_piece: FailingPiece | None = None
        self._simulator, self._exact = simulator, exact
        self._tensors, self._guards = graph.tensors(), guards(graph)
        self._moves = [op for op in graph.ops if _changes_only_layout(op)]
        self._constants = {t: t.data for t in self._tensors if t.data is not None}
        initial = {state.read: state.initial for state in graph.states}
        self._target_state, self._forced_state = initial, initial
        bundle = build.artifact("c")
        layers = BundleLayout.of(bundle).layers if bundle else ()
        placements = [p for layer in layers for p in layer.outputs if p.region == "arena"]
        addresses = {p.tensor: p.offset for p in reversed(placements)}
        self._probes = {
            tensor: Probe(
                LayerRow(
                    op.kind,
                    op.name,
                    op.origin.modules,
                    op.origin.line,
                    tensor.source,
                    tensor.dtype,
                    address=addresses.get(tensor.name),
                    output_index=index,
                    target_only=op in self._moves
                    or (isinstance(op, ir.Requantize) and not tensor.source),
                    is_output=tensor in graph.outputs,
                ),
                tensor.scale if _is_quantized(tensor) else None,
                tensor.zero_point,
            )
            for op in graph.ops
            for index, tensor in enumerate(op.outputs)
        }

    @property
    def probes(self) -> list[Probe]:
        """A reshape runs no code, so it has a row only if it is an output or changes the scale."""
        free = {op.output for op in self._moves if isinstance(op, ir.Reshape)}
        return [p for tensor, p in self._probes.items() if p.row.is_output or tensor not in free]

    def add(self, inputs: Sequence[Array], values: GraphValues, seen: Mapping[str, Array]) -> None:
        """`inputs` are physical, and `seen` is the simulator's trace."""
        graph = self.graph
        stored = zip(graph.inputs, graph.input_specs, inputs, strict=True)
        start = self._constants | {t: spec.encode(x).reshape(t.shape) for t, spec, x in stored}
        on_target = self._follow_target(start | self._target_state, seen)
        floating, quantized, isolated = (
            self._align(side) for side in (values.floating, values.quantized, values.isolated)
        )
        forced = self._follow_quantized(start | self._forced_state, quantized, floating)
        self._target_state, self._forced_state = (
            {state.read: known[state.write].reshape(state.read.shape) for state in graph.states}
            for known in (on_target, forced)
        )
        # A side of a branch that was not taken holds no values.
        ran = (op for op in graph.ops if is_met(self._guards.get(op, ()), on_target))
        for tensor in (tensor for op in ran for tensor in op.outputs):
            probe = self._probes[tensor]
            probe.add_float(on_target[tensor], floating.get(tensor), isolated.get(tensor))

    def _align(self, values: Mapping[str, Array]) -> dict[ir.Tensor, Array]:
        """A torch graph's values for our tensors, also across changes of layout."""
        placed = ((t, laid_out(values, t.source, t.source_order, t.shape)) for t in self._tensors)
        found = {tensor: value for tensor, value in placed if value is not None}
        for op in reversed(self._moves):
            if op.output in found and op.input not in found:
                value = found[op.output]
                moved = (
                    value.transpose(inverse(op.permutation))
                    if isinstance(op, ir.Transpose)
                    else value
                )
                found[op.input] = moved.reshape(op.input.shape)
        for op in self._moves:
            if op.input in found and op.output not in found:
                found[op.output] = np.reshape(op.compute(found[op.input]), op.output.shape)
        return found

    def _follow_target(
        self, known: dict[ir.Tensor, Array], seen: Mapping[str, Array]
    ) -> dict[ir.Tensor, Array]:
        """Feeds the reference what each kernel got, so that a wrong kernel shows on its own."""
        for op in taken_ops(self.graph.ops, self._guards, known):
            for tensor, expected in zip(
                op.outputs, op.run([known[t] for t in op.inputs]), strict=True
            ):
                probe = self._probes[tensor]
                if tensor.name not in seen:
                    known[tensor] = expected
                    if not isinstance(op, ir.Reshape):
                        probe.row.reason = (
                            f"{self._simulator} does not show it: the reference's values"
                        )
                    continue
                known[tensor] = seen[tensor.name].reshape(tensor.shape)
                if self._exact and probe.add_kernel(known[tensor], expected):
                    self.failing_piece = self.failing_piece or self._piece(op, known, seen)
        return known

    def _piece(
        self, last: ir.Op, known: Mapping[ir.Tensor, Array], seen: Mapping[str, Array]
    ) -> FailingPiece:
        ops, needed = [last], dict.fromkeys(last.inputs)
        for op in reversed(self.graph.ops[: self.graph.ops.index(last)]):
            hidden = not isinstance(op, ir.Reshape) and all(t.name not in seen for t in op.outputs)
            if hidden and any(t in needed for t in op.outputs):
                ops.insert(0, op)
                needed.update(dict.fromkeys(op.inputs))
        made = {tensor for op in ops for tensor in op.outputs}
        inputs = {t: known[t] for t in needed if t not in made and t.data is None}
        return FailingPiece(tuple(ops), inputs)

    def _follow_quantized(
        self,
        known: dict[ir.Tensor, Array],
        quantized: Mapping[ir.Tensor, Array],
        floating: Mapping[ir.Tensor, Array],
    ) -> dict[ir.Tensor, Array]:
        """Feeds each operator the quantized graph's input, so that a wrong pass stands out."""
        drifting = set()  # computed here, with no counterpart to set them right
        for op in taken_ops(self.graph.ops, self._guards, known):
            known.update(zip(op.outputs, op.run([known[t] for t in op.inputs]), strict=True))
            for tensor in op.outputs:
                if tensor not in quantized:
                    drifting.add(tensor)
                    continue
                spans_layers = not drifting.isdisjoint(op.inputs)
                self._probes[tensor].add_lowering(
                    known[tensor], quantized[tensor], floating.get(tensor) if spans_layers else None
                )
                known[tensor] = _stored(quantized[tensor], tensor)
        return known
