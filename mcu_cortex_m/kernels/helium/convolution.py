"""Convolutions and linear layers: a sweep of dot products, with an optional residual add."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from mcu_core.ir import Add, ConvAdd, Weighted
from mcu_core.ir.analysis.bounds import stored_filters
from mcu_core.ir.analysis.geometry import Geometry
from mcu_core.ir.ops.wide import WideWeighted
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.assembly import LOW, Function, Slot
from mcu_cortex_m.kernels.helium.blocks import effort_for
from mcu_cortex_m.kernels.helium.elementwise import add_rows, is_vectorizable
from mcu_cortex_m.kernels.helium.endings import (
    Ending,
    Int8Ending,
    WideEnding,
    has_ending,
    outgrows_int32,
)
from mcu_cortex_m.kernels.helium.filters import OVERLAPPED_STEPS, Filters
from mcu_cortex_m.kernels.helium.patches import Patch
from mcu_cortex_m.kernels.helium.products import run_group, run_pairs
from mcu_cortex_m.kernels.helium.rescale import as_words
from mcu_cortex_m.kernels.helium.sweep import Spacing, Sweep, Tiling, geometry_of
from mcu_cortex_m.kernels.helium.tiles import COUNTER, Tiles
from mcu_cortex_m.kernels.helium.vectors import (
    OVERRUN,
    VECTOR_BYTES,
    Count,
    Pointer,
    repeated,
)

_RESIDUAL_TILE_BYTES = 256
# A vector of a filter costs a multiply and most of a load; copying one costs a load and a store.
_PRODUCT_COST, _COPY_COST = 1.7, 2
# From so many vectors to a pixel, the multiplier alone limits the speed of a pair.
_BUSY_VECTORS = 9
# Sixteen times the sum of the 4-bit products of so many vectors fits int32.
_MOST_NIBBLE_VECTORS = 2**13 - 1


@dataclass(frozen=True)
class Limits:
    """How far code is unrolled, in vectors of a pixel."""

    straight: int
    loop: int
    copies: int


_LIMITS = {"speed": Limits(40, 8, 12), "size": Limits(2, 1, 2)}


class Convolution:
    """Scratch memory holds the band, the packed patches, and a tile that awaits its residual."""

    def __init__(
        self,
        op: Weighted | WideWeighted,
        geometry: Geometry,
        context: KernelContext,
        add: Add | None = None,
    ) -> None:
        self._op, self._context, self._add = op, context, add
        self._limits, self._compact = _LIMITS[context.optimize], context.optimize == "size"
        weights = op.filters if isinstance(op, WideWeighted) else stored_filters(op)
        taps = geometry.rows.size * geometry.columns.size
        self._groups = taps * op.input.shape[-1] // weights.shape[1]
        most = max(_RESIDUAL_TILE_BYTES // geometry.filters, 2) if add else None
        self._tiling = tiling = Tiling.of(geometry, 2, most)
        self._pairs = tiling.pixels > 1 and not (self._compact and geometry.columns.outputs % 2)

        self._patch = patch = Patch.of(tiling, self._groups)
        count, direct = len(weights) // self._groups, len(patch.offsets())
        saving = (direct - len(patch.packed().offsets())) * count * _PRODUCT_COST
        # Loops over a filter need its window in one piece.
        loops = direct > self._limits.straight or outgrows_int32(op)
        self._packs = patch.pieces > 1 and (loops or saving > direct * _COPY_COST)
        read = patch.packed() if self._packs else patch
        self._patch_bytes = len(read.offsets()) * VECTOR_BYTES if self._packs else 0

        self._filters = self._plan_filters(count, read.offsets())
        lanes = VECTOR_BYTES // op.input.itemsize
        self.table = as_words(self._filters.table(read.arrange(weights, lanes)))
        self._held_at = tiling.band_bytes + (2 * self._patch_bytes + VECTOR_BYTES) * self._packs
        self.scratch_bytes = self._held_at + (tiling.pixels * geometry.filters if add else 0)
        self._buffered = self._groups == 1

    def _plan_filters(self, count: int, offsets: tuple[int, ...]) -> Filters:
        op, limits, vectors = self._op, self._limits, len(offsets)
        uniform = all(np.ptp(part) == 0 for part in (op.rescale.multiplier, op.rescale.shift))
        shared = uniform and not self._pairs
        ending: Ending
        if isinstance(op, WideWeighted):
            ending = WideEnding.of(op)
        else:
            busy = self._pairs and vectors >= _BUSY_VECTORS
            ending = Int8Ending(op, compact=self._compact and not shared, multiplier_is_busy=busy)
        loop = limits.loop if vectors > limits.straight else 0
        if ending.outgrows_int32:
            loop = min(2 * limits.loop, vectors)
        # Whoever asks for 4-bit weights is short of flash.
        compact = self._compact or op.weight_bits == 4
        # Pairs can overlap only if what comes between them keeps the sums: so no loops.
        straight = self._groups == 1 and not loop and len(self._patch.offsets()) <= limits.copies
        several_pairs = self._pairs and self._tiling.pixels >= 4
        return Filters(
            count,
            offsets,
            ending,
            op.input.itemsize,
            loop=loop,
            compact=compact,
            shared=shared,
            nibbles=op.weight_bits == 4 and count > 1 and vectors <= _MOST_NIBBLE_VECTORS,
            wraps=several_pairs and straight and vectors <= OVERLAPPED_STEPS and not compact,
            effort=effort_for(op),
        )

    @property
    def lead(self) -> int:
        """Known once the function is written."""
        geometry = self._tiling.geometry
        if geometry.padded or self._add:
            return geometry.lead(self._tiling.pixels, buffered=True)
        return geometry.lead(1 + self._pairs, buffered=self._buffered)

    def function(self, kind: str, spacing: Spacing | None = None) -> Function:
        more = ["const int8_t *residual"] if self._add else []
        fill = repeated(self._op.input.zero_point, self._op.input)
        self._sweep = sweep = Sweep(self._tiling, self._context, fill, *more)
        asm = sweep.asm
        self._pixel_bytes = spacing.pixel if spacing else self._tiling.geometry.filters
        if self._packs:
            self._window = asm.slot()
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
                add_rows(
                    asm,
                    self._add,
                    [held, residual, output],
                    pixels * self._pixel_bytes,
                    sweep.compact,
                )
            asm.advance(self._residual, pixels * self._pixel_bytes)

    def _pixels(self, together: int, count: Count) -> None:
        """From windows at r7 to outputs at r1. Leaves both at the next pixel."""
        sweep, asm, geometry = self._sweep, self._sweep.asm, self._tiling.geometry
        group_bytes = geometry.channels // self._groups
        if self._packs:
            tiles = Tiles(asm, self._filters, together, self._patch_bytes, 4)
            asm(f"str r7, {self._window}")
        else:
            tiles = Tiles(asm, self._filters, together, self._tiling.step, group_bytes)
        self._buffered &= self._packs or tiles.buffered
        if together == 2:
            asm.add("r3", "r1", self._pixel_bytes)
        stride, skip = together * self._tiling.step, together * self._pixel_bytes - geometry.filters
        then = group_bytes if self._groups > 1 else stride

        def prepare() -> None:
            if self._packs:
                self._pack(together, group_bytes, then)

        if self._filters.wraps and together == 2 and isinstance(count, Slot):
            run_pairs(tiles, count, sweep.constants, prepare, 0 if self._packs else then, skip)
        else:
            with sweep.counted(count):
                tiles.rewind(sweep.constants)
                with asm.repeat(self._groups, "", spill=True):
                    prepare()
                    run_group(tiles, 0 if self._packs else then)
                asm.advance(self._window if self._packs else "r7", stride - self._groups * then)
                for output in tiles.outputs:
                    output.advance(skip)
        if self._packs:
            asm(f"ldr r7, {self._window}")
        tiles.close()

    def _pack(self, together: int, alignment: int, then: int) -> None:
        """Leaves r7 at the patches. Unless it needs loops, it keeps the sums."""
        asm = self._sweep.asm
        with asm.registers("", pool=[COUNTER]) as (read,):
            asm(f"ldr {read}, {self._window}", f"ldr r7, {self._sweep.scratch}")
            asm.add("r7", "r7", self._tiling.band_bytes)
            source, target = Pointer(asm, read, alignment), Pointer(asm, "r7", self._patch.piece)
            for pixel in range(together):
                at = (pixel * self._tiling.step, pixel * self._patch_bytes)
                self._patch.pack(source, at[0], target, at[1], self._limits.copies)
            source.advance(then)
            target.advance(0)
            asm(f"str {read}, {self._window}")


def convolution(op: Weighted | WideWeighted | ConvAdd, context: KernelContext) -> Kernel | None:
    conv, add = (op.conv, op.add) if isinstance(op, ConvAdd) else (op, None)
    if (add and not is_vectorizable(add)) or not has_ending(conv):
        return None
    plan = Convolution(conv, geometry_of(conv), context, add)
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
