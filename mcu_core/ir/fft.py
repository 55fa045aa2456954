"""The fixed-point FFT of real samples that every kernel must match.

`size` real samples are taken in pairs, as `size / 2` complex numbers of two int32 each. Stages of
radix 2, 3, 4 and 5 transform those in place, and a last step splits the result into the bins.
Each stage divides by its radix, rounded up to a power of two, so that no input can overflow.

An array of complex numbers has a last axis of two: the real and the imaginary part.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from mcu_core.base.arrays import Array

SMALLEST_SIZE, LARGEST_SIZE = 16, 4096
# The bits that the split of a forward transform drops. All powers of a frame then sum to 2**48.
SPECTRUM_SHIFT = 7
_STAGE_SHIFTS = {2: 1, 3: 2, 4: 2, 5: 3}


def _radices(count: int) -> list[int]:
    """Largest first, since the first stage needs no twiddle factors."""
    found = []
    for radix in (5, 4, 3, 2):
        while count % radix == 0:
            found.append(radix)
            count //= radix
    return found


def has_fft(size: int) -> bool:
    """Whether frames of this size have an FFT: even, and a product of twos, threes and fives."""
    return SMALLEST_SIZE <= size <= LARGEST_SIZE and 2 * math.prod(_radices(size // 2)) == size


def _twiddles(turns: Array, bits: int) -> Array:
    """exp(-2 pi i turns) * 2**bits, in even numbers, as doubling multipliers need their halves."""
    angles = -2 * np.pi * turns
    halves = np.rint(np.stack([np.cos(angles), np.sin(angles)], -1) * 2.0 ** (bits - 1))
    return np.asarray(2 * np.clip(halves, 1 - 2**30, 2**30 - 1), np.int64)


def _rotate(values: Array, twiddles: Array) -> Array:
    """The complex product over 2**32, rounded down."""
    (a, b), (c, d) = np.moveaxis(values, -1, 0), np.moveaxis(twiddles, -1, 0)
    return np.asarray(np.stack([a * c - b * d, a * d + b * c], -1) >> 32)


def _times_minus_i(values: Array) -> Array:
    return np.stack([values[..., 1], -values[..., 0]], -1)


def conjugate(values: Array) -> Array:
    return np.asarray(values * np.array([1, -1]))


def _mix(first: Array, weight: float, second: Array | int = 0, other: float = 0.0) -> Array:
    """A weighted sum with Q31 weights, rounded down."""
    return np.asarray((first * round(weight * 2**31) + second * round(other * 2**31)) >> 31)


def _butterfly(legs: list[Array]) -> list[Array]:
    """The DFT of two to five values."""
    if len(legs) == 2:
        return [legs[0] + legs[1], legs[0] - legs[1]]
    if len(legs) == 3:
        a, b, c = legs
        middle, side = a - ((b + c) >> 1), _times_minus_i(_mix(b - c, math.sqrt(0.75)))
        return [a + b + c, middle + side, middle - side]
    if len(legs) == 4:
        a, b, c, d = legs
        side = _times_minus_i(b - d)
        return [a + c + b + d, a - c + side, a + c - b - d, a - c - side]
    a, b, c, d, e = legs
    cos1, cos2 = math.cos(0.4 * math.pi), math.cos(0.8 * math.pi)
    sin1, sin2 = math.sin(0.4 * math.pi), math.sin(0.8 * math.pi)
    near, far = a + _mix(b + e, cos1, c + d, cos2), a + _mix(b + e, cos2, c + d, cos1)
    near_side = _times_minus_i(_mix(b - e, sin1, c - d, sin2))
    far_side = _times_minus_i(_mix(b - e, sin2, c - d, -sin1))
    return [a + b + c + d + e, near + near_side, far + far_side, far - far_side, near - near_side]


@dataclass(frozen=True, eq=False)
class Stage:
    """Joins each `radix` neighbouring transforms of `span` points into one."""

    radix: int
    span: int

    @property
    def twiddles(self) -> Array:
        """[span, radix - 1, 2]. They include the stage's division."""
        turns = np.outer(np.arange(self.span), np.arange(1, self.radix)) / (self.span * self.radix)
        return _twiddles(turns, 32 - _STAGE_SHIFTS[self.radix])

    def apply(self, values: Array) -> Array:
        groups = values.reshape(-1, self.radix, self.span, 2)
        legs = list(np.moveaxis(groups >> _STAGE_SHIFTS[self.radix], 1, 0))
        if self.span > 1:
            twiddles = self.twiddles
            legs[1:] = [_rotate(groups[:, i], twiddles[:, i - 1]) for i in range(1, self.radix)]
        return np.stack(_butterfly(legs), 1).reshape(values.shape)


@dataclass(frozen=True, eq=False)
class Plan:
    """The transform of `size` real samples. Before the stages, pair `i` goes to `places[i]`."""

    size: int
    stages: tuple[Stage, ...]
    places: Array

    @property
    def gain(self) -> float:
        """The factor by which the stages scale the true transform."""
        return 2.0 ** -sum(_STAGE_SHIFTS[stage.radix] for stage in self.stages)

    def transform(self, pairs: Array) -> Array:
        """The complex FFT of [..., size / 2, 2]."""
        values = pairs[..., np.argsort(self.places), :]
        for stage in self.stages:
            values = stage.apply(values)
        return values

    def split_twiddles(self, shift: int) -> Array:
        return _twiddles(0.25 + np.arange(self.size // 4 + 1) / self.size, 31 - shift)

    def split(self, values: Array, shift: int) -> Array:
        """Turns `size / 2 + 1` points of the pairs' transform into bins over 2**shift.

        Given the conjugates of the bins, the same step leads back.
        """
        low = np.arange(self.size // 4 + 1)
        high = self.size // 2 - low
        first, mirrored = values[..., low, :], conjugate(values[..., high, :])
        even = (first + mirrored) >> (shift + 1)
        odd = _rotate(first - mirrored, self.split_twiddles(shift))
        result = np.empty_like(values)
        result[..., low, :] = even + odd
        result[..., high, :] = conjugate(even - odd)
        return result

    def forward(self, samples: Array) -> Array:
        """The bins of [..., size] samples below 2**30, times `gain / 2**SPECTRUM_SHIFT`."""
        points = self.transform(samples.reshape(*samples.shape[:-1], -1, 2))
        return self.split(np.concatenate([points, points[..., :1, :]], -2), SPECTRUM_SHIFT)

    def inverse(self, bins: Array) -> Array:
        """The samples of [..., size / 2 + 1, 2] bins within 2**29, times `gain * size / 2`."""
        conjugates = conjugate(bins)
        conjugates[..., [0, -1], 1] = 0
        pairs = conjugate(self.transform(self.split(conjugates, 0)[..., :-1, :]))
        return pairs.reshape(*bins.shape[:-2], self.size)


@cache
def plan_for(size: int) -> Plan:
    stages, sources = [], np.zeros(1, np.int64)
    for radix in _radices(size // 2):
        stages.append(Stage(radix, len(sources)))
        sources = np.concatenate([leg + radix * sources for leg in range(radix)])
    return Plan(size, tuple(stages), np.argsort(sources))
