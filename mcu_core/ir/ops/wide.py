"""Convolutions, products and pools on int16: the 16x8 arithmetic of TFLite Micro and CMSIS-NN.

Each has the fields and layouts of its int8 twin, but is not a subclass of it, so a kernel library
that knows only the twin never takes it.
"""

from abc import abstractmethod
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, ClassVar, cast

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir.fixed_point import Rescale
from mcu_core.ir.ops.base import ACTIVATIONS, Op, Rescaling
from mcu_core.ir.ops.pooling import AvgPool
from mcu_core.ir.ops.weighted import (
    Conv2d,
    DepthwiseConv2d,
    Linear,
    Matmul,
    TransposeConv2d,
    largest_sums,
    require_grouped,
)
from mcu_core.ir.ops.window import Window, require_valid_steps, require_window

# Inside these limits, no step of the rescale overflows, in TFLite Micro or in CMSIS-NN.
MAX_SUM = 2**47
MAX_RESCALED = 2**30
MAX_SHIFT = 14
# The sum of so many int16 values fits int32.
MAX_AVERAGED = 65_000


def reduced_multiplier(rescale: Rescale) -> Array:
    """The multiplier in Q15, within 0..32767."""
    return np.asarray(np.minimum((rescale.multiplier.astype(np.int64) + 2**15) >> 16, 2**15 - 1))


def wide_rescale(sums: Array, rescale: Rescale) -> Array:
    """`sums * reduced_multiplier / 2**(15 - shift)`, rounded once, with halves going up."""
    index = slice(None) if rescale.per_channel else 0
    bits = 15 - rescale.shift.astype(np.int64)[index]
    return np.asarray((sums * reduced_multiplier(rescale)[index] + (1 << (bits - 1))) >> bits)


def require_wide_rescale(op: Op, rescale: Rescale, largest: Array, channels: int) -> None:
    """For `check`: proves that `wide_rescale` is exact on sums up to `largest` in size."""
    op.require_rescale(rescale, 0, channels)
    op.require((rescale.shift <= MAX_SHIFT).all(), f"its rescale must be below 2**{MAX_SHIFT}")
    op.require((largest < MAX_SUM).all(), "its sums must stay below 2**47")
    op.require((largest * rescale.factor < MAX_RESCALED).all(), "its results can overflow 32 bits")


@dataclass(frozen=True, eq=False, kw_only=True)
class WideRescaling(Rescaling):
    """Sums exactly like its `twin`, then takes `wide_rescale`, the zero point and the clamp.

    Inputs and the output are int16 with zero point 0, or int8 with any. `check` proves that every
    sum is below 2**47, and every rescaled sum below 2**30.
    """

    twin: ClassVar[Any]

    @abstractmethod
    def largest_sums(self) -> Array:
        """Bounds on the size of the sums: one for all channels, or one for each."""

    def check(self) -> None:
        tensors = (*self.inputs, self.output)
        self.require_type(tensors, *ACTIVATIONS)
        centred = all(tensor.zero_point == 0 for tensor in tensors if tensor.dtype == "int16")
        self.require(centred, "its int16 tensors must have zero point 0")
        require_wide_rescale(self, self.rescale, self.largest_sums(), self.output.shape[-1])
        self.require_clamp(self.clamp)

    def compute(self, *inputs: Array) -> Array:
        return np.asarray(self.twin.compute(self, *inputs))

    def finish(self, accumulator: Array) -> Array:
        rescaled = wide_rescale(accumulator, self.rescale) + self.output.zero_point
        return np.asarray(np.clip(rescaled, *self.clamp))

    @property
    def macs(self) -> int:
        return int(self.twin.macs.fget(self))


@dataclass(frozen=True, eq=False, kw_only=True)
class WideWeighted(WideRescaling):
    """Sums `(input - zero_point) * weight` and the bias.

    Weights are int8. With `weight_bits=4` they lie within -8..7, so that a kernel may pack them.
    """

    weights: Array = field(repr=False)
    bias: Array = field(repr=False)  # int64, one for each output channel
    weight_bits: int = 8

    @property
    def filters(self) -> Array:
        """The weights, with those of each output channel in a row."""
        return self.weights.reshape(len(self.weights), -1)

    def largest_sums(self) -> Array:
        return largest_sums(self.filters, self.bias.astype(np.float64), self.input)

    def check(self) -> None:
        self.require_array("bias", self.bias, "int64", self.output.shape[-1:])
        self.require(self.weight_bits in (4, 8), "its weights must have 4 or 8 bits")
        half = 1 << (self.weight_bits - 1)
        fits = -half <= int(self.weights.min()) and int(self.weights.max()) < half
        self.require(fits, f"its weights must fit {self.weight_bits} bits")
        super().check()


