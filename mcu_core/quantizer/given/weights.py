"""Finds the integers behind constants that were dequantized.

Importers and rewrites fold and rearrange such constants as floats. They are still whole multiples
of their scale, so the scale can be read back from them.
"""

from dataclasses import replace

import numpy as np
from torch.fx import Node

from mcu_core.base.arrays import Array
from mcu_core.ir.grids import Grid, Range
from mcu_core.quantizer.four_bits import can_be_packed
from mcu_core.quantizer.layers import Rounded
from mcu_core.quantizer.weights import WEIGHT_LIMITS

_TOLERANCE = 1e-3  # in steps
# How many steps the largest magnitude of a row may be, the likeliest first.
_PEAKS = (127, 128, *range(126, 0, -1))
_LOOKED_AT_FIRST = 16
# With fewer, as in a row of equal weights, the step would be too coarse for the bias.
_FEWEST_STEPS = 7


def _are_whole(steps: Array) -> Array:
    return np.asarray((np.abs(steps - np.rint(steps)) <= _TOLERANCE).all(-1))


def _row_scales(rows: Array) -> Array:
    """The step of which each row holds int8 multiples. It is 0 for a row without one."""
    scales, peaks = np.zeros(len(rows)), np.abs(rows).max(1)
    largest = np.take_along_axis(rows, np.argsort(-np.abs(rows), 1)[:, :_LOOKED_AT_FIRST], 1)
    for count in _PEAKS:
        tried = np.flatnonzero((scales == 0) & (peaks > 0))
        tried = tried[_are_whole(largest[tried] * count / peaks[tried, None])]
        steps = rows[tried] * count / peaks[tried, None]
        found = tried[_are_whole(steps) & (steps.max(1, initial=0) < 127.5)]
        scales[found] = peaks[found] / count
    return scales


def own_weights(layer: Node, values: Array, nearest: Rounded) -> tuple[Rounded, bool]:
    """The model's own integers, and whether every row has some. Other rows are as in `nearest`."""
    moved = np.moveaxis(values, nearest.axis, 0).astype(np.float64)
    rows = moved.reshape(len(moved), -1)
    shared = _row_scales(rows.reshape(1, -1))
    scales = np.repeat(shared, len(rows)) if shared else _row_scales(rows)
    # A finer step than that of `nearest` could overflow the accumulator.
    found = scales >= 0.99 * nearest.scales
    scales = np.where(found, scales, nearest.scales)
    steps = np.rint(rows / scales[:, None]).astype(np.int64)
    is_own = bool((found | ~rows.any(1)).all())
    # The search takes each step of narrower weights, such as those of 7 bits, for several.
    across = None if shared else 1
    common = np.gcd.reduce(steps, across, keepdims=True)
    is_coarser = np.abs(steps).max(across, keepdims=True) >= _FEWEST_STEPS * common
    common = np.where(is_coarser & (common > 0), common, 1)
    steps, scales = steps // common, scales * common.ravel()
    low, high = WEIGHT_LIMITS[4]
    bits = 4 if low <= steps.min() and steps.max() <= high and can_be_packed(layer) else 8
    laid_out = np.moveaxis(steps.reshape(moved.shape), 0, nearest.axis).astype(np.int8)
    return replace(nearest, steps=laid_out, scales=scales.astype(np.float32), bits=bits), is_own


def own_grid(values: Array) -> Grid | None:
    """The int8 grid on which a constant lies exactly, if there is one."""
    points = np.union1d(values.astype(np.float64), [0.0])
    span = Range(float(points[0]), float(points[-1])).span
    if len(points) > 256 or not 0 < span < np.inf:
        return None
    counts = np.arange(255, 0, -1)
    fitting = counts[_are_whole(points * counts[:, None] / span)]
    if not fitting.size:
        return None
    scale = span / fitting[0]
    return Grid(float(np.float32(scale)), -128 - round(points[0] / scale))
