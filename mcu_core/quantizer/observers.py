"""What calibration records about each stored tensor."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchao.quantization.pt2e import ObserverBase

from mcu_core.base.arrays import Array
from mcu_core.ir.grids import MASKED, Grid, Range
from mcu_core.quantizer.options import CalibrationMethod

_SAMPLE_SIZE = 1 << 16
_THIN_SIZE = 1 << 13
_OUTER_SHARE = 1e-4
_RUNNER_UP = 12
_SMALL_TENSOR = 32
_WIDEST_MARGIN = 0.2


@dataclass
class Statistics:
    """`sample` is a uniform draw of the values. `softmax_floor` is the lowest row maximum."""

    range: Range
    sample: Array = field(default_factory=lambda: np.zeros(1, np.float32))
    softmax_floor: float = -math.inf


def _least_squares_range(seen: Range, values: Array) -> Range:
    def error(candidate: Range) -> float:
        return float(np.square(Grid.covering(candidate).round(values) - values).sum())

    shares = np.linspace(1, 0.2, 17).tolist()
    best = min((Range(seen.low, seen.high * share) for share in shares), key=error)
    best = min((Range(seen.low * share, best.high) for share in shares), key=error)
    return best.within(seen)


def thinned(sample: Array) -> Array:
    """Enough values to estimate an error. The step is odd, as channel counts seldom are."""
    return sample[:: len(sample) // _THIN_SIZE | 1]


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


class RangeObserver(ObserverBase):  # type: ignore[misc]
    """Records statistics, and later hands PT2E the grid that was chosen from them."""

    qscheme = torch.per_tensor_affine

    def __init__(self, calls: int, softmax_axes: tuple[int, ...], **_: Any) -> None:
        super().__init__(torch.int8)
        self._softmax_axes = softmax_axes
        self._per_call = max(_SAMPLE_SIZE // calls, 1)
        self._random = np.random.default_rng(0)
        self._drawn: list[Array] = []
        self._extremes: list[tuple[float, float]] = []
        self._size = 1
        self._floors: list[float] = []
        self.use(Grid(1.0))

    def forward(self, x: Tensor) -> Tensor:
        values = x.detach().numpy().ravel(order="K")
        low, high = values.min(), values.max()
        if not math.isfinite(float(high) - float(low)):
            values = np.where(np.isneginf(values), np.float32(MASKED), values)
            values = values[np.isfinite(values)]
            if not values.size:
                return x
            low, high = values.min(), values.max()
        self._extremes.append((float(low), float(high)))
        self._size = values.size
        if values.size > self._per_call:
            values = values[self._random.integers(values.size, size=self._per_call)]
        self._drawn.append(values.copy())
        if x.dim() > max(self._softmax_axes, default=x.dim()):
            self._floors += (float(row_maxima(x, axis).min()) for axis in self._softmax_axes)
        return x

    def statistics(self, method: CalibrationMethod | None) -> Statistics:
        """Without a method, the range is exactly that of the values seen."""
        if not self._extremes:
            return Statistics(Range(0.0, 0.0))
        floor = min(self._floors, default=math.inf)
        lows, highs = np.sort(np.array(self._extremes), axis=0).T
        seen, sample = Range(float(lows[0]), float(highs[-1])), np.concatenate(self._drawn)
        self._drawn = [sample]
        chosen = seen
        if seen.is_masked:
            method = None
        if method == "minmax" and not is_whole(sample):
            chosen = _with_margin(seen, lows, highs, self._size)
        elif method == "percentile":
            chosen = Range(*np.quantile(sample, [_OUTER_SHARE, 1 - _OUTER_SHARE]).tolist())
        elif method == "mse":
            chosen = _least_squares_range(seen, sample)
        return Statistics(chosen, sample, floor if math.isfinite(floor) else -math.inf)

    def use(self, grid: Grid) -> None:
        self._grid = grid
        self.dtype = getattr(torch, grid.dtype)
        self.quant_min, self.quant_max = grid.limits

    def calculate_qparams(self, **_: Any) -> tuple[float, int]:
        return self._grid.scale, self._grid.zero_point
