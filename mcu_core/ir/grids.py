"""Ranges of values, and the integer grids that cover them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.model.memory_format import dequantize, quantize

# What stands for minus infinity in an attention mask.
MASKED = -1e4
_SMALLEST_RANGE = 1e-18


class Range(NamedTuple):
    low: float
    high: float

    def hull(self, other: "Range") -> "Range":
        return Range(min(self.low, other.low), max(self.high, other.high))

    def within(self, limits: "Range") -> "Range":
        return Range(*(min(max(end, limits.low), limits.high) for end in self))

    @property
    def span(self) -> float:
        """The width of a grid that covers the range, and so also zero."""
        return max(self.high, 0.0) - min(self.low, 0.0)

    @property
    def is_masked(self) -> bool:
        """Whether the low end is that of a mask, far below all other values."""
        return self.low <= 0.9 * MASKED and self.high < -0.1 * self.low

    @property
    def magnitude(self) -> float:
        return max(abs(self.low), abs(self.high))


@dataclass(frozen=True)
class Grid:
    """Integers `q` that stand for `scale * (q - zero_point)`. The scale is a float32."""

    scale: float
    zero_point: int = 0
    dtype: str = "int8"

    @classmethod
    def covering(cls, values: Range) -> "Grid":
        """A tensor that was always zero gets the range 0 to 1."""
        scale = float(np.float32((values.span if values.span > _SMALLEST_RANGE else 1) / 255))
        return cls(scale, int(np.clip(round(-128 - min(values.low, 0) / scale), -128, 127)))

    @classmethod
    def wide(cls, magnitude: float) -> "Grid":
        reach = magnitude if magnitude > _SMALLEST_RANGE else 1
        return cls(float(np.float32(reach / 32767)), 0, "int16")

    @property
    def limits(self) -> tuple[int, int]:
        return int(np.iinfo(self.dtype).min), int(np.iinfo(self.dtype).max)

    @property
    def range(self) -> Range:
        return Range(*(self.scale * (limit - self.zero_point) for limit in self.limits))

    def quantize(self, values: Array) -> Array:
        return quantize(values, self.scale, self.zero_point, self.dtype)

    def dequantize(self, steps: Array) -> Array:
        return dequantize(steps, self.scale, self.zero_point)

    def round(self, values: Array) -> Array:
        return self.dequantize(self.quantize(values))

    def zoomed(self, times: int = 32) -> "Grid":
        """The middle of an int16 grid, where a function such as a logarithm gets its own table."""
        return Grid(self.scale / times, 0, "int16")

    def table_points(self) -> Array:
        """The values at which a lookup table on this grid has its entries."""
        low, high = self.limits
        wide = self.dtype == "int16"
        return self.dequantize(np.arange(low, high + 1 + wide, 256 if wide else 1))


SOFTMAX_GRID = Grid(1 / 256, -128)
WIDE_SOFTMAX_GRID = Grid(2.0**-15, 0, "int16")


def fill_undefined(table: Array) -> Array:
    """Gives entries outside a function's domain the value of the nearest one inside."""
    defined = np.flatnonzero(~np.isnan(table))
    if not defined.size:
        return np.zeros_like(table)
    nearest = np.rint(np.interp(np.arange(table.size), defined, np.arange(defined.size)))
    return np.asarray(table[defined[nearest.astype(int)]])
