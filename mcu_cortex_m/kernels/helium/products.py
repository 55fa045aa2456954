"""Dot products of one or two pixels with every filter, four filters at a time.

`vmladava` adds 16 products to an even core register, so there are eight sums at most. The filters
stream past in one table, each four with their bias before them and their rescaling after.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mcu_core.base.arrays import Array
from mcu_cortex_m.kernels.assembly import VECTOR, Assembly, register_list
from mcu_cortex_m.kernels.helium.rescale import VectorRescale, lanes_of
from mcu_cortex_m.kernels.helium.vectors import VECTOR_BYTES, Pointer, gather_sums, mask_lanes

LANES = 4
SUMS = (("r0", "r2", "r4", "r6"), ("r8", "r10", "r12", "lr"))


@dataclass(frozen=True)
class Filters:
    """The layout of the table, and the shape of the loops that read it.

    `offsets` locate a pixel's vectors. If there is a `loop` of so many vectors a round, they are
    contiguous. `paired_bias` stores each bias twice, so that one load starts all eight sums.
    `shared_rescale` stores one rescaling, ahead of the table, for runs of one pixel at a time.
    """

    count: int
    offsets: tuple[int, ...]
    rescale: VectorRescale
    loop: int = 0
    unroll: int = 1
    paired_bias: bool = False
    shared_rescale: bool = False

    def table(self, weights: Array, bias: Array) -> bytes:
        """For `weights` [groups * count, vectors, 16]."""
        parts = [self.rescale.table([0] * LANES)] if self.shared_rescale else []
        for group in range(0, len(weights), self.count):
            for first in range(group, group + self.count, LANES):
                channels = range(first, first + LANES)
                parts.append(lanes_of(bias, channels, "int32") * (1 + self.paired_bias))
                chosen = weights[first : min(first + LANES, group + self.count)]
                parts.append(chosen.transpose(1, 0, 2).astype(np.int8).tobytes())
                parts.append(b"" if self.shared_rescale else self.rescale.table(channels))
        return b"".join(parts)


class Products:
    """Code for `pixels` pixels whose inputs are `step` bytes apart. It takes every register."""

    def __init__(
        self, asm: Assembly, filters: Filters, pixels: int, step: int, alignment: int
    ) -> None:
        self.asm, self.filters, self.pixels, self.step = asm, filters, pixels, step
        self.outputs = [Pointer(asm, asm.take("output", [r]), 1) for r in ("r1", "r3")[:pixels]]
        self.table = Pointer(asm, asm.take("filters", ["r5"]))
        self.input = Pointer(asm, asm.take("input", ["r7"]), alignment)
        # Vectors of the pixels that stay in registers, beside one for a filter and one a pixel.
        self._filter, *self._passing = VECTOR[: 1 + pixels]
        wanted = [(pixel, k) for k in range(len(filters.offsets)) for pixel in range(pixels)]
        self._kept = {} if filters.loop else dict(zip(wanted, VECTOR[1 + pixels :], strict=False))
        self.buffered = len(self._kept) == len(wanted)
        far = pixels == 2 and not self.buffered and not self.input.reaches(step + VECTOR_BYTES)
        self._spare = asm.take("second input" if far else "zero point", ["r9"])
        self._second = Pointer(asm, self._spare, alignment) if far else None
        if not far:
            asm.constant(self._spare, filters.rescale.zero_point)
        self._shared = asm.take("rescaling", ["r3"]) if filters.shared_rescale else ""

    def close(self) -> None:
        pointers = [*self.outputs, self.table, self.input]
        self.asm.release(*(pointer.register for pointer in pointers), self._spare)
        if self._shared:
            self.asm.release(self._shared)

    def rewind(self, address: object) -> None:
        """Starts the table again, from the address that is stored at `address`."""
        self.asm(f"ldr {self._shared or self.table.register}, {address}")
        if self._shared:
            self.asm.add(self.table.register, self._shared, self.filters.rescale.table_bytes)

    def run(self, then: int) -> None:
        """Runs one group of filters. The outputs move past it, and the input by `then`."""
        asm, filters = self.asm, self.filters
        for (pixel, k), vector in self._kept.items():
            self.input.load(vector, pixel * self.step + filters.offsets[k])
        # The loop starts and ends at the first vector that it has to load.
        pixel, k = len(self._kept) % self.pixels, len(self._kept) // self.pixels
        home = then if self.buffered else filters.offsets[k]
        home += 0 if self.buffered or self._second else pixel * self.step
        self.input.advance(home)
        if self._second:
            asm.add(self._second.register, self.input.register, self.step)
        tiles, rest = divmod(filters.count, LANES)
        unroll = math.gcd(tiles, filters.unroll)
        if tiles:
            with asm.repeat(tiles // unroll, "", ["r11"], spill=filters.loop > 0):
                for _ in range(unroll):
                    self._tile(LANES, home)
        if rest:
            self._tile(rest, home)
        self.input.advance(then - home)

    def _tile(self, channels: int, home: int) -> None:
        asm, filters, table = self.asm, self.filters, self.table
        sums = SUMS[: self.pixels]
        if filters.paired_bias:
            table.load_words(register_list(sum(sums, ())), 0, LANES * self.pixels)
        else:
            asm(*(f"ldm {table.register}, {register_list(each)}" for each in sums[1:]))
            table.load_words(register_list(sums[0]), 0, LANES)
        table.advance(VECTOR_BYTES * (1 + filters.paired_bias))
        inputs = [self.input, *filter(None, [self._second])]
        rounds = len(filters.offsets) // filters.loop if filters.loop else 0
        if rounds:
            with asm.repeat(rounds, "", ["r11"]):
                self._multiply(range(filters.loop), channels, 0)
                for pointer in inputs:
                    pointer.advance(filters.loop * VECTOR_BYTES)
        done = rounds * filters.loop
        self._multiply(range(done, len(filters.offsets)), channels, home + done * VECTOR_BYTES)
        for pointer in inputs:
            pointer.advance(-done * VECTOR_BYTES)
        self._finish(channels)

    def _multiply(self, steps: Sequence[int], channels: int, origin: int) -> None:
        """Places each load between two multiplies where it can, so that they overlap."""

        def fetch(pixel: int, k: int) -> None:
            if (pixel, k) not in self._kept:
                offset = self.filters.offsets[k] - origin
                if pixel and self._second:
                    self._second.load(self._passing[pixel], offset)
                else:
                    self.input.load(self._passing[pixel], offset + pixel * self.step)

        if steps:
            fetch(0, steps[0])
        for index, k in enumerate(steps):
            for channel in range(channels):
                self.table.load(self._filter, (index * channels + channel) * VECTOR_BYTES)
                for pixel in range(self.pixels):
                    if pixel and not channel:
                        fetch(pixel, k)
                    vector = self._kept.get((pixel, k), self._passing[pixel])
                    self.asm(f"vmladava.s8 {SUMS[pixel][channel]}, {vector}, {self._filter}")
                    if not pixel and channel == channels - 1 and k != steps[-1]:
                        fetch(0, k + 1)
        self.table.advance(len(steps) * channels * VECTOR_BYTES)

    def _finish(self, channels: int) -> None:
        asm, rescale = self.asm, self.filters.rescale
        for vector, sums in zip(self._passing, SUMS, strict=False):
            gather_sums(asm, vector, sums, channels)
        zero_point = "r0" if self._second else self._spare
        if self._second:
            asm.constant(zero_point, rescale.zero_point)
        table = Pointer(asm, self._shared) if self._shared else self.table
        rescale.emit(self._passing, self._filter, table, 0, zero_point)
        table.advance(0 if self._shared else rescale.table_bytes)
        rescale.narrow_each(asm, self._passing, self._filter)
        if channels < LANES:
            mask_lanes(asm, channels, 32)
        for vector, output in zip(self._passing, self.outputs, strict=True):
            output.store(vector, 0, "b.32", masked=channels < LANES)
            output.advance(channels)
