"""A convolution three columns wide with half the multiplies, by `ir.analysis.winograd`.

This is the loop over the windows. All bands of a layer share the two functions that it calls.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Conv2d, Linear
from mcu_core.ir.analysis.geometry import Axis, Geometry, runs
from mcu_cortex_m.kernels.assembly import Assembly, Function
from mcu_cortex_m.kernels.thumb.emit import (
    Style,
    copy_bytes,
    temporaries,
)
from mcu_cortex_m.kernels.thumb.endings import Ending
from mcu_cortex_m.kernels.thumb.requantize import for_weighted
from mcu_cortex_m.kernels.thumb.windows import Windows
from mcu_cortex_m.kernels.thumb.winograd_window import FILTERS, PIXELS, WinogradWindow

# A layer may spend so much more flash for each column of its output, up to a limit.
_FLASH_PER_COLUMN, _MOST_FLASH = 256, 16384


class Winograd:
    """Has the interface of the plain convolution's writer."""

    groups, at_once, across_rows = 1, PIXELS, False

    @staticmethod
    def suits(op: Conv2d | Linear, geometry: Geometry, style: Style) -> bool:
        """Nothing here depends on the height, so that all bands of a layer choose alike."""
        rows, columns = geometry.rows, geometry.columns
        if not style.dsp or style.compact or style.wide or not style.core or op.weight_bits != 8:
            return False
        fits = (columns.size, columns.stride, columns.dilation) == (3, 1, 1) and rows.size > 1
        whole = op.weights.shape[-1] == geometry.channels and geometry.channels % 4 == 0
        affordable = 3 * op.weights.size <= min(_FLASH_PER_COLUMN * columns.outputs, _MOST_FLASH)
        if not (fits and whole and affordable and geometry.filters % FILTERS == 0):
            return False
        # The sums come out 8 times too large.
        return bool(np.abs(for_weighted(op, dsp=True).bounds).max() < 1 << 28)

    def __init__(
        self, op: Conv2d | Linear, geometry: Geometry, style: Style, ending: Ending | None
    ) -> None:
        self.op, self.geometry, self.style, self.ending = op, geometry, style, ending
        columns, width = geometry.columns, self.at_once
        wide = Axis(
            columns.inputs, -(-columns.outputs // width), width + 2, width, 1, columns.before
        )
        self.windows = Windows(
            replace(geometry, columns=wide), geometry.channels, op.input.zero_point, 1
        )
        self.window = WinogradWindow(op, geometry, style)
        # After the transformed window, scratch has either a padded one or the waiting outputs.
        self.waiting_at = self.window.scratch_bytes
        self.scratch_bytes = self.waiting_at + max(
            self.windows.window.size, width * geometry.filters
        )

    def cycles_per_row(self) -> float:
        return self.window.cycles() * self.windows.geometry.columns.outputs

    def finish(self, kind: str) -> tuple[Function, Array]:
        self.helpers = [self.window.transform(), self.window.multiply()]
        stream, geometry = self.window.stream(), self.geometry
        self.stream_words = stream.size
        summary = (
            f"Convolution {geometry.rows.size}x3, {geometry.channels} to {geometry.filters}"
            f" channels, {geometry.rows.outputs}x{geometry.columns.outputs} outputs."
        )
        return self.style.finish(self._loops(), kind, summary), stream

    def _loops(self) -> Assembly:
        pointers = "const int8_t *input", "int8_t *output", "const int32_t *stream", "void *scratch"
        asm = Assembly(*pointers, *(self.ending.parameters if self.ending else ()))
        self.output, self.stream, self.scratch = map(asm.slot, asm.arguments[1:])
        self.windows.start(asm, asm.arguments[0])
        asm.release(*asm.arguments)
        if self.ending:
            self.ending.start(asm)
        width, axis = self.geometry.columns.outputs, self.windows.geometry.columns
        kinds = [
            (axis.taps(x), min(width - x * self.at_once, self.at_once)) for x in range(axis.outputs)
        ]
        with asm.repeat(self.geometry.rows.outputs, "", spill=True):
            for (taps, pixels), count in runs(kinds, lambda kind: kind):
                with asm.repeat(count, "", spill=True):
                    self._window(asm, taps, pixels)
        return asm

    def _window(self, asm: Assembly, taps: Sequence[int], pixels: int) -> None:
        """A window with all its `taps` inside is read in place, unless it has rows of padding."""
        windows, filters, (transform, multiply) = self.windows, self.geometry.filters, self.helpers
        border, found = asm.label(), asm.label()
        inside, rows_padded = len(taps) == self.at_once + 2, self.geometry.rows.padded
        if inside:
            if rows_padded:
                windows.branch_unless_clear(asm, border)
            asm(f"ldr r0, {windows.corner}")
            asm.constant("r1", windows.window.row_stride)
            asm(*[f"b {found}"] * rows_padded)
        if rows_padded or not inside:
            asm.place(border)
            with temporaries(asm, 1) as (patch,):
                self._point_at(asm, patch, self.waiting_at)
                windows.copy_window(asm, patch, taps)
            self._point_at(asm, "r0", self.waiting_at)
            asm.constant("r1", windows.window.length)
            asm.place(found)
        asm(f"ldr r2, {self.scratch}", f"bl {transform.name}")
        windows.advance(asm, 1)
        asm(f"ldr r0, {self.stream}", f"ldr r2, {self.scratch}")
        if pixels == self.at_once and not self.ending:
            asm(f"ldr r1, {self.output}", f"bl {multiply.name}")
            asm.advance(self.output, pixels * filters)
            return
        asm.add("r1", "r2", self.waiting_at)
        asm(f"bl {multiply.name}")
        with temporaries(asm, 2) as (waiting, output):
            self._point_at(asm, waiting, self.waiting_at)
            asm(f"ldr {output}, {self.output}")
            if self.ending:
                self.ending.emit(asm, waiting, output, pixels, filters)
            else:
                copy_bytes(asm, output, waiting, pixels * filters, aligned=True)
            asm(f"str {output}, {self.output}")

    def _point_at(self, asm: Assembly, register: str, offset: int) -> None:
        asm(f"ldr {register}, {self.scratch}")
        asm.advance(register, offset)
