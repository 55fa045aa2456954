"""A beam search for orders of a block that finish soon.

It extends a few partial orders by one node at a time, and keeps those that have stalled least
and left the busiest pipe idle least.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mcu_cortex_m.kernels.scheduling.dependencies import Block
from mcu_cortex_m.timing.pipeline import CoreTiming, Pipeline

# A node runs at most this far ahead of the first one that is still waiting.
_WINDOW = 32
_LOADS_TRIED = 3
_FINALISTS = 2
# An order this near the floor is not worth a longer search.
_GOOD_ENOUGH = 1.004


@dataclass(slots=True)
class _Partial:
    order: tuple[int, ...]
    done: int
    # The nodes that wait for nothing but their turn.
    ready: int
    pipeline: Pipeline
    # The cycles of work that each pipe has left.
    work: dict[str, int]
    live_temporaries: int


def best_order(block: Block, core: CoreTiming, effort: int, looping: bool) -> Sequence[int]:
    """The order given, unless a search finds a faster one. Each search runs only if it may gain."""
    search = _Search(block, core)

    def cycles(order: Sequence[int]) -> int:
        code = [each for index in order for each in block.nodes[index].instructions]
        pipeline = Pipeline(core)
        pipeline.run(code[-_WINDOW:] if looping else ())
        start = pipeline.cycles
        pipeline.run(code)
        return pipeline.cycles - start

    best: Sequence[int] = range(len(block.nodes))
    least = cycles(best)
    for width in dict.fromkeys((1, effort)):
        if least <= search.floor * _GOOD_ENOUGH:
            break
        for order in search.run(width)[:_FINALISTS]:
            if (taken := cycles(order)) < least:
                best, least = order, taken
    return best


class _Search:
    def __init__(self, block: Block, core: CoreTiming) -> None:
        self._block, self._core = block, core
        self._needs: list[Counter[str]] = []
        self._successors: list[list[int]] = [[] for _ in block.nodes]
        self._total, issue = Counter[str](), 0.0
        for index, node in enumerate(block.nodes):
            need = Counter[str]()
            for cost in map(core.cost, node.instructions):
                issue += 0.5 if cost.leads or cost.follows else cost.cycles
                for pipe in () if cost.any_pipe else cost.pipes:
                    need[pipe] += cost.busy
                    self._total[pipe] += cost.busy
            self._needs.append(need)
            for earlier in _members(node.after):
                self._successors[earlier].append(index)
        # No order takes fewer cycles.
        self.floor = max([issue, *self._total.values()])

    def run(self, width: int) -> list[tuple[int, ...]]:
        """Up to `width` orders, the most promising first."""
        nodes = self._block.nodes
        ready = sum(1 << index for index, node in enumerate(nodes) if not node.after)
        beam = [_Partial((), 0, ready, Pipeline(self._core), dict(self._total), 0)]
        for _ in nodes:
            steps = sorted(
                (self._outlook(partial, index), partial.done | 1 << index, n, index)
                for n, partial in enumerate(beam)
                for index in self._candidates(partial)
            )
            kept: dict[int, _Partial] = {}
            for _, done, n, index in steps:
                if done not in kept and (longer := self._extend(beam[n], index)):
                    kept[done] = longer
                    if len(kept) == width:
                        break
            beam = list(kept.values())
        # There are none if even the order given runs out of registers.
        return [partial.order for partial in beam]

    def _candidates(self, partial: _Partial) -> Iterator[int]:
        """Loads into temporaries wait for nothing and are much alike, so only the first count."""
        first_waiting = ~partial.done & (partial.done + 1)
        loads = _LOADS_TRIED if partial.live_temporaries < len(self._block.pool) else 0
        for index in _members(partial.ready & (first_waiting << _WINDOW) - 1):
            if self._block.nodes[index].only_loads and (loads := loads - 1) < 0:
                continue
            yield index

    def _outlook(self, partial: _Partial, index: int) -> int:
        """Lower is better. It counts the cycles so far, and those that the busiest pipe needs."""
        pipeline, instruction = partial.pipeline, self._block.nodes[index].instructions[0]
        start, need = pipeline.start_of(instruction), self._needs[index]
        # The other pipes wait for the next cycle, unless a second instruction fits into this one.
        wait = not (start >= pipeline.cycles and self._core.cost(instruction).leads)
        busiest = 0
        for pipe, work in partial.work.items():
            if work >= busiest:
                busiest = work + (wait and pipe not in need)
        return start + (start + busiest)

    def _extend(self, partial: _Partial, index: int) -> _Partial | None:
        """None if that would leave too few registers."""
        block, node, done = self._block, self._block.nodes[index], partial.done | 1 << index
        live = block.live_after(index, partial.done, partial.live_temporaries)
        if live is None or (node.defines and not block.can_finish(done, live)):
            return None
        pipeline, work = partial.pipeline.copy(), partial.work.copy()
        pipeline.run(node.instructions)
        for pipe, cycles in self._needs[index].items():
            work[pipe] -= cycles
        ready = partial.ready & ~done
        for later in self._successors[index]:
            if not block.nodes[later].after & ~done:
                ready |= 1 << later
        return _Partial((*partial.order, index), done, ready, pipeline, work, live)


def _members(nodes: int) -> Iterator[int]:
    while nodes:
        lowest = nodes & -nodes
        yield lowest.bit_length() - 1
        nodes ^= lowest
