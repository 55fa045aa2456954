"""Where a sliding window reads: its axes, runs of equal padding, and safe overlaps."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TypeVar

import numpy as np

from mcu_core.ir import Op, TransposeConv2d, Window
from mcu_core.ir.analysis import overlap

Item = TypeVar("Item")


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def runs(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[tuple[Item, int]]:
    """The first item and the length of each stretch with one key: what a loop can cover."""
    groups = (list(group) for _, group in groupby(items, key))
    return [(group[0], len(group)) for group in groups]


@dataclass(frozen=True)
class Run:
    """`count` outputs from `first` on, for which the same `taps` fall inside the input."""

    first: int
    count: int
    taps: tuple[int, ...]


@dataclass(frozen=True)
class Axis:
    """A window along one axis. `before` is the padding ahead of the input."""

    inputs: int
    outputs: int
    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0

    def position(self, output: int, tap: int = 0) -> int:
        """The input that a tap reads, which is out of range in the padding."""
        return output * self.stride + tap * self.dilation - self.before

    def span(self, outputs: int = 1) -> int:
        """How many inputs lie under so many neighbouring outputs, padding included."""
        return (outputs - 1) * self.stride + (self.size - 1) * self.dilation + 1

    def taps(self, output: int) -> tuple[int, ...]:
        """The taps that are not padding. There may be none."""
        return tuple(k for k in range(self.size) if 0 <= self.position(output, k) < self.inputs)

    @property
    def padded(self) -> bool:
        return self.before > 0 or self.span(self.outputs) - self.before > self.inputs

    def runs(self) -> list[Run]:
        found = runs(range(self.outputs), self.taps)
        return [Run(first, count, self.taps(first)) for first, count in found]


@dataclass(frozen=True)
class Geometry:
    """A window over NHWC bytes. `channels` and `filters` are the sizes of a pixel, in and out."""

    batch: int
    rows: Axis
    columns: Axis
    channels: int
    filters: int

    @staticmethod
    def of(op: Op) -> "Geometry":
        """Pixels are measured in values. A linear layer is a 1x1 window over one row."""
        channels, filters = op.input.shape[-1], op.output.shape[-1]
        window: Window | None = getattr(op, "window", None)
        if window is None:
            pixels = op.input.size // channels
            return Geometry(1, Axis(1, 1), Axis(pixels, pixels), channels, filters)
        rows, columns = (
            Axis(
                op.input.shape[1 + axis],
                op.output.shape[1 + axis],
                window.size[axis],
                window.stride[axis],
                window.dilation[axis],
                window.padding[2 * axis],
            )
            for axis in range(2)
        )
        return Geometry(op.input.shape[0], rows, columns, channels, filters)

    def in_bytes(self, op: Op) -> "Geometry":
        """The same windows, with the sizes of a pixel in bytes rather than in values."""
        channels, filters = self.channels * op.input.itemsize, self.filters * op.output.itemsize
        return replace(self, channels=channels, filters=filters)

    def with_long_rows(self) -> "Geometry":
        """The same reads and order of taps, with as many pixels to a row as the layout allows."""
        rows, columns, single = self.rows, self.columns, Axis(1, 1)

        def is_plain(axis: Axis) -> bool:
            return axis.size == 1 and not axis.padded and axis.inputs == axis.outputs

        if is_plain(rows) and is_plain(columns):
            pixels = self.batch * rows.inputs * columns.inputs
            return replace(self, batch=1, rows=single, columns=Axis(pixels, pixels))
        if is_plain(columns) and columns.inputs == 1:
            return replace(self, rows=single, columns=rows)
        return self

    @property
    def padded(self) -> bool:
        return self.rows.padded or self.columns.padded

    @property
    def row_bytes(self) -> int:
        return self.columns.inputs * self.channels

    @property
    def image_bytes(self) -> int:
        return self.rows.inputs * self.row_bytes

    def lead(self, pixels: int = 1, *, across_rows: bool = False, buffered: bool = False) -> int:
        """How far below the input the output must start, for a kernel that works in order.

        The kernel finishes `pixels` outputs at a time, starting afresh on each row unless
        `across_rows`. If `buffered`, it has read all that they need before it writes any of them.
        """
        rows, columns = (
            np.clip(np.arange(axis.outputs) * axis.stride - axis.before, 0, axis.inputs)
            for axis in (self.rows, self.columns)
        )
        starts = np.add.outer(np.arange(self.batch) * self.image_bytes, rows * self.row_bytes)
        reads = np.add.outer(starts, columns * self.channels).ravel()
        index = np.arange(reads.size)
        firsts = index[(index if across_rows else index % columns.size) % pixels == 0]
        ends = np.append(firsts[1:], reads.size) * self.filters
        return overlap.lead(np.minimum.reduceat(reads, firsts), ends, buffered=buffered)


def window_lead(op: Op) -> int:
    """`Geometry.lead`, for a kernel that finishes one pixel after another."""
    return Geometry.of(op).in_bytes(op).lead()


@dataclass(frozen=True)
class Phase:
    """The outputs `first`, `first + step`, ... along an axis of a transposed convolution.

    They are an ordinary convolution along `axis` with the weights at `taps`, which may be none.
    """

    first: int
    step: int
    taps: tuple[int, ...]
    axis: Axis


def phases(op: TransposeConv2d, axis: int) -> list[Phase]:
    """For the rows (0) or the columns (1)."""
    window, inputs, outputs = op.window, op.input.shape[1 + axis], op.output.shape[1 + axis]
    step, dilation, cut = window.stride[axis], window.dilation[axis], window.padding[2 * axis]
    found = []
    for first in range(min(step, outputs)):
        reach = {k: k * dilation - first - cut for k in reversed(range(window.size[axis]))}
        taps = tuple(k for k in reach if reach[k] % step == 0)
        count, before = len(range(first, outputs, step)), reach[taps[0]] // step if taps else 0
        spread = dilation // math.gcd(step, dilation)
        along = Axis(inputs, count, max(len(taps), 1), 1, spread, before)
        found.append(Phase(first, step, taps, along))
    return found
