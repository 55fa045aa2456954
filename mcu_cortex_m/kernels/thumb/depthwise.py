"""Depthwise convolution on Thumb-2.

Fast code has a copy for each kind of border. Compact code loops over the window's rows instead,
and takes the zero point off the inputs so that it can skip padding.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import DepthwiseConv2d
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.assembly import CORE, Assembly
from mcu_cortex_m.kernels.thumb.depthwise_loops import DepthwiseLoops
from mcu_cortex_m.kernels.thumb.emit import (
    Style,
    as_words,
    compare,
    item_bytes,
    load_of,
    store_of,
    temporaries,
)
from mcu_cortex_m.kernels.thumb.wide import for_layer

_WEIGHT_REGISTERS = 3
# In lines of assembly. Longer code gives way to compact code, and that to portable C.
_MAX_FAST_LINES = 3000
_MAX_COMPACT_LINES = 8000


def depthwise(op: DepthwiseConv2d, style: Style) -> Kernel | None:
    if style.wide and for_layer(op, style).long:
        return None
    writer: _Depthwise | None = None if style.compact else _Unrolled(op, style)
    if writer is None or writer.estimated_lines() > _MAX_FAST_LINES:
        writer = _Rolled(op, style)
        if writer.estimated_lines() > _MAX_COMPACT_LINES:
            return None
    return writer.kernel()


@dataclass(frozen=True)
class _Chunk:
    """Weights that are in registers together, `offset` bytes into their channel's constants.

    With two rows, each register holds a column. With one, each holds `per_register` columns.
    """

    rows: range
    columns: range
    offset: int
    per_register: int = 1

    @property
    def registers(self) -> int:
        return -(-len(self.columns) // self.per_register)


class _Sums:
    """The outputs' accumulators. The last starts out with the initial value of all."""

    def __init__(self, asm: Assembly, registers: Sequence[str]) -> None:
        self.asm, self.registers = asm, registers
        self._waiting = list(registers[:-1])

    def add_product(self, instruction: str, output: int, value: str, weight: str) -> None:
        total = before = self.registers[output]
        if total in self._waiting:
            self._waiting.remove(total)
            before = self.registers[-1]
        elif total == self.registers[-1]:
            self.spread()
        self.asm(f"{instruction} {total}, {value}, {weight}, {before}")

    def spread(self) -> None:
        self.asm(*(f"mov {total}, {self.registers[-1]}" for total in self._waiting))
        self._waiting = []


class _Depthwise(DepthwiseLoops):
    """Subclasses accumulate a window."""

    centred = False

    def _stream(self) -> Array:
        """[channel, word]: the start of the sum, the weights, and the requantization words."""
        self.requantizer = for_layer(self.op, self.style, centred=self.centred)
        start, words = self.requantizer.start[:, None], self.requantizer.words()
        return np.hstack([as_words(start), self._packed_weights(), as_words(words)])

    def _channel(self, tile: range, rows: Sequence[int]) -> None:
        asm, requantizer = self.asm, self.requantizer
        store, item = store_of(self.op.output), item_bytes(self.op.output)
        with asm.registers(*[""] * len(tile), pool=CORE[-len(tile) :]) as registers:
            sums = _Sums(asm, registers)
            self._window(tile, rows, sums)
            sums.spread()
            self.input.settle()
            with temporaries(asm, requantizer.word_count + 1) as (*words, spare):
                self.constants.load_words(words, self.channel_bytes - 4 * len(words))
                for index, value in reversed(list(enumerate(registers))):
                    requantizer.emit(asm, value, words, spare)
                    if index:
                        asm(f"{store} {value}, {self.output.at(index * self.geometry.filters)}")
                self.output.settle()
                asm(f"{store} {registers[0]}, [{self.output.register}], #{item}")
        self.constants.move(self.channel_bytes)
        self.constants.settle()

    def _load_input(self, register: str, row: int, column: int) -> None:
        self.asm(f"{load_of(self.op.input)} {register}, {self.input.at(self._offset(row, column))}")

    @abstractmethod
    def _packed_weights(self) -> Array: ...

    @abstractmethod
    def _window(self, tile: range, rows: Sequence[int], sums: _Sums) -> None: ...


