"""A chain of layers that runs band by band, so that only a few rows of its inner tensors exist.

Each inner tensor has a line buffer. Rows that are still needed slide to its start before new ones
are added, so nothing is computed twice.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from mcu_core.codegen.plan.moves import INSTRUCTIONS_PER_BYTE
from mcu_core.codegen.plan.rows import RowDependence
from mcu_core.codegen.plan.schedule import TENSOR_ALIGNMENT, Block, BlockPart, Call, Copy, Step
from mcu_core.codegen.plan.steps import scratch_block
from mcu_core.codegen.selection import Choice
from mcu_core.ir import Op

_INSTRUCTIONS_PER_CALL = 100


@dataclass(frozen=True)
class Member:
    """A layer of a chain, as it would run whole."""

    call: Call
    rows: RowDependence


@dataclass(frozen=True)
class _Piece:
    """One member's rows from `first` to before `end`. Its line buffer then starts at row `base`."""

    member: int
    first: int
    end: int
    base: int


@dataclass
class _Windows:
    """Where rows are as a chain runs. Each inner block has a line buffer, from some row on."""

    lines: dict[Block, Block]
    bases: dict[Block, int]

    def rows(self, view: BlockPart, first: int, end: int, row_bytes: int) -> BlockPart:
        nbytes = (end - first) * row_bytes
        if view.block not in self.lines:
            return view.part(first * row_bytes, nbytes)
        return BlockPart(
            self.lines[view.block], (first - self.bases[view.block]) * row_bytes, nbytes
        )

    def slide(self, view: BlockPart, base: int, end: int, row_bytes: int) -> tuple[Copy, ...]:
        """Drops the rows before `base`, and keeps those from there to before `end`."""
        if view.block not in self.lines:
            return ()
        kept = self.rows(view, base, end, row_bytes)
        self.bases[view.block] = base
        return (Copy(kept, replace(kept, offset=0)),) if kept.nbytes and kept.offset else ()


# Gives the operator that runs a member's rows, and its kernels.
Cutter = Callable[[Member, int, int], tuple[Op, Choice]]


@dataclass(frozen=True, eq=False)
class Chain:
    """The last member makes `band` rows at a time, and the others what it needs for them."""

    members: Sequence[Member]
    band: int

    @cached_property
    def _makers(self) -> dict[Block, int]:
        return {m.call.outputs[0].block: index for index, m in enumerate(self.members[:-1])}

    def _pieces(self) -> Iterator[_Piece]:
        members, last = self.members, self.members[-1].rows.count
        readers: list[list[tuple[int, int]]] = [[] for _ in members]
        for index, member in enumerate(members):
            for operand, view in enumerate(member.call.inputs):
                if view.block in self._makers:
                    readers[self._makers[view.block]].append((index, operand))
        done = [0] * len(members)

        def spans(index: int, ends: Sequence[int]) -> list[tuple[int, int]]:
            return [
                members[reader].rows.reaches[operand].span(done[reader], ends[reader])
                for reader, operand in readers[index]
                if ends[reader] > done[reader]
            ]

        counts = [member.rows.count for member in members]
        while done[-1] < last:
            # The last band finishes every tensor, even rows that nothing reads.
            ends = list(counts)
            if done[-1] + self.band < last:
                ends[-1] = done[-1] + self.band
                for index in reversed(range(len(members) - 1)):
                    ends[index] = max([done[index], *(stop for _, stop in spans(index, ends))])
            for index, end in enumerate(ends):
                if end > done[index]:
                    base = min([done[index], *(start for start, _ in spans(index, counts))])
                    yield _Piece(index, done[index], end, base)
                    done[index] = end

    @property
    def is_possible(self) -> bool:
        return all(self.members[x.member].rows.fits(x.first, x.end) for x in self._pieces())

    def step(self, cut: Cutter) -> Step:
        pieces = list(self._pieces())
        lines, name = self._line_buffers(pieces), self.members[-1].call.name
        bands = [cut(self.members[piece.member], piece.first, piece.end) for piece in pieces]
        scratch = scratch_block(name, max(choice.scratch_bytes for _, choice in bands))
        window = _Windows(lines, dict.fromkeys(lines, 0))
        calls = [
            self._call(piece, band, scratch, window)
            for piece, band in zip(pieces, bands, strict=True)
        ]
        outer = (view for m in self.members for view in m.call.inputs if view.block not in lines)
        reads, writes = tuple(dict.fromkeys(outer)), self.members[-1].call.outputs
        leads = {index: _lead(calls, view, writes[0]) for index, view in enumerate(reads)}
        calls, stages = _with_aligned_operands(calls, name)
        copied = sum(copy.source.nbytes for call in calls for copy in (*call.before, *call.after))
        overhead = round(copied * INSTRUCTIONS_PER_BYTE)
        overhead += (len(calls) - len(self.members)) * _INSTRUCTIONS_PER_CALL
        temporaries = (*lines.values(), *stages, *([scratch] if scratch else []))
        return Step(tuple(calls), reads, writes, temporaries, leads, overhead=overhead)

    def _call(
        self, piece: _Piece, band: tuple[Op, Choice], scratch: Block | None, window: _Windows
    ) -> Call:
        whole, rows = self.members[piece.member].call, self.members[piece.member].rows
        inputs = tuple(
            window.rows(view, *reach.span(piece.first, piece.end), rows.input_row_bytes(index))
            for index, (view, reach) in enumerate(zip(whole.inputs, rows.reaches, strict=True))
        )
        result = whole.outputs[0]
        slide = window.slide(result, piece.base, piece.first, rows.row_bytes)
        return Call(
            name=f"{whole.name}[{piece.first}:{piece.end}]",
            operator=whole.operator,
            op=band[0],
            choice=band[1],
            inputs=inputs,
            outputs=(window.rows(result, piece.first, piece.end, rows.row_bytes),),
            scratch=scratch,
            before=slide,
            results=whole.results,
            start=piece.first * rows.row_bytes,
        )

    def _line_buffers(self, pieces: Sequence[_Piece]) -> dict[Block, Block]:
        held = [0] * len(self.members)
        for piece in pieces:
            held[piece.member] = max(held[piece.member], piece.end - piece.base)
        return {
            block: Block(f"{block.name} (rows)", held[index] * self.members[index].rows.row_bytes)
            for block, index in self._makers.items()
        }


