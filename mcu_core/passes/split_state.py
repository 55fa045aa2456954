"""Splits a state that only bundles several caches into those caches.

An exported streaming model often keeps every layer's history in one tensor, which each call cuts
up, transposes and joins again. State is private, so each layer can keep its own part instead, in
the layout in which it reads it.
"""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.ir.analysis.sources import Cut, Sources, only_moves
from mcu_core.ir.editing import GraphEditor, without_unused_ops
from mcu_core.stages.context import Context
from mcu_core.stages.passes import Pass


@dataclass(frozen=True)
class SplitState(Pass):
    name = "split-state"
    description = "Gives each layer its own part of a shared cache, in the layout that it reads"
    priority = 20

    def run(self, graph: ir.Graph, context: Context) -> ir.Graph:
        for state in graph.states:
            split = _Splitter(graph, state).run()
            if split is not None and _moved_bytes(split) < _moved_bytes(graph):
                graph = split
        return graph


def _moved_bytes(graph: ir.Graph) -> int:
    moves = (op for op in graph.ops if only_moves(op) and not isinstance(op, ir.Reshape))
    return sum(op.output.nbytes for op in moves) + sum(x.read.nbytes for x in graph.states)


class _Splitter:
    """A *reading* is a tensor that is moved out of the state, and that something computes with."""

    def __init__(self, graph: ir.Graph, state: ir.State) -> None:
        self.graph, self.state = graph, state
        self.editor = GraphEditor(graph)
        self.holding = {state.read}  # the tensors that hold some of the old state's values
        for op in graph.ops:
            if only_moves(op) and not self.holding.isdisjoint(op.inputs):
                self.holding.add(op.output)
        related, moves = {*self.holding, state.write}, list[ir.Op]()
        for op in reversed(graph.ops):
            if only_moves(op) and op.output in related:
                moves.insert(0, op)
                related.update(op.inputs)
        self.sources = Sources(moves)
        self.others = [x for x in graph.tensors() if x in related and x not in self.holding]
        used = {x for op in graph.ops if not only_moves(op) for x in op.inputs}
        used |= {*graph.outputs, *(other.write for other in graph.states if other is not state)}
        self.readings = [x for x in graph.tensors() if x in used and x in self.holding]

    def run(self) -> ir.Graph | None:
        """None unless each reading, and each part's next value, is simple to put together."""
        if self.state.read in self.readings:
            return None
        first = int(self.sources.of(self.state.read).flat[0])
        parts: list[tuple[ir.Tensor, Array]] = []  # each with its positions in the old state
        for reading in self.readings:
            if not self._rebuild(reading, first, parts):
                return None
        states = [other for other in self.graph.states if other is not self.state]
        for part, positions in parts:
            wanted = self.sources.of(self.state.write).ravel()[positions]
            if (cut := self.sources.find(wanted, [*self.others, *self.readings])) is None:
                return None
            write = self._cut_out(cut, replace(part, name=f"{part.name}.next"))
            states.append(ir.State(part, write, self.state.initial.ravel()[positions]))
        return without_unused_ops(replace(self.editor.graph(), states=tuple(states)))

    def _rebuild(
        self, reading: ir.Tensor, first: int, parts: list[tuple[ir.Tensor, Array]]
    ) -> bool:
        """Makes the reading anew, by joining new states and other tensors along one axis."""
        sources = self.sources.of(reading)
        is_old = (sources >= first) & (sources < first + self.state.read.size)
        changing = [axis for axis in range(is_old.ndim) if np.diff(is_old, axis=axis).any()]
        if len(changing) > 1:
            return False
        axis = changing[0] if changing else 0
        along = np.moveaxis(is_old, axis, -1).reshape(-1, is_old.shape[axis])[0]
        edges, pieces = [0, *(np.flatnonzero(np.diff(along)) + 1), len(along)], []
        for start, end in itertools.pairwise(edges):
            wanted = np.take(sources, range(start, end), axis)
            like = replace(reading, shape=wanted.shape, source="", source_order=())
            if along[start]:
                pieces.append(self.editor.tensor(like, f"{self.state.read.name}.part"))
                parts.append((pieces[-1], wanted - first))
            elif cut := self.sources.find(wanted, self.others):
                pieces.append(self._cut_out(cut, like))
            else:
                return False
        self.editor.make(reading, ir.Concat, pieces, axis=axis)
        return True

    def _cut_out(self, cut: Cut, like: ir.Tensor) -> ir.Tensor:
        whole = self.editor.reshape(cut.tensor, cut.shape)
        rows = self.editor.slice(whole, cut.axis, cut.start, cut.count)
        return self.editor.make(self.editor.tensor(like, like.name), ir.Reshape, [rows])
