"""Bilinear resizing and uneven averages, with the int8 weights that the NPU has."""

from dataclasses import dataclass

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.ir.grids import Grid
from mcu_core.lowering.emitter import grid_of
from mcu_ethos_u.passes.layers import Layers
from mcu_ethos_u.passes.rewrite import Rewrite

_NATIVE_FACTORS = (2, 4)


@dataclass(frozen=True)
class ExpandResampling(Rewrite):
    """A depthwise convolution where all outputs have one window, or else a matrix for each axis."""

    name = "expand-resampling"
    exact = False

    def replacement(self, op: ir.Op, new: Layers) -> ir.Tensor | None:
        if not isinstance(op, ir.Resample) or op.rescale.per_channel:
            return None
        batch, height, width, _ = op.input.shape
        rows = _matrix(op.rows, op.row_weights, height)
        columns = _matrix(op.columns, op.column_weights, width)
        if (tall := _box(rows)) and (wide := _box(columns)):
            (size, stride), weight = zip(tall, wide, strict=True), rows.max() * columns.max()
            x = op.input
            for axis in (0, 1):
                x = new.slice(
                    x, 1 + axis, 0, (op.output.shape[1 + axis] - 1) * stride[axis] + size[axis]
                )
            return _depthwise(new, op, x, np.ones(size), weight, stride)
        factor = len(rows) // height
        if (
            batch == 1
            and factor in _NATIVE_FACTORS
            and _is_tent(rows, factor)
            and _is_tent(columns, factor)
        ):
            return _smoothed_repetition(new, op, factor, rows[0].sum() * columns[0].sum())
        # No sum of weights is above 1 here, so the values between the two axes cannot saturate.
        totals = [np.abs(matrix).sum(1).max() for matrix in (rows, columns)]
        gain = totals[0] * totals[1] * op.rescale.factor[0] * op.output.scale / op.input.scale
        between = Grid(op.input.scale / 128, 0, "int16")
        x = _mixed(new, new.transpose(op.input, 0, 3, 2, 1), rows / totals[0], 1, between)
        x = new.transpose(x, 0, 1, 3, 2)
        x = _mixed(new, x, columns / totals[1], gain, grid_of(op.output), clamp=op.clamp)
        return new.transpose(x, 0, 2, 3, 1)


def _matrix(indices: Array, weights: Array, length: int) -> Array:
    matrix = np.zeros((len(indices), length))
    np.add.at(matrix, (np.arange(len(indices))[:, None], indices), weights)
    return matrix


def _box(matrix: Array) -> tuple[int, int] | None:
    """The size and stride, if each output weighs a window of the input evenly."""
    size, starts = np.count_nonzero(matrix[0]), np.argmax(matrix != 0, axis=1)
    stride = int(starts[1]) if len(starts) > 1 else 1
    places = np.arange(matrix.shape[1]) - stride * np.arange(len(matrix))[:, None]
    fits = size and stride and (len(matrix) - 1) * stride + size <= matrix.shape[1]
    is_box = np.array_equal(matrix, matrix.max() * ((places >= 0) & (places < size)))
    return (int(size), stride) if fits and is_box else None


def _is_tent(matrix: Array, factor: int) -> bool:
    """Whether this is linear interpolation between pixel centres."""
    count, length = matrix.shape
    places = np.clip((np.arange(count) + 0.5) / factor - 0.5, 0, length - 1)
    tent = np.maximum(1 - np.abs(places[:, None] - np.arange(length)), 0)
    return count == factor * length and np.array_equal(matrix, tent * matrix[0].sum())


def _depthwise(
    new: Layers,
    op: ir.Resample,
    x: ir.Tensor,
    taps: Array,
    unit: float,
    stride: tuple[int, int] = (1, 1),
) -> ir.Tensor:
    """`unit` is the reference's weight for a tap of 1."""
    channels = x.shape[3]
    return new.variant(
        x,
        op.output.shape,
        ir.DepthwiseConv2d,
        weights=np.repeat(taps[..., None], channels, axis=2).astype(np.int8),
        bias=np.zeros(channels, np.int32),
        rescale=ir.Rescale.of(op.rescale.factor * unit),
        window=ir.Window((taps.shape[0], taps.shape[1]), stride),
    )


def _smoothed_repetition(new: Layers, op: ir.Resample, factor: int, total: float) -> ir.Tensor:
    """Repeats each pixel, and smooths with a box as wide as one of them."""
    x = op.input
    for axis in (1, 2):
        edges = [new.slice(x, axis, index, 1) for index in (0, x.shape[axis] - 1)]
        x = new.concat([edges[0], x, edges[1]], axis)
    _, height, width, channels = x.shape
    x = new.reshape(x, height, 1, width, 1, channels)
    shape = (height, factor, width, factor, channels)
    x = new.emit(ir.Slice, [x], shape, starts=(0,) * 5, steps=(1, 0, 1, 0, 1))
    x = new.reshape(x, 1, height * factor, width * factor, channels)
    margins = (0, factor // 2, factor // 2, 0)
    x = new.emit(
        ir.Slice,
        [x],
        np.subtract(x.shape, np.multiply(margins, 2)).tolist(),
        starts=margins,
        steps=(1,) * 4,
    )
    line = np.array([1, *[2] * (factor - 1), 1])
    return _depthwise(new, op, x, np.outer(line, line), total / line.sum() ** 2)


def _mixed(
    new: Layers, x: ir.Tensor, matrix: Array, gain: float, grid: Grid, **clamp: tuple[int, int]
) -> ir.Tensor:
    """Rounds each row of weights so that it keeps its sum."""
    sums = matrix.sum(1, keepdims=True)
    shares = matrix / np.where(sums, sums, 1)
    steps = np.floor(126 / np.maximum(np.abs(shares).max(1, keepdims=True), 1e-9))
    weights = np.diff(np.rint(np.cumsum(shares, 1) * steps), prepend=0)
    return new.linear(x, weights, (gain * sums / steps).ravel(), grid, **clamp)
