"""Builds the graph that computes only what the timelines ask for, and recalls the rest."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.base.origin import Origin
from mcu_core.ir.ops.ring import RingPush, RingRead
from mcu_core.passes.streaming.sweeps import Sweep, slice_op, with_entry
from mcu_core.passes.streaming.timelines import Timelines, overlap


class StreamWriter:
    """`silence` has each tensor's value for a window of zeros, with which the rings start."""

    def __init__(self, timelines: Timelines, silence: dict[ir.Tensor, Array]) -> None:
        self.timelines = timelines
        self.silence = silence
        self.ops: list[ir.Op] = []
        self.states: list[ir.State] = []
        self._pieces: dict[ir.Tensor, list[tuple[range, ir.Tensor]]] = {}
        self._rings: dict[ir.Tensor, tuple[ir.Tensor, ir.Tensor]] = {}  # with their cursors
        self._fetched: dict[tuple[ir.Tensor, int, tuple[range, ...]], ir.Tensor] = {}
        self._pushes: dict[ir.Tensor, RingPush] = {}
        self._origins: dict[ir.Tensor, Origin] = {}
        self._names = {tensor.name for tensor in silence}

    def add_input(self, tensor: ir.Tensor, hop: int) -> ir.Tensor:
        axis = self.timelines.of[tensor].axis
        frames = replace(self._rows_like(tensor, axis, hop, ""), name=tensor.name)
        self._pieces[tensor] = [(range(tensor.shape[axis] - hop, tensor.shape[axis]), frames)]
        self._keep_history(tensor)
        return frames

    def add_op(self, op: ir.Op) -> None:
        sweep, work = self.timelines.sweeps.get(op), self.timelines.work.get(op.output)
        self._origins |= dict.fromkeys(op.outputs, op.origin.without_node())
        if self.timelines.reads_ring_as_it_lies(op):
            self.ops.append(replace(op, inputs=(self._pushes[op.input].output,)))
        elif sweep is None:
            self.ops.append(replace(op, inputs=tuple(map(self.whole, op.inputs))))
        elif work is None:
            self._add_piece(sweep, range(1), op.output)
        else:
            self._pieces[op.output] = []
            for rows, suffix in ((work.head, ".oldest"), (work.fresh, ".newest")):
                if rows:
                    piece = self._rows_like(op.output, sweep.axis, len(rows), suffix)
                    self._add_piece(sweep, rows, piece)
                    self._pieces[op.output].append((rows, piece))
            self._keep_history(op.output)

    def _add_piece(self, sweep: Sweep, rows: range, output: ir.Tensor) -> None:
        inputs = []
        for index, tensor in enumerate(sweep.op.inputs):
            if index not in sweep.operands:
                inputs.append(self.whole(tensor))
            elif reads := sweep.reads(index, rows):
                inputs.append(self._fetch(tensor, sweep.operands[index].axis, reads))
        self.ops += sweep.piece(rows, inputs, output)

    def whole(self, tensor: ir.Tensor) -> ir.Tensor:
        line = self.timelines.of.get(tensor)
        return self._fetch(tensor, line.axis, [range(tensor.shape[line.axis])]) if line else tensor

    def _fetch(self, tensor: ir.Tensor, axis: int, ranges: Sequence[range]) -> ir.Tensor:
        """These rows, one range after another, in one tensor."""
        key, line = (tensor, axis, tuple(ranges)), self.timelines.of.get(tensor)
        if key not in self._fetched:
            if line is not None and line.axis == axis:
                parts = [part for rows in ranges for part in self._parts(tensor, axis, rows)]
            else:
                parts = [self._cut(self.whole(tensor), axis, rows) for rows in ranges]
            joined = parts[0]
            if len(parts) > 1:
                joined = self._rows_like(tensor, axis, sum(map(len, ranges)), ".rows")
                op = ir.Concat(name=joined.name, inputs=tuple(parts), outputs=(joined,), axis=axis)
                self._add_move(op, tensor)
            self._fetched[key] = joined
        return self._fetched[key]

    def _parts(self, tensor: ir.Tensor, axis: int, rows: range) -> list[ir.Tensor]:
        found = {}
        for held, piece in self._pieces[tensor]:
            if part := overlap(rows, held):
                inside = range(part.start - held.start, part.stop - held.start)
                found[part.start] = self._cut(piece, axis, inside)
        kept = self.timelines.work[tensor].kept
        if part := overlap(rows, kept):
            found[part.start] = past = self._rows_like(tensor, axis, len(part), ".history")
            ring, first = self._rings[tensor], part.start - kept.start
            read = RingRead(name=past.name, inputs=ring, outputs=(past,), axis=axis, first=first)
            self._add_move(read, tensor)
        return [found[start] for start in sorted(found)]

    def _cut(self, tensor: ir.Tensor, axis: int, rows: range) -> ir.Tensor:
        if len(rows) == tensor.shape[axis]:
            return tensor
        part = self._rows_like(tensor, axis, len(rows), ".part")
        if tensor.data is not None:
            return replace(part, data=np.take(tensor.data.reshape(tensor.shape), rows, axis))
        self._add_move(slice_op(tensor, part, axis, rows.start), tensor)
        return part

    def _keep_history(self, tensor: ir.Tensor) -> None:
        line, work = self.timelines.of[tensor], self.timelines.work[tensor]
        if not work.kept:
            return
        rings = [self._rows_like(tensor, line.axis, len(work.kept), s) for s in (".ring", ".push")]
        cursors = [ir.Tensor(self._name(f"{ring.name}.cursor"), (1,), "int32") for ring in rings]
        latest = range(line.steady.stop - len(work.kept), line.steady.stop)
        self.states += [
            ir.State(rings[0], rings[1], np.take(self.silence[tensor], latest, line.axis)),
            ir.State(cursors[0], cursors[1], np.zeros(1, np.int32)),
        ]
        self._rings[tensor] = (rings[0], cursors[0])
        inputs = (*self._rings[tensor], self._fetch(tensor, line.axis, [work.pushed]))
        outputs = (rings[1], cursors[1])
        push = RingPush(name=rings[1].name, inputs=inputs, outputs=outputs, axis=line.axis)
        self._pushes[tensor] = push
        self._add_move(push, tensor)

    def _add_move(self, op: ir.Op, moved: ir.Tensor) -> None:
        self.ops.append(replace(op, origin=self._origins.get(moved, Origin())))

    def _rows_like(self, tensor: ir.Tensor, axis: int, count: int, suffix: str) -> ir.Tensor:
        name, shape = self._name(tensor.name + suffix), with_entry(tensor.shape, axis, count)
        return replace(tensor, name=name, shape=shape, data=None, source="", source_order=())

    def _name(self, wanted: str) -> str:
        name, count = wanted, 0
        while name in self._names:
            count += 1
            name = f"{wanted}_{count}"
        self._names.add(name)
        return name
