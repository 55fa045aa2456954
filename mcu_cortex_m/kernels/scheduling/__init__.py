"""Reorders assembly so that a core's timing model finds fewer stalls in it.

`schedule` takes any lines, such as a whole function's, and keeps their registers. `schedule_block`
takes straight-line code, and can also choose registers for it.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from mcu_cortex_m.kernels.scheduling.dependencies import Block, is_barrier
from mcu_cortex_m.kernels.scheduling.search import best_order
from mcu_cortex_m.timing import CoreTiming

__all__ = ["schedule", "schedule_block"]


def schedule(
    lines: Sequence[str],
    core: CoreTiming,
    *,
    effort: int = 1,
    read_only: tuple[str, ...] = (),
) -> list[str]:
    """Nothing moves across a label, a branch, a directive or an instruction that is not known.

    A store keeps its place among the other accesses to memory, except that stack slots are told
    apart, and that a load through one of the registers `read_only` may pass earlier stores. Time
    grows with `effort`, which is how many partial orders the search keeps.
    """
    result: list[str] = []
    for block, barrier in _split(lines):
        result += schedule_block(block, core, effort=effort, read_only=read_only) + barrier
    return result


def schedule_block(
    lines: Sequence[str],
    core: CoreTiming,
    *,
    effort: int = 1,
    read_only: tuple[str, ...] = (),
    pool: tuple[str, ...] = (),
    looping: bool = False,
) -> list[str]:
    """As `schedule`, for code with no barrier. `looping` says that it is the body of a loop.

    Registers numbered from 16, such as q20, are temporaries, and each is replaced by one of `pool`.
    In the order given, the pool must be enough for those that are in use at once.
    """
    comments = [line for line in lines if _is_comment(line)]
    code = tuple(line.strip() for line in lines if not _is_comment(line))
    # Offsets from the read-only registers affect no order, so similar layers share one search.
    offset = re.compile(rf"(\[(?:{'|'.join(read_only)})), #-?\d+\]") if pool and read_only else None
    general = tuple(offset.sub(r"\1]", line) for line in code) if offset else code
    block, order = _best_order(general, core, effort, read_only, pool, looping)
    return comments + [f"    {line}" for line in block.text(order, code)]


@lru_cache(maxsize=1024)
def _best_order(
    code: tuple[str, ...],
    core: CoreTiming,
    effort: int,
    read_only: tuple[str, ...],
    pool: tuple[str, ...],
    looping: bool,
) -> tuple[Block, Sequence[int]]:
    block = Block(code, read_only, pool)
    return block, best_order(block, core, effort, looping)


def _is_comment(line: str) -> bool:
    text = line.strip()
    return not text or (text.startswith("/*") and text.endswith("*/"))


def _split(lines: Sequence[str]) -> Iterator[tuple[list[str], list[str]]]:
    """Runs of lines that may be reordered, each with the lines after it that must stay."""
    block: list[str] = []
    for line in lines:
        if _is_comment(line) or not is_barrier(line):
            block.append(line)
            continue
        # An `it` block that ends in a branch stays with that branch.
        starts = [i for i, each in enumerate(block) if re.match(r"\s*(it|vps?t)[te]*\b", each)]
        cut = starts[-1] if starts and len(block) - starts[-1] <= 4 else len(block)
        yield block[:cut], [*block[cut:], line]
        block = []
    yield block, []