def _lead(calls: Sequence[Call], source: BlockPart, result: BlockPart) -> int:
    """How far below `source` the chain's result must start, to spare what is still to be read."""
    lead, needed = 0, None
    for call in reversed(calls):
        assert call.choice is not None
        output, reads = call.outputs[0], {}
        for index, view in enumerate(call.inputs):
            if view.block is source.block and 0 <= view.offset - source.offset < source.nbytes:
                reads[index] = view.offset - source.offset
        if output.block is result.block:
            start, overlap = output.offset - result.offset, call.choice.overlap
            if needed is not None:
                lead = max(lead, start + output.nbytes - needed)
            for index, first in reads.items():
                lead = max(
                    lead, start + min(overlap.get(index, output.nbytes), output.nbytes) - first
                )
        needed = min([*reads.values(), *([] if needed is None else [needed])], default=None)
    return lead


def _with_aligned_operands(calls: Sequence[Call], name: str) -> tuple[list[Call], list[Block]]:
    """Bands that start at an odd address pass through a buffer, one for each operand."""
    sizes: dict[int, int] = {}
    for call in calls:
        for index, view in enumerate((*call.outputs, *call.inputs)):
            if view.offset % TENSOR_ALIGNMENT:
                sizes[index] = max(sizes.get(index, 0), view.nbytes)
    if not sizes:
        return list(calls), []
    stages = {index: Block(f"{name} (operand {index})", size) for index, size in sizes.items()}
    staged = []
    for call in calls:
        views = (*call.outputs, *call.inputs)
        moved = [
            BlockPart(stages[index], 0, view.nbytes) if view.offset % TENSOR_ALIGNMENT else view
            for index, view in enumerate(views)
        ]
        loads = [Copy(old, new) for old, new in zip(views, moved, strict=True) if old != new]
        stores = []
        if moved[0] != views[0]:
            stores.append(Copy(moved[0], loads.pop(0).source))
        staged.append(
            replace(
                call,
                inputs=tuple(moved[1:]),
                outputs=(moved[0],),
                before=(*call.before, *loads),
                after=tuple(stores),
            )
        )
    return staged, list(stages.values())
