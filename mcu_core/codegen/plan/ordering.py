"""A beam search for the order of steps that needs the least memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mcu_core.codegen.plan.schedule import Block, Schedule, Step

_BEAM_WIDTH = 12
_MOST_CHOICES = 16  # of the steps that are ready, in their given order


@dataclass(frozen=True)
class _Prefix:
    """The start of an order. `done` has a bit for each step in it."""

    peak: int
    live: int
    done: int
    ready: tuple[int, ...]
    last: int = -1
    rest: "_Prefix | None" = None


def order_steps(schedule: Schedule, follows: Mapping[Step, Sequence[Step]]) -> list[Step]:
    """Each step comes after those that it `follows`."""
    steps = schedule.steps
    number = {step: index for index, step in enumerate(steps)}
    waits = [sum({1 << number[earlier] for earlier in follows[step]}) for step in steps]
    successors: list[list[int]] = [[] for _ in steps]
    users: dict[Block, int] = {}
    for index, step in enumerate(steps):
        for earlier in dict.fromkeys(follows[step]):
            successors[number[earlier]].append(index)
        for block in step.blocks:
            users[block] = users.get(block, 0) | 1 << index
    inputs, outputs = ({v.block for v in views} for views in (schedule.inputs, schedule.outputs))

    def extend(prefix: _Prefix, index: int) -> _Prefix:
        step, done = steps[index], prefix.done | 1 << index
        born = [b for b in step.blocks if b not in inputs and not users[b] & prefix.done]
        dying = [b for b in step.blocks if b not in outputs and not users[b] & ~done]
        live = need = prefix.live + sum(block.nbytes for block in born)
        need -= step.pinned_bytes
        if step.gaps and step.writes[0].block in born:
            need -= step.saving({b: gap for b, gap in step.gaps.items() if b in dying})
        freed = [later for later in successors[index] if not waits[later] & ~done]
        ready = sorted([*(other for other in prefix.ready if other != index), *freed])
        live -= sum(block.nbytes for block in dying)
        return _Prefix(max(prefix.peak, need), live, done, tuple(ready), index, prefix)

    live = sum(block.nbytes for block in inputs if block in users or block in outputs)
    beam = [_Prefix(0, live, 0, tuple(i for i, wait in enumerate(waits) if not wait))]
    for _ in steps:
        longer = [extend(prefix, i) for prefix in beam for i in prefix.ready[:_MOST_CHOICES]]
        best: dict[int, _Prefix] = {}
        for prefix in sorted(longer, key=lambda prefix: (prefix.peak, prefix.live)):
            best.setdefault(prefix.done, prefix)
        beam = list(best.values())[:_BEAM_WIDTH]

    order, prefix = [], beam[0]
    while prefix.rest is not None:
        order.append(steps[prefix.last])
        prefix = prefix.rest
    return order[::-1]
