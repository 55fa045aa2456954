"""Softmax of int8 and of int16. Each row takes three passes: its maximum, its sum, its shares."""

import numpy as np

from mcu_core.ir import Softmax
from mcu_core.ir.ops.wide_softmax import EXP_TABLE, RECIPROCAL_TABLE, WideSoftmax
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.assembly import Assembly
from mcu_cortex_m.kernels.thumb.emit import (
    Style,
    temporaries,
)
from mcu_cortex_m.kernels.thumb.requantize import rescale, rescale_small
from mcu_cortex_m.kernels.thumb.rows import Rows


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
