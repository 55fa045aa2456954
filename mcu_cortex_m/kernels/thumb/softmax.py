"""Softmax of int8 and of int16. Each row takes three passes: its maximum, its sum, its shares."""

from collections.abc import Iterator

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Op, Softmax
from mcu_core.ir.ops.wide_softmax import EXP_TABLE, RECIPROCAL_TABLE, WideSoftmax
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.assembly import Assembly
from mcu_cortex_m.kernels.thumb.emit import (
    Cursor,
    Style,
    item_bytes,
    load_of,
    loop,
    pointers_of,
    temporaries,
    unrolled,
)
from mcu_cortex_m.kernels.thumb.requantize import rescale, rescale_small


class Rows:
    """A function of `(input, output, table)` that works along the last axis."""

    def __init__(self, op: Op, table: Array, style: Style) -> None:
        self.op, self.style, self.constants = op, style, {"table": table}
        self.asm = Assembly(*pointers_of(op), f"const {table.dtype.name}_t *table")
        self.input, self.output = (Cursor(self.asm, x) for x in self.asm.arguments[:2])
        self.table, self.length = self.asm.arguments[2], op.input.shape[-1]
        self.steps = {self.input: item_bytes(op.input), self.output: item_bytes(op.output)}

    def each_row(self) -> Iterator[None]:
        with loop(self.asm, self.op.input.size // self.length, *self.steps, spill=True):
            yield
            for cursor, step in self.steps.items():
                cursor.move(step * self.length)

    def each_value(self, *cursors: Cursor, most: int = 8) -> Iterator[None]:
        """The cursors pass along the row, and come back to its start."""
        for _ in unrolled(self.asm, self.length, self.style.unroll(most), *cursors):
            yield
            for cursor in cursors:
                cursor.move(self.steps[cursor])
        for cursor in cursors:
            cursor.move(-self.length * self.steps[cursor])

    def maximum(self, top: str) -> None:
        """A word at a time. The last word overlaps the one before, rather than the next row."""
        asm, source, bits = self.asm, self.input, 8 * self.steps[self.input]
        size = self.length * bits // 8
        with temporaries(asm, 2) as (word, unused):

            def keep_greater() -> None:
                asm(f"ssub{bits} {unused}, {word}, {top}", f"sel {top}, {word}, {top}")

            if size < 4:
                asm(f"{load_of(self.op.input)} {top}, {source.at()}")
                for offset in range(1, self.length):
                    asm(f"ldrsb {word}, {source.at(offset)}")
                    keep_greater()
            else:
                asm(f"ldr {top}, {source.at(size - 4)}")
                for _ in unrolled(asm, (size - 1) // 4, self.style.unroll(8), source):
                    asm(f"ldr {word}, {source.at()}")
                    source.move(4)
                    keep_greater()
                source.move(-((size - 1) // 4) * 4)
                for shift in (16, 8)[: 16 // bits]:
                    asm(f"lsr {word}, {top}, #{shift}")
                    keep_greater()
        asm(f"sxt{'b' if bits == 8 else 'h'} {top}, {top}")

    def kernel(self, overlap: int = 0) -> Kernel:
        kind = self.op.kind
        function = self.style.finish(self.asm, kind, f"{kind} of rows of {self.length} values.")
        call = function.call("input0", "output0", "table")
        return self.style.kernel(kind, [function], call, self.constants, overlap={0: overlap})


def softmax(op: Softmax, style: Style) -> Kernel:
    """The table rises to the power of a row's maximum, so that a value is an index from there."""
    rows = Rows(op, op.exponentials()[::-1].astype(np.int32), style)
    asm = rows.asm
    for _ in rows.each_row():
        with temporaries(asm, 6) as (powers, total, shift, half, value, low):
            rows.maximum(value)
            asm(f"sub {powers}, {rows.table}, {value}, lsl #2", f"add {powers}, {powers}, #1020")
            asm(f"mov {total}, #0")
            for _ in rows.each_value(rows.input):
                asm(f"ldrsb {value}, {rows.input.at()}")
                asm(f"ldr {value}, [{powers}, {value}, lsl #2]")
                asm(f"lsrs {value}, {value}, #12", f"adc {total}, {total}, {value}")
            asm(f"clz {shift}, {total}", f"lsl {half}, {total}, {shift}", f"lsr {half}, {half}, #1")
            _reciprocal(asm, half, total)
            asm.comment("Both roundings of a share act on the top word of its product")
            asm(f"rsb {shift}, {shift}, #33", f"mov {half}, #1", f"lsl {half}, {half}, {shift}")
            asm(f"add {shift}, {shift}, #1")
            for _ in rows.each_value(rows.input, rows.output, most=4):
                asm(f"ldrsb {value}, {rows.input.at()}")
                asm(f"ldr {value}, [{powers}, {value}, lsl #2]")
                asm(f"umull {low}, {value}, {value}, {total}", f"cmn {low}, #{1 << 30}")
                asm(f"adc {value}, {value}, {half}", f"lsr {value}, {value}, {shift}")
                asm(f"sub {value}, {value}, #128", f"ssat {value}, #8, {value}")
                asm(f"strb {value}, {rows.output.at()}")
    return rows.kernel()


def _reciprocal(asm: Assembly, half: str, result: str) -> None:
    """1 / (2 * half) in Q31, by the reference's three Newton steps in Q2.29."""
    with temporaries(asm, 2) as (error, spare):
        asm.constant(result, round(-32 / 17 * 2**29))
        rescale(asm, result, half, "#0", spare)
        asm.constant(spare, round(48 / 17 * 2**29))
        asm(f"add {result}, {result}, {spare}")
        for _ in range(3):
            asm(f"mov {error}, {result}")
            rescale(asm, error, half, "#0", spare)
            asm(f"rsb {error}, {error}, #{1 << 29}", f"add {error}, {error}, {error}")
            asm(f"smmulr {error}, {error}, {result}", f"add {result}, {result}, {error}, lsl #2")
        asm(f"qadd {result}, {result}, {result}")


def wide_softmax(op: WideSoftmax, style: Style) -> Kernel:
    """The powers wait in the output."""
    rows = Rows(op, np.concatenate([EXP_TABLE, RECIPROCAL_TABLE]), style)
    asm, shifts = rows.asm, (max(op.shift, 0), max(-op.shift, 0))
    with temporaries(asm, 8) as (multiplier, ones, half, top, total, value, *spares):
        asm.constant(multiplier, op.multiplier)
        asm(f"movw {ones}, #65535", f"mov {half}, #64")

        def look_up(table: str) -> None:
            """The two entries around `value` are one word, and meet their weights in `smlad`."""
            entries, weights = spares
            asm(f"usat {value}, #16, {value}", f"lsr {entries}, {value}, #7")
            asm(f"ldr {entries}, [{table}, {entries}, lsl #1]", f"and {value}, {value}, #127")
            asm(f"mul {weights}, {value}, {ones}", f"add {weights}, {weights}, #128")
            asm(f"smlad {value}, {entries}, {weights}, {half}", f"asr {value}, {value}, #7")

        for _ in rows.each_row():
            rows.maximum(top)
            asm(f"mov {total}, #0")
            for _ in rows.each_value(rows.input, rows.output, most=4):
                asm(f"ldrsh {value}, {rows.input.at()}", f"sub {value}, {value}, {top}")
                rescale_small(asm, value, multiplier, shifts, 1 << 16, spares[0])
                asm(f"add {value}, {value}, {ones}")
                look_up(rows.table)
                asm(f"strh {value}, {rows.output.at()}", f"add {total}, {total}, {value}")
            with temporaries(asm, 1) as (shift,):
                asm(f"clz {shift}, {total}", f"lsl {value}, {total}, {shift}")
                asm(f"lsrs {value}, {value}, #15", f"sbc {value}, {value}, {ones}")
                asm.add(top, rows.table, EXP_TABLE.nbytes)
                look_up(top)
                asm(f"rsb {shift}, {shift}, #31", f"mov {total}, #1")
                asm(f"lsl {total}, {total}, {shift}", f"lsr {total}, {total}, #1")
                for _ in rows.each_value(rows.output):
                    asm(f"ldrsh {top}, {rows.output.at()}", f"mla {top}, {top}, {value}, {total}")
                    asm(f"asr {top}, {top}, {shift}", f"usat {top}, #15, {top}")
                    asm(f"strh {top}, {rows.output.at()}")
    return rows.kernel()
