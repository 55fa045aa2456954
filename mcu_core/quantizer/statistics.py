"""What calibration records about each stored tensor."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from mcu_core.base.arrays import Array
from mcu_core.ir.grids import MASKED, Grid, Range
from mcu_core.quantizer.options import CalibrationMethod

# How many values are kept: enough to estimate an error, or to place the far ends of a tail.
_SAMPLE_SIZE, _TAIL_SAMPLE_SIZE = 1 << 13, 1 << 16
_OUTER_SHARE = 1e-4
_RUNNER_UP = 12
_SMALL_TENSOR = 32
_WIDEST_MARGIN = 0.2


@dataclass
class Statistics:
    """`sample` is a uniform draw of the values. `softmax_floor` is the lowest row maximum.

    `extremes` has the lowest and highest value on each calibration sample. `factor_limits` has the
    size beyond which the tensor should saturate, for a multiplication that reads it.
    """

    range: Range
    sample: Array = field(default_factory=lambda: np.zeros(1, np.float32))
    softmax_floor: float = -math.inf
    extremes: Array | None = None
    factor_limits: dict[Node, float] = field(default_factory=dict)


def _least_squares_range(seen: Range, values: Array) -> Range:
    def error(candidate: Range) -> float:
        return float(np.square(Grid.covering(candidate).round(values) - values).sum())

    shares = np.linspace(1, 0.2, 17).tolist()
    best = min((Range(seen.low, seen.high * share) for share in shares), key=error)
    best = min((Range(seen.low * share, best.high) for share in shares), key=error)
    return best.within(seen)


def is_whole(values: Array) -> bool:
    return bool(np.array_equal(values, np.rint(values)))


def _with_margin(seen: Range, lows: Array, highs: Array, size: int) -> Range:
    """Extends each end by the gap to the runners-up among the samples' sorted extremes.

    Bounded values have no gap. One clipped value matters most in a small tensor, so the margin
    shrinks as the tensor grows.
    """
    rank, weight = min(_RUNNER_UP, len(lows) // 4), min(1, math.sqrt(_SMALL_TENSOR / size))
    below, above = (
        weight * min(float(gap), _WIDEST_MARGIN * seen.span)
        for gap in (lows[rank] - seen.low, seen.high - highs[-1 - rank])
    )
    signs = Range(0 if seen.low >= 0 else -math.inf, 0 if seen.high <= 0 else math.inf)
    return Range(seen.low - below, seen.high + above).within(signs)


def row_maxima(values: Tensor, axis: int) -> Tensor:
    """Infinity for a row that is wholly masked."""
    peaks = values.amax(axis)
    return torch.where(peaks > 0.9 * MASKED, peaks, math.inf)


class Recorder:
    """Watches one tensor over `calls` samples. Without a method, its range is exactly that seen."""

    def __init__(
        self, calls: int, softmax_axes: tuple[int, ...], method: CalibrationMethod | None
    ) -> None:
        self._softmax_axes, self._method = softmax_axes, method
        kept = _TAIL_SAMPLE_SIZE if method in ("percentile", "mse") else _SAMPLE_SIZE
        self._per_call = max(kept // calls, 1)
        self._random = np.random.default_rng(0)
        self._drawn: list[Array] = []
        self._extremes: list[Array] = []
        self._size = 1
        self._floor = math.inf

    def add(self, batch: Tensor) -> None:
        """The first axis has an entry for each sample."""
        values = batch.reshape(len(batch), -1).numpy()
        extremes = np.stack([values.min(1), values.max(1)], 1)
        self._size, wanted = values.shape[1], self._per_call * len(values)
        if not np.isfinite(extremes).all():
            values = np.where(np.isneginf(values), np.float32(MASKED), values)
            rows = [row for row in (row[np.isfinite(row)] for row in values) if row.size]
            if not rows:
                return
            extremes = np.array([(row.min(), row.max()) for row in rows])
            values = np.concatenate(rows)
        values = values.ravel()
        if values.size > wanted:
            values = values[self._random.integers(values.size, size=wanted)]
        self._drawn.append(values.copy())
        self._extremes.append(extremes)
        for axis in self._softmax_axes if batch.dim() > 1 else ():
            floor = float(row_maxima(batch, axis % (batch.dim() - 1) + 1).min())
            self._floor = min(self._floor, floor)

    def statistics(self) -> Statistics:
        if not self._extremes:
            return Statistics(Range(0.0, 0.0))
        extremes = np.concatenate(self._extremes)
        lows, highs = np.sort(extremes.astype(np.float64), axis=0).T
        seen, sample = Range(float(lows[0]), float(highs[-1])), np.concatenate(self._drawn)
        chosen, method = seen, None if seen.is_masked else self._method
        if method == "minmax" and not is_whole(sample):
            chosen = _with_margin(seen, lows, highs, self._size)
        elif method == "percentile":
            chosen = Range(*np.quantile(sample, [_OUTER_SHARE, 1 - _OUTER_SHARE]).tolist())
        elif method == "mse":
            chosen = _least_squares_range(seen, sample)
        # The step is odd, as channel counts seldom are.
        thinned = sample[:: len(sample) // _SAMPLE_SIZE | 1].copy()
        floor = self._floor if math.isfinite(self._floor) else -math.inf
        return Statistics(chosen, thinned, floor, extremes)
