"""Straight-line code that the scheduler orders and finds vector registers for.

A generator writes such a block in whichever order is clearest. It names temporaries freely, and
reaches memory by plain offsets. Only once the order is known do the pointers get their write-backs.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from mcu_core.ir import Op
from mcu_cortex_m.kernels.assembly import VECTOR, Assembly
from mcu_cortex_m.kernels.helium.vectors import Pointer, fast_loop, lane_loop
from mcu_cortex_m.kernels.scheduling import schedule_block
from mcu_cortex_m.timing import CORES

# The M85 has no model of its own, and its vector pipes are like the M55's.
CORE = CORES["cortex-m55"]
# Layers with less work than this, in products, get a quick search for their order.
_SMALL_WORK = 40_000
_COPIES, _LONG_LOOP = 4, 16
_ACCESS = re.compile(r"\s*v(?:ldr|str)([bhw])\S+ q\d, \[(\w+), #(-?\d+)\]")


class Temporaries:
    """Call it for a new vector. Writing all of one again makes a new value, too."""

    def __init__(self) -> None:
        self._numbers = count(16)

    def __call__(self) -> str:
        return f"q{next(self._numbers)}"

    def renamed(self, lines: Sequence[str], names: Sequence[str]) -> list[str]:
        """The lines with a new temporary for each of `names`."""
        new = {name: self() for name in names}
        return [re.sub(r"\bq\d+\b", lambda old: new.get(old[0], old[0]), x) for x in lines]


def effort_for(op: Op) -> int:
    """How hard to search. An output takes about as long as 32 products."""
    return 1 if op.macs + 32 * op.output.size < _SMALL_WORK else 6


def interleaved(*runs: Sequence[str]) -> list[str]:
    """Independent runs of lines, spread evenly among each other: a good start for the search."""
    # A `vpst` shares the place of the instruction that it predicates.
    placed = [
        ((index + ("vpst" in line) + 0.5) / len(run), line)
        for run in runs
        for index, line in enumerate(run)
    ]
    return [line for _, line in sorted(placed, key=lambda pair: pair[0])]


@contextmanager
def scheduled(
    asm: Assembly, pointers: Sequence[Pointer], effort: int, *, looping: bool = False
) -> Iterator[Temporaries]:
    """The temporaries share the vector registers that are free when the block ends.

    No load through `pointers` may read what the block has stored, as it may run before the store.
    """
    for pointer in pointers:
        pointer.defer()
    with asm.aside() as lines:
        yield Temporaries()
    registers = tuple(pointer.register for pointer in pointers)
    pool = tuple(asm.free(VECTOR))
    lines = schedule_block(
        lines, CORE, effort=effort, read_only=registers, pool=pool, looping=looping
    )
    for pointer in pointers:
        lines = _with_write_backs(lines, pointer, *pointer.resume())
    asm.lines += lines


def vector_loop(
    count: int,
    lanes: int,
    walk: Sequence[tuple[Pointer, int]],
    body: Callable[[], None],
    working: Sequence[str],
    *,
    compact: bool = False,
) -> None:
    """Runs `body` on `count` elements, `lanes` at a time. Each pointer then moves by its step.

    The body keeps nothing in its `working` registers. Long loops run it several times a round, so
    that one copy fills the stalls of another. As after `lane_loop`, offsets keep their meaning.
    """
    asm = walk[0][0].asm
    rounds = 0 if compact or count < _LONG_LOOP * lanes else count // (_COPIES * lanes)
    if rounds:
        pointers = [pointer for pointer, _ in walk]
        for pointer in pointers:
            pointer.advance(0)
        with fast_loop(asm, rounds), scheduled(asm, pointers, 8, looping=True) as new:
            for _ in range(_COPIES):
                with asm.aside() as lines:
                    body()
                asm.lines += new.renamed(lines, working)
                for pointer, step in walk:
                    pointer.advance(step)
        for pointer, step in walk:
            pointer.passed(rounds * _COPIES * step)
    done = rounds * _COPIES
    if count > done * lanes:
        with lane_loop(
            asm, count - done * lanes, lanes, [(p, done * step, step) for p, step in walk]
        ):
            body()


def _with_write_backs(lines: list[str], pointer: Pointer, at: int, end: int) -> list[str]:
    """Rewrites the accesses of a register that points at the offset `at`, and must end at `end`."""
    asm, register = pointer.asm, pointer.register
    accesses = [
        (index, match[1], int(match[3]))
        for index, match in enumerate(map(_ACCESS.fullmatch, lines))
        if match and match[2] == register
    ]
    additions = {}

    def reaches_all(place: int, some: Sequence[tuple[int, str, int]]) -> bool:
        return all(pointer.reaches(offset - place, form) for _, form, offset in some)

    for position, (index, form, offset) in enumerate(accesses):
        later = accesses[position + 1 :]
        if not pointer.reaches(offset - at, form):
            # The addition must not come between `vpst` and what that predicates.
            additions[index - ("vpst" in lines[index - 1])], at = offset - at, offset
        if offset == at:
            # It may move on afterwards: to the end if it can, or else to a later access.
            wishes = [end] * reaches_all(end, later) + [each[2] for each in later[:1]]
            goal = next((wish for wish in wishes if pointer.reaches(wish - at, form)), at)
            address, at = f"[{register}]" + f", #{goal - at}" * (goal != at), goal
        else:
            comes_back = at == end or any(each[2] == at for each in later)
            stays = comes_back and reaches_all(at, later)
            address = f"[{register}, #{offset - at}]" + "!" * (not stays)
            at = at if stays else offset
        lines[index] = lines[index].partition("[")[0] + address
    with asm.aside() as result:
        for index, line in enumerate(lines):
            asm.add(register, register, additions.get(index, 0))
            result.append(line)
        asm.add(register, register, end - at)
    return result
