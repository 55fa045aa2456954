"""Convolutions and matrix products on int8. Padding holds the input's zero point."""

from dataclasses import dataclass, field

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir.ops.base import Rescaling, exact_matmul
from mcu_core.ir.ops.window import Window


@dataclass(frozen=True, eq=False, kw_only=True)
class Weighted(Rescaling):
    """Sums `(input - zero_point) * weight` and the bias. Weights are int8 within -127..127."""

    weights: Array = field(repr=False)
    bias: Array = field(repr=False)  # int32, one for each output channel

    @property
    def macs(self) -> int:
        return self.output.size * (self.weights.size // self.output.shape[-1])


def _grouped_product(pixels: Array, weights: Array, groups: int) -> Array:
    """[..., I] times [O, I / groups] gives [..., O]."""
    by_group = pixels.reshape(-1, groups, weights.shape[1]).transpose(1, 0, 2)
    filters = weights.reshape(groups, -1, weights.shape[1]).transpose(0, 2, 1)
    return exact_matmul(by_group, filters).transpose(1, 0, 2).reshape(*pixels.shape[:-1], -1)


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv2d(Weighted):
    """NHWC, with weights [O, H, W, I / groups]."""

    window: Window
    groups: int = 1

    def compute(self, *inputs: Array) -> Array:
        total = self.bias.astype(np.int64)
        for y, x, pixels in self.window.taps(inputs[0] - self.input.zero_point, 0):
            total = total + _grouped_product(pixels, self.weights[:, y, x], self.groups)
        return self.finish(total)


@dataclass(frozen=True, eq=False, kw_only=True)
class DepthwiseConv2d(Weighted):
    """NHWC, with weights [H, W, O]. Output channel `o` reads input `o // depth_multiplier`."""

    window: Window

    @property
    def depth_multiplier(self) -> int:
        return self.output.shape[-1] // self.input.shape[-1]

    def compute(self, *inputs: Array) -> Array:
        image = np.repeat(inputs[0] - self.input.zero_point, self.depth_multiplier, axis=-1)
        total = self.bias.astype(np.int64)
        for y, x, pixels in self.window.taps(image, 0):
            total = total + pixels * self.weights[y, x]
        return self.finish(total)


@dataclass(frozen=True, eq=False, kw_only=True)
class TransposeConv2d(Weighted):
    """NHWC, with weights [O, H, W, I / groups].

    Input row `i` and weight row `k` add to output row `i * stride + k * dilation - top`, and
    likewise for columns. The output's shape decides the bottom and right edges.
    """

    window: Window
    groups: int = 1

    @property
    def macs(self) -> int:
        return self.input.size // self.input.shape[-1] * self.weights.size

    def compute(self, *inputs: Array) -> Array:
        image = inputs[0] - self.input.zero_point
        batch, height, width, channels = self.output.shape
        (step_y, step_x), (top, _, left, _) = self.window.stride, self.window.padding
        rows = max(image.shape[1] * step_y + self.window.extent[0], top + height)
        columns = max(image.shape[2] * step_x + self.window.extent[1], left + width)
        total = np.zeros((batch, rows, columns, channels), np.int64)
        for row, column in np.ndindex(*self.window.size):
            y, x = row * self.window.dilation[0], column * self.window.dilation[1]
            reached = total[:, y::step_y, x::step_x][:, : image.shape[1], : image.shape[2]]
            reached += _grouped_product(image, self.weights[:, row, column], self.groups)
        return self.finish(total[:, top : top + height, left : left + width] + self.bias)


@dataclass(frozen=True, eq=False, kw_only=True)
class Linear(Weighted):
    """[..., I] to [..., O], with weights [O, I]."""

    def compute(self, *inputs: Array) -> Array:
        centred = inputs[0] - self.input.zero_point
        return self.finish(exact_matmul(centred, self.weights.T) + self.bias)


@dataclass(frozen=True, eq=False, kw_only=True)
class Matmul(Rescaling):
    """[B, M, K] and [B, N, K] to [B, M, N]. Either batch may be 1."""

    @property
    def macs(self) -> int:
        return self.output.size * self.input.shape[-1]

    def compute(self, *inputs: Array) -> Array:
        left, right = (x - t.zero_point for x, t in zip(inputs, self.inputs, strict=True))
        return self.finish(exact_matmul(left, right.transpose(0, 2, 1)))
