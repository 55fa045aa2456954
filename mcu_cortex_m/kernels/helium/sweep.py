"""The loops around every windowed kernel: over images, rows, and tiles of a row.

Where there is padding, the rows under a tile are first copied to a band in scratch memory with the
padding written out. So the kernels proper have no edge cases.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mcu_core.ir import Op
from mcu_core.ir.analysis.geometry import Geometry, round_up, runs
from mcu_core.stages.kernels import KernelContext
from mcu_cortex_m.kernels.assembly import Assembly, Function, Slot
from mcu_cortex_m.kernels.helium.vectors import (
    GENERAL,
    VECTOR_BYTES,
    Count,
    Pointer,
    copy,
    splat,
)

_BAND_BYTES = (512, 3200)


def geometry_of(op: Op) -> Geometry:
    """Of an operator with a window, or else of a linear layer. Pixels are measured in bytes."""
    return Geometry.of(op).with_long_rows().in_bytes(op)


@dataclass(frozen=True)
class Tile:
    """`pixels` outputs of a row, over so many columns of padding, of input, and of padding."""

    pixels: int
    left: int
    inside: int
    right: int


@dataclass(frozen=True)
class Tiling:
    """Rows cut into tiles of `pixels` outputs. The last tile of a row may be shorter."""

    geometry: Geometry
    pixels: int

    @staticmethod
    def of(geometry: Geometry, multiple: int = 1, most: int | None = None) -> "Tiling":
        """Tiles of about equal length, whose band is small beside the tensors."""
        columns, pixels = geometry.columns, geometry.columns.outputs
        if geometry.padded:
            column_bytes = geometry.rows.size * geometry.channels
            output_bytes = geometry.rows.outputs * columns.outputs * geometry.filters
            share = max(geometry.image_bytes, output_bytes) * 3 // 4
            room = min(max(share, _BAND_BYTES[0]), _BAND_BYTES[1]) // column_bytes
            # Neighbouring tiles copy their common columns twice, which must not dominate.
            pixels = (max(room, columns.span() * 3 // 2) - columns.span()) // columns.stride + 1
        tiles = -(-columns.outputs // max(min(pixels, most or pixels), 1))
        pixels = round_up(-(-columns.outputs // tiles), multiple)
        return Tiling(geometry, min(pixels, columns.outputs))

    @property
    def pitch(self) -> int:
        """From one row of a window to the next, in the band or else in the input."""
        geometry = self.geometry
        if geometry.padded:
            return round_up(geometry.columns.span(self.pixels) * geometry.channels, 4)
        return geometry.row_bytes * geometry.rows.dilation

    @property
    def step(self) -> int:
        """From one window to the next."""
        return self.geometry.columns.stride * self.geometry.channels

    @property
    def tap_step(self) -> int:
        """From one column of a window to the next."""
        return self.geometry.columns.dilation * self.geometry.channels

    @property
    def band_bytes(self) -> int:
        if not self.geometry.padded:
            return 0
        return round_up(self.geometry.rows.size * self.pitch, VECTOR_BYTES) + VECTOR_BYTES

    def runs(self) -> list[tuple[Tile, int]]:
        columns = self.geometry.columns

        def tile(first: int) -> Tile:
            pixels = min(self.pixels, columns.outputs - first)
            start, span = columns.position(first), columns.span(pixels)
            left = min(max(-start, 0), span)
            inside = max(min(start + span, columns.inputs) - max(start, 0), 0)
            return Tile(pixels, left, inside, span - left - inside)

        return runs(map(tile, range(0, columns.outputs, self.pixels)), lambda each: each)


@dataclass(frozen=True)
class Spacing:
    """The bytes from one output pixel, row and image to the next."""

    pixel: int
    row: int
    image: int

    @staticmethod
    def dense(geometry: Geometry) -> "Spacing":
        row = geometry.columns.outputs * geometry.filters
        return Spacing(geometry.filters, row, geometry.rows.outputs * row)


class Sweep:
    """One function under construction. Its state is in stack slots, so every register is free.

    While a tile is computed, `window` holds the address of its first window, and `output` that of
    its first pixel. The band starts the scratch memory. Padding holds the halfword `fill`.
    """

    def __init__(self, tiling: Tiling, context: KernelContext, fill: int, *more: str) -> None:
        self.tiling, self._context, self._fill = tiling, context, fill
        self.compact = context.optimize == "size"
        self.asm = asm = Assembly(
            "const int8_t *input",
            "int8_t *output",
            "const int32_t *constants",
            "void *scratch",
            *more,
        )
        self._source, self.output, self.constants, self.scratch = map(asm.slot, asm.arguments)
        asm.release(*asm.arguments)
        self.window = self.scratch if tiling.geometry.padded else self._source
        self._row, self._count, self._back = asm.slot(), asm.slot(), asm.slot()
        # The frame does not depend on the number of rows, so bands of a layer share their routines.
        depth = 1 + (tiling.geometry.batch > 1) + any(count > 1 for _, count in tiling.runs())
        self._counters = [asm.slot() for _ in range(depth)]
        self._routines: dict[Hashable, str] = {}
        self._pending: dict[Slot, int] = {}

    def run(self, compute: Callable[[int], None], spacing: Spacing | None = None) -> None:
        """Emits the loops. `compute` emits the code for a tile of so many pixels."""
        asm, tiling, geometry = self.asm, self.tiling, self.tiling.geometry
        rows, columns = geometry.rows, geometry.columns
        spacing = spacing or Spacing.dense(geometry)
        row_step = rows.stride * geometry.row_bytes
        self._move(-rows.before * geometry.row_bytes - columns.before * geometry.channels, 0)
        with self._repeat(geometry.batch):
            if rows.padded:
                asm.constant("r0", -rows.before)
                asm(f"str r0, {self._row}")
            with self._repeat(rows.outputs):
                for tile, count in tiling.runs():
                    with self._repeat(count):
                        self._settle()
                        if geometry.padded:
                            self._stage(tile)
                        compute(tile.pixels)
                        self._move(tile.pixels * tiling.step, tile.pixels * spacing.pixel)
                self._move(-columns.outputs * tiling.step, -columns.outputs * spacing.pixel)
                self._move(row_step, spacing.row)
                if rows.padded:
                    asm.advance(self._row, rows.stride)
            self._move(-rows.outputs * row_step, -rows.outputs * spacing.row)
            self._move(geometry.image_bytes, spacing.image)

    def routine(self, key: Hashable, count: int, emit: Callable[[Count], None]) -> None:
        """Runs code that loops `count` times. All kinds of tile share it, as do similar layers."""
        asm, geometry = self.asm, self.tiling.geometry
        if geometry.batch * geometry.rows.outputs * geometry.columns.outputs <= 2:
            emit(count)
            return
        if key not in self._routines:
            with asm.aside() as lines:
                asm(f"str lr, {self._back}")
                emit(self._count)
                asm(f"ldr lr, {self._back}", "bx lr")
            self._routines[key] = asm.share(f"{self._context.prefix}helium_pixels", lines)
        asm.constant("r0", count)
        asm(f"str r0, {self._count}", f"bl {self._routines[key]}")

    def finish(self, kind: str) -> Function:
        geometry = self.tiling.geometry
        rows, columns = geometry.rows, geometry.columns
        summary = (
            f"{kind}: {rows.inputs}x{columns.inputs}x{geometry.channels} to "
            f"{rows.outputs}x{columns.outputs}x{geometry.filters}, "
            f"window {rows.size}x{columns.size}"
        )
        return self.asm.finish(f"{self._context.prefix}helium_{kind}", summary)

    def _move(self, source: int, output: int) -> None:
        for slot, amount in ((self._source, source), (self.output, output)):
            self._pending[slot] = self._pending.get(slot, 0) + amount

    def _settle(self) -> None:
        for slot, amount in self._pending.items():
            self.asm.advance(slot, amount)
        self._pending.clear()

    @contextmanager
    def _repeat(self, count: int) -> Iterator[None]:
        if count > 1:
            self._settle()
        with self.counted(count):
            yield
            if count > 1:
                self._settle()

    @contextmanager
    def counted(self, count: Count) -> Iterator[None]:
        """A loop that counts on the stack, and needs r0 at both ends."""
        asm = self.asm
        if count == 1:
            yield
            return
        slot = count if isinstance(count, Slot) else self._counters.pop()
        if isinstance(count, int):
            asm.constant("r0", count)
            asm(f"str r0, {slot}")
        asm.place(top := asm.label())
        yield
        asm(f"ldr r0, {slot}", "subs r0, r0, #1", f"str r0, {slot}", f"bne {top}")
        if isinstance(count, int):
            self._counters.append(slot)

    def _stage(self, tile: Tile) -> None:
        """Fills the band. Each piece may spill into the next, which then overwrites it."""
        asm, geometry, pitch = self.asm, self.tiling.geometry, self.tiling.pitch
        rows, channels = geometry.rows, geometry.channels
        left, inside, right = (n * channels for n in (tile.left, tile.inside, tile.right))
        unroll, alignment = 1 if self.compact else 8, math.gcd(channels, 4)
        asm.comment("copy the rows under this tile to the band, with their padding")
        with asm.registers("", "", "", "", pool=GENERAL) as (read, write, row, height):
            asm(f"ldr {read}, {self._source}", f"ldr {write}, {self.scratch}")
            is_byte = self._fill >> 8 == self._fill & 0xFF
            splat(asm, "q1", self._fill, 8 if is_byte else 16)
            if rows.padded:
                asm(f"ldr {row}, {self._row}")
                asm.constant(height, rows.inputs)

            def write_row(before: int, copied: int, after: int) -> None:
                source, band = Pointer(asm, read, alignment), Pointer(asm, write, alignment)
                copy("q1", band, 0, before, unroll)
                copy((source, before), band, before, copied, unroll)
                copy("q1", band, before + copied, after, unroll)
                source.advance(rows.dilation * geometry.row_bytes)
                band.advance(pitch)

            with asm.repeat(rows.size, "", GENERAL):
                if rows.padded:
                    within, done = asm.label(), asm.label()
                    asm(f"cmp {row}, {height}")
                    asm.add(row, row, rows.dilation)
                    asm(f"blo {within}")
                    write_row(left + inside + right, 0, 0)
                    asm(f"b {done}")
                    asm.place(within)
                write_row(left, inside, right)
                if rows.padded:
                    asm.place(done)
