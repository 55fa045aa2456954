"""The arithmetic that every kernel must match: CMSIS-NN's default, with double rounding."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from mcu_core.base.arrays import Array


def wrap32(values: ArrayLike) -> Array:
    return np.asarray(values, np.int64).astype(np.int32).astype(np.int64)


def saturate(values: ArrayLike, dtype: str) -> Array:
    limits = np.iinfo(dtype)
    return np.asarray(np.clip(values, limits.min, limits.max), np.int64)


def shift_half_up(values: Array, bits: int) -> Array:
    """Divides by 2**bits, rounding halves towards plus infinity."""
    return np.asarray((values + (1 << (bits - 1))) >> bits)


def shift_half_away(values: Array, bits: ArrayLike) -> Array:
    """Divides by 2**bits, rounding halves away from zero."""
    count = np.asarray(bits, np.int64)
    return np.asarray(np.sign(values) * ((np.abs(values) + ((1 << count) >> 1)) >> count))


@dataclass(frozen=True, eq=False)
class Rescale:
    """Multiplies by `multiplier * 2**(shift - 31)`.

    Both are 1-D int32 arrays, with one entry or one for each channel (the last axis). Shifts are
    within -31..30. Multipliers are not negative, unless the operator allows it.
    """

    multiplier: Array
    shift: Array

    @classmethod
    def of(cls, factor: ArrayLike) -> "Rescale":
        fraction, exponent = np.frexp(np.atleast_1d(np.asarray(factor, np.float64)))
        multiplier = (np.sign(fraction) * np.floor(np.abs(fraction) * 2**31 + 0.5)).astype(np.int64)
        carried = np.abs(multiplier) == 2**31
        multiplier, shift = np.where(carried, multiplier // 2, multiplier), exponent + carried
        if (shift > 30).any() or not np.isfinite(fraction).all():
            raise OverflowError(f"no fixed-point multiplier for {factor!r}")
        vanishes = shift < -31
        return cls(
            np.where(vanishes, 0, multiplier).astype(np.int32),
            np.where(vanishes, 0, shift).astype(np.int32),
        )

    @property
    def per_channel(self) -> bool:
        return self.multiplier.size > 1

    @property
    def factor(self) -> Array:
        return np.asarray(np.ldexp(self.multiplier.astype(np.float64), self.shift - 31))

    def for_channels(self, channels: int) -> "Rescale":
        """The same, with an entry for each channel."""
        return Rescale(np.resize(self.multiplier, channels), np.resize(self.shift, channels))

    def apply(self, values: ArrayLike) -> Array:
        """A wrapping left shift, a high multiply that rounds up, then a rounding right shift."""
        index = slice(None) if self.per_channel else 0
        multiplier, shift = self.multiplier.astype(np.int64), self.shift.astype(np.int64)
        widened = wrap32(wrap32(values) << np.maximum(shift[index], 0))
        high = shift_half_up(widened * multiplier[index], 31)
        return shift_half_away(high, np.maximum(-shift[index], 0))
