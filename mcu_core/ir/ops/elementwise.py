"""Elementwise operators on int8 and int16. Two inputs have one rank, and broadcast."""

from dataclasses import dataclass, field

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir.fixed_point import Rescale, shift_half_up
from mcu_core.ir.ops.base import ACTIVATIONS, Op, Rescaling

_STORED = ("int8", "int16", "uint8", "int32")


def _require_broadcast(op: Op) -> None:
    op.require_tensors(2)
    left, right = (tensor.shape for tensor in op.inputs)
    op.require(
        len(left) == len(right)
        and all(a == b or 1 in (a, b) for a, b in zip(left, right, strict=True)),
        f"its inputs' shapes {list(left)} and {list(right)} must have one rank, and broadcast",
    )
    op.require_output_shape(np.broadcast_shapes(left, right))


@dataclass(frozen=True, eq=False, kw_only=True)
class Add(Rescaling):
    """Shifts each centred input left, rescales it, and sums. A negative multiplier subtracts."""

    input_rescales: tuple[Rescale, Rescale]
    left_shift: int = 20  # 15 if an input is int16

    row_by_row = True

    def check(self) -> None:
        _require_broadcast(self)
        self.require_type((*self.inputs, self.output), *ACTIVATIONS)
        self.require(self.left_shift >= 0, "its left shift must not be negative")
        total = np.zeros(1)
        for tensor, rescale in zip(self.inputs, self.input_rescales, strict=True):
            largest = tensor.reach << self.left_shift
            self.require_rescale(rescale, largest, self.output.shape[-1], signed=True)
            total = total + largest * np.abs(rescale.factor)
        self.require_finish(total)

    def compute(self, *inputs: Array) -> Array:
        left, right = (
            rescale.apply((x - tensor.zero_point) << self.left_shift)
            for x, tensor, rescale in zip(inputs, self.inputs, self.input_rescales, strict=True)
        )
        return self.finish(left + right)


@dataclass(frozen=True, eq=False, kw_only=True)
class Mul(Rescaling):
    row_by_row = True

    def check(self) -> None:
        _require_broadcast(self)
        self.require_type((*self.inputs, self.output), *ACTIVATIONS)
        self.require_finish(self.inputs[0].reach * self.inputs[1].reach)

    def compute(self, *inputs: Array) -> Array:
        left, right = (x - t.zero_point for x, t in zip(inputs, self.inputs, strict=True))
        return self.finish(left * right)


@dataclass(frozen=True, eq=False, kw_only=True)
class Minimum(Op):
    """Inputs and output share their type and quantization."""

    row_by_row = True

    def check(self) -> None:
        _require_broadcast(self)
        self.require_type(self.inputs, self.output.dtype)

    def compute(self, *inputs: Array) -> Array:
        return np.asarray(np.minimum(inputs[0], inputs[1]))


@dataclass(frozen=True, eq=False, kw_only=True)
class Maximum(Op):
    """Inputs and output share their type and quantization."""

    row_by_row = True

    def check(self) -> None:
        _require_broadcast(self)
        self.require_type(self.inputs, self.output.dtype)

    def compute(self, *inputs: Array) -> Array:
        return np.asarray(np.maximum(inputs[0], inputs[1]))


@dataclass(frozen=True, eq=False, kw_only=True)
class Requantize(Rescaling):
    """Changes the scale, zero point or type."""

    row_by_row = True

    def check(self) -> None:
        self.require_tensors(1)
        self.require_type((self.input, self.output), *_STORED)
        self.require_output_shape(self.input.shape)
        self.require_finish(self.input.reach)

    def compute(self, *inputs: Array) -> Array:
        return self.finish(inputs[0] - self.input.zero_point)


@dataclass(frozen=True, eq=False, kw_only=True)
class Prelu(Rescaling):
    """Negative values take `negative`, which may be per channel and have either sign."""

    negative: Rescale

    row_by_row = True

    def check(self) -> None:
        self.require_tensors(1)
        self.require_type((self.input, self.output), *ACTIVATIONS)
        self.require_output_shape(self.input.shape)
        self.require_rescale(self.negative, self.input.reach, self.input.shape[-1], signed=True)
        self.require_finish(self.input.reach)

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

    row_by_row = True

    def check(self) -> None:
        self.require_tensors(1)
        self.require_type([self.input], "int8", "uint8", "int16")
        self.require_output_shape(self.input.shape)
        entries = 257 if self.input.dtype == "int16" else 256
        self.require_array("table", self.table, self.output.dtype, [entries])

    def compute(self, *inputs: Array) -> Array:
        if self.input.dtype == "int16":
            return interpolate(self.table, inputs[0])
        return np.asarray(self.table[inputs[0] - np.iinfo(self.input.dtype).min])
