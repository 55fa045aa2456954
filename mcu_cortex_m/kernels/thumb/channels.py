"""The loop of a convolution over its output channels, for a tile whose operands are in scratch."""

from collections.abc import Iterable

from mcu_core.ir import Tensor
from mcu_cortex_m.kernels.assembly import CORE, Assembly, Slot
from mcu_cortex_m.kernels.thumb.emit import Cursor, store_of, temporaries
from mcu_cortex_m.kernels.thumb.tiles import MAX_OPERANDS, Sums, Tile


class Channels:
    """`output_step` is the distance between the outputs of neighbouring pixels, in bytes."""

    def __init__(
        self, tile: Tile, filters: int, steps: int, output: Tensor, output_step: int
    ) -> None:
        self.tile, self.filters, self.steps, self.output_step = tile, filters, steps, output_step
        self.store, self.item = store_of(output), output.itemsize

    def start(self, asm: Assembly, stream: str, stream_words: int, scratch: str) -> None:
        """Notes where scratch is and where the stream ends. Overwrites `scratch`."""
        self.asm, self.scratch = asm, asm.slot(scratch)
        # An odd channel out ends the stream without reading the words of its absent partner.
        unread = self.tile.word_count if self.filters % self.tile.group else 0
        asm.add(scratch, stream, 4 * (stream_words - unread))
        self.stream_end = asm.slot(scratch)

    def emit(self, stream: Cursor, output: Cursor, pixels: int, unroll: int) -> None:
        asm, top, done = self.asm, self.asm.label(), self.asm.label()
        count, group = 2 * min(pixels, MAX_OPERANDS), self.tile.group
        # The sums leave the low registers to the instructions that have short encodings.
        with asm.registers(*[""] * count, pool=CORE[-count:]) as registers:
            sums = Sums(registers)
            asm.place(top)
            self._accumulate(stream, output, sums, unroll)
            for channel in range(self.tile.channels):
                values = self.tile.outputs(asm, stream, sums, channel, pixels)
                self._store(output, values)
                if self.filters > group and self.filters % group and channel == 0:
                    self._compare_with_end(stream)
                    asm(f"beq {done}")
            if self.filters > group:
                output.settle()
                if self.filters % group:
                    stream.settle()
                    asm(f"b {top}")
                else:
                    self._compare_with_end(stream)
                    asm(f"bne {top}")
            asm.place(done)

    def _store(self, output: Cursor, values: Iterable[str]) -> None:
        """One channel of each pixel. The first store moves the pointer on to the next channel."""
        for pixel, value in enumerate(values):
            if pixel:
                self.asm(f"{self.store} {value}, {output.at(pixel * self.output_step - self.item)}")
            else:
                output.settle()
                self.asm(f"{self.store} {value}, [{output.register}], #{self.item}")

    def _accumulate(self, stream: Cursor, output: Cursor, sums: Sums, unroll: int) -> None:
        asm, steps = self.asm, self.steps
        parked: Slot | None = None
        if self.tile.crowded(steps, unroll):
            parked = asm.slot(output.register)
            asm.release(output.register)
        with temporaries(asm, 1) as (operands,):
            asm(f"ldr {operands}, {self.scratch}")
            self.tile.accumulate(
                asm, stream, self.tile.style.cursor(asm, operands), sums, steps, unroll
            )
        if parked:
            asm(f"ldr {asm.take('', [output.register])}, {parked}")

    def _compare_with_end(self, stream: Cursor) -> None:
        stream.settle()
        with temporaries(self.asm, 1) as (end,):
            self.asm(f"ldr {end}, {self.stream_end}", f"cmp {stream.register}, {end}")
