"""Finds calibration samples, such as a sensor's glitch, that stretch a range by themselves."""

from collections.abc import Sequence

import numpy as np

_MANY_TIMES = 8.0
_FEWEST_OTHERS = 7
_MOST_NAMED = 3


def stretching_samples(tensor: str, extremes: Sequence[tuple[float, float]]) -> str | None:
    """A warning if there are any, given the tensor's lowest and highest value on each sample."""
    lows, highs = np.array(extremes, np.float64).T
    # Zero is always on the grid, so it is part of every range.
    lows, highs = np.minimum(lows, 0), np.maximum(highs, 0)
    widest_first = np.argsort(lows - highs, kind="stable")
    for count in range(1, _MOST_NAMED + 1):
        others = widest_first[count:]
        if np.count_nonzero(highs[others] - lows[others]) < _FEWEST_OTHERS * count:
            return None
        times = (highs.max() - lows.min()) / (highs[others].max() - lows[others].min())
        if times >= _MANY_TIMES:
            named = ", ".join(map(str, sorted(widest_first[:count])))
            subject = (
                f"sample {named} alone stretches" if count == 1 else f"samples {named} stretch"
            )
            return (
                f"Calibration {subject} the range of '{tensor}' {times:.0f} times over, which "
                "leaves the others few steps. Unless such values are real, remove "
                f"{'it' if count == 1 else 'them'} from the calibration data."
            )
    return None
