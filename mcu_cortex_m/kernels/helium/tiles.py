"""The pieces of a tile: dot products of one or two pixels with four filters, and their rescaling.

`vmladava` adds 16 products, or 8 of int16, to an even core register, so there are eight sums at
most. It holds the multiplier for two cycles, which leaves room for one other instruction.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from mcu_cortex_m.kernels.assembly import VECTOR, Assembly
from mcu_cortex_m.kernels.helium.blocks import Temporaries, interleaved, scheduled
from mcu_cortex_m.kernels.helium.filters import LANES, Filters
from mcu_cortex_m.kernels.helium.vectors import VECTOR_BYTES, Pointer, gather_sums, mask_lanes

SUMS = (("r0", "r2", "r4", "r6"), ("r8", "r10", "r12", "lr"))
# The one register that is left, for counting loops and for short uses.
COUNTER = "r11"
# With more vectors to a pixel, a pair keeps only one each, to leave room for the rescaling.
FEW_STEPS = 4


class Tiles:
    """For `pixels` pixels whose inputs are `step` bytes apart. It takes every register.

    A step is one vector of each pixel against one vector of each filter.
    """

    def __init__(
        self, asm: Assembly, filters: Filters, pixels: int, step: int, alignment: int
    ) -> None:
        self.asm, self.filters, self.pixels, self._step = asm, filters, pixels, step
        self.steps = range(len(filters.offsets))
        self.outputs = [Pointer(asm, asm.take("output", [r]), 1) for r in ("r1", "r3")[:pixels]]
        self.table = Pointer(asm, asm.take("filters", ["r5"]))
        self.input = Pointer(asm, asm.take("input", ["r7"]), alignment)
        # The first vectors of the pixels stay in registers for all filters.
        wanted = [(pixel, k) for k in self.steps for pixel in range(pixels)]
        self.buffered = not filters.loop and len(wanted) <= 7 - pixels
        room = 5 if pixels == 1 else 4 if len(self.steps) <= FEW_STEPS else 2
        kept = wanted if self.buffered else [] if filters.loop else wanted[:room]
        self._kept = {key: asm.take("", VECTOR[::-1]) for key in kept}
        far = pixels == 2 and not self.buffered and not self.input.reaches(step + VECTOR_BYTES)
        self._spare = asm.take("second input" if far else "zero point", ["r9"])
        self._second = Pointer(asm, self._spare, alignment) if far else None
        if not far:
            asm.constant(self._spare, filters.rescale.zero_point)
        self.needs_counter_register = far or bool(filters.loop)
        self._shared = Pointer(asm, asm.take("rescaling", ["r3"])) if filters.shared else None
        self.inputs = [self.input, *filter(None, [self._second])]
        self._pointers = [*self.outputs, self.table, *self.inputs, *filter(None, [self._shared])]
        # The offset into the pixel at which the inputs wait: the first vector that is not kept.
        self.home = 0 if self.buffered else filters.offsets[len(kept) // pixels]
        # For sums that outgrow int32: each pixel's total in 256ths, and its total modulo 2**32.
        self.totals = [
            (asm.take("", VECTOR), asm.take("", VECTOR))
            for _ in range(pixels * filters.rescale.outgrows_int32)
        ]

    def close(self) -> None:
        held = {pointer.register for pointer in self._pointers} | {self._spare}
        self.asm.release(*held, *self._kept.values(), *sum(self.totals, ()))

    def block(self, *, quick: bool = False) -> AbstractContextManager[Temporaries]:
        """A `quick` search will do for code that runs seldom, or that only multiplies."""
        return scheduled(self.asm, self._pointers, 1 if quick else self.filters.effort)

    def rewind(self, address: object, *, with_last_ending: bool = False) -> None:
        """Starts the table again, from the address that is stored at `address`."""
        table, filters = self.table.register, self.filters
        start = self._shared.register if self._shared else table
        self.asm(f"ldr {start}, {address}")
        self.asm.add(table, start, 0 if with_last_ending else filters.header_bytes)

    def aim_second_input(self) -> None:
        """While the first input points at the start of its pixel."""
        if self._second:
            self.asm.add(self._second.register, self.input.register, self._step + self.home)

    def load_kept(self, then: int) -> None:
        """Moves the input home, or on by `then` if the tiles will not need it."""
        for (pixel, k), vector in self._kept.items():
            self.input.load(vector, pixel * self._step + self.filters.offsets[k])
        self.input.advance(then if self.buffered else self.home)

    def leave(self, then: int) -> None:
        """After the last tile: leaves the input `then` bytes from the start of its pixel."""
        self.input.advance(0 if self.buffered else then - self.home)

    def multiply(
        self, new: Temporaries, steps: Sequence[int], channels: int, passed: int = 0
    ) -> None:
        """The inputs have moved on by `passed` vectors."""
        filters = self.filters
        for k in steps:
            starts = k == (steps[0] if self.totals else -1 if filters.loop else 0)
            verb = f"vmladav{'' if starts else 'a'}.s{8 * filters.input_bytes}"
            offset = filters.offsets[k] - self.home - passed * VECTOR_BYTES
            vectors = []
            for channel, weights in enumerate(filters.load(self.table, new, channels)):
                for pixel in range(self.pixels):
                    if not channel:
                        vectors.append(self._kept.get((pixel, k)) or self._load(new, pixel, offset))
                    self.asm(f"{verb} {SUMS[pixel][channel]}, {vectors[pixel]}, {weights}")

    def _load(self, new: Temporaries, pixel: int, offset: int) -> str:
        if pixel and self._second:
            self._second.load(vector := new(), offset)
        else:
            self.input.load(vector := new(), offset + pixel * self._step)
        return vector

    def gather(self, new: Temporaries, channels: int) -> list[str]:
        """A vector of each pixel's sums."""
        vectors = [new() for _ in range(self.pixels)]
        for vector, sums in zip(vectors, SUMS, strict=False):
            self.asm(*(f"asr {sums[i]}, {sums[i]}, #4" for i in self.filters.sixteenfold(channels)))
            gather_sums(self.asm, vector, sums, channels)
        return vectors

    def add_to_totals(self, new: Temporaries, channels: int) -> None:
        for part, (rough, wrapped) in zip(self.gather(new, channels), self.totals, strict=True):
            self.asm(f"vadd.i32 {wrapped}, {wrapped}, {part}", f"vshr.s32 {part}, {part}, #8")
            self.asm(f"vadd.i32 {rough}, {rough}, {part}")

    def finish(self, new: Temporaries, channels: int) -> None:
        """Rescales and stores the sums, or the totals if there are any."""
        self._finish(new, [] if self.totals else self.gather(new, channels), channels)

    def finish_and_multiply(
        self, new: Temporaries, finished: int, channels: int, steps: range
    ) -> None:
        """Spreads the end of one tile among those steps of the next that leave it registers."""
        asm, spare = self.asm, len(self.asm.free(VECTOR)) - (self.pixels + 2)
        kept_steps = len(self._kept) // self.pixels
        shared = len(steps) if spare >= self.pixels else kept_steps if spare >= 0 else 0
        values = self.gather(new, finished)
        with asm.aside() as finishing:
            self._finish(new, values, finished)
        with asm.aside() as products:
            self.multiply(new, steps[:shared], channels)
        asm.lines += interleaved(finishing, products)
        self.multiply(new, steps[shared:], channels)

    def _finish(self, new: Temporaries, values: list[str], channels: int) -> None:
        asm, rescale, table, spare = self.asm, self.filters.rescale, self.table, new()
        if self.totals:
            values = rescale.saturate_totals(self.totals, spare, table)
        else:
            rescale.add_bias(values, spare, table, 0)
        table.advance(rescale.bias_bytes)
        zero_point = COUNTER if self._second else self._spare
        if self._second:
            asm.constant(zero_point, rescale.zero_point)
        rescale.emit(values, spare, self._shared or table, 0, zero_point)
        table.advance(0 if self._shared else rescale.table_bytes)
        rescale.narrow_each(asm, values, spare)
        if channels < LANES:
            mask_lanes(asm, channels, 32, [COUNTER])
        size = rescale.output_bytes
        for vector, output in zip(values, self.outputs, strict=True):
            output.store(vector, 0, "b.32" if size == 1 else "h.32", masked=channels < LANES)
            output.advance(channels * size)
