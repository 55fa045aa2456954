"""Chooses the chains to run in bands, so that no step needs more than a limit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from mcu_core.codegen.plan.chain import Chain, Member
from mcu_core.codegen.plan.rows import RowDependence
from mcu_core.codegen.plan.schedule import Schedule, Step
from mcu_core.codegen.selection import Choice, Selector
from mcu_core.ir import Op

_LONGEST_CHAIN = 12
_BAND_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128)


@dataclass(frozen=True, eq=False)
class Banding:
    """The steps from `first` to `last` as one chain, with estimates of its need and overhead."""

    first: int
    last: int
    chain: Chain
    need: int
    overhead: int


class Bander:
    def __init__(self, schedule: Schedule, selector: Selector, most_bands: int) -> None:
        self.schedule = schedule
        self.selector = selector
        self.most_bands = most_bands
        self._members = [_member(step) for step in schedule.steps]
        self._estimates: dict[tuple[int, int, int], Banding] = {}
        self._bands: dict[tuple[Op, int, tuple[int, int]], Op] = {}
        self._refused: set[Banding] = set()

    @cached_property
    def floor(self) -> int:
        """About the lowest limit that can be met."""
        needs = self.schedule.needs
        lowest = [0]
        for last, need in enumerate(needs):
            best = max(lowest[last], need, self._fixed)
            for first in self._starts[last]:
                if max(lowest[first], self._fixed, self._least(first, last)) < best:
                    finest = self._estimate(first, last, self._sizes(last)[-1])
                    best = min(best, max(lowest[first], finest.need))
            lowest.append(best)
        return lowest[-1]

    def cheapest(self, limit: int) -> tuple[Banding, ...] | None:
        """The chains with the least overhead that meet the limit, if any do."""
        needs = self.schedule.needs
        best: dict[int, tuple[int, tuple[Banding, ...]]] = {0: (0, ())}  # by the steps covered
        for last, need in enumerate(needs):
            options = [best[last]] if last in best and need <= limit else []
            for first in self._starts[last]:
                if first in best and self._least(first, last) <= limit < max(
                    needs[first : last + 1]
                ):
                    cost, earlier = best[first]
                    for banding in self._fitting(first, last, limit):
                        options.append((cost + banding.overhead, (*earlier, banding)))
            if options:
                best[last + 1] = min(options, key=lambda option: option[0])
        return best[len(needs)][1] if len(needs) in best else None

    def apply(self, limit: int) -> Schedule | None:
        """The schedule with those chains, leaving out any whose bands a library would not take."""
        while (bandings := self.cheapest(limit)) is not None:
            steps = list(self.schedule.steps)
            for banding in reversed(bandings):
                step = banding.chain.step(self._cut)
                steps[banding.first : banding.last + 1] = [step]
                libraries = {m.call.results: _library(m.call.choice) for m in banding.chain.members}
                if any(_library(call.choice) != libraries[call.results] for call in step.calls):
                    self._refused.add(banding)
            if self._refused.isdisjoint(bandings):
                return replace(self.schedule, steps=steps)
        return None

    @cached_property
    def _starts(self) -> list[list[int]]:
        """For each step, the first steps of the chains that can end with it."""
        starts: list[list[int]] = [[] for _ in self._members]
        for last, final in enumerate(self._members):
            for first in reversed(range(max(last + 1 - _LONGEST_CHAIN, 0), last if final else 0)):
                member = self._members[first]
                if member is None or not self._is_inner(member, first, last):
                    break
                starts[last].append(first)
        return starts

    def _is_inner(self, member: Member, time: int, last: int) -> bool:
        """Whether only the later members read its result, and they agree on its rows."""
        result = member.call.outputs[0]
        born, dies = self.schedule.lifetimes[result.block]
        if result.nbytes != result.block.nbytes or not born == time < dies <= last:
            return False
        return all(
            reach.rows == member.rows.count
            for reader in self._members[time + 1 : dies + 1]
            if reader is not None
            for view, reach in zip(reader.call.inputs, reader.rows.reaches, strict=True)
            if view.block is result.block
        )

    @cached_property
    def _fixed(self) -> int:
        """The greatest need among the steps that no chain holds."""
        held = {
            t
            for last, starts in enumerate(self._starts)
            for t in range(min(starts, default=last + 1), last + 1)
        }
        return max((n for t, n in enumerate(self.schedule.needs) if t not in held), default=0)

    def _live_before(self, time: int) -> int:
        born = (
            b for b in self.schedule.steps[time].blocks if self.schedule.lifetimes[b][0] == time
        )
        return self.schedule.live_bytes[time] - sum(block.nbytes for block in born)

    def _least(self, first: int, last: int) -> int:
        """No chain of these steps needs less."""
        return max(self._live_before(first), self.schedule.steps[last].writes[0].nbytes)

    def _sizes(self, last: int) -> list[int]:
        """The rows that a band may have, from many to few."""
        member = self._members[last]
        assert member is not None
        counts = (count for count in _BAND_COUNTS if count <= self.most_bands)
        return list(dict.fromkeys(math.ceil(member.rows.count / count) for count in counts))

    def _fitting(self, first: int, last: int, limit: int) -> Iterator[Banding]:
        """The coarsest bands that meet the limit, if any."""
        sizes = self._sizes(last)
        if self._estimate(first, last, sizes[-1]).need <= limit:
            for size in sizes:
                banding = self._estimate(first, last, size)
                is_usable = banding not in self._refused and banding.chain.is_possible
                if banding.need <= limit and is_usable:
                    yield banding
                    return

    def _estimate(self, first: int, last: int, size: int) -> Banding:
        """Takes each band's kernel to be like the whole layer's, which is known already."""
        if (first, last, size) not in self._estimates:
            members: Sequence[Member] = [m for m in self._members[first : last + 1] if m]
            chain = Chain(members, size)
            step, lifetimes = chain.step(_uncut), self.schedule.lifetimes
            need = self._live_before(first) + sum(block.nbytes for block in step.temporaries)
            if lifetimes[step.writes[0].block][0] == last:
                gaps = {b: gap for b, gap in step.gaps.items() if lifetimes[b][1] <= last}
                need += step.writes[0].block.nbytes - step.saving(gaps)
            self._estimates[first, last, size] = Banding(first, last, chain, need, step.overhead)
        return self._estimates[first, last, size]

    def _cut(self, member: Member, first: int, end: int) -> tuple[Op, Choice]:
        key = (member.rows.op, end - first, member.rows.padding(first, end))
        if key not in self._bands:
            self._bands[key] = member.rows.band(first, end)
        return self._bands[key], self.selector.choose(self._bands[key])


def _member(step: Step) -> Member | None:
    call = step.calls[0]
    rows = RowDependence.of(call.op) if call.op is not None and call.choice is not None else None
    return Member(call, rows) if rows else None


def _uncut(member: Member, first: int, end: int) -> tuple[Op, Choice]:
    assert member.call.choice is not None
    return member.rows.op, member.call.choice


def _library(choice: Choice | None) -> str | None:
    return choice.library.name if choice and choice.library else None
