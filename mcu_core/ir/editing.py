"""Helps passes to change a graph."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from graphlib import TopologicalSorter
from typing import Any

from mcu_core.base.origin import Origin
from mcu_core.ir.graph import Graph
from mcu_core.ir.ops.base import Op
from mcu_core.ir.ops.movement import Reshape, Slice
from mcu_core.ir.tensor import Tensor


class GraphEditor:
    """Adds operators in any order. One that makes an existing tensor replaces its old maker."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._ops = {op.output: op for op in graph.ops}
        self._names = {x.name for x in graph.tensors()} | {op.name for op in graph.ops}

    def tensor(self, like: Tensor, name: str, shape: Sequence[int] | None = None) -> Tensor:
        """A new tensor of the same type and grid, whose name starts with `name`."""
        numbered = (f"{name}_{count}" for count in itertools.count(1))
        free = next(x for x in itertools.chain([name], numbered) if x not in self._names)
        self._names.add(free)
        return Tensor(free, tuple(shape or like.shape), like.dtype, like.scale, like.zero_point)

    def make(
        self, output: Tensor, kind: type[Op], inputs: Sequence[Tensor], **fields: Any
    ) -> Tensor:
        near = next((self._ops[x] for x in (output, *inputs) if x in self._ops), None)
        origin = near.origin.without_node() if near else Origin()
        name = self._ops[output].name if output in self._ops else output.name
        op = kind(name=name, inputs=tuple(inputs), outputs=(output,), origin=origin, **fields)
        self._ops[output] = op
        return output

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        if tensor.shape == tuple(shape):
            return tensor
        return self.make(self.tensor(tensor, f"{tensor.name}.reshape", shape), Reshape, [tensor])

    def slice(self, tensor: Tensor, axis: int, start: int, count: int) -> Tensor:
        if count == tensor.shape[axis]:
            return tensor
        shape, starts = list(tensor.shape), [0] * len(tensor.shape)
        shape[axis], starts[axis] = count, start
        rows = self.tensor(tensor, f"{tensor.name}.slice", shape)
        return self.make(rows, Slice, [tensor], starts=tuple(starts), steps=(1,) * len(shape))

    def graph(self) -> Graph:
        """Each new operator stands just before the first that needs it."""
        makers = {x: op for op in self._ops.values() for x in op.outputs}
        TopologicalSorter({x: op.inputs for x, op in makers.items()}).prepare()  # refuses a cycle
        ordered: dict[Op, None] = {}
        for last in self._ops.values():
            pending = [last]
            while pending:
                waiting = (makers[x] for x in pending[-1].inputs if x in makers)
                if earlier := [op for op in waiting if op not in ordered]:
                    pending.append(earlier[0])
                else:
                    ordered[pending.pop()] = None
        return replace(self._graph, ops=tuple(ordered))


def without_unused_ops(graph: Graph) -> Graph:
    live = {*graph.outputs, *(state.write for state in graph.states)}
    kept = []
    for op in reversed(graph.ops):
        if op.may_fail or not live.isdisjoint(op.outputs):
            kept.append(op)
            live.update(op.inputs)
    return replace(graph, ops=tuple(reversed(kept)))
