"""Pools, reductions and resampling."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from mcu_core import ir
from mcu_core.base.arrays import Array, Shape
from mcu_core.frontend.decompose.layers import adaptive_windows
from mcu_core.ir.grids import Grid
from mcu_core.ir.ops.wide import WideAvgPool, WideMaxPool
from mcu_core.lowering.call import NHWC, Call
from mcu_core.lowering.chains import INDEX
from mcu_core.lowering.emitter import grid_of, reach_of, safe_rescale
from mcu_core.lowering.views import View, permuted

_WEIGHT_SUM = 2048

# Indices and weights for each output, and the sum of weights that stands for 1.
Taps = tuple[Array, Array, int]


def _window(call: Call) -> ir.Window:
    """Ceil mode becomes more padding below and to the right."""
    _, size, stride, padding, dilation = call.args[:5]
    dilation = dilation if call.name == "max_pool2d" else (1, 1)
    window = ir.Window(tuple(size), tuple(stride), dilation=(dilation[0], dilation[1]))
    bottom, right = (
        max(
            (call.shape[2 + i] - 1) * stride[i]
            + window.extent[i]
            - call.input.shape[2 + i]
            - padding[i],
            0,
        )
        for i in (0, 1)
    )
    return ir.Window(
        window.size, window.stride, (padding[0], bottom, padding[1], right), window.dilation
    )


def _pool(call: Call, kind: type[ir.Op], window: ir.Window) -> View:
    x = call.out.arrange(call.input, NHWC)
    result = call.out.emit(kind, [x], permuted(call.shape, NHWC), window=window)
    return View.of(result, call.shape, NHWC)


def max_pool(call: Call) -> View:
    is_wide = call.input.tensor.dtype == "int16"
    return _pool(call, WideMaxPool if is_wide else ir.MaxPool, _window(call))


def average_pool(call: Call) -> View:
    window, x = _window(call), call.input.tensor
    if "int16" in (x.dtype, call.grid.dtype):
        # The conversion to the result's grid follows.
        finer = grid_of(x) if x.dtype == "int16" else Grid(x.scale / 128, 0, "int16")
        widened = replace(call, view=lambda node: call.out.convert(call.view(node), finer))
        return _pool(widened, WideAvgPool, window)
    if call.grid == grid_of(call.input.tensor):
        return _pool(call, ir.AvgPool, window)
    taps = []
    for i, size in enumerate(call.input.shape[2:]):
        starts = [n * window.stride[i] - window.padding[2 * i] for n in range(call.shape[2 + i])]
        taps.append(_averaging([range(max(s, 0), min(s + window.size[i], size)) for s in starts]))
    return _resample(call, *taps)


def adaptive_average_pool(call: Call) -> View:
    windows = map(adaptive_windows, call.input.shape[2:], call.shape[2:])
    return _resample(call, *map(_averaging, windows))


def _averaging(windows: Sequence[range]) -> Taps:
    lengths = np.array([len(window) for window in windows])[:, None]
    unit = min(math.lcm(*map(len, windows)), _WEIGHT_SUM)
    places = np.arange(lengths.max() + 1)
    weights = np.diff(np.rint(np.minimum(places, lengths) * unit / lengths))
    starts = np.array([window.start for window in windows])[:, None]
    return starts + np.minimum(places[:-1], lengths - 1), weights, unit


def bilinear(call: Call) -> View:
    """Resizing a ramp tells where torch samples, for every combination of its arguments."""
    height, width = call.input.shape[2:]
    ramps = np.mgrid[:height, :width][None].astype(np.float64)
    assert callable(call.node.target)
    sampled = call.node.target(torch.from_numpy(ramps), *call.args[1:])[0].numpy()
    taps = []
    for places, size in ((sampled[0, :, 0], height), (sampled[1, 0], width)):
        first, share = np.divmod(np.rint(places * _WEIGHT_SUM).astype(np.int64), _WEIGHT_SUM)
        indices = np.minimum(np.stack([first, first + 1], 1), size - 1)
        taps.append((indices, np.stack([_WEIGHT_SUM - share, share], 1), _WEIGHT_SUM))
    return _resample(call, *taps)


def _resample(call: Call, *taps: Taps) -> View:
    (rows, row_weights, row_unit), (columns, column_weights, column_unit) = taps
    x, unit = call.out.arrange(call.input, NHWC), row_unit * column_unit
    result = call.out.emit(
        ir.Resample,
        [x],
        permuted(call.shape, NHWC),
        call.grid,
        rows=rows.astype(np.int32),
        row_weights=row_weights.astype(np.int16),
        columns=columns.astype(np.int32),
        column_weights=column_weights.astype(np.int16),
        rescale=safe_rescale(x.scale / unit / call.grid.scale, unit * reach_of(x)),
        clamp=call.clamp,
    )
    return View.of(result, call.shape, NHWC)


def _reduced_together(call: Call) -> tuple[Shape, Shape]:
    """An order in which the reduced axes are neighbours, and [outer, N, inner] in it."""
    view, axes = call.input, np.atleast_1d(call.args[1]).tolist()
    order = view.order()
    reduced = [axis for axis in order if axis in axes]
    last = order.index(max(reduced, key=lambda axis: (view.shape[axis] > 1, order.index(axis))))
    outer, inner = (
        [axis for axis in part if axis not in axes] for part in (order[:last], order[last:])
    )
    sizes = tuple(math.prod(permuted(view.shape, part)) for part in (outer, reduced, inner))
    return (*outer, *reduced, *inner), sizes


def _reduce(call: Call, kind: type[ir.Op], *grid: Any, **fields: Any) -> View:
    order, sizes = _reduced_together(call)
    x = call.out.arrange(call.input, order, sizes)
    result = call.out.emit(kind, [x], (sizes[0], sizes[2]), *grid, **fields)
    return View.of(result, call.shape, order)


def sum_or_mean(call: Call) -> View:
    view, (order, (outer, count, inner)) = call.input, _reduced_together(call)
    x = view.tensor
    if call.name == "mean" and x.dtype == "int8" and call.grid == grid_of(x):
        if len(view.shape) == 4 and call.args[1] == [2, 3] and view.holds(NHWC):
            return _pool(call, ir.AvgPool, ir.Window((view.shape[2], view.shape[3])))
        image = call.out.arrange(view, order, (1, outer, count, inner))
        result = call.out.emit(
            ir.AvgPool, [image], (1, outer, 1, inner), window=ir.Window((1, count))
        )
        return View.of(result, call.shape, order)
    factor = x.scale / call.grid.scale / (count if call.name == "mean" else 1)
    rescale = safe_rescale(factor, count * reach_of(x))
    return _reduce(call, ir.ReduceSum, call.grid, rescale=rescale, clamp=call.clamp)


def amax(call: Call) -> View:
    return _reduce(call, ir.ReduceMax)


def argmax(call: Call) -> View:
    return _reduce(call, ir.Argmax, INDEX)
