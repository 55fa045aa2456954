"""Offsets in the arena for the blocks of a schedule.

Two blocks that are live together lie one above the other, by the lower one's size or by an
overlap's gap. An output that overlaps starts below its input, so chains drift downwards, and where
each one starts matters. First fit gives a bound, and a search with backtracking lowers it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mcu_core.codegen.plan.schedule import SCRATCH_ALIGNMENT, Block, Schedule, align

_TRIES_PER_BLOCK = 6
_SPARE_TRIES = 600
_PRECISION = 1 / 200  # of the arena's size


@dataclass(frozen=True)
class _Item:
    reach: int  # its size, and what kernels read past it
    alignment: int
    # Another item's number, and how far below or above that one's offset this one's must be.
    neighbours: list[tuple[int, int, int]]


def overreads(schedule: Schedule) -> dict[Block, int]:
    """How far kernels may read from the start of each block that they read past."""
    reaches: dict[Block, int] = {}
    for call in schedule.calls:
        for view in call.inputs if call.choice else ():
            assert call.choice is not None
            end = view.offset + view.nbytes + call.choice.overread
            if end > reaches.get(view.block, view.block.nbytes):
                reaches[view.block] = end
    return reaches


def place(schedule: Schedule) -> tuple[dict[Block, int], int]:
    """The offset of each block, and the size of the arena."""
    items, spans = _items(schedule), schedule.lifetimes
    pins = {
        block: (step.temporaries[0], offset)
        for step in schedule.steps
        for block, offset in step.pins.items()
    }
    # A block and those that are pinned within it move as one item.
    hosts = {block: number for number, block in enumerate(b for b in spans if b not in pins)}
    homes = [(hosts[host], at) for host, at in (pins.get(block, (block, 0)) for block in spans)]
    groups = _grouped(items, homes, len(hosts)) if pins else items
    offsets, size = _solve(groups, [spans[block] for block in hosts], schedule.peak)
    return {block: offsets[n] + at for block, (n, at) in zip(spans, homes, strict=True)}, size


def _grouped(items: Sequence[_Item], homes: Sequence[tuple[int, int]], count: int) -> list[_Item]:
    """`homes` has each item's group, and its offset within that."""
    groups = [_Item(0, 1, []) for _ in range(count)]
    for item, (number, offset) in zip(items, homes, strict=True):
        group = groups[number]
        for other, below, above in item.neighbours:
            other_number, other_offset = homes[other]
            if other_number != number:
                shift = offset - other_offset
                group.neighbours.append((other_number, below + shift, above - shift))
        reach = max(group.reach, offset + item.reach)
        groups[number] = _Item(reach, max(group.alignment, item.alignment), group.neighbours)
    return groups


def place_intervals(
    blocks: Sequence[tuple[int, int, int]], alignment: int = SCRATCH_ALIGNMENT
) -> tuple[list[int], int]:
    """The same for plain (bytes, first step, last step), which may not overlap."""
    items = [_Item(nbytes, alignment, []) for nbytes, _, _ in blocks]
    live, peak = list[int](), 0
    for number in sorted(range(len(blocks)), key=lambda number: blocks[number][1]):
        live = [other for other in live if blocks[other][2] >= blocks[number][1]]
        for other in live:
            _separate(items, number, other, items[number].reach, items[other].reach)
        live.append(number)
        peak = max(peak, sum(items[other].reach for other in live))
    return _solve(items, [(first, last) for _, first, last in blocks], peak)


def _separate(items: Sequence[_Item], number: int, other: int, below: int, above: int) -> None:
    items[number].neighbours.append((other, below, above))
    items[other].neighbours.append((number, above, below))


def _solve(
    items: Sequence[_Item], spans: Sequence[tuple[int, int]], peak: int
) -> tuple[list[int], int]:
    forward = sorted(range(len(items)), key=lambda i: spans[i][0])
    backward = sorted(forward, key=lambda i: (-spans[i][1], -spans[i][0], i))
    by_size = sorted(forward, key=lambda i: -items[i].reach)

    def height(offsets: Sequence[int]) -> int:
        return max((at + item.reach for at, item in zip(offsets, items, strict=True)), default=0)

    best = min((_first_fit(items, order) for order in (by_size, backward)), key=height)
    # The first limit allows for alignment, and is usually met.
    failed, limit = peak, align(peak, SCRATCH_ALIGNMENT) + 2 * SCRATCH_ALIGNMENT
    while limit < height(best) and height(best) - failed > max(failed * _PRECISION, 8):
        found = _search(items, forward, limit, high=True) or _search(items, backward, limit)
        if found is None:
            failed = limit
        else:
            best = _first_fit(items, sorted(forward, key=found.__getitem__))
            best = min(best, found, key=height)
        limit = (failed + height(best)) // 2
    return best, align(max(height(best), 1), SCRATCH_ALIGNMENT)


def _items(schedule: Schedule) -> list[_Item]:
    reaches = overreads(schedule)
    items: list[_Item] = []
    live: list[tuple[int, Block, int]] = []
    for number, (block, (first, last)) in enumerate(schedule.lifetimes.items()):
        live = [entry for entry in live if entry[2] >= first]
        items.append(_Item(reaches.get(block, block.nbytes), block.alignment, []))
        step = schedule.steps[first] if first >= 0 else None
        is_result = step is not None and step.writes[0].block is block
        gaps = schedule.overlaps(first) if is_result else {}
        for other_number, other, _ in live:
            if step is not None and step.is_move and step.reads[0].block is other:
                continue
            _separate(items, number, other_number, gaps.get(other, block.nbytes), other.nbytes)
        live.append((number, block, last))
    return items


def _free_ranges(item: _Item, offsets: Sequence[int], top: int) -> Iterator[tuple[int, int]]:
    """The lowest and highest offset of each free range up to `top`. Unplaced items are at -1."""
    taken = sorted(
        (offsets[other] - below, offsets[other] + above)
        for other, below, above in item.neighbours
        if offsets[other] >= 0
    )
    low = 0
    for start, end in [*taken, (top, top)]:
        high = min(start, top) // item.alignment * item.alignment
        if low <= high:
            yield low, high
        low = max(low, align(end, item.alignment))


def _first_fit(items: Sequence[_Item], order: Sequence[int]) -> list[int]:
    offsets = [-1] * len(items)
    for number in order:
        offsets[number] = next(_free_ranges(items[number], offsets, 2**62))[0]
    return offsets


def _search(
    items: Sequence[_Item], order: Sequence[int], limit: int, high: bool = False
) -> list[int] | None:
    """Tries the ends of free ranges, depth first, with a bounded effort."""
    offsets = [-1] * len(items)
    seen: set[tuple[int, ...]] = set()

    def choices(number: int) -> list[int]:
        item = items[number]
        # In order of time, an item's placed neighbours are all that the rest depends on.
        situation = (number, *(offsets[other] for other, _, _ in item.neighbours))
        if situation in seen:
            return []
        seen.add(situation)
        ends = {end for free in _free_ranges(item, offsets, limit - item.reach) for end in free}
        ordered = sorted(ends, reverse=not high)
        return ordered[1:-1] + ordered[:1] + ordered[1:][-1:]  # popped: the outer two go first

    stack = [choices(order[0])]
    for _ in range(2 * (_SPARE_TRIES + _TRIES_PER_BLOCK * len(items))):
        number = order[len(stack) - 1]
        if stack[-1]:
            offsets[number] = stack[-1].pop()
            if len(stack) == len(order):
                return offsets
            stack.append(choices(order[len(stack)]))
        else:
            offsets[number] = -1
            stack.pop()
            if not stack:
                break
    return None
