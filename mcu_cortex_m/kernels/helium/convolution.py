"""Convolutions and linear layers: a sweep of dot products, with an optional residual add."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Add, Conv2d, ConvAdd, DepthwiseConv2d, Linear
from mcu_core.ir.analysis.bounds import Requantization, filters_of, folded_bias
from mcu_core.ir.analysis.geometry import Geometry
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.assembly import LOW, Assembly, Function, Slot
from mcu_cortex_m.kernels.helium.elementwise import add_rows, is_vectorizable
from mcu_cortex_m.kernels.helium.products import Filters, Products
from mcu_cortex_m.kernels.helium.rescale import VectorRescale, as_words
from mcu_cortex_m.kernels.helium.sweep import Spacing, Sweep, Tiling
from mcu_cortex_m.kernels.helium.vectors import (
    GENERAL,
    OVERRUN,
    VECTOR_BYTES,
    Count,
    Pointer,
    copy,
    strided_loop,
)

_RESIDUAL_TILE_BYTES = 256
# A vector of a filter costs a multiply and most of a load; copying one costs a load and a store.
_PRODUCT_COST, _COPY_COST = 1.7, 2


@dataclass(frozen=True)
class Limits:
    """How far code is unrolled, in vectors of a pixel."""

    straight: int
    loop: int
    copies: int


_LIMITS = {"speed": Limits(40, 8, 12), "size": Limits(2, 1, 2)}


@dataclass(frozen=True)
class Patch:
    """One group's share of a window: contiguous pieces, at the (count, step) of each axis."""

    axes: tuple[tuple[int, int], ...]
    piece: int

    @staticmethod
    def of(tiling: Tiling, groups: int) -> "Patch":
        geometry = tiling.geometry
        piece, columns = geometry.channels // groups, geometry.columns.size
        if tiling.tap_step == piece:
            piece, columns = piece * columns, 1
        axes = ((geometry.rows.size, tiling.pitch), (columns, tiling.tap_step))
        return Patch(tuple(axis for axis in axes if axis[0] > 1), piece)

    @property
    def pieces(self) -> int:
        return math.prod(count for count, _ in self.axes)

    def offsets(self) -> tuple[int, ...]:
        """Of the vectors that cover it."""
        offsets = tuple(range(0, self.piece, VECTOR_BYTES))
        for count, step in reversed(self.axes):
            offsets = tuple(index * step + offset for index in range(count) for offset in offsets)
        return offsets

    def packed(self) -> "Patch":
        return Patch((), self.pieces * self.piece)

    def arrange(self, filters: Array) -> Array:
        """[filter, vector, 16], with zeros where a vector passes the end of its piece."""
        pieces = filters.reshape(len(filters), self.pieces, self.piece)
        padded = np.pad(pieces, ((0, 0), (0, 0), (0, -self.piece % VECTOR_BYTES)))
        return padded.reshape(len(filters), -1, VECTOR_BYTES)

    def pack(self, source: Pointer, read: int, target: Pointer, write: int, unroll: int) -> None:
        """Copies the pieces end to end."""
        if not self.axes:
            copy((source, read), target, write, self.piece, unroll)
            return
        (count, step), inner = self.axes[0], Patch(self.axes[1:], self.piece)
        nbytes = inner.packed().piece
        if len(self.offsets()) <= unroll:
            for index in range(count):
                inner.pack(source, read + index * step, target, write + index * nbytes, unroll)
            return
        with strided_loop(source.asm, count, [(source, read, step), (target, write, nbytes)]):
            inner.pack(source, 0, target, 0, unroll)


