"""Pools, reductions, bilinear resizing, and functions along the last axis."""

import math
from dataclasses import replace

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array, Shape
from mcu_core.frontend.importers.tflite.call import Call, Rules, require
from mcu_core.frontend.importers.tflite.integer.builder import IntegerBuilder, grid_of
from mcu_core.frontend.importers.tflite.integer.operands import (
    activation,
    checked_grid,
    fused_clamp,
    lookup,
)
from mcu_core.frontend.importers.tflite.windows import reduced_axes, resized_shape, window_over
from mcu_core.ir.grids import SOFTMAX_GRID, Grid
from mcu_core.ir.ops.tflite_rows import CoarseLogSoftmax, FineSoftmax, L2Normalize
from mcu_core.ir.ops.wide import WideAvgPool, WideMaxPool
from mcu_core.ir.ops.wide_softmax import OUTPUT_SCALE, WideSoftmax

rules = Rules()


@rules.on("AVERAGE_POOL_2D", "MAX_POOL_2D")
def _pool(b: IntegerBuilder, call: Call) -> ir.Tensor:
    """It works on the stored values, whatever the two scales."""
    x, grid = activation(b, call, 0), grid_of(call.output)
    window = window_over(call, x.shape, (call["filter_height"], call["filter_width"]))
    kinds = (ir.MaxPool, WideMaxPool) if call.kind == "MAX_POOL_2D" else (ir.AvgPool, WideAvgPool)
    shape = (x.shape[0], *window.output_size(*x.shape[1:3]), x.shape[3])
    kind, source = kinds[x.dtype == "int16"], b.view(x, x.shape, grid)
    return b.emit(kind, [source], shape, grid, window=window, clamp=fused_clamp(call))


def _along_middle(b: IntegerBuilder, call: Call, x: ir.Tensor) -> tuple[ir.Tensor, Shape]:
    """The input of a reduction as [outer, N, inner], and its output's shape."""
    axes, shape = reduced_axes(call, x.shape)
    long = [axis for axis in axes if x.shape[axis] > 1]
    kept = [axis for axis in range(len(x.shape)) if axis not in long]
    outer = [axis for axis in kept if axis < max(long, default=0)]
    order = [*outer, *long, *kept[len(outer) :]]
    sizes = [
        math.prod(x.shape[axis] for axis in part) for part in (outer, long, kept[len(outer) :])
    ]
    return b.reshape(b.transpose(x, order), sizes), shape


@rules.on("MEAN", "SUM")
def _sum(b: IntegerBuilder, call: Call) -> ir.Tensor:
    x, shape = _along_middle(b, call, activation(b, call, 0))
    grid, count = grid_of(call.output), x.shape[1]
    rescale = ir.Rescale.of(x.scale / grid.scale)
    if call.kind == "MEAN":
        bits = min(count.bit_length() - 1, 31 + int(rescale.shift[0]))
        multiplier = (rescale.multiplier.astype(np.int64) << bits) // count
        rescale = ir.Rescale(multiplier.astype(np.int32), rescale.shift - bits)
    total = b.emit(ir.ReduceSum, [x], x.shape[::2], grid, rescale=rescale, clamp=grid.limits)
    return b.reshape(total, shape)


def _reversed_order(b: IntegerBuilder, x: ir.Tensor) -> ir.Tensor:
    """Swaps the largest int8 value with the smallest, and so on."""
    require(x.dtype == "int8", f"it does not take {x.dtype}")
    return lookup(b, x, grid_of(x), lambda values: ~(values + x.zero_point))


@rules.on("REDUCE_MAX", "REDUCE_MIN", "REDUCE_ANY", "REDUCE_ALL")
def _extreme(b: IntegerBuilder, call: Call) -> ir.Tensor:
    grid = grid_of(call.tensor(0))
    require(grid == grid_of(call.output), "its input and output are quantized differently")
    x, shape = _along_middle(b, call, b.operand(call, 0))
    lowest = call.kind in ("REDUCE_MIN", "REDUCE_ALL")
    y = b.emit(ir.ReduceMax, [_reversed_order(b, x) if lowest else x], x.shape[::2], grid)
    return b.reshape(_reversed_order(b, y) if lowest else y, shape)


