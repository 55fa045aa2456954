"""What the Thumb-2 depthwise kernels share, and the compact one.

Compact code loops over the window's rows, and takes the zero point off the inputs so that it can
skip padding.
"""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from mcu_core.base.arrays import Array
from mcu_cortex_m.kernels.assembly import CORE, Assembly
from mcu_cortex_m.kernels.thumb.depthwise_loops import DepthwiseLoops
from mcu_cortex_m.kernels.thumb.emit import (
    as_words,
    compare,
    load_of,
    store_of,
    temporaries,
)
from mcu_cortex_m.kernels.thumb.wide import for_layer

WEIGHT_REGISTERS = 3


class Sums:
    """The outputs' accumulators. The `holder` has the start of all that are not `started`."""

    def __init__(
        self, asm: Assembly, registers: Sequence[str], holder: int, started: Sequence[int] = ()
    ) -> None:
        self.asm, self.registers, self.holder = asm, registers, registers[holder]
        self._waiting = [x for i, x in enumerate(registers) if i != holder and i not in started]

    def add_product(self, instruction: str, output: int, value: str, weight: str) -> None:
        total = before = self.registers[output]
        if total in self._waiting:
            self._waiting.remove(total)
            before = self.holder
        elif total == self.holder:
            self.spread()
        self.asm(f"{instruction} {total}, {value}, {weight}, {before}")

    def spread(self) -> None:
        self.asm(*(f"mov {total}, {self.holder}" for total in self._waiting))
        self._waiting = []


class ThumbDepthwise(DepthwiseLoops):
    """Subclasses accumulate a window."""

    centred = False

    def _stream(self) -> Array:
        """[channel, word]: the start of the sum, the weights, and the requantization words."""
        self.requantizer = for_layer(self.op, self.style, centred=self.centred)
        start, words = self.requantizer.start, self.requantizer.words()
        return np.hstack([self._starts_and_weights(start), as_words(words)])

    def _channel(self, tile: range, rows: Sequence[int]) -> None:
        asm, requantizer = self.asm, self.requantizer
        store, item = store_of(self.op.output), self.op.output.itemsize
        with asm.registers(*[""] * len(tile), pool=CORE[-len(tile) :]) as registers:
            self._window(tile, rows, registers)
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

    def _spares_a_register(self, tile: range) -> bool:
        return len(tile) < 6

    def _load_input(self, register: str, row: int, column: int) -> None:
        self.asm(f"{load_of(self.op.input)} {register}, {self.input.at(self._offset(row, column))}")

    @abstractmethod
    def _starts_and_weights(self, start: Array) -> Array: ...

    @abstractmethod
    def _window(self, tile: range, rows: Sequence[int], registers: Sequence[str]) -> None: ...


class Rolled(ThumbDepthwise):
    """One copy of the code for a row of outputs, which a table of borders steers."""

    most_outputs = 5
    centred = True

    def _starts_and_weights(self, start: Array) -> Array:
        return np.hstack([as_words(start[:, None]), as_words(self.weights, "i1")])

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

    def _window(self, tile: range, rows: Sequence[int], registers: Sequence[str]) -> None:
        sums = Sums(self.asm, registers, len(tile) - 1)
        asm, geometry, width = self.asm, self.geometry, self.geometry.columns.size
        row_step = geometry.rows.dilation * geometry.row_bytes
        top, done = asm.label(), asm.label()
        pointers = {self.input: row_step, self.constants: width}
        asm(f"ldr {sums.registers[-1]}, {self.constants.at()}")
        sums.spread()
        saved = [asm.slot(cursor.register) for cursor in pointers]
        with temporaries(asm, 2 + WEIGHT_REGISTERS) as (count, value, *weights):
            if geometry.rows.before:
                asm(f"ldr {count}, {self.first_row}")
                for cursor, step in pointers.items():
                    asm.constant(value, step)
                    asm(f"mla {cursor.register}, {count}, {value}, {cursor.register}")
            asm(f"ldr {count}, {self.row_count}")
            if not all(run.taps for run in geometry.rows.runs()):
                asm(f"cmp {count}, #0", f"beq {done}")
            asm.place(top)
            for left in range(0, width, WEIGHT_REGISTERS):
                taps = range(left, min(left + WEIGHT_REGISTERS, width))
                for weight, tap in zip(weights, taps, strict=False):
                    asm(f"ldrsb {weight}, {self.constants.at(4 + tap)}")
                for column, pairs in self._uses(tile, taps):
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
