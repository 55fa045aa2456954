"""Pools, reductions and resampling."""

from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir.ops.base import ACTIVATIONS, INT32_MAX, Op, Rescaling
from mcu_core.ir.ops.window import Window, require_window


def _require_reduction(op: Op) -> None:
    op.require_tensors(1)
    op.require(len(op.input.shape) == 3, "its input must be [outer, N, inner]")
    op.require_output_shape(op.input.shape[::2])


@dataclass(frozen=True, eq=False, kw_only=True)
class Pool(Op):
    """NHWC int8, with the input's quantization. Padding is ignored; no window is all padding."""

    window: Window
    clamp: tuple[int, int] = (-128, 127)

    def check(self) -> None:
        require_window(self, self.window, self.input.shape[-1])
        self.require_type((self.input, self.output), "int8")
        self.require_clamp(self.clamp)
        taps = self.window.size[0] * self.window.size[1]
        self.require(128 * taps <= INT32_MAX, "its sums can overflow 32 bits")
        self.require(
            self.window.always_meets(*self.input.shape[1:3]), "no window may be all padding"
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class MaxPool(Pool):
    def compute(self, *inputs: Array) -> Array:
        taps = (pixels for _, _, pixels in self.window.taps(inputs[0], -128))
        return np.asarray(np.clip(reduce(np.maximum, taps), *self.clamp))


@dataclass(frozen=True, eq=False, kw_only=True)
class AvgPool(Pool):
    """Divides the sum of the stored values by their number, halves away from zero."""

    def compute(self, *inputs: Array) -> Array:
        total, count = (
            reduce(np.add, (pixels for _, _, pixels in self.window.taps(image, 0)))
            for image in (inputs[0], np.ones_like(inputs[0][..., :1]))
        )
        mean = np.sign(total) * ((np.abs(total) + count // 2) // count)
        return np.asarray(np.clip(mean, *self.clamp))


@dataclass(frozen=True, eq=False, kw_only=True)
class ReduceSum(Rescaling):
    """[outer, N, inner] to [outer, inner], on int8 or int16. A mean is a sum with a rescale."""

    def check(self) -> None:
        _require_reduction(self)
        self.require_type((self.input, self.output), *ACTIVATIONS)
        self.require_finish(self.input.shape[1] * self.input.reach)

    def compute(self, *inputs: Array) -> Array:
        return self.finish((inputs[0] - self.input.zero_point).sum(axis=1))


@dataclass(frozen=True, eq=False, kw_only=True)
class ReduceMax(Op):
    """[outer, N, inner] to [outer, inner], with the input's type and quantization."""

    def check(self) -> None:
        _require_reduction(self)
        self.require_type(self.inputs, self.output.dtype)

    def compute(self, *inputs: Array) -> Array:
        return np.asarray(inputs[0].max(axis=1))


@dataclass(frozen=True, eq=False, kw_only=True)
class Argmax(Op):
    """[outer, N, inner] to int32 [outer, inner]. The first of equal values wins."""

    def check(self) -> None:
        _require_reduction(self)
        self.require_type(self.outputs, "int32")

    def compute(self, *inputs: Array) -> Array:
        return np.asarray(inputs[0].argmax(axis=1))


@dataclass(frozen=True, eq=False, kw_only=True)
class Resample(Rescaling):
    """Separable weighted sums over NHWC int8: bilinear resizing, and uneven average pools.

    Output row `y` sums the input rows `rows[y, k]` with the weights `row_weights[y, k]`, and
    likewise for columns. Indices are int32. Weights are int16, and sum to at most 2048.
    """

    rows: Array = field(repr=False)
    row_weights: Array = field(repr=False)
    columns: Array = field(repr=False)
    column_weights: Array = field(repr=False)

    def check(self) -> None:
        self.require_tensors(1, rank=4)
        self.require_type((self.input, self.output), "int8")
        batch, height, width, channels = self.input.shape
        self.require_output_shape([batch, len(self.rows), len(self.columns), channels])
        largest = self.input.reach
        axes = ((self.rows, self.row_weights, height), (self.columns, self.column_weights, width))
        for indices, weights, size in axes:
            self.require(indices.ndim == 2, "its indices must have a row for each output")
            self.require_array("weights", weights, "int16", indices.shape)
            self.require(
                indices.min() >= 0 and indices.max() < size, "it must read within its input"
            )
            largest *= int(np.abs(weights.astype(np.int64)).sum(1).max())
        self.require_finish(largest)

    def compute(self, *inputs: Array) -> Array:
        image = inputs[0] - self.input.zero_point
        tall = np.einsum("nykxc,yk->nyxc", image[:, self.rows], self.row_weights)
        total = np.einsum("nyxkc,xk->nyxc", tall[:, :, self.columns], self.column_weights)
        return self.finish(total)
