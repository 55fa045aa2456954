"""Elementwise operators of TFLite Micro that round unlike any other operator here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import q31
from mcu_core.ir.fixed_point import Rescale, shift_half_away
from mcu_core.ir.ops.base import ACTIVATIONS, Op, Rescaling
from mcu_core.ir.ops.elementwise import Add, Mul, Requantize
from mcu_core.ir.tensor import Tensor


def _require_broadcast(op: Op) -> None:
    op.require_tensors(2)
    left, right = (tensor.shape for tensor in op.inputs)
    op.require(len(left) == len(right), "its inputs must have one rank")
    pairs = list(zip(left, right, strict=True))
    op.require(all(a == b or 1 in (a, b) for a, b in pairs), "its inputs must broadcast")
    op.require_output_shape([max(pair) for pair in pairs])


@dataclass(frozen=True, eq=False, kw_only=True)
class Difference(Rescaling):
    """Shifts each centred input left and rescales it, then subtracts, and may square.

    `Add` with a negative multiplier negates before it rounds, and so may differ on a tie.
    """

    row_by_row = True

    input_rescales: tuple[Rescale, Rescale]
    left_shift: int
    squared: bool = False

    def check(self) -> None:
        _require_broadcast(self)
        self.require_type((*self.inputs, self.output), *ACTIVATIONS)
        self.require(self.left_shift >= 0, "its left shift must not be negative")
        total = np.ones(1)
        for tensor, rescale in zip(self.inputs, self.input_rescales, strict=True):
            self.require_rescale(rescale, tensor.reach << self.left_shift)
            total = total + (tensor.reach << self.left_shift) * rescale.factor
        self.require_rescale(self.rescale, total**2 if self.squared else total)
        self.require_clamp(self.clamp)

    def compute(self, *inputs: Array) -> Array:
        left, right = (
            rescale.apply((x - tensor.zero_point) << self.left_shift)
            for x, tensor, rescale in zip(inputs, self.inputs, self.input_rescales, strict=True)
        )
        return self.finish((left - right) ** 2 if self.squared else left - right)


@dataclass(frozen=True, eq=False, kw_only=True)
class IntegerPrelu(Rescaling):
    """A PReLU whose slopes are the second input. `negative` rescales `value * slope`."""

    row_by_row = True

    negative: Rescale

    def check(self) -> None:
        _require_broadcast(self)
        self.require_type((*self.inputs, self.output), *ACTIVATIONS)
        self.require_output_shape(self.input.shape)
        self.require_rescale(self.negative, self.input.reach * self.inputs[1].reach)
        self.require_rescale(self.rescale, self.input.reach)
        self.require_clamp(self.clamp)

    def compute(self, *inputs: Array) -> Array:
        x, slope = (x - t.zero_point for x, t in zip(inputs, self.inputs, strict=True))
        scaled = np.where(x < 0, self.negative.apply(x * slope), self.rescale.apply(x))
        return np.asarray(np.clip(scaled + self.output.zero_point, *self.clamp))

    def expand(self) -> Sequence[Op]:
        """Each sign on its own, and their sum: one of the two is always zero."""
        x, y, same = self.input, self.output, Rescale.of(1.0)
        above, below, scaled = (
            replace(like, name=f"{y.name}/{part}", data=None, source="")
            for like, part in ((y, "positive"), (x, "negative"), (y, "sloped"))
        )

        def step(kind: type[Rescaling], output: Tensor, *inputs: Tensor, **fields: object) -> Op:
            fields = {"origin": self.origin, "clamp": output.limits, **fields}
            name = self.name if output is y else output.name
            return kind(name=name, inputs=inputs, outputs=(output,), **fields)  # type: ignore[arg-type]

        return [
            step(Requantize, above, x, rescale=self.rescale, clamp=(y.zero_point, y.limits[1])),
            step(Requantize, below, x, rescale=same, clamp=(x.limits[0], x.zero_point)),
            step(Mul, scaled, below, self.inputs[1], rescale=self.negative),
            step(
                Add,
                y,
                above,
                scaled,
                input_rescales=(Rescale.of(0.5), Rescale.of(0.5)),
                left_shift=(shift := 20 if y.dtype == "int8" else 15),
                rescale=Rescale.of(2.0 ** (1 - shift)),
                clamp=self.clamp,
            ),
        ]


@dataclass(frozen=True, eq=False, kw_only=True)
class Divide(Rescaling):
    """int8 over int8, by a reciprocal. A division by zero gives an end of the clamp, or zero."""

    row_by_row = True

    def check(self) -> None:
        _require_broadcast(self)
        self.require_type((*self.inputs, self.output), "int8")
        self.require_rescale(self.rescale, 0)
        self.require(self.rescale.shift[0] <= 22, "its rescale must be below 2**22")
        self.require_clamp(self.clamp)

    def compute(self, *inputs: Array) -> Array:
        x, y = np.broadcast_arrays(
            *(x - t.zero_point for x, t in zip(inputs, self.inputs, strict=True))
        )
        x = np.where(y < 0, -x, x)
        inverse, bits = q31.reciprocal(np.maximum(np.abs(y), 1))
        headroom = 31 - q31.bit_length(np.where(x < 0, ~x, x))
        quotient = q31.multiply(
            q31.multiply(x << headroom, inverse), int(self.rescale.multiplier[0])
        )
        scaled = shift_half_away(quotient, bits + headroom - int(self.rescale.shift[0]))
        result = np.where(y == 0, 256 * np.sign(x), scaled)
        return np.asarray(np.clip(result + self.output.zero_point, *self.clamp))


def _sigmoid_table() -> Array:
    """The logistic function in Q16 at every 24th, raised by half of each interval's sag."""
    exact = 65536 / (1 + np.exp(-np.arange(511) / 48))
    entries, middles = exact[::2], exact[1::2]
    sag = middles - (entries[:-1] + entries[1:]) / 2
    return np.append(np.rint(entries[:-1] + sag / 2), 65535).astype(np.uint16)


