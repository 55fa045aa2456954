"""Convolutions and matrix products on int8. Padding holds the input's zero point."""

from dataclasses import dataclass, field

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir.ops.base import Op, Rescaling, exact_matmul
from mcu_core.ir.ops.window import Window, require_valid_steps, require_window
from mcu_core.ir.tensor import Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class Weighted(Rescaling):
    """Sums `(input - zero_point) * weight` and the bias.

    Weights are int8. With `weight_bits=4` they lie within -8..7, so that a kernel may pack them.
    """

    weights: Array = field(repr=False)
    bias: Array = field(repr=False)  # int32, one for each output channel
    weight_bits: int = 8

    @property
    def macs(self) -> int:
        return self.output.size * (self.weights.size // self.output.shape[-1])

    def require_filters(self, filters: Array) -> None:
        """For `check`, given the weights with a row for each output channel."""
        self.require_type((self.input, self.output), "int8")
        self.require_array("bias", self.bias, "int32", [len(filters)])
        self.require(self.weight_bits in (4, 8), "its weights must have 4 or 8 bits")
        half = 1 << (self.weight_bits - 1)
        self.require(
            -half <= int(filters.min()) and int(filters.max()) < half,
            f"its weights must fit {self.weight_bits} bits",
        )
        self.require_finish(largest_sums(filters, self.bias, self.input))


def largest_sums(filters: Array, bias: Array, source: Tensor) -> Array:
    """For each row of `filters`, the largest size of `filter . (input - zero_point) + bias`."""
    axes = tuple(range(1, filters.ndim))
    positive = np.maximum(filters, 0).sum(axes, np.int64)
    negative = np.minimum(filters, 0).sum(axes, np.int64)
    low, high = (limit - source.zero_point for limit in source.limits)
    ends = (positive * high + negative * low + bias, positive * low + negative * high + bias)
    return np.asarray(np.maximum(np.abs(ends[0]), np.abs(ends[1])))


def require_grouped(op: Op, weights: Array, window: Window, groups: int) -> None:
    """For the `check` of a convolution with weights [O, H, W, I / groups]."""
    inputs, outputs = op.input.shape[-1], op.output.shape[-1]
    op.require(
        groups >= 1 and inputs % groups == outputs % groups == 0,
        "its groups must divide its channels",
    )
    op.require_array("weights", weights, "int8", [outputs, *window.size, inputs // groups])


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

    def check(self) -> None:
        require_window(self, self.window, len(self.weights))
        require_grouped(self, self.weights, self.window, self.groups)
        self.require_filters(self.weights)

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

    def check(self) -> None:
        channels = self.input.shape[-1] * self.depth_multiplier
        require_window(self, self.window, channels)
        self.require_array("weights", self.weights, "int8", [*self.window.size, channels])
        self.require_filters(self.weights.transpose(2, 0, 1))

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

    def check(self) -> None:
        require_valid_steps(self, self.window)
        self.require(self.input.shape[0] == self.output.shape[0], "it must keep the batch")
        require_grouped(self, self.weights, self.window, self.groups)
        self.require_filters(self.weights)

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

    row_by_row = True

    def check(self) -> None:
        self.require_tensors(1)
        *rows, depth = self.input.shape
        self.require_output_shape([*rows, len(self.weights)])
        self.require_array("weights", self.weights, "int8", [len(self.weights), depth])
        self.require_filters(self.weights)

    def compute(self, *inputs: Array) -> Array:
        centred = inputs[0] - self.input.zero_point
        return self.finish(exact_matmul(centred, self.weights.T) + self.bias)


@dataclass(frozen=True, eq=False, kw_only=True)
class Matmul(Rescaling):
    """[B, M, K] and [B, N, K] to [B, M, N]. Either batch may be 1."""

    @property
    def macs(self) -> int:
        return self.output.size * self.input.shape[-1]

    def check(self) -> None:
        self.require_tensors(2, rank=3)
        self.require_type((*self.inputs, self.output), "int8")
        left, right = self.inputs
        self.require(right.shape[2:] == left.shape[2:], "its inputs must end in one axis, K")
        batches = {left.shape[0], right.shape[0]}
        self.require(len(batches - {1}) <= 1, "its batches must be equal, or one of them 1")
        self.require_output_shape([max(batches), left.shape[1], right.shape[1]])
        self.require_finish(left.shape[2] * left.reach * right.reach)

    def compute(self, *inputs: Array) -> Array:
        left, right = (x - t.zero_point for x, t in zip(inputs, self.inputs, strict=True))
        return self.finish(exact_matmul(left, right.transpose(0, 2, 1)))
