"""Brings the windows of a tile's pixels into scratch.

Pixels that lie side by side and clear of the padding are widened straight from the input. The
others are first copied, with their padding, into patches of plain bytes.
"""

from collections.abc import Iterator

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Tensor
from mcu_core.ir.analysis.geometry import Geometry, round_up
from mcu_cortex_m.kernels.assembly import Assembly, Slot
from mcu_cortex_m.kernels.thumb.dsp_tile import DspTile
from mcu_cortex_m.kernels.thumb.emit import (
    Cursor,
    Style,
    temporaries,
    unrolled,
)
from mcu_cortex_m.kernels.thumb.tiles import MAX_OPERANDS, Tile
from mcu_cortex_m.kernels.thumb.windows import Layout, Windows

# Bytes that fill no word are widened by straight-line code.
_MAX_STRAY_BYTES = 48


class Gather(Windows):
    """`item` is the size of a value in bytes. Set `scratch` to the slot that points at scratch."""

    scratch: Slot

    def __init__(
        self, geometry: Geometry, channels: int, source: Tensor, tile: Tile, style: Style
    ) -> None:
        super().__init__(geometry, channels, source.zero_point, tile.pixels)
        self.tile, self.style, self.item = tile, style, source.itemsize
        window = self.window
        strays = window.rows * window.runs * (window.length % 4) if isinstance(tile, DspTile) else 0
        self.always_direct &= strays <= _MAX_STRAY_BYTES
        self.sometimes_direct &= strays <= _MAX_STRAY_BYTES and not style.compact
        size = self.window.size
        self.patch = Layout(1, 1, size, 0, 0, size)
        if self.always_direct or self.sometimes_direct:
            self.patch = self.window.dense()

    def order(self) -> Array:
        """[step, depth]: which value of the window each operand holds, or -1 for none."""
        index = self.patch.offsets()[:, :: self.item] // self.item
        if not isinstance(self.tile, DspTile):
            return np.asarray(index).reshape(-1, 1)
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
    def scratch_bytes(self) -> int:
        patches = 0 if self.always_direct else round_up(self._most_pixels * self.window.size, 4)
        return max(self.operand_bytes, self._patches_at + patches)

    @property
    def _patches_at(self) -> int:
        """The operands may grow into the first patch, if they use it up in order."""
        in_order = not isinstance(self.tile, DspTile) or self.patch.length % 4 == 0
        return self.operand_bytes - (self.window.size // 4 * 4 if in_order else 0)

    @property
    def _most_pixels(self) -> int:
        return min(self.tile.pixels, self.geometry.rows.outputs * self.geometry.columns.outputs)

    def emit(self, asm: Assembly, pixels: int, unroll: int) -> None:
        """Gathers the next `pixels` windows. Needs all registers."""
        if self.always_direct:
            self._direct(asm, pixels, unroll)
        elif self.sometimes_direct and pixels == self.tile.pixels:
            border, done = asm.label(), asm.label()
            self.branch_unless_clear(asm, border)
            self._direct(asm, pixels, unroll)
            asm(f"b {done}")
            asm.place(border)
            self._through_patches(asm, pixels, min(unroll, 4))
            asm.place(done)
        else:
            self._through_patches(asm, pixels, unroll)

    def _direct(self, asm: Assembly, pixels: int, unroll: int) -> None:
        asm.comment("Widen from the input")
        with temporaries(asm, 2) as (source, target):
            asm(f"ldr {source}, {self.corner}", f"ldr {target}, {self.scratch}")
            self._widen(asm, Cursor(asm, source), target, self.window, pixels, unroll)
        self.advance(asm, pixels)

    def _through_patches(self, asm: Assembly, pixels: int, unroll: int) -> None:
        asm.comment("Copy each window into a patch")
        with temporaries(asm, 1) as (patch,):
            asm(f"ldr {patch}, {self.scratch}")
            asm.advance(patch, self._patches_at)
            with asm.repeat(pixels, ""):
                self.copy_window(asm, patch)
                self.advance(asm, 1)
        asm.comment("Widen from the patches")
        with temporaries(asm, 2) as (source, target):
            asm(f"ldr {target}, {self.scratch}")
            asm.add(source, target, self._patches_at)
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
