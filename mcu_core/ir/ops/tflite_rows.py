"""Operators of TFLite Micro along the last axis of an int8 tensor."""

from dataclasses import dataclass

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import q31
from mcu_core.ir.fixed_point import saturate, shift_half_away, wrap32
from mcu_core.ir.ops.base import Op
from mcu_core.ir.ops.normalization import require_int8_rows


@dataclass(frozen=True, eq=False, kw_only=True)
class Exponentials(Op):
    """Starts as `Softmax` does, and has its fields. Rows have at most 4095 values."""

    row_by_row = True

    multiplier: int
    shift: int
    diff_min: int

    def check(self) -> None:
        require_int8_rows(self, 4095)
        largest = min(-self.diff_min, 255) << self.shift
        self.require(0 <= largest <= 2**31, "its shifted differences can overflow 32 bits")

    def exponents(self) -> Array:
        """In Q5.26, for each distance below the row's maximum that counts."""
        differences = -np.arange(min(-self.diff_min, 255) + 1, dtype=np.int64)
        return q31.multiply(differences << self.shift, self.multiplier)

    def powers(self, rows: Array) -> tuple[Array, Array]:
        """The exponential of each value in Q31, and each row's total in Q12.19."""
        table = np.append(q31.exp_of_negative(self.exponents()), 0)
        powers = table[np.minimum(rows.max(-1, keepdims=True) - rows, len(table) - 1)]
        return powers, shift_half_away(powers, 12).sum(-1, keepdims=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class FineSoftmax(Exponentials):
    """A softmax from int8 to int16. The output is in 65536ths, from -32768."""

    def check(self) -> None:
        super().check()
        self.require_type(self.outputs, "int16")

    def compute(self, *inputs: Array) -> Array:
        powers, total = self.powers(inputs[0])
        reciprocal, bits = q31.reciprocal(total)
        shares = shift_half_away(q31.multiply(powers, reciprocal), bits - 4)
        return saturate(shares - 32768, "int16")


@dataclass(frozen=True, eq=False, kw_only=True)
class CoarseLogSoftmax(Exponentials):
    """A log-softmax from int8 to int8. The output is in 16ths, down from 127."""

    def check(self) -> None:
        super().check()
        self.require_type(self.outputs, "int8")

    def compute(self, *inputs: Array) -> Array:
        _, total = self.powers(inputs[0])
        exponents = np.append(self.exponents(), -(2**31))
        distance = np.minimum(inputs[0].max(-1, keepdims=True) - inputs[0], len(exponents) - 1)
        steps = shift_half_away(exponents[distance] - q31.logarithm(total), 22)
        return saturate(steps + 127, "int8")


@dataclass(frozen=True, eq=False, kw_only=True)
class L2Normalize(Op):
    """Divides int8 rows of at most 32768 values by their length. The output is in 128ths."""

    row_by_row = True

    def check(self) -> None:
        require_int8_rows(self, 32768)
        self.require_type(self.outputs, "int8")

    def compute(self, *inputs: Array) -> Array:
        x = inputs[0] - self.input.zero_point
        root, bits = q31.inverse_root((x * x).sum(-1, keepdims=True))
        high = q31.multiply(wrap32(x << np.maximum(7 - bits, 0)), root)
        return saturate(shift_half_away(high, np.maximum(bits - 7, 0)), "int8")
