"""Chooses among memory plans, by their size and by the instructions that they add."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from mcu_core.codegen.fusion import fuse
from mcu_core.codegen.plan.banding import Bander
from mcu_core.codegen.plan.moves import with_moves
from mcu_core.codegen.plan.placement import overreads, place
from mcu_core.codegen.plan.schedule import (
    SCRATCH_ALIGNMENT,
    TENSOR_ALIGNMENT,
    Block,
    Schedule,
    align,
)
from mcu_core.codegen.plan.steps import schedule_graph
from mcu_core.codegen.plan.transposing import with_split_transpose
from mcu_core.codegen.selection import Selector
from mcu_core.ir import Concat, Graph, Slice

# Without a budget, RAM is bought with instructions only on all of these terms.
_LEAST_SAVING = 1024  # bytes
_LEAST_SHARE_SAVED = 0.1
_MOST_SHARE_ADDED = 0.03
_EXCHANGE_RATE = 10  # per cent of RAM for each per cent of instructions
_FEW_BANDS, _MANY_BANDS = 8, 128
_RUNGS = 8  # limits to try, between the need without bands and the least with them


@dataclass(frozen=True, eq=False)
class Plan:
    """`offsets` has the blocks of the arena and of the state."""

    schedule: Schedule
    offsets: dict[Block, int]
    arena_bytes: int
    state_bytes: int

    @classmethod
    def of(cls, schedule: Schedule) -> "Plan":
        offsets, arena_bytes = place(schedule)
        reaches, end, state_bytes = overreads(schedule), 0, 0
        for block in schedule.states:
            offsets[block] = end
            state_bytes = max(state_bytes, end + reaches.get(block, block.nbytes))
            end = align(end + block.nbytes, TENSOR_ALIGNMENT)
        return cls(schedule, offsets, arena_bytes, align(state_bytes, SCRATCH_ALIGNMENT))

    @property
    def ram_bytes(self) -> int:
        return self.arena_bytes + self.state_bytes


class Planner:
    def __init__(self, graph: Graph, selector: Selector) -> None:
        self.graph = fuse(graph, selector)
        self.selector = selector

    def plan(self, ram: int | None = None) -> Plan:
        """The usual plan if it fits `ram`, or else a cheap one that does, or else the smallest."""
        plan = self._plan_as_given(ram)
        schedule = plan.schedule
        if not schedule.steps or plan.arena_bytes < 2 * _LEAST_SAVING:
            return plan
        peak = schedule.steps[schedule.needs.index(max(schedule.needs))]
        split = with_split_transpose(self.graph, peak.calls[0].op)
        if split is None:
            return plan
        other = Planner(split, self.selector)._plan_as_given(ram)
        if ram is not None and plan.ram_bytes > ram:
            return min(plan, other, key=lambda each: each.ram_bytes)
        return other if _is_worthwhile(plan.arena_bytes, other.arena_bytes) else plan

    def _plan_as_given(self, ram: int | None) -> Plan:
        smallest = self._usual
        if ram is None or smallest.ram_bytes <= ram:
            return smallest
        for plan in self._tighter(ram - smallest.state_bytes):
            if plan.ram_bytes <= ram:
                return plan
            smallest = min(smallest, plan, key=lambda each: each.ram_bytes)
        return smallest

    @cached_property
    def unbanded(self) -> Plan:
        """The plan with the least code: no bands and no moves."""
        return Plan.of(self._schedules[0])

    @cached_property
    def _schedules(self) -> list[Schedule]:
        """Best first. Sharing saves copies, but keeps a whole tensor alive for a part of it."""
        shared = schedule_graph(self.graph, self.selector, share_parts=True)
        if not any(isinstance(op, Slice | Concat) for op in self.graph.ops):
            return [shared]
        apart = schedule_graph(self.graph, self.selector, share_parts=False)
        if apart.peak >= shared.peak:
            return [shared]
        return [apart, shared] if _is_worthwhile(shared.peak, apart.peak) else [shared, apart]

    @cached_property
    def _work(self) -> float:
        """Roughly the instructions of one inference on the fastest cores."""
        return 1 + sum(op.macs / 6 + 3 * op.output.size for op in self.graph.ops)

    def _price(self, arena_bytes: int, overhead: int) -> float:
        share = overhead / self._work
        if share > _MOST_SHARE_ADDED or not _is_worthwhile(self.unbanded.arena_bytes, arena_bytes):
            return float("inf")
        return arena_bytes * (1 + _EXCHANGE_RATE * share)

    @cached_property
    def _usual(self) -> Plan:
        unbanded = self.unbanded
        if unbanded.arena_bytes < 2 * _LEAST_SAVING:
            return unbanded
        plans = [unbanded]
        if self.selector.context.optimize == "speed":
            plans += [Plan.of(schedule) for schedule in self._banded_if_it_pays()]
        for plan in list(plans):
            plans += self._moved(plan, [plan.schedule.peak * share for share in (1.02, 1.12, 1.3)])
        best = min(plans, key=lambda plan: self._price(plan.arena_bytes, plan.schedule.overhead))
        pays = self._price(best.arena_bytes, best.schedule.overhead) < unbanded.arena_bytes
        return best if pays else unbanded

    def _banded_if_it_pays(self) -> Iterator[Schedule]:
        bander = Bander(self.unbanded.schedule, self.selector, _FEW_BANDS)
        prices = {}
        for limit in _ladder(bander):
            if self._price(limit, 0) < self.unbanded.arena_bytes and (
                found := bander.cheapest(limit)
            ):
                prices[limit] = self._price(limit, sum(banding.overhead for banding in found))
        best = min(prices, key=prices.__getitem__, default=None)
        if best is not None and prices[best] < self.unbanded.arena_bytes:
            yield from filter(None, [bander.apply(best)])

    def _tighter(self, arena_bytes: int) -> Iterator[Plan]:
        """Plans that may fit, from cheap to dear. The last ones do not depend on the budget."""
        for schedule in self._schedules:
            bander = Bander(schedule, self.selector, _MANY_BANDS)
            tried = set()
            lower = [
                limit for limit in _ladder(bander) if limit < arena_bytes or limit == bander.floor
            ]
            for limit in [arena_bytes, *lower]:
                banded = bander.apply(limit)
                if banded is None or (key := bander.cheapest(limit)) in tried:
                    continue
                tried.add(key)
                yield (plan := Plan.of(banded))
                yield from self._moved(plan, [arena_bytes, banded.peak * 1.02, banded.peak])

    def _moved(self, plan: Plan, limits: list[float]) -> Iterator[Plan]:
        for limit in limits:
            if plan.schedule.peak <= limit < plan.arena_bytes:
                schedule = with_moves(plan.schedule, int(limit))
                if schedule is not plan.schedule:
                    yield Plan.of(schedule)


def _is_worthwhile(before: int, after: int) -> bool:
    return before - after >= max(_LEAST_SAVING, before * _LEAST_SHARE_SAVED)


def _ladder(bander: Bander) -> list[int]:
    """Falling limits, closer together near the floor, and ending on it."""
    span = max(bander.schedule.peak - bander.floor, 0)
    rungs = (bander.floor + span * rung**2 // _RUNGS**2 for rung in range(_RUNGS, -1, -1))
    return list(dict.fromkeys(rungs))
