"""Turns what follows a sum of squares into integer tables."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir.grids import Grid, fill_undefined
from mcu_core.ir.ops.power import (
    FRACTION_BITS,
    LARGEST_ENTRY,
    LARGEST_OFFSET,
    LARGEST_WEIGHT,
    Bands,
    Curve,
)

Function = Callable[[Array], Array]

_MOST_BITS = 6
_CHECKED_BITS = 8
# The error that a curve may have: so many steps of the output, plus a share of the value.
_TOLERANCES = {"int8": (1 / 8, 0.0), "int16": (1.0, 2.0**-12)}
_ROOT_TOLERANCE = (1.0, 6e-4)


def _points(first: int, last: int, bits: int) -> Array:
    """[octaves, 2**bits]: even steps within each doubling from 2**first up to 2**last."""
    return np.outer(2.0 ** np.arange(first, last), 1 + np.arange(1 << bits) / (1 << bits))


def fit_curve(
    function: Function, largest: int, limits: tuple[int, int], tolerance: tuple[float, float]
) -> Curve:
    """The smallest table that follows a function from 0 to `largest`, within `limits`."""

    def entries(values: Array) -> Array:
        results = fill_undefined(function(values.ravel())).reshape(values.shape)
        return np.asarray(np.rint(np.clip(results, -LARGEST_ENTRY, LARGEST_ENTRY)), np.int32)

    points = np.floor(_points(0, max(largest.bit_length(), 1), _CHECKED_BITS))
    wanted = np.clip(entries(points), *limits).astype(np.int64)
    allowed = tolerance[0] + tolerance[1] * np.abs(wanted)
    # Beyond the octaves in which the result changes, the ends of the table serve.
    ends = np.clip(entries(np.array([0, points[-1, -1]])), *limits)
    rising, falling = ((np.abs(wanted - end) > allowed / 2).any(1) for end in ends)
    first = int(rising.argmax())
    last = max(len(points) - int(falling[::-1].argmax()) if falling.any() else 0, first)
    for bits in range(_MOST_BITS + 1):
        knots = np.concatenate([[0], _points(first, last, bits).ravel(), [2.0**last]])
        curve = Curve(entries(knots), first, bits)
        if (np.abs(np.clip(curve(points), *limits) - wanted) <= allowed).all():
            break
    return curve


def _bands(weights: Array, offsets: Array, root: Curve | None) -> Bands:
    used = [np.flatnonzero(band) for band in weights]
    spans = [(int(bins[0]), int(bins[-1]) + 1) if bins.size else (0, 0) for bins in used]
    kept = [band[start:end] for band, (start, end) in zip(weights, spans, strict=True)]
    return Bands(
        np.array([start for start, _ in spans], np.uint16),
        np.array([end - start for start, end in spans], np.uint16),
        np.concatenate(kept).astype(np.uint16),
        np.rint(np.minimum(offsets, LARGEST_OFFSET)).astype(np.int64),
        root,
    )


def ending_fields(
    unit: float,
    largest: int,
    bank: tuple[Array, Array] | None,
    root: Function | None,
    function: Function,
    grid: Grid,
) -> dict[str, Any]:
    """The `bands` and `curve` for integer powers up to `largest`, each step of which is `unit`."""
    bands = None
    if bank is not None:
        curve = None
        if root is not None:
            top = float(root(np.array([largest * unit]))[0])
            powers, unit = unit, (top or 1) / LARGEST_ENTRY
            limits = (0, LARGEST_ENTRY)
            curve = fit_curve(lambda p: root(p * powers) / unit, largest, limits, _ROOT_TOLERANCE)
            largest = LARGEST_ENTRY
        weights, offsets = (np.asarray(x, np.float64) for x in bank)
        step = float(weights.max()) / LARGEST_WEIGHT or 1.0
        steps = np.rint(weights / step)
        sum_unit = unit * step
        bands = _bands(steps, offsets / sum_unit, curve)
        largest = min(largest * int(steps.sum(1).max()) + int(bands.offsets.max()), 2**64 - 1)
    else:
        sum_unit = unit

    def fine_steps(sums: Array) -> Array:
        return (function(sums * sum_unit) / grid.scale + grid.zero_point) * (1 << FRACTION_BITS)

    low, high = (limit << FRACTION_BITS for limit in grid.limits)
    steps_off, share = _TOLERANCES[grid.dtype]
    tolerance = (steps_off * (1 << FRACTION_BITS), share)
    return {"bands": bands, "curve": fit_curve(fine_steps, largest, (low, high), tolerance)}
