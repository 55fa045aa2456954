"""Softmax, log-softmax and layer norm, along the last axis of an int8 tensor."""

import math
from dataclasses import dataclass, field

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import q31
from mcu_core.ir.fixed_point import Rescale, saturate, shift_half_away, shift_half_up, wrap32
from mcu_core.ir.ops.base import ACTIVATIONS, Op, Rescaling


def require_int8_rows(op: Op, longest: int) -> None:
    op.require_tensors(1)
    op.require_type(op.inputs, "int8")
    op.require_output_shape(op.input.shape)
    op.require(op.input.shape[-1] <= longest, f"its rows must have at most {longest} values")


@dataclass(frozen=True, eq=False, kw_only=True)
class Softmax(Op):
    """TFLite's int8 softmax, on rows of at most 4095. The output is in 256ths, from -128."""

    multiplier: int
    shift: int
    diff_min: int

    @staticmethod
    def parameters(input_scale: float) -> dict[str, int]:
        """`multiplier`, `shift` and `diff_min` for an input scale."""
        rescale = Rescale.of(min(max(input_scale * 2**26, 1.0), 2.0**30 - 1))
        shift = int(rescale.shift[0])
        diff_min = -((31 << 26) >> shift)
        return {"multiplier": int(rescale.multiplier[0]), "shift": shift, "diff_min": diff_min}

    def exponentials(self) -> Array:
        """In Q31, for each distance of 0..255 below the row's maximum."""
        difference = -np.arange(256, dtype=np.int64)
        counted = difference >= self.diff_min
        scaled = q31.multiply(np.where(counted, difference, 0) << self.shift, self.multiplier)
        return np.where(counted, q31.exp_of_negative(scaled), 0)

    row_by_row = True

    def check(self) -> None:
        require_int8_rows(self, 4095)
        self.require_type(self.outputs, "int8")
        largest = min(-self.diff_min, 255) << self.shift
        self.require(0 <= largest <= 2**31, "its shifted differences can overflow 32 bits")

    def compute(self, *inputs: Array) -> Array:
        powers = self.exponentials()[inputs[0].max(-1, keepdims=True) - inputs[0]]
        total = shift_half_away(powers, 12).sum(-1, keepdims=True)
        headroom = 32 - q31.bit_length(total)
        reciprocal = q31.reciprocal_of_one_plus((total << headroom) - 2**31)
        return saturate(
            shift_half_away(q31.multiply(powers, reciprocal), 35 - headroom) - 128, "int8"
        )


def _log2(total: Array) -> Array:
    """Q15 to Q16, one bit for each squaring of a 16-bit mantissa."""
    result = q31.bit_length(total) - 16
    mantissa = total >> result
    for _ in range(16):
        mantissa = (mantissa * mantissa) >> 15
        carry = mantissa >> 16
        result, mantissa = result * 2 + carry, mantissa >> carry
    return result


@dataclass(frozen=True, eq=False, kw_only=True)
class LogSoftmax(Rescaling):
    """Rescales the base-2 logarithm in Q16, on rows of at most 65535. The output may be int16."""

    powers: Array = field(repr=False)  # uint16 exp(-d * scale) in Q15, for d in 0..255
    step: int  # the input scale over ln 2, in Q16; below 2**22

    row_by_row = True

    def check(self) -> None:
        require_int8_rows(self, 65535)
        self.require_type(self.outputs, *ACTIVATIONS)
        self.require_array("powers", self.powers, "uint16", [256])
        self.require(0 < self.step < 2**22, "its step must be within 1..2**22")
        self.require_finish(255 * self.step + 2**20)

    def compute(self, *inputs: Array) -> Array:
        distance = inputs[0].max(-1, keepdims=True) - inputs[0]
        total = self.powers.astype(np.int64)[distance].sum(-1, keepdims=True)
        return self.finish(-(distance * self.step + _log2(total)))


@dataclass(frozen=True, eq=False, kw_only=True)
class LayerNorm(Rescaling):
    """Normalises rows of N <= 4096 to Q12, and rescales `normal * gain / 16 + offset`."""

    gain: Array = field(repr=False)  # int16
    offset: Array = field(repr=False)  # int32
    epsilon: int  # eps * (N / input scale)**2 in Q16, within 1..2**60

    row_by_row = True

    def check(self) -> None:
        require_int8_rows(self, 4096)
        self.require_type(self.outputs, *ACTIVATIONS)
        count = self.input.shape[-1]
        self.require_array("gain", self.gain, "int16", [count])
        self.require_array("offset", self.offset, "int32", [count])
        self.require(1 <= self.epsilon <= 2**60, "its epsilon must be within 1..2**60")
        # No value lies further than sqrt(N) standard deviations from the mean.
        largest_normal = math.sqrt(count) * 2**12
        gain, offset = (np.abs(x.astype(np.float64)) for x in (self.gain, self.offset))
        self.require_finish(largest_normal * gain / 16 + offset)

    def compute(self, *inputs: Array) -> Array:
        x, count = inputs[0], self.input.shape[-1]
        total = x.sum(-1, keepdims=True)
        spread = ((count * (x * x).sum(-1, keepdims=True) - total * total) << 16) + self.epsilon
        root = np.array([math.isqrt(int(value)) for value in spread.flat]).reshape(spread.shape)
        normal = shift_half_up((count * x - total) * (2**44 // root), 24)
        return self.finish(wrap32(shift_half_up(normal * self.gain, 4) + self.offset))
