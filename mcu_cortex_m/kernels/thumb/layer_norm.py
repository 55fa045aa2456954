"""Layer norm with the DSP extension: a row's sums, its inverse root, and then its outputs."""

import math

import numpy as np

from mcu_core.ir import LayerNorm
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.assembly import Assembly
from mcu_cortex_m.kernels.thumb.emit import Cursor, Style, as_words, store_of, temporaries, unrolled
from mcu_cortex_m.kernels.thumb.requantize import for_one_channel
from mcu_cortex_m.kernels.thumb.rows import Rows


def layer_norm(op: LayerNorm, style: Style) -> Kernel | None:
    """The table has each value's gain and offset."""
    count = op.input.shape[-1]
    # No value lies further than sqrt(N) standard deviations from the mean. Rounding adds under 1%.
    product = int(1.01 * math.sqrt(count) * 2**12 + 1) * int(np.abs(op.gain.astype(int)).max())
    reach = product // 16 + 1 + int(np.abs(op.offset.astype(np.int64)).max())
    if op.rescale.per_channel or reach >= 1 << 31:
        return None
    requantizer = for_one_channel(op, (-reach, reach), 0, dsp=True)
    table = as_words(np.column_stack([op.gain, op.offset + requantizer.start[0]]))
    rows = Rows(op, table.ravel(), style)
    asm, constants = rows.asm, Cursor(rows.asm, rows.table)
    rows.steps[constants] = 8
    for _ in rows.each_row():
        with temporaries(asm, 3) as (total, low, high):
            _sums(rows, total, low)
            _spread(asm, op, total, low, high)
            _inverse_root(asm, low, high)
            asm(f"rsb {total}, {total}, #0")
            values = requantizer.words()[0]
            with temporaries(asm, 4 + len(values)) as (length, value, part, other, *words):
                for register, word in zip([length, *words], [count, *values], strict=True):
                    asm.constant(register, int(word))
                for _ in rows.each_value(rows.input, rows.output, constants, most=4):
                    asm(
                        f"ldrsb {value}, {rows.input.at()}",
                        f"mla {value}, {value}, {length}, {total}",
                    )
                    asm.comment("Bits 24 and up of the product with the inverse root, rounded")
                    asm(f"lsl {value}, {value}, #8", f"mul {part}, {value}, {high}")
                    asm(f"smmlar {value}, {value}, {low}, {part}")
                    asm(f"ldrd {part}, {other}, {constants.at(reach=1020)}")
                    if product < 1 << 31:
                        asm(f"mul {value}, {value}, {part}", f"asrs {value}, {value}, #4")
                    else:
                        asm(f"smull {value}, {part}, {value}, {part}", f"lsrs {value}, {value}, #4")
                        asm(f"orr {value}, {value}, {part}, lsl #28")
                    asm(f"adc {value}, {value}, {other}")
                    requantizer.emit(asm, value, words, part)
                    asm(f"{store_of(op.output)} {value}, {rows.output.at()}")
    return rows.kernel()


def _sums(rows: Rows, total: str, squares: str) -> None:
    asm, source = rows.asm, rows.input
    asm(f"mov {total}, #0", f"mov {squares}, #0")
    with temporaries(asm, 3) as (word, pair, ones):
        asm(f"mov {ones}, #0x00010001")
        for _ in unrolled(asm, rows.length // 4, rows.style.unroll(4), source):
            asm(f"ldr {word}, {source.at()}")
            source.move(4)
            for rotation in ("", ", ror #8"):
                asm(f"sxtb16 {pair}, {word}{rotation}", f"smlad {total}, {pair}, {ones}, {total}")
                asm(f"smlad {squares}, {pair}, {pair}, {squares}")
        for _ in range(rows.length % 4):
            asm(f"ldrsb {word}, {source.at()}", f"add {total}, {total}, {word}")
            asm(f"mla {squares}, {word}, {word}, {squares}")
            source.move(1)
    source.move(-rows.length)


def _spread(asm: Assembly, op: LayerNorm, total: str, low: str, high: str) -> None:
    """From the sum of squares in `low`: N squared times the variance in Q16, plus epsilon."""
    with temporaries(asm, 1) as (value,):
        asm.constant(value, op.input.shape[-1])
        asm(f"smull {low}, {high}, {low}, {value}", f"rsb {value}, {total}, #0")
        asm(f"smlal {low}, {high}, {total}, {value}")
        asm(f"lsl {high}, {high}, #16", f"orr {high}, {high}, {low}, lsr #16")
        asm.constant(value, op.epsilon)
        asm(f"adds {low}, {value}, {low}, lsl #16")
        asm.constant(value, op.epsilon >> 32)
        asm(f"adc {high}, {high}, {value}")


def _inverse_root(asm: Assembly, low: str, high: str) -> None:
    """2**44 over the root of a value below 2**62, each rounded down, with `low` taken as signed."""
    with temporaries(asm, 5) as (root, bit, trial, square_low, square_high):
        asm.comment("The root, a bit at a time, from half the length of the value")
        asm(f"clz {bit}, {high}", f"cmp {high}, #0", "itt eq", f"clzeq {trial}, {low}")
        asm(f"addeq {bit}, {bit}, {trial}", f"lsr {bit}, {bit}, #1", f"mov {trial}, #{1 << 31}")
        asm(f"lsr {root}, {trial}, {bit}", f"lsrs {bit}, {root}, #1")
        asm.place(top := asm.label())
        asm(f"orr {trial}, {root}, {bit}", f"umull {square_low}, {square_high}, {trial}, {trial}")
        asm(f"cmp {low}, {square_low}", f"sbcs {square_high}, {high}, {square_high}")
        asm("it hs", f"movhs {root}, {trial}", f"lsrs {bit}, {bit}, #1", f"bne {top}")

        asm.comment("Long division, as many bits at a time as the root leaves room for")
        rest, left, room, digit = trial, bit, square_low, square_high
        asm(f"mov {rest}, #1", f"mov {left}, #44", f"mov {low}, #0", f"mov {high}, #0")
        asm(f"clz {room}, {root}", f"cmp {root}, #1", "itt eq", f"moveq {low}, #1")
        asm(f"moveq {rest}, #0")
        asm.place(top := asm.label())
        asm(f"cmp {room}, {left}", "it hi", f"movhi {room}, {left}", f"rsb {digit}, {room}, #32")
        asm(
            f"lsl {high}, {high}, {room}",
            f"lsr {digit}, {low}, {digit}",
            f"orr {high}, {high}, {digit}",
        )
        asm(f"lsl {rest}, {rest}, {room}", f"udiv {digit}, {rest}, {root}")
        asm(f"mls {rest}, {digit}, {root}, {rest}", f"lsl {low}, {low}, {room}")
        asm(f"orr {low}, {low}, {digit}", f"subs {left}, {left}, {room}", f"bne {top}")
        asm(f"add {high}, {high}, {low}, lsr #31")
