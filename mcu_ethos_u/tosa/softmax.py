"""The reference's int8 softmax, step by step in int32. `ir.Softmax.compute` has the same steps."""

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_ethos_u.tosa.builder import PROPAGATE, Builder, Value, refuse_unless
from mcu_ethos_u.tosa.elementwise import byte_lookup, centred
from mcu_ethos_u.tosa.pooling import row_maxima

# Longer rows can need a shift of 32 bits or more.
_LONGEST_ROW = 511


def softmax(b: Builder, op: ir.Softmax, x: Value) -> Value:
    length = op.input.shape[-1]
    refuse_unless(length <= _LONGEST_ROW, f"an exact softmax takes at most {_LONGEST_ROW} values")
    powers = _exponentials(b, op, b.whole(b.rows(x, length), "CONCAT"))
    terms = b.multiply(powers, b.like(powers, 1), 12)
    total = b.op("REDUCE_SUM", [terms], 3, shape=(*terms.shape[:3], 1))
    headroom = b.op("CLZ", [total])
    half = b.op("LOGICAL_LEFT_SHIFT", [total, b.op("SUB", [headroom, b.like(total, 1)])])
    shares = b.multiply(powers, _reciprocal(b, half), 31)
    shift = b.op("SUB", [b.like(total, 35), headroom])
    return b.convert(b.op("ARITHMETIC_RIGHT_SHIFT", [shares, shift], True), "int8", (0, -128))


def _exponentials(b: Builder, op: ir.Softmax, rows: Value) -> Value:
    """Each byte of the 32-bit values has a table. One of int16 is eight times as slow to load."""
    # An offset of 127 spreads the 256 distances below the maximum over all of int8.
    difference = b.op("SUB", [centred(b, rows, 0), centred(b, row_maxima(b, rows), 127)])
    index, table = b.convert(difference, "int8"), op.exponentials()[::-1]

    def looked_up(values: Array) -> Value:
        upper, lower = (
            byte_lookup(b, index, "int8", part.astype(np.int8))
            for part in (values >> 8, (values & 255) - 128)
        )
        # 256 * upper + lower, with the factor 2**19 that an add on U55 needs.
        terms = [
            b.rescale(upper, 1 << 30, 11, "int32"),
            b.rescale(lower, 1 << 30, 19, "int32", (-128, 0)),
        ]
        return b.rescale(b.op("ADD", terms), 1 << 30, 41, "int16")

    high, low = looked_up(table >> 16), looked_up((table & 0xFFFF) - 2**15)
    # high * 2**16 + low + 2**15, from products that fit int16 factors.
    negated_half = b.multiply(high, b.like(high, -(2**15)))
    unsigned_low = b.op("SUB", [b.multiply(low, b.like(low, 1)), b.like(negated_half, -(2**15))])
    return b.op("SUB", [b.op("SUB", [unsigned_low, negated_half]), negated_half])


def _reciprocal(b: Builder, half: Value) -> Value:
    """Three Newton steps in Q2.29, and a doubling that saturates."""
    slope = b.multiply(half, b.like(half, round(-32 / 17 * 2**29)), 31)
    x = b.op("ADD", [slope, b.like(half, round(48 / 17 * 2**29))])
    for _ in range(3):
        error = b.op("SUB", [b.like(x, 2**29), b.multiply(half, x, 31)])
        x = b.op("ADD", [x, b.multiply(b.multiply(x, error, 31), b.like(x, 4))])
    halves = [b.op("MINIMUM", [x, b.like(x, limit)], PROPAGATE) for limit in (2**30, 2**30 - 1)]
    return b.op("ADD", halves)
