"""Elementwise operators on int8 and int16. Two inputs have one rank, and broadcast."""

from dataclasses import dataclass, field

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir.fixed_point import Rescale, shift_half_up
from mcu_core.ir.ops.base import Op, Rescaling


@dataclass(frozen=True, eq=False, kw_only=True)
class Add(Rescaling):
    """Shifts each centred input left, rescales it, and sums. A negative multiplier subtracts."""

    input_rescales: tuple[Rescale, Rescale]
    left_shift: int = 20  # 15 if an input is int16

    def compute(self, *inputs: Array) -> Array:
        left, right = (
            rescale.apply((x - tensor.zero_point) << self.left_shift)
            for x, tensor, rescale in zip(inputs, self.inputs, self.input_rescales, strict=True)
        )
        return self.finish(left + right)


@dataclass(frozen=True, eq=False, kw_only=True)
class Mul(Rescaling):
    def compute(self, *inputs: Array) -> Array:
        left, right = (x - t.zero_point for x, t in zip(inputs, self.inputs, strict=True))
        return self.finish(left * right)


@dataclass(frozen=True, eq=False, kw_only=True)
class Minimum(Op):
    """Inputs and output share their type and quantization."""

    def compute(self, *inputs: Array) -> Array:
        return np.asarray(np.minimum(inputs[0], inputs[1]))


@dataclass(frozen=True, eq=False, kw_only=True)
class Maximum(Op):
    """Inputs and output share their type and quantization."""

    def compute(self, *inputs: Array) -> Array:
        return np.asarray(np.maximum(inputs[0], inputs[1]))


@dataclass(frozen=True, eq=False, kw_only=True)
class Requantize(Rescaling):
    """Changes the scale, zero point or type."""

    def compute(self, *inputs: Array) -> Array:
        return self.finish(inputs[0] - self.input.zero_point)


@dataclass(frozen=True, eq=False, kw_only=True)
class Prelu(Rescaling):
    """Negative values take `negative`, which may be per channel and have either sign."""

    negative: Rescale

    def compute(self, *inputs: Array) -> Array:
        centred = inputs[0] - self.input.zero_point
        scaled = np.where(centred < 0, self.negative.apply(centred), self.rescale.apply(centred))
        return np.asarray(np.clip(scaled + self.output.zero_point, *self.clamp))


def interpolate(table: Array, values: Array) -> Array:
    """Looks up int16 values in a table of 257 entries, 256 apart."""
    index, fraction = (values + 32768) >> 8, values & 255
    entries = table.astype(np.int64)
    slope = entries[index + 1] - entries[index]
    return np.asarray(entries[index] + shift_half_up(slope * fraction, 8))


@dataclass(frozen=True, eq=False, kw_only=True)
class Lookup(Op):
    """Any function of one value, as a table in the output's type.

    An 8-bit input has 256 entries, starting at its lowest value. An int16 input interpolates.
    """

    table: Array = field(repr=False)

    def compute(self, *inputs: Array) -> Array:
        if self.input.dtype == "int16":
            return interpolate(self.table, inputs[0])
        return np.asarray(self.table[inputs[0] - np.iinfo(self.input.dtype).min])
