"""Which rows of each tensor come back, shifted, in the next window, and which rows are needed."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction

from mcu_core import ir
from mcu_core.base.errors import ModelError
from mcu_core.passes.streaming.sweeps import Sweep, ignores_order, sweep_of


@dataclass(frozen=True)
class Timeline:
    """Within `steady`, row `y` of one window is row `y + shift` of the window before.

    The rows on either side have met padding, or something else that does not move with time.
    """

    axis: int
    shift: Fraction
    steady: range

    @property
    def old(self) -> range:
        """The rows that an earlier call has computed."""
        return range(self.steady.start, self.steady.stop - int(self.shift))


@dataclass(frozen=True)
class Work:
    """What one call does for a tensor: it computes `head` and `fresh`, and recalls what is between.

    Before the call, the ring holds the rows `kept`. Afterwards it gets the rows `pushed`.
    """

    head: range
    kept: range
    fresh: range
    pushed: range


class Timelines:
    def __init__(self, graph: ir.Graph, axes: Mapping[ir.Tensor, int], hop: int) -> None:
        self.of = {
            x: Timeline(axis, Fraction(hop), range(x.shape[axis])) for x, axis in axes.items()
        }
        self.sweeps: dict[ir.Op, Sweep] = {}
        for op in graph.ops:
            self._follow(op)
        self._check_hop(hop, next(x.shape[axis] for x, axis in axes.items()))
        self.work = self._plan(graph)

    def _follow(self, op: ir.Op) -> None:
        timed = [index for index, tensor in enumerate(op.inputs) if tensor in self.of]
        if not timed:
            return
        lead = max(timed, key=lambda index: len(self.of[op.inputs[index]].steady))
        given = self.of[op.inputs[lead]]
        sweep = sweep_of(op, lead, given.axis)
        if sweep is None or lead not in sweep.operands or op.output.shape[sweep.axis] == 1:
            if sweep is not None and lead in sweep.operands and not ignores_order(op, given.axis):
                self.sweeps[op] = sweep  # It may still read only a few rows.
            return
        steady = sweep.rows_within(lead, given.steady)
        side_by_side = isinstance(op, ir.Concat) and op.axis == sweep.axis
        for index, tensor in enumerate(() if side_by_side else op.inputs):
            other, operand = self.of.get(tensor), sweep.operands.get(index)
            if operand and other and (other.axis, other.shift) == (operand.axis, given.shift):
                steady = overlap(steady, sweep.rows_within(index, other.steady))
            elif operand or tensor.data is None:
                steady = range(0)
        self.sweeps[op] = sweep
        shift = given.shift * sweep.rate(lead)
        # A single row never comes back, whatever the hop.
        self.of[op.output] = Timeline(sweep.axis, shift, steady if len(steady) > 1 else range(0))

    def _check_hop(self, hop: int, window: int) -> None:
        moving = [each for each in self.of.values() if each.steady]
        if any(each.shift.denominator > 1 for each in moving):
            step = math.lcm(*((each.shift / hop).denominator for each in moving))
            fitting = ", ".join(map(str, range(step, window + 1, step)[:4]))
            raise ModelError(
                f"A hop of {hop} does not fit the model's strides, which move {step} frames at a "
                f"time. Use a multiple of {step}: {fitting}."
            )
        for tensor, each in self.of.items():
            if len(each.steady) <= each.shift:
                self.of[tensor] = replace(each, shift=Fraction(0), steady=range(0))

    def reads_ring_as_it_lies(self, op: ir.Op) -> bool:
        line = self.of.get(op.input) if op.inputs else None
        is_steady = line is not None and len(line.steady) == op.input.shape[line.axis]
        return line is not None and is_steady and ignores_order(op, line.axis)

    def _plan(self, graph: ir.Graph) -> dict[ir.Tensor, Work]:
        """From the outputs backwards, so that only rows that matter are computed."""
        wanted: dict[ir.Tensor, list[range]] = defaultdict(list)
        work = {}

        def want(
            tensor: ir.Tensor, axis: int | None = None, rows: list[range] | None = None
        ) -> None:
            if line := self.of.get(tensor):
                whole = [range(tensor.shape[line.axis])]
                wanted[tensor] += rows if rows is not None and axis == line.axis else whole

        for tensor in graph.outputs:
            want(tensor)
        for op in reversed(graph.ops):
            sweep, pieces = self.sweeps.get(op), [range(1)]
            if op.output in self.of:
                work[op.output] = own = _work(self.of[op.output], wanted[op.output])
                pieces = [rows for rows in (own.head, own.fresh) if rows]
            if self.reads_ring_as_it_lies(op):
                # The ring must hold a whole window once the new rows are in.
                line = self.of[op.input]
                wanted[op.input].append(range(-int(line.shift), line.old.stop))
                continue
            for index, tensor in enumerate(op.inputs):
                for rows in pieces:
                    if sweep and index in sweep.operands:
                        want(tensor, sweep.operands[index].axis, sweep.reads(index, rows))
                    else:
                        want(tensor)
        return work | {x: _work(self.of[x], wanted[x]) for x in graph.inputs if x in self.of}


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _hull(ranges: list[range], within: range) -> range:
    parts = [part for each in ranges if (part := overlap(each, within))]
    return range(min(x.start for x in parts), max(x.stop for x in parts)) if parts else range(0)


def _work(line: Timeline, wanted: list[range]) -> Work:
    old, far = line.old, 2**62
    head = _hull(wanted, range(old.start))
    # A row before 0 has left the window, but is still in the ring.
    recalled = _hull(wanted, range(old.start or -far, old.stop))
    kept = range(recalled.start, old.stop) if recalled else range(0)
    pushed = range(line.steady.stop - min(len(kept), int(line.shift)), line.steady.stop)
    return Work(head, kept, _hull([*wanted, pushed], range(old.stop, far)), pushed)