class _Unrolled(_Depthwise):
    """With the DSP extension, weights are halfwords, and two rows go through one `smlad`."""

    def __init__(self, op: DepthwiseConv2d, style: Style) -> None:
        super().__init__(op, style)
        _, height, width = self.weights.shape
        self.chunks: list[_Chunk] = []
        offset, together = 4, 2 if style.dsp else 1
        for top in range(0, height, together):
            rows = range(top, min(top + together, height))
            per_register = together // len(rows)
            for left in range(0, width, per_register * _WEIGHT_REGISTERS):
                columns = range(left, min(left + per_register * _WEIGHT_REGISTERS, width))
                self.chunks.append(_Chunk(rows, columns, offset, per_register))
                offset += self.chunks[-1].registers * (4 if style.dsp else 1)

    def estimated_lines(self) -> int:
        rows = self.geometry.rows
        return super().estimated_lines() * rows.size * len(rows.runs())

    def _packed_weights(self) -> Array:
        if not self.style.dsp:
            return as_words(self.weights, "i1")
        blocks = [self.weights[:, c.rows][:, :, c.columns].transpose(0, 2, 1) for c in self.chunks]
        return np.hstack([as_words(block, "<i2") for block in blocks])

    def _rows(self) -> None:
        for run in self.geometry.rows.runs():
            with self.asm.repeat(run.count, "", spill=True):
                self._row(run.taps)

    def _window(self, tile: range, rows: Sequence[int], sums: _Sums) -> None:
        zero_point, start = self.op.input.zero_point, sums.registers[-1]
        self.constants.load_words([start])
        with (
            temporaries(self.asm, _WEIGHT_REGISTERS) as weights,
            temporaries(self.asm, 2) as values,
        ):
            # Rows of padding add the same to every output, so they go into the shared start.
            loaded = None
            for chunk in reversed(self.chunks):
                if zero_point and (blank := [row for row in chunk.rows if row not in rows]):
                    self._load_weights(loaded := chunk, weights)
                    self._load_padding(values[0], blank)
                    for index in range(len(chunk.columns)):
                        instruction, weight = self._product(chunk, blank, index, weights)
                        self.asm(f"{instruction} {start}, {values[0]}, {weight}, {start}")
            for chunk in self.chunks:
                if inside := [row for row in chunk.rows if row in rows]:
                    if chunk != loaded:
                        self._load_weights(loaded := chunk, weights)
                    self._slide(tile, chunk, inside, weights, values, sums)

    def _slide(
        self,
        tile: range,
        chunk: _Chunk,
        rows: Sequence[int],
        weights: Sequence[str],
        values: Sequence[str],
        sums: _Sums,
    ) -> None:
        """Loads come in twos, because a load right after another saves a cycle."""
        uses, at_once = self._uses(tile, chunk.columns), 2 // len(rows)
        for first in range(0, len(uses), at_once):
            batch = list(zip(values, uses[first : first + at_once], strict=False))
            for value, (column, _) in batch:
                if not self._inside(tile, column):
                    self._load_padding(value, rows)
                    continue
                self._load_input(value, rows[0], column)
                if len(rows) == 2:
                    self._load_input(values[1], rows[1], column)
                    self.asm(f"pkhbt {value}, {value}, {values[1]}, lsl #16")
            for value, (_, pairs) in batch:
                for output, index in pairs:
                    instruction, weight = self._product(chunk, rows, index, weights)
                    sums.add_product(instruction, output, value, weight)

    def _load_padding(self, register: str, rows: Sequence[int]) -> None:
        zero_point = self.op.input.zero_point
        self.asm.constant(
            register, zero_point if len(rows) == 1 else (zero_point & 0xFFFF) * 0x10001
        )

    def _load_weights(self, chunk: _Chunk, weights: Sequence[str]) -> None:
        if self.style.dsp:
            self.constants.load_words(weights[: chunk.registers], chunk.offset)
            return
        for index in range(chunk.registers):
            self.asm(f"ldrsb {weights[index]}, {self.constants.at(chunk.offset + index)}")

    def _product(
        self, chunk: _Chunk, rows: Sequence[int], index: int, weights: Sequence[str]
    ) -> tuple[str, str]:
        """The instruction and register that multiply values of `rows` by a column's weights."""
        register, half = divmod(index, chunk.per_register)
        if not self.style.dsp:
            return "mla", weights[register]
        if len(rows) == 2:
            return "smlad", weights[register]
        return "smlab" + "bt"[half + chunk.rows.index(rows[0])], weights[register]