class Convolution:
    """Scratch memory holds the band, the packed patches, and a tile that awaits its residual."""

    def __init__(
        self,
        op: Conv2d | DepthwiseConv2d | Linear,
        geometry: Geometry,
        context: KernelContext,
        add: Add | None = None,
    ) -> None:
        self._op, self._context, self._add = op, context, add
        self._limits = limits = _LIMITS[context.optimize]
        compact = context.optimize == "size"
        taps = geometry.rows.size * geometry.columns.size
        self._groups = taps * geometry.channels * geometry.filters // op.weights.size
        most = max(_RESIDUAL_TILE_BYTES // geometry.filters, 2) if add else None
        self._tiling = tiling = Tiling.of(geometry, 2, most)
        self._pairs = tiling.pixels > 1 and not (compact and geometry.columns.outputs % 2)

        self._patch = patch = Patch.of(tiling, self._groups)
        count, direct = geometry.filters // self._groups, len(patch.offsets())
        saving = (direct - len(patch.packed().offsets())) * count * _PRODUCT_COST
        long = direct > limits.straight
        self._packs = patch.pieces > 1 and (long or saving > direct * _COPY_COST)
        read = patch.packed() if self._packs else patch
        vectors = len(read.offsets())
        self._patch_bytes = vectors * VECTOR_BYTES if self._packs else 0

        requantization = Requantization(op)
        shared = requantization.uniform and not self._pairs
        self._filters = Filters(
            count,
            read.offsets(),
            VectorRescale(requantization, compact=compact and not shared),
            loop=limits.loop if vectors > limits.straight else 0,
            unroll=1 if compact or vectors > 4 else 4 if vectors <= 2 else 2,
            paired_bias=self._pairs and not compact and vectors <= 8,
            shared_rescale=shared,
        )
        self.table = as_words(self._filters.table(read.arrange(filters_of(op)), folded_bias(op)))
        self._held_at = tiling.band_bytes + (2 * self._patch_bytes + VECTOR_BYTES) * self._packs
        self.scratch_bytes = self._held_at + (tiling.pixels * geometry.filters if add else 0)
        self._buffered = self._groups == 1

    @property
    def lead(self) -> int:
        """Known once the function is written."""
        geometry = self._tiling.geometry
        if geometry.padded or self._add:
            return geometry.lead(self._tiling.pixels, buffered=True)
        return geometry.lead(1 + self._pairs, buffered=self._buffered)

    def function(self, kind: str, spacing: Spacing | None = None) -> Function:
        more = ["const int8_t *residual"] if self._add else []
        self._sweep = sweep = Sweep(self._tiling, self._context, self._op.input.zero_point, *more)
        asm = sweep.asm
        self._pixel_bytes = spacing.pixel if spacing else self._tiling.geometry.filters
        self._window, self._patches = asm.slot(), asm.slot()
        if self._packs:
            asm.add("r3", "r3", self._tiling.band_bytes)
            asm(f"str r3, {self._patches}")
        if self._add:
            asm.load_argument("r0", 4)
            self._residual = asm.slot("r0")
        sweep.run(self._tile, spacing)
        return sweep.finish(kind)

    def _tile(self, pixels: int) -> None:
        sweep, asm = self._sweep, self._sweep.asm
        asm(f"ldr r7, {sweep.window}", f"ldr r1, {sweep.scratch if self._add else sweep.output}")
        asm.add("r1", "r1", self._held_at if self._add else 0)
        pairs, singles = divmod(pixels, 2) if self._pairs else (0, pixels)
        for together, count in ((2, pairs), (1, singles)):
            if count:
                sweep.routine(together, count, partial(self._pixels, together))
        if self._add:
            with asm.registers("", "", "", pool=LOW) as (held, residual, output):
                asm(f"ldr {held}, {sweep.scratch}")
                asm.add(held, held, self._held_at)
                asm(f"ldr {residual}, {self._residual}", f"ldr {output}, {sweep.output}")
                add_rows(asm, self._add, [held, residual, output], pixels * self._pixel_bytes)
            asm.advance(self._residual, pixels * self._pixel_bytes)

    def _pixels(self, together: int, count: Count) -> None:
        """From windows at r7 to outputs at r1. Leaves both at the next pixel."""
        asm, tiling, geometry = self._sweep.asm, self._tiling, self._tiling.geometry
        group_bytes = geometry.channels // self._groups
        if self._packs:
            products = Products(asm, self._filters, together, self._patch_bytes, 4)
            asm(f"str r7, {self._window}")
        else:
            products = Products(asm, self._filters, together, tiling.step, group_bytes)
        self._buffered &= self._packs or products.buffered
        if together == 2:
            asm.add("r3", "r1", self._pixel_bytes)
        stride = together * tiling.step
        then = group_bytes if self._groups > 1 else stride
        with _counted(asm, count):
            products.rewind(self._sweep.constants)
            with asm.repeat(self._groups, "", spill=True):
                if self._packs:
                    self._pack(together, group_bytes, then)
                products.run(0 if self._packs else then)
            asm.advance(self._window if self._packs else "r7", stride - self._groups * then)
            for output in products.outputs:
                output.advance(together * self._pixel_bytes - geometry.filters)
        if self._packs:
            asm(f"ldr r7, {self._window}")
        products.close()

    def _pack(self, together: int, alignment: int, then: int) -> None:
        asm = self._sweep.asm
        with asm.registers("", "", pool=GENERAL) as (read, write):
            asm(f"ldr {read}, {self._window}", f"ldr {write}, {self._patches}", f"mov r7, {write}")
            source, target = Pointer(asm, read, alignment), Pointer(asm, write, self._patch.piece)
            for pixel in range(together):
                at = (pixel * self._tiling.step, pixel * self._patch_bytes)
                self._patch.pack(source, at[0], target, at[1], self._limits.copies)
            source.advance(then)
            asm(f"str {read}, {self._window}")


@contextmanager
def _counted(asm: Assembly, count: Count) -> Iterator[None]:
    """A loop that holds no register."""
    if isinstance(count, Slot):
        asm.place(top := asm.label())
        yield
        asm(f"ldr r0, {count}", "subs r0, r0, #1", f"str r0, {count}", f"bne {top}")
    else:
        with asm.repeat(count, "", spill=True):
            yield


def convolution(
    op: Conv2d | DepthwiseConv2d | Linear | ConvAdd, context: KernelContext
) -> Kernel | None:
    conv, add = (op.conv, op.add) if isinstance(op, ConvAdd) else (op, None)
    if add and not is_vectorizable(add):
        return None
    plan = Convolution(conv, Geometry.of(conv).with_long_rows(), context, add)
    function = plan.function(op.kind)
    return function.kernel(
        f"helium_{op.kind}",
        *["input0", "output0", "filters", "scratch" if plan.scratch_bytes else 0],
        *["input1"] if add else [],
        constants={"filters": plan.table},
        scratch_bytes=plan.scratch_bytes,
        overlap={0: plan.lead} | ({1: 0} if add else {}),
        overread=OVERRUN,
    )
