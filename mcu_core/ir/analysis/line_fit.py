"""Requantization with one rounding, where that provably gives the reference's bytes.

Rescaling and clamping is a rising staircase with at most 255 steps. The search looks for a
straight line that passes between the two sides of every step.
"""

from dataclasses import dataclass

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir.analysis.bounds import Requantization

# These keep every product and bound below inside int64.
MAX_SHIFT = 22
_MAX_SUM = 1 << 29
_UNBOUNDED = 1 << 61
_MAX_OFFSET = 1 << 21


@dataclass(frozen=True, eq=False)
class Lines:
    """`((((sum + offset) * multiplier) >> 32) + addend) >> shift`, to be clamped, by channel."""

    offset: Array
    multiplier: Array
    addend: Array
    shift: Array

    def unshifted(self, sums: Array) -> Array:
        return np.asarray((((sums + self.offset) * self.multiplier) >> 32) + self.addend)


def fit_lines(
    exact: Requantization, bias: Array | int = 0, max_shift: int = MAX_SHIFT
) -> Lines | None:
    """Lines over sums that lack `bias`, which the lines then include.

    All channels get the same shift if that is possible. None if some channel has no line, which
    is usual where negative values survive the clamp, since they round the other way.
    """
    widest = np.maximum(abs(exact.low - bias), abs(exact.high - bias)).max()
    right_shift = np.where(exact.multiplier == 0, 31, exact.right_shift)
    if not exact.monotonic or widest >= _MAX_SUM or not right_shift.all():
        return None
    steps = exact.thresholds()
    points = np.clip(np.vstack([steps - 1, steps, exact.low, exact.high]), exact.low, exact.high)
    levels = exact.op.finish(points)
    finest = np.minimum(right_shift - 1, max_shift)
    for shift in (np.full_like(finest, finest.min()), finest):
        if lines := _fit(exact, points - bias, levels, shift):
            break
    else:
        return None
    proved = exact.agrees(lambda sums: lines.unshifted(sums - bias) >> lines.shift)
    return lines if proved.all() else None


def _fit(exact: Requantization, sums: Array, levels: Array, shift: Array) -> Lines | None:
    floors = np.where(levels > exact.clamp[0], levels << (32 + shift), -_UNBOUNDED)
    ceilings = np.where(levels < exact.clamp[1], ((levels + 1) << (32 + shift)) - 1, _UNBOUNDED)
    ideal = exact.multiplier >> np.maximum(exact.right_shift - 1 - shift, 0)
    found = np.zeros((3, shift.size), np.int64)
    missing = np.arange(shift.size)
    for nudge in (0, 1, -1, 2, -4, 5):
        slopes = np.clip(ideal[missing] + nudge, 0, (1 << 31) - 1)
        products = sums[:, missing] * slopes
        least = (floors[:, missing] - products).max(axis=0)
        most = (ceilings[:, missing] - products).min(axis=0)
        failed = []
        for index, channel in enumerate(missing):
            line = _split_intercept(int(slopes[index]), int(least[index]), int(most[index]))
            if line is None:
                failed.append(channel)
            else:
                found[:, channel] = line
        if not failed:
            return Lines(found[0], found[1], found[2], shift)
        missing = np.array(failed)
    return None


def _split_intercept(slope: int, least: int, most: int) -> tuple[int, int, int] | None:
    """(offset, slope, addend) with `offset * slope + (addend << 32)` between the two limits."""
    if least > most:
        return None
    first, last = -(-least >> 32), most >> 32
    if first <= last:
        return 0, slope, min(max(0, first), last)
    offset = _first_multiple(slope, 1 << 32, least % (1 << 32), most % (1 << 32))
    if offset is None or offset > _MAX_OFFSET:
        return None
    return offset, slope, (most - offset * slope) >> 32


def _first_multiple(step: int, modulus: int, low: int, high: int) -> int | None:
    """The least n with `low <= n * step % modulus <= high`, by Euclid's descent."""
    if low == 0:
        return 0
    if step == 0:
        return None
    count = -(-low // step)
    if count * step <= high:
        return count
    laps = _first_multiple(modulus % step, step, -high % step, -low % step)
    return None if laps is None else -(-(low + laps * modulus) // step)