class _Rolled(_Depthwise):
    """One copy of the code for a row of outputs, which a table of borders steers."""

    most_outputs = 5
    centred = True

    def _packed_weights(self) -> Array:
        return as_words(self.weights, "i1")

    def _rows(self) -> None:
        asm, rows = self.asm, self.geometry.rows
        top, chosen = asm.label(), asm.label()
        with temporaries(asm, 3) as (y, first, count):
            asm.constant(y, 0)
            asm.place(top)
            position = asm.slot(y)
            for run in reversed(rows.runs()):
                asm.constant(first, run.taps[0] if run.taps else 0)
                asm.constant(count, len(run.taps))
                if run.first:
                    compare(asm, y, run.first)
                    asm(f"bhs {chosen}")
            asm.place(chosen)
            self.first_row, self.row_count = asm.slot(first), asm.slot(count)
        self._row(())
        with temporaries(asm, 1) as (y,):
            asm(f"ldr {y}, {position}", f"add {y}, {y}, #1")
            compare(asm, y, rows.outputs)
            asm(f"bne {top}")

    def _window(self, tile: range, rows: Sequence[int], sums: _Sums) -> None:
        asm, geometry, width = self.asm, self.geometry, self.geometry.columns.size
        row_step = geometry.rows.dilation * geometry.row_bytes
        top, done = asm.label(), asm.label()
        pointers = {self.input: row_step, self.constants: width}
        asm(f"ldr {sums.registers[-1]}, {self.constants.at()}")
        sums.spread()
        saved = [asm.slot(cursor.register) for cursor in pointers]
        with temporaries(asm, 2 + _WEIGHT_REGISTERS) as (count, value, *weights):
            if geometry.rows.before:
                asm(f"ldr {count}, {self.first_row}")
                for cursor, step in pointers.items():
                    asm.constant(value, step)
                    asm(f"mla {cursor.register}, {count}, {value}, {cursor.register}")
            asm(f"ldr {count}, {self.row_count}")
            if not all(run.taps for run in geometry.rows.runs()):
                asm(f"cmp {count}, #0", f"beq {done}")
            asm.place(top)
            for left in range(0, width, _WEIGHT_REGISTERS):
                chunk = _Chunk(
                    range(1), range(left, min(left + _WEIGHT_REGISTERS, width)), 4 + left
                )
                for index in range(chunk.registers):
                    asm(f"ldrsb {weights[index]}, {self.constants.at(chunk.offset + index)}")
                for column, pairs in self._uses(tile, chunk.columns):
                    if self._inside(tile, column):
                        self._load_input(value, 0, column)
                        asm.advance(value, -self.op.input.zero_point)
                        for output, index in pairs:
                            sums.add_product("mla", output, value, weights[index])
            for cursor, step in pointers.items():
                cursor.move(step)
                cursor.settle()
            asm(f"subs {count}, {count}, #1", f"bne {top}")
        asm.place(done)
        asm(*(f"ldr {c.register}, {slot}" for c, slot in zip(pointers, saved, strict=True)))
