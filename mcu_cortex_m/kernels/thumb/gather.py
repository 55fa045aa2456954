"""Brings the windows of a tile's pixels into scratch.

Pixels that lie side by side and clear of the padding are widened straight from the input. The
others are first copied, with their padding, into patches of plain bytes.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Tensor
from mcu_core.ir.analysis.geometry import Axis, Geometry, round_up
from mcu_cortex_m.kernels.assembly import Assembly, Slot
from mcu_cortex_m.kernels.thumb.emit import (
    Cursor,
    Style,
    compare,
    copy_bytes,
    fill_bytes,
    item_bytes,
    temporaries,
    unrolled,
)
from mcu_cortex_m.kernels.thumb.tiles import MAX_OPERANDS, DspTile, Tile

# Bytes that fill no word are widened by straight-line code.
_MAX_STRAY_BYTES = 48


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


class Gather:
    """`channels` is how many bytes of each pixel the window takes, and `item` those of a value."""

    def __init__(
        self, geometry: Geometry, channels: int, source: Tensor, tile: Tile, style: Style
    ) -> None:
        self.geometry, self.channels, self.zero_point = geometry, channels, source.zero_point
        self.item = item_bytes(source)
        self.tile, self.style = tile, style
        rows, columns = geometry.rows, geometry.columns
        step = geometry.channels * columns.dilation
        runs, length = (
            (1, columns.size * channels) if step == channels else (columns.size, channels)
        )
        row_stride = rows.dilation * geometry.row_bytes
        pixel_stride = columns.stride * geometry.channels
        self.window = Layout(rows.size, runs, length, row_stride, step, pixel_stride)

        strays = rows.size * runs * (length % 4) if isinstance(tile, DspTile) else 0
        whole_rows = rows.outputs == 1 or columns.outputs % tile.pixels == 0
        self.always_direct = whole_rows and not geometry.padded and strays <= _MAX_STRAY_BYTES
        fits = _room(rows, 1) > 0 and _room(columns, tile.pixels) >= columns.stride * tile.pixels
        self.sometimes_direct = fits and strays <= _MAX_STRAY_BYTES and not style.compact
        size = self.window.size
        self.patch = Layout(1, 1, size, 0, 0, size)
        if self.always_direct or self.sometimes_direct:
            self.patch = self.window.dense()

    def order(self) -> Array:
        """[step, depth]: which value of the window each operand holds, or -1 for none."""
        index = self.patch.offsets()[:, :: self.item] // self.item
        if not isinstance(self.tile, DspTile):
            return index.reshape(-1, 1)
        whole = self.patch.length // 4 * 4 // self.item
        words = index[:, :whole].ravel()
        if self.item == 1:
            words = words.reshape(-1, 4)[:, [0, 2, 1, 3]].ravel()
        order = np.concatenate([words, index[:, whole:].ravel()])
        return np.pad(order, (0, order.size % 2), constant_values=-1).reshape(-1, 2)

    @property
    def operand_bytes(self) -> int:
        return 4 * min(self._most_pixels, MAX_OPERANDS) * len(self.order())

    @property
    def patch_bytes(self) -> int:
        return 0 if self.always_direct else round_up(self._most_pixels * self.window.size, 4)

    @property
    def _most_pixels(self) -> int:
        return min(self.tile.pixels, self.geometry.rows.outputs * self.geometry.columns.outputs)

    def start(self, asm: Assembly, image: str, scratch: Slot) -> None:
        """Sets up the position of the next window's corner, which may lie in the padding."""
        geometry = self.geometry
        rows, columns = geometry.rows, geometry.columns
        asm.advance(image, -rows.before * geometry.row_bytes - columns.before * geometry.channels)
        self.scratch, self.corner = scratch, asm.slot(image)
        if not self.always_direct or rows.outputs > 1:
            asm.constant(image, -columns.before)
            self.x = asm.slot(image)
        if rows.padded:
            asm.constant(image, -rows.before)
            self.y = asm.slot(image)

    def emit(self, asm: Assembly, pixels: int, unroll: int) -> None:
        """Gathers the next `pixels` windows. Needs all registers."""
        if self.always_direct:
            self._direct(asm, pixels, unroll)
        elif self.sometimes_direct and pixels == self.tile.pixels:
            border, done = asm.label(), asm.label()
            self._branch_unless_clear(asm, border)
            self._direct(asm, pixels, unroll)
            asm(f"b {done}")
            asm.place(border)
            self._through_patches(asm, pixels, min(unroll, 4))
            asm.place(done)
        else:
            self._through_patches(asm, pixels, unroll)

    def _branch_unless_clear(self, asm: Assembly, label: str) -> None:
        rows, columns = self.geometry.rows, self.geometry.columns
        last = columns.position(columns.outputs - self.tile.pixels)
        limits = [(self.x, max(min(_room(columns, self.tile.pixels), last + 1), 0))]
        if rows.padded:
            limits.append((self.y, _room(rows, 1)))
        with temporaries(asm, 1) as (position,):
            for slot, limit in limits:
                asm(f"ldr {position}, {slot}")
                _branch_if_outside(asm, position, limit, label)

    def _direct(self, asm: Assembly, pixels: int, unroll: int) -> None:
        asm.comment("Widen from the input")
        with temporaries(asm, 2) as (source, target):
            asm(f"ldr {source}, {self.corner}", f"ldr {target}, {self.scratch}")
            self._widen(asm, Cursor(asm, source), target, self.window, pixels, unroll)
        self._advance(asm, pixels)

    def _through_patches(self, asm: Assembly, pixels: int, unroll: int) -> None:
        asm.comment("Copy each window into a patch")
        with temporaries(asm, 1) as (patch,):
            asm(f"ldr {patch}, {self.scratch}")
            asm.advance(patch, self.operand_bytes)
            with asm.repeat(pixels, ""):
                self._copy_window(asm, patch)
                self._advance(asm, 1)
        asm.comment("Widen from the patches")
        with temporaries(asm, 2) as (source, target):
            asm(f"ldr {target}, {self.scratch}")
            asm.add(source, target, self.operand_bytes)
            self._widen(asm, Cursor(asm, source), target, self.patch, pixels, unroll)

    def _widen(
        self, asm: Assembly, source: Cursor, target: str, layout: Layout, pixels: int, unroll: int
    ) -> None:
        tile, lanes = self.tile, np.arange(pixels) * layout.pixel_stride
        if not isinstance(tile, DspTile):
            for _ in _walk(asm, source, layout, 1, unroll):
                tile.widen(asm, source, target, lanes[:, None])
            return
        for _ in _walk(asm, source, layout, 4, unroll):
            tile.widen_word(asm, source, target, lanes)
        strays = layout.offsets()[:, layout.length // 4 * 4 :: self.item].ravel()
        for first in range(0, strays.size, 2):
            tile.widen(asm, source, target, np.add.outer(lanes, strays[first : first + 2]))

    def _advance(self, asm: Assembly, pixels: int) -> None:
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

    def _copy_window(self, asm: Assembly, patch: str) -> None:
        rows, columns, window = self.geometry.rows, self.geometry.columns, self.window
        with temporaries(asm, 4) as (row, source, x, y):
            asm(f"ldr {row}, {self.corner}")
            if columns.padded:
                asm(f"ldr {x}, {self.x}")
            if rows.padded:
                asm(f"ldr {y}, {self.y}")
            with asm.repeat(rows.size, ""):
                blank, edge, done = asm.label(), asm.label(), asm.label()
                if rows.padded:
                    _branch_if_outside(asm, y, rows.inputs, blank)
                asm(f"mov {source}, {row}")
                if columns.padded:
                    _branch_if_outside(asm, x, _room(columns, 1), edge)
                with asm.repeat(window.runs, ""):
                    self._copy(asm, patch, source, window.length)
                    if window.runs > 1:
                        asm.advance(source, window.run_stride - window.length)
                if columns.padded:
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


def _walk(asm: Assembly, source: Cursor, layout: Layout, unit: int, most: int) -> Iterator[None]:
    """Visits the whole units of every run, in at most about `most` copies of the caller's code."""
    units = layout.length // unit
    if not units:
        return
    for _ in unrolled(asm, layout.rows, max(most // (units * layout.runs), 1), source):
        for _ in unrolled(asm, layout.runs, max(most // units, 1), source):
            for _ in unrolled(asm, units, most, source):
                yield
                source.move(unit)
            source.move(layout.run_stride - units * unit)
        source.move(layout.row_stride - layout.runs * layout.run_stride)
    source.move(-layout.rows * layout.row_stride)
