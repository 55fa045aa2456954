"""Sliding windows over NHWC tensors."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir.ops.base import Op


@dataclass(frozen=True)
class Window:
    """Pairs are (height, width). `padding` is (top, bottom, left, right)."""

    size: tuple[int, int]
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)
    dilation: tuple[int, int] = (1, 1)

    @property
    def extent(self) -> tuple[int, int]:
        """The size with dilation."""
        height, width = ((k - 1) * d + 1 for k, d in zip(self.size, self.dilation, strict=True))
        return height, width

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        top, bottom, left, right = self.padding
        return (
            (height + top + bottom - self.extent[0]) // self.stride[0] + 1,
            (width + left + right - self.extent[1]) // self.stride[1] + 1,
        )

    def places(self, axis: int, count: int) -> Array:
        """[count, taps]: the input row (axis 0) or column that each output reads, even outside."""
        starts = np.arange(count) * self.stride[axis] - self.padding[2 * axis]
        return np.asarray(starts[:, None] + np.arange(self.size[axis]) * self.dilation[axis])

    def always_meets(self, height: int, width: int) -> bool:
        """Whether the window covers some of the image at every output."""
        for axis, (size, count) in enumerate(
            zip((height, width), self.output_size(height, width), strict=True)
        ):
            places = self.places(axis, count)
            if not ((places >= 0) & (places < size)).any(axis=1).all():
                return False
        return True

    def taps(self, image: Array, fill: int) -> Iterator[tuple[int, int, Array]]:
        """For each position in the window, the input pixel that it covers at every output."""
        top, bottom, left, right = self.padding
        padded = np.pad(image, ((0, 0), (top, bottom), (left, right), (0, 0)), constant_values=fill)
        height, width = self.output_size(image.shape[1], image.shape[2])
        for row, column in np.ndindex(*self.size):
            y, x = row * self.dilation[0], column * self.dilation[1]
            strided = padded[:, y :: self.stride[0], x :: self.stride[1]]
            yield row, column, strided[:, :height, :width]


def require_valid_steps(op: Op, window: Window) -> None:
    op.require_tensors(1, rank=4)
    steps = (*window.size, *window.stride, *window.dilation)
    op.require(min(steps) >= 1, "its window's size, stride and dilation must be at least 1")
    op.require(min(window.padding) >= 0, "its padding must not be negative")


def require_window(op: Op, window: Window, channels: int) -> None:
    """For the `check` of an NHWC operator whose output has a pixel for each place of the window."""
    require_valid_steps(op, window)
    batch, height, width, _ = op.input.shape
    op.require_output_shape([batch, *window.output_size(height, width), channels])
