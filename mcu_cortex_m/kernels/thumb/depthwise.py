"""Depthwise convolution on Thumb-2. Fast code has a copy for each kind of border."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import DepthwiseConv2d
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.thumb.depthwise_rolled import (
    WEIGHT_REGISTERS,
    Rolled,
    Sums,
    ThumbDepthwise,
)
from mcu_cortex_m.kernels.thumb.emit import (
    Style,
    as_words,
    temporaries,
)
from mcu_cortex_m.kernels.thumb.wide import for_layer

# In lines of assembly. Longer code gives way to compact code, and that to portable C.
_MAX_FAST_LINES = 3000
_MAX_COMPACT_LINES = 8000


def depthwise(op: DepthwiseConv2d, style: Style) -> Kernel | None:
    if style.wide and for_layer(op, style).long:
        return None
    writer: ThumbDepthwise | None = None if style.compact else _Unrolled(op, style)
    if writer is None or writer.estimated_lines() > _MAX_FAST_LINES:
        writer = Rolled(op, style)
        if writer.estimated_lines() > _MAX_COMPACT_LINES:
            return None
    return writer.kernel()


@dataclass(frozen=True)
class _Chunk:
    """Weights that are in registers together, `offset` bytes into their channel's constants.

    Each item of `words` lists the (row, column) of the weights in one register.
    """

    rows: range
    columns: range
    offset: int
    words: tuple[tuple[tuple[int, int], ...], ...]

    def product(self, taps: Sequence[tuple[int, int]]) -> tuple[str, int] | None:
        """The DSP instruction and the word that multiply by one or two weights, if any does."""
        for index, word in enumerate(self.words):
            if len(taps) == 2 and word == tuple(taps):
                return "smlad", index
            if len(taps) == 1 and taps[0] in word:
                return "smlab" + "bt"[word.index(taps[0])], index
        return None


class _Unrolled(ThumbDepthwise):
    """With the DSP extension, weights are halfwords, and two rows go through one `smlad`.

    So do two columns of a row of three that is left over. Where one tile spans the image, the
    outputs at its sides have their own starts, which include their padding.
    """

    def __init__(self, op: DepthwiseConv2d, style: Style) -> None:
        super().__init__(op, style)
        columns = self.geometry.columns
        edges = [x for x in range(self.width) if len(columns.taps(x)) < columns.size]
        whole = self.width == columns.outputs > len(edges) and edges in ([0], [0, self.width - 1])
        self.edges = edges if whole and style.dsp and op.input.zero_point else []
        self.holder = self.width - 1 - (self.width - 1 in self.edges)
        self.chunks: list[_Chunk] = []
        # With DSP, the starts follow the first chunk, so that one `ldm` takes both.
        offset, self.starts_at = 4 * (not style.dsp), 0
        for rows, taps, words in self._layout():
            self.chunks.append(_Chunk(rows, taps, offset, words))
            offset += len(words) * (4 if style.dsp else 1)
            if style.dsp and len(self.chunks) == 1:
                self.starts_at, offset = offset, offset + 4 * (1 + len(self.edges))

    def _layout(self) -> Iterator[tuple[range, range, tuple[tuple[tuple[int, int], ...], ...]]]:
        (_, height, width), columns = self.weights.shape, self.geometry.columns
        together = 2 if self.style.dsp else 1
        for top in range(0, height, together):
            rows = range(top, min(top + together, height))
            per_word = together // len(rows)
            for left in range(0, width, per_word * WEIGHT_REGISTERS):
                taps = range(left, min(left + per_word * WEIGHT_REGISTERS, width))
                overlap = (
                    per_word == 2 and len(taps) == 3 and columns.stride == columns.dilation == 1
                )
                firsts = taps[:2] if overlap else taps[::per_word]
                spans = (range(first, min(first + per_word, taps.stop)) for first in firsts)
                yield rows, taps, tuple(tuple(product(rows, span)) for span in spans)

    def estimated_lines(self) -> int:
        rows = self.geometry.rows
        return super().estimated_lines() * rows.size * len(rows.runs())

    def _starts_and_weights(self, start: Array) -> Array:
        if not self.style.dsp:
            return np.hstack([as_words(start[:, None]), as_words(self.weights, "i1")])
        words = [word for chunk in self.chunks for word in chunk.words]
        parts = [as_words(self.weights[:, *zip(*word, strict=True)], "<i2") for word in words]
        starts = []
        for output in sorted([*self.edges, self.holder]):
            inside = self.weights[:, :, list(self.geometry.columns.taps(output))]
            padded = self.weights.sum(axis=(1, 2)) - inside.sum(axis=(1, 2))
            starts.append(start + self.op.input.zero_point * padded * (output in self.edges))
        parts.insert(self.starts_at // 4, as_words(np.column_stack(starts)))
        return np.hstack(parts)

    def _rows(self) -> None:
        for run in self.geometry.rows.runs():
            with self.asm.repeat(run.count, "", spill=True):
                self._row(run.taps)

    def _window(self, tile: range, rows: Sequence[int], registers: Sequence[str]) -> None:
        asm, whole = self.asm, len(rows) == self.geometry.rows.size
        # The starts of the sides do not suit windows that have rows of padding too.
        self.own_starts = self.edges if whole else []
        holder = self.holder if self.own_starts else len(tile) - 1
        sums = Sums(asm, registers, holder, self.own_starts)
        with temporaries(asm, WEIGHT_REGISTERS) as weights, temporaries(asm, 2) as values:
            loaded = None
            if whole and self.style.dsp:
                loaded = self.chunks[0]
                starts = [registers[x] for x in sorted([*self.edges, holder])]
                self.constants.load_words([*weights[: len(loaded.words)], *starts])
            else:
                self.constants.load_words(
                    [registers[holder]], self.starts_at + 4 * bool(self.edges)
                )
            # Rows of padding add the same to every output, so they go into the shared start.
            for chunk in reversed(self.chunks if self.op.input.zero_point else []):
                if blank := [row for row in chunk.rows if row not in rows]:
                    self._load_weights(loaded := chunk, weights)
                    self._load_padding(values[0], blank)
                    for tap in chunk.columns:
                        instruction, word = self._product(chunk, blank, tap)
                        start = registers[holder]
                        asm(f"{instruction} {start}, {values[0]}, {weights[word]}, {start}")
            for chunk in self.chunks:
                if inside := [row for row in chunk.rows if row in rows]:
                    if chunk != loaded:
                        self._load_weights(loaded := chunk, weights)
                    self._slide(tile, chunk, inside, weights, values, sums)
        sums.spread()

    def _slide(
        self,
        tile: range,
        chunk: _Chunk,
        rows: Sequence[int],
        weights: Sequence[str],
        values: Sequence[str],
        sums: Sums,
    ) -> None:
        """Loads come in twos, because a load right after another saves a cycle."""
        uses, at_once = self._uses(tile, chunk.columns), 2 // len(rows)
        if self.own_starts or not self.op.input.zero_point:
            uses = [use for use in uses if self._inside(tile, use[0])]
        for first in range(0, len(uses), at_once):
            batch = uses[first : first + at_once]
            for value, (column, _) in zip(values, batch, strict=False):
                if not self._inside(tile, column):
                    self._load_padding(value, rows)
                    continue
                self._load_input(value, rows[0], column)
                if len(rows) == 2:
                    self._load_input(values[1], rows[1], column)
                    self.asm(f"pkhbt {value}, {value}, {values[1]}, lsl #16")
            taps = [{x: chunk.columns[index] for x, index in pairs} for _, pairs in batch]
            paired = self._paired(chunk, rows[0], taps)
            if paired:
                self.asm(f"pkhbt {values[0]}, {values[0]}, {values[1]}, lsl #16")
            for value, by_output in zip(values, taps, strict=False):
                for output, tap in by_output.items():
                    if output not in paired or value == values[0]:
                        instruction, word = paired.get(output) or self._product(chunk, rows, tap)
                        sums.add_product(instruction, output, value, weights[word])

    def _paired(
        self, chunk: _Chunk, row: int, taps: Sequence[dict[int, int]]
    ) -> dict[int, tuple[str, int]]:
        """The outputs for which one `smlad` takes both of two columns, if that saves anything."""
        if len(taps) < 2 or not self.style.dsp:
            return {}
        both = (output for output in taps[0] if output in taps[1])
        found = {x: chunk.product([(row, taps[0][x]), (row, taps[1][x])]) for x in both}
        paired = {output: way for output, way in found.items() if way}
        return paired if len(paired) >= (1 if self.style.dual_issue else 2) else {}

    def _load_padding(self, register: str, rows: Sequence[int]) -> None:
        zero_point = self.op.input.zero_point
        self.asm.constant(
            register, zero_point if len(rows) == 1 else (zero_point & 0xFFFF) * 0x10001
        )

    def _load_weights(self, chunk: _Chunk, weights: Sequence[str]) -> None:
        if self.style.dsp:
            self.constants.load_words(weights[: len(chunk.words)], chunk.offset)
            return
        for index in range(len(chunk.words)):
            self.asm(f"ldrsb {weights[index]}, {self.constants.at(chunk.offset + index)}")

    def _product(self, chunk: _Chunk, rows: Sequence[int], tap: int) -> tuple[str, int]:
        """The instruction and the word that multiply values of `rows` by a column's weights."""
        found = chunk.product([(row, tap) for row in rows]) if self.style.dsp else None
        return found or ("mla", tap - chunk.columns.start)