@rules.on("ARG_MAX", "ARG_MIN")
def _position_of_extreme(b: IntegerBuilder, call: Call) -> ir.Tensor:
    x, shape = _along_middle(b, call, b.operand(call, 0))
    ordered = _reversed_order(b, x) if call.kind == "ARG_MIN" else x
    return b.reshape(b.emit(ir.Argmax, [ordered], x.shape[::2], grid_of(call.output)), shape)


def _bilinear_taps(call: Call, inputs: int, outputs: int) -> tuple[Array, Array]:
    """Two sources for each output, and their weights in 1024ths."""
    corners = bool(call["align_corners"]) and outputs > 1
    step = (1024 * (inputs - corners) + (outputs - corners) // 2) // (outputs - corners)
    positions = np.arange(outputs) * step + (step // 2 - 512 if call["half_pixel_centers"] else 0)
    first, share = np.divmod(np.clip(positions, 0, 1024 * (inputs - 1)), 1024)
    sources = np.stack([first, np.minimum(first + 1, inputs - 1)], axis=1)
    return sources.astype(np.int32), np.stack([1024 - share, share], axis=1).astype(np.int16)


@rules.on("RESIZE_BILINEAR")
def _resize_bilinear(b: IntegerBuilder, call: Call) -> ir.Tensor:
    """It rounds the stored values away from 0, not from the zero point."""
    x = activation(b, call, 0, "int8")
    shape, uncentred = resized_shape(call, x.shape), replace(grid_of(x), zero_point=0)
    (rows, row_weights), (columns, column_weights) = (
        _bilinear_taps(call, x.shape[axis], shape[axis]) for axis in (1, 2)
    )
    # The largest multiplier leaves these sums as they are, so only the shift rounds.
    rescale = ir.Rescale(np.array([2**31 - 1], np.int32), np.array([-20], np.int32))
    return b.emit(
        ir.Resample,
        [b.view(x, x.shape, uncentred)],
        shape,
        uncentred,
        rows=rows,
        row_weights=row_weights,
        columns=columns,
        column_weights=column_weights,
        rescale=rescale,
    )


def _fixed_output(call: Call, expected: Grid) -> Grid:
    grid = grid_of(call.output)
    near = math.isclose(grid.scale, expected.scale, rel_tol=1e-3)
    fits = near and replace(grid, scale=expected.scale) == expected
    require(fits, f"its output needs scale {expected.scale} and zero point {expected.zero_point}")
    return grid


@rules.on("SOFTMAX")
def _softmax(b: IntegerBuilder, call: Call) -> ir.Tensor:
    scale = checked_grid(call.tensor(0)).scale * call["beta"]
    require(scale > 0, "its beta is not positive")
    x = b.operand(call, 0)
    if x.dtype == "int16":
        grid = _fixed_output(call, Grid(OUTPUT_SCALE, 0, "int16"))
        return b.emit(WideSoftmax, [x], x.shape, grid, **WideSoftmax.parameters(scale))
    fine = call.output.dtype == "int16"
    grid = _fixed_output(call, Grid(2.0**-16, -32768, "int16") if fine else SOFTMAX_GRID)
    return b.emit(
        FineSoftmax if fine else ir.Softmax, [x], x.shape, grid, **ir.Softmax.parameters(scale)
    )


@rules.on("LOG_SOFTMAX")
def _log_softmax(b: IntegerBuilder, call: Call) -> ir.Tensor:
    x, grid = activation(b, call, 0, "int8"), _fixed_output(call, Grid(1 / 16, 127))
    require(x.scale < 15, "its input's scale is not below 15")
    return b.emit(CoarseLogSoftmax, [x], x.shape, grid, **ir.Softmax.parameters(x.scale))


@rules.on("L2_NORMALIZATION")
def _l2_normalization(b: IntegerBuilder, call: Call) -> ir.Tensor:
    require(not call["fused_activation_function"], "it has a fused activation")
    x = activation(b, call, 0, "int8")
    return b.emit(L2Normalize, [x], x.shape, grid_of(call.output))
