"""Walks over a layer's windows in the order of its outputs, and copies them with their padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir.analysis.geometry import Axis, Geometry
from mcu_cortex_m.kernels.assembly import Assembly
from mcu_cortex_m.kernels.thumb.emit import compare, copy_bytes, fill_bytes, temporaries


@dataclass(frozen=True)
class Layout:
    """A window in memory, as rows of `runs` stretches of `length` bytes. Others are strides."""

    rows: int
    runs: int
    length: int
    row_stride: int
    run_stride: int
    pixel_stride: int

    @property
    def size(self) -> int:
        return self.rows * self.runs * self.length

    def offsets(self) -> Array:
        """[run, byte]: where each value of the window is."""
        rows, runs = np.arange(self.rows) * self.row_stride, np.arange(self.runs) * self.run_stride
        return np.add.outer(np.add.outer(rows, runs).ravel(), np.arange(self.length))

    def dense(self) -> "Layout":
        """The same runs in a patch."""
        row = self.runs * self.length
        return Layout(self.rows, self.runs, self.length, row, self.length, self.size)


class Windows:
    """`channels` is how many bytes of each pixel a window takes. They come `pixels` at a time."""

    def __init__(self, geometry: Geometry, channels: int, zero_point: int, pixels: int) -> None:
        self.geometry, self.channels, self.zero_point = geometry, channels, zero_point
        self.pixels = pixels
        rows, columns = geometry.rows, geometry.columns
        step = geometry.channels * columns.dilation
        runs, length = (
            (1, columns.size * channels) if step == channels else (columns.size, channels)
        )
        row_stride = rows.dilation * geometry.row_bytes
        pixel_stride = columns.stride * geometry.channels
        self.window = Layout(rows.size, runs, length, row_stride, step, pixel_stride)
        # Whether all tiles, or any, lie in one row and clear of the padding.
        whole_rows = rows.outputs == 1 or columns.outputs % pixels == 0
        self.always_direct = whole_rows and not geometry.padded
        self.sometimes_direct = (
            _room(rows, 1) > 0 and _room(columns, pixels) >= columns.stride * pixels
        )

    def start(self, asm: Assembly, image: str) -> None:
        """Sets up the position of the next window's corner, which may lie in the padding."""
        geometry = self.geometry
        rows, columns = geometry.rows, geometry.columns
        asm.advance(image, -rows.before * geometry.row_bytes - columns.before * geometry.channels)
        self.corner = asm.slot(image)
        if not self.always_direct or rows.outputs > 1:
            asm.constant(image, -columns.before)
            self.x = asm.slot(image)
        if rows.padded:
            asm.constant(image, -rows.before)
            self.y = asm.slot(image)

    def branch_unless_clear(self, asm: Assembly, label: str) -> None:
        rows, columns = self.geometry.rows, self.geometry.columns
        last = columns.position(columns.outputs - self.pixels)
        limits = [(self.x, max(min(_room(columns, self.pixels), last + 1), 0))]
        if rows.padded:
            limits.append((self.y, _room(rows, 1)))
        with temporaries(asm, 1) as (position,):
            for slot, limit in limits:
                asm(f"ldr {position}, {slot}")
                _branch_if_outside(asm, position, limit, label)

    def advance(self, asm: Assembly, pixels: int) -> None:
        """Moves on by pixels of one row, and to the next row after its last."""
        geometry = self.geometry
        rows, columns = geometry.rows, geometry.columns
        if self.always_direct and rows.outputs == 1:
            asm.advance(self.corner, pixels * self.window.pixel_stride)
            return
        with temporaries(asm, 2) as (corner, x):
            asm(f"ldr {corner}, {self.corner}", f"ldr {x}, {self.x}")
            asm.advance(corner, pixels * self.window.pixel_stride)
            asm.advance(x, pixels * columns.stride)
            if rows.outputs > 1:
                same_row = asm.label()
                compare(asm, x, columns.position(columns.outputs))
                asm(f"bne {same_row}")
                asm.constant(x, -columns.before)
                covered = columns.outputs * self.window.pixel_stride
                asm.advance(corner, rows.stride * geometry.row_bytes - covered)
                if rows.padded:
                    asm.advance(self.y, rows.stride)
                asm.place(same_row)
            asm(f"str {corner}, {self.corner}", f"str {x}, {self.x}")

    def copy_window(self, asm: Assembly, patch: str, taps: Sequence[int] | None = None) -> None:
        """`taps` are the columns that lie inside, if they are known and side by side."""
        rows, columns, window = self.geometry.rows, self.geometry.columns, self.window
        tested = columns.padded and taps is None
        with temporaries(asm, 4) as (row, source, x, y):
            asm(f"ldr {row}, {self.corner}")
            if tested:
                asm(f"ldr {x}, {self.x}")
            if rows.padded:
                asm(f"ldr {y}, {self.y}")
            with asm.repeat(rows.size, ""):
                blank, edge, done = asm.label(), asm.label(), asm.label()
                if rows.padded:
                    _branch_if_outside(asm, y, rows.inputs, blank)
                asm(f"mov {source}, {row}")
                if tested:
                    _branch_if_outside(asm, x, _room(columns, 1), edge)
                self._copy_row(asm, patch, source, taps)
                if tested:
                    asm(f"b {done}")
                    asm.place(edge)
                    self._copy_edge(asm, patch, source, x)
                if rows.padded:
                    asm(f"b {done}")
                    asm.place(blank)
                    fill_bytes(asm, patch, self.zero_point, window.runs * window.length)
                asm.place(done)
                asm.advance(row, window.row_stride)
                if rows.padded:
                    asm.advance(y, rows.dilation)

    def _copy_row(self, asm: Assembly, patch: str, source: str, taps: Sequence[int] | None) -> None:
        window = self.window
        if taps is None:
            with asm.repeat(window.runs, ""):
                self._copy(asm, patch, source, window.length)
                if window.runs > 1:
                    asm.advance(source, window.run_stride - window.length)
            return
        before, inside = (taps[0] if taps else 0) * self.channels, len(taps) * self.channels
        if before:
            fill_bytes(asm, patch, self.zero_point, before)
            asm.advance(source, before)
        self._copy(asm, patch, source, inside)
        if after := window.length - before - inside:
            fill_bytes(asm, patch, self.zero_point, after)

    def _copy_edge(self, asm: Assembly, patch: str, source: str, x: str) -> None:
        """One row of a window that reaches into the padding at the side."""
        columns = self.geometry.columns
        with asm.repeat(columns.size, ""):
            outside, done = asm.label(), asm.label()
            _branch_if_outside(asm, x, columns.inputs, outside)
            self._copy(asm, patch, source, self.channels)
            asm(f"b {done}")
            asm.place(outside)
            fill_bytes(asm, patch, self.zero_point, self.channels)
            asm.advance(source, self.channels)
            asm.place(done)
            asm.advance(source, self.window.run_stride - self.channels)
            asm.advance(x, columns.dilation)
        asm.advance(x, -columns.size * columns.dilation)

    def _copy(self, asm: Assembly, patch: str, source: str, count: int) -> None:
        copy_bytes(asm, patch, source, count, aligned=self.channels % 4 == 0)


def _room(axis: Axis, outputs: int) -> int:
    """From how many positions the windows of so many outputs stay inside the input."""
    return max(axis.inputs - axis.span(outputs) + 1, 0)


def _branch_if_outside(asm: Assembly, position: str, size: int, label: str) -> None:
    """Negative positions compare as large ones."""
    compare(asm, position, size)
    asm(f"bhs {label}")