@dataclass(frozen=True, eq=False, kw_only=True)
class WideConv2d(WideWeighted):
    """NHWC, with weights [O, H, W, I / groups]."""

    twin = Conv2d

    window: Window
    groups: int = 1

    def check(self) -> None:
        require_window(self, self.window, len(self.weights))
        require_grouped(self, self.weights, self.window, self.groups)
        super().check()


@dataclass(frozen=True, eq=False, kw_only=True)
class WideDepthwiseConv2d(WideWeighted):
    """NHWC, with weights [H, W, O]. Output channel `o` reads input `o // depth_multiplier`."""

    twin = DepthwiseConv2d

    window: Window

    @property
    def depth_multiplier(self) -> int:
        return self.output.shape[-1] // self.input.shape[-1]

    @property
    def filters(self) -> Array:
        return self.weights.reshape(-1, self.weights.shape[-1]).T

    def check(self) -> None:
        channels = self.input.shape[-1] * self.depth_multiplier
        require_window(self, self.window, channels)
        self.require_array("weights", self.weights, "int8", [*self.window.size, channels])
        super().check()


@dataclass(frozen=True, eq=False, kw_only=True)
class WideTransposeConv2d(WideWeighted):
    """NHWC, with weights [O, H, W, I / groups]. `TransposeConv2d` describes the geometry."""

    twin = TransposeConv2d

    window: Window
    groups: int = 1

    def check(self) -> None:
        require_valid_steps(self, self.window)
        self.require(self.input.shape[0] == self.output.shape[0], "it must keep the batch")
        require_grouped(self, self.weights, self.window, self.groups)
        super().check()


@dataclass(frozen=True, eq=False, kw_only=True)
class WideLinear(WideWeighted):
    """[..., I] to [..., O], with weights [O, I]."""

    twin = Linear
    row_by_row = True

    def check(self) -> None:
        self.require_tensors(1)
        *rows, depth = self.input.shape
        self.require_output_shape([*rows, len(self.weights)])
        self.require_array("weights", self.weights, "int8", [len(self.weights), depth])
        super().check()


@dataclass(frozen=True, eq=False, kw_only=True)
class WideMatmul(WideRescaling):
    """[B, M, K] and [B, N, K] to [B, M, N]. Either batch may be 1, and the types may differ."""

    twin = Matmul

    def largest_sums(self) -> Array:
        left, right = self.inputs
        return np.array([float(left.reach * right.reach * left.shape[-1])])

    def check(self) -> None:
        self.require_tensors(2, rank=3)
        left, right = (tensor.shape for tensor in self.inputs)
        batch = max(left[0], right[0])
        fits = left[2:] == right[2:] and {left[0], right[0]} <= {1, batch}
        self.require(fits, "its inputs must be [B, M, K] and [B, N, K]")
        self.require_output_shape([batch, left[1], right[1]])
        super().check()


@dataclass(frozen=True, eq=False, kw_only=True)
class WidePool(Op):
    """NHWC int16, with the input's quantization. Padding is ignored; no window is all padding."""

    window: Window
    clamp: tuple[int, int] = (-32768, 32767)

    def check(self) -> None:
        require_window(self, self.window, self.input.shape[-1])
        self.require_type((self.input, self.output), "int16")
        self.require_clamp(self.clamp)
        meets = self.window.always_meets(*self.input.shape[1:3])
        self.require(meets, "no window may be all padding")


@dataclass(frozen=True, eq=False, kw_only=True)
class WideMaxPool(WidePool):
    def compute(self, *inputs: Array) -> Array:
        taps = (pixels for _, _, pixels in self.window.taps(inputs[0], -32768))
        return np.asarray(np.clip(reduce(np.maximum, taps), *self.clamp))


@dataclass(frozen=True, eq=False, kw_only=True)
class WideAvgPool(WidePool):
    """Divides the sum of the stored values by their number, halves away from zero."""

    def check(self) -> None:
        super().check()
        taps = self.window.size[0] * self.window.size[1]
        self.require(taps <= MAX_AVERAGED, "its sums can overflow 32 bits")

    def compute(self, *inputs: Array) -> Array:
        return AvgPool.compute(cast(AvgPool, self), *inputs)
