"""The loops over a layer's filters. For speed, each tile is rescaled among the next's products."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from mcu_cortex_m.kernels.assembly import Slot
from mcu_cortex_m.kernels.helium.blocks import Temporaries
from mcu_cortex_m.kernels.helium.filters import LANES, OVERLAPPED_STEPS
from mcu_cortex_m.kernels.helium.tiles import COUNTER, FEW_STEPS, SUMS, Tiles
from mcu_cortex_m.kernels.helium.vectors import VECTOR_BYTES


def run_group(tiles: Tiles, then: int) -> None:
    """Runs one group of filters. The outputs move past it, and the input by `then`."""
    filters, widths = tiles.filters, tiles.filters.tile_widths
    tiles.aim_second_input()
    if filters.loop or filters.compact:
        _one_by_one(tiles, then)
    elif len(tiles.steps) > OVERLAPPED_STEPS and widths.count(LANES) > 1:
        _overlapped_at_the_start(tiles, then)
    else:

        def first(new: Temporaries) -> None:
            tiles.load_kept(then)
            tiles.multiply(new, tiles.steps, widths[0])

        _overlapped(tiles, first, lambda new: tiles.finish(new, widths[-1]))
    tiles.leave(then)


def run_pairs(
    tiles: Tiles, count: Slot, constants: Slot, prepare: Callable[[], None], then: int, skip: int
) -> None:
    """Runs `count` pairs of pixels, so that the last tile of each overlaps the next pair's first.

    `prepare` sets the input for a pair, and must keep the sums. After a pair, the input moves on by
    `then`, and the outputs by `skip` beyond the filters.
    """
    asm, widths, entry = tiles.asm, tiles.filters.tile_widths, tiles.asm.label()

    def skip_to_the_next_pair() -> None:
        for output in tiles.outputs:
            output.advance(skip)

    def count_down(_: Temporaries) -> None:
        tiles.leave(then)
        asm(*_count_down(count))

    def start_pair(*, after_another: bool) -> None:
        tiles.rewind(constants, with_last_ending=after_another)
        prepare()
        tiles.aim_second_input()
        with tiles.block(quick=not after_another) as new:
            tiles.load_kept(then)
            if after_another:
                tiles.finish_and_multiply(new, widths[-1], widths[0], tiles.steps)
                skip_to_the_next_pair()
            else:
                tiles.multiply(new, tiles.steps, widths[0])

    start_pair(after_another=False)
    asm(f"b {entry}")
    asm.place(top := asm.label())
    start_pair(after_another=True)
    asm.place(entry)
    _overlapped(tiles, lambda _: None, count_down)
    asm(f"bne {top}")
    with tiles.block(quick=True) as new:
        tiles.finish(new, widths[-1])
        skip_to_the_next_pair()


def _overlapped(
    tiles: Tiles, before: Callable[[Temporaries], None], after: Callable[[Temporaries], None]
) -> None:
    """Multiplies every tile but the first, and finishes every one but the last."""
    widths, steps = tiles.filters.tile_widths, tiles.steps
    unroll = 4 if len(steps) == 1 else 2 if len(steps) <= FEW_STEPS else 1
    whole = widths[1:].count(LANES)
    rounds = whole // unroll if whole >= max(2 * unroll, 4) else 0

    def run(new: Temporaries, some: Sequence[int]) -> None:
        for width in some:
            tiles.finish_and_multiply(new, LANES, width, steps)

    if rounds:
        with tiles.block() as new:
            before(new)
        with _repeat(tiles, rounds) as count_down, tiles.block() as new:
            run(new, [LANES] * unroll)
            tiles.asm(*count_down)
    with tiles.block() as new:
        if not rounds:
            before(new)
        run(new, widths[1 + rounds * unroll :])
        after(new)


def _overlapped_at_the_start(tiles: Tiles, then: int) -> None:
    """For long filters. The first tile jumps into the loop, so most of its code is not repeated."""
    widths, entry = tiles.filters.tile_widths, tiles.asm.label()
    start, rest = tiles.steps[:OVERLAPPED_STEPS], tiles.steps[OVERLAPPED_STEPS:]
    with tiles.block(quick=True) as new:
        tiles.load_kept(then)
        tiles.multiply(new, start, LANES)
    with _repeat(tiles, widths.count(LANES), entry) as count_down:
        with tiles.block() as new:
            tiles.finish_and_multiply(new, LANES, LANES, start)
        tiles.asm.place(entry)
        with tiles.block(quick=True) as new:
            tiles.multiply(new, rest, LANES)
            tiles.asm(*count_down)
    with tiles.block(quick=True) as new:
        if widths[-1] < LANES:
            tiles.finish_and_multiply(new, LANES, widths[-1], tiles.steps)
        tiles.finish(new, widths[-1])


def _one_by_one(tiles: Tiles, then: int) -> None:
    """The least code: each tile is finished before the next starts."""
    widths = tiles.filters.tile_widths
    tiles.load_kept(then)
    for width in dict.fromkeys(widths):
        with _repeat(tiles, widths.count(width)) as count_down:
            done = _loop_over_steps(tiles, width)
            with tiles.block() as new:
                tiles.multiply(new, tiles.steps[done:], width, done)
                for pointer in tiles.inputs:
                    pointer.advance(-done * VECTOR_BYTES)
                if tiles.totals and tiles.steps[done:]:
                    tiles.add_to_totals(new, width)
                tiles.finish(new, width)
                tiles.asm(*count_down)


def _loop_over_steps(tiles: Tiles, channels: int) -> int:
    """Runs as many of a long filter's vectors as fill whole rounds, and says how many."""
    asm, length = tiles.asm, tiles.filters.loop
    if not length:
        return 0
    rounds = len(tiles.steps) // length
    if tiles.totals:
        asm(*(f"vmov.i32 {total}, #0" for total in sum(tiles.totals, ())))
    else:
        asm(*(f"mov {sums[i]}, #0" for sums in SUMS[: tiles.pixels] for i in range(channels)))
    with asm.repeat(rounds, "", [COUNTER]), tiles.block() as new:
        tiles.multiply(new, range(length), channels)
        for pointer in tiles.inputs:
            pointer.advance(length * VECTOR_BYTES)
        if tiles.totals:
            tiles.add_to_totals(new, channels)
    return rounds * length


def _count_down(slot: Slot | None) -> list[str]:
    lines = [f"subs {COUNTER}, {COUNTER}, #1"]
    return [f"ldr {COUNTER}, {slot}", *lines, f"str {COUNTER}, {slot}"] if slot else lines


@contextmanager
def _repeat(tiles: Tiles, count: int, entry: str = "") -> Iterator[list[str]]:
    """A loop over tiles, whose last block must end with the lines that this gives."""
    asm = tiles.asm
    if count == 1:
        yield []
        return
    asm.constant(COUNTER, count)
    slot = asm.slot(COUNTER) if tiles.needs_counter_register else None
    asm(*[f"b {entry}"] * bool(entry))
    asm.place(top := asm.label())
    yield _count_down(slot)
    asm(f"bne {top}")
