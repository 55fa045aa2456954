"""A beam search for orders of a block that finish soon.

It extends a few partial orders by one node at a time, and keeps those that have stalled least
and left the busiest pipe idle least.
"""

from collections import Counter
from dataclasses import dataclass

from mcu_cortex_m.kernels.scheduling.dependencies import Block, Node
from mcu_cortex_m.timing.pipeline import CoreTiming, Pipeline

# A node runs at most this far ahead of the first one that is still waiting.
_WINDOW = 32
_LOADS_TRIED = 3


@dataclass
class _Partial:
    order: tuple[int, ...]
    done: int
    pipeline: Pipeline
    # The cycles of work that each pipe has left.
    work: dict[str, int]
    live_temporaries: int


def good_orders(block: Block, core: CoreTiming, effort: int) -> list[tuple[int, ...]]:
    """Up to `effort` orders of the block's nodes."""
    needs = [_work_of(node, core) for node in block.nodes]
    total: Counter[str] = Counter()
    for need in needs:
        total.update(need)
    beam = [_Partial((), 0, Pipeline(core), dict(total), 0)]
    for _ in block.nodes:
        steps = sorted(
            (
                _outlook(partial, block.nodes[index], needs[index]),
                partial.done | 1 << index,
                n,
                index,
            )
            for n, partial in enumerate(beam)
            for index in _ready(block, partial.done)
        )
        kept: dict[int, _Partial] = {}
        for _, done, n, index in steps:
            if done not in kept and (longer := _extend(block, beam[n], index, needs[index])):
                kept[done] = longer
                if len(kept) == effort:
                    break
        if not kept:
            return []  # Even the order given runs out of registers.
        beam = list(kept.values())
    return [partial.order for partial in beam]


def _work_of(node: Node, core: CoreTiming) -> dict[str, int]:
    work: dict[str, int] = {}
    for cost in map(core.cost, node.instructions):
        for pipe in () if cost.any_pipe else cost.pipes:
            work[pipe] = work.get(pipe, 0) + cost.busy
    return work


def _ready(block: Block, done: int) -> list[int]:
    first, waiting, nodes = (~done & (done + 1)).bit_length() - 1, ~done, block.nodes
    window = range(first, min(first + _WINDOW, len(nodes)))
    ready = [index for index in window if waiting >> index & 1 and not nodes[index].after & waiting]
    # Loads into temporaries wait for nothing and are much alike, so only the first are worth a try.
    later_loads = [index for index in ready if nodes[index].only_loads][_LOADS_TRIED:]
    return [index for index in ready if index not in later_loads]


def _outlook(partial: _Partial, node: Node, need: dict[str, int]) -> int:
    """Lower is better. With this node next, it counts the cycles so far and the busiest pipe's."""
    pipeline, instruction = partial.pipeline, node.instructions[0]
    start = pipeline.start_of(instruction)
    # The other pipes wait for the next cycle, unless a second instruction fits into this one.
    wait = not (start >= pipeline.cycles and pipeline.core.cost(instruction).leads)
    busiest = 0
    for pipe, work in partial.work.items():
        if work >= busiest:
            busiest = work + (wait and pipe not in need)
    return start + (start + busiest)


def _extend(block: Block, partial: _Partial, index: int, need: dict[str, int]) -> _Partial | None:
    """None if that would leave too few registers."""
    node, done = block.nodes[index], partial.done | 1 << index
    live = block.live_after(index, partial.done, partial.live_temporaries)
    if live is None or (node.defines and not block.can_finish(done, live)):
        return None
    pipeline = partial.pipeline.copy()
    pipeline.run(node.instructions)
    work = {pipe: left - need.get(pipe, 0) for pipe, left in partial.work.items()}
    return _Partial((*partial.order, index), done, pipeline, work, live)
