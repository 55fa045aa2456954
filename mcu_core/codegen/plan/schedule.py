"""What the planner works on: blocks of memory, and the steps that use them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from mcu_core.base.arrays import Array
from mcu_core.codegen.selection import Choice
from mcu_core.ir import Op

TENSOR_ALIGNMENT = 4
SCRATCH_ALIGNMENT = 16
CACHE_LINE = 32


def align(value: int, alignment: int) -> int:
    return -(-value // alignment) * alignment


@dataclass(frozen=True, eq=False)
class Block:
    """Bytes that are placed as one. `data` is a constant's value, or a state's first."""

    name: str
    nbytes: int
    region: Literal["arena", "state", "constant"] = "arena"
    alignment: int = TENSOR_ALIGNMENT
    data: Array | None = field(default=None, repr=False)


@dataclass(frozen=True)
class BlockPart:
    block: Block
    offset: int
    nbytes: int

    @classmethod
    def of(cls, block: Block) -> "BlockPart":
        return cls(block, 0, block.nbytes)

    def part(self, start: int, nbytes: int) -> "BlockPart":
        return BlockPart(self.block, self.offset + start, nbytes)


@dataclass(frozen=True)
class Copy:
    """The two may overlap in any way."""

    source: BlockPart
    destination: BlockPart


@dataclass(frozen=True, eq=False)
class Call:
    """One layer of the C code: copies, a kernel, and more copies. Any of the three may be absent.

    Afterwards `outputs` hold the tensors named in `results`, from their byte `start` on.
    """

    name: str
    operator: str
    op: Op | None = None
    choice: Choice | None = None
    inputs: tuple[BlockPart, ...] = ()
    outputs: tuple[BlockPart, ...] = ()
    scratch: Block | None = None
    before: tuple[Copy, ...] = ()
    after: tuple[Copy, ...] = ()
    results: tuple[str, ...] = ()
    start: int = 0


@dataclass(frozen=True, eq=False)
class Step:
    """Calls that the planner treats as one.

    `leads` is as `Kernel.overlap`, from indices of `reads` to `writes[0]`. `overhead` estimates
    the instructions that are spent only to save memory. `pins` gives blocks that lie within
    `temporaries[0]` their offsets there.
    """

    calls: tuple[Call, ...]
    reads: tuple[BlockPart, ...]
    writes: tuple[BlockPart, ...]
    temporaries: tuple[Block, ...] = ()
    leads: Mapping[int, int] = field(default_factory=dict)
    is_move: bool = False
    overhead: int = 0
    pins: Mapping[Block, int] = field(default_factory=dict)

    @property
    def pinned_bytes(self) -> int:
        return sum(block.nbytes for block in self.pins)

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        """Those in the arena."""
        found = [*(view.block for view in (*self.reads, *self.writes)), *self.temporaries]
        return tuple(block for block in dict.fromkeys(found) if block.region == "arena")

    @cached_property
    def gaps(self) -> dict[Block, int]:
        """How far below each block that is read the written block must start, to overlap it."""
        if not self.leads or self.writes[0].block.region != "arena":
            return {}
        written, gaps = self.writes[0], dict[Block, int]()
        if any(view.block is written.block for view in self.writes[1:]):
            return {}
        for index, view in enumerate(self.reads):
            if view.block.region == "arena" and view.block is not written.block:
                lead = self.leads.get(index)
                gap = written.block.nbytes if lead is None else lead + written.offset - view.offset
                gaps[view.block] = max(gaps.get(view.block, 0), align(gap, TENSOR_ALIGNMENT))
        return {block: gap for block, gap in gaps.items() if gap < written.block.nbytes}

    def saving(self, gaps: Mapping[Block, int]) -> int:
        """The bytes that the best of these overlaps saves."""
        return max(
            (min(self.writes[0].block.nbytes - gap, block.nbytes) for block, gap in gaps.items()),
            default=0,
        )


@dataclass(frozen=True, eq=False)
class Schedule:
    steps: Sequence[Step]
    inputs: tuple[BlockPart, ...]
    outputs: tuple[BlockPart, ...]
    states: tuple[Block, ...]
    # For the calls in a branch, by their first result: conditions, and the truth each must have.
    guards: Mapping[str, tuple[tuple[BlockPart, bool], ...]] = field(default_factory=dict)

    @cached_property
    def lifetimes(self) -> dict[Block, tuple[int, int]]:
        """The first and last step of each block in the arena, in order of birth.

        Inputs are born at -1, and outputs live past the last step.
        """
        spans = {view.block: (-1, -1) for view in self.inputs}
        for time, step in enumerate(self.steps):
            for block in step.blocks:
                spans[block] = (spans.get(block, (time,))[0], time)
        for view in self.outputs:
            spans[view.block] = (spans[view.block][0], len(self.steps))
        return spans

    def overlaps(self, time: int) -> dict[Block, int]:
        """Those of a step's gaps whose block dies there, if the written one is born there."""
        step = self.steps[time]
        if not step.gaps or self.lifetimes[step.writes[0].block][0] != time:
            return {}
        return {block: gap for block, gap in step.gaps.items() if self.lifetimes[block][1] == time}

    @cached_property
    def live_bytes(self) -> list[int]:
        """At each step, if nothing overlapped."""
        changes = [0] * (len(self.steps) + 2)
        for block, (first, last) in self.lifetimes.items():
            changes[max(first, 0)] += block.nbytes
            changes[last + 1] -= block.nbytes
        totals, total = [], 0
        for change in changes[:-2]:
            total += change
            totals.append(total)
        return totals

    @cached_property
    def needs(self) -> list[int]:
        """The arena that each step would need if its blocks could lie anywhere."""
        return [
            live
            - step.pinned_bytes
            - (step.writes[0].nbytes if step.is_move else step.saving(self.overlaps(time)))
            for time, (step, live) in enumerate(zip(self.steps, self.live_bytes, strict=True))
        ]

    @cached_property
    def peak(self) -> int:
        ends = ({view.block for view in views} for views in (self.inputs, self.outputs))
        return max([*self.needs, *(sum(block.nbytes for block in end) for end in ends)])

    @property
    def overhead(self) -> int:
        return sum(step.overhead for step in self.steps)

    @property
    def calls(self) -> list[Call]:
        return [call for step in self.steps for call in step.calls]