SIGMOID_TABLE = _sigmoid_table()


def _between_entries(size: Array, bits: int) -> Array:
    index, entries = np.minimum(size >> bits, 254), SIGMOID_TABLE.astype(np.int64)
    slope = entries[index + 1] - entries[index]
    return np.asarray((entries[index] << bits) + (size & ((1 << bits) - 1)) * slope)


def table_logistic(values: Array) -> Array:
    """From steps of 1 / (3 * 4096) to Q15."""
    size = np.abs(values)
    upper = np.where(size >> 9 >= 255, 0x7FFF << 10, _between_entries(size, 9))
    return np.asarray(np.where(values >= 0, upper + 512, 2**25 - upper + 511) >> 10)


def table_tanh(values: Array) -> Array:
    """From steps of 1 / (3 * 4096) to Q15."""
    size = np.abs(values)
    upper = np.where(size >> 8 >= 255, 0xFFFF << 8, _between_entries(size, 8)) - 2**23
    return np.asarray(np.where(values >= 0, upper + 128, 127 - upper) >> 8)


@dataclass(frozen=True, eq=False, kw_only=True)
class WideSigmoid(Op):
    """The logistic function or tanh, from int16 to Q15.

    `input * multiplier / 2**shift` is the argument, in steps of 1 / (3 * 4096).
    """

    row_by_row = True

    multiplier: int
    shift: int
    tanh: bool = False

    def check(self) -> None:
        self.require_tensors(1)
        self.require_type((self.input, self.output), "int16")
        self.require_output_shape(self.input.shape)
        self.require(0 <= self.shift <= 31, "its shift must be within 0..31")
        largest = 32768 * self.multiplier + (1 << self.shift >> 1)
        self.require(0 <= largest < 2**31, "its scaled input can overflow 32 bits")

    def compute(self, *inputs: Array) -> Array:
        argument = (inputs[0] * self.multiplier + (1 << self.shift >> 1)) >> self.shift
        return table_tanh(argument) if self.tanh else table_logistic(argument)
