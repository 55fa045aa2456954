"""The tile of a convolution with the DSP extension."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Weighted
from mcu_cortex_m.kernels.assembly import CORE, Assembly
from mcu_cortex_m.kernels.thumb.emit import (
    Cursor,
    Style,
    as_words,
    load_of,
    pad_rows,
    temporaries,
    transfer,
)
from mcu_cortex_m.kernels.thumb.products import NIBBLE_MASK, Products
from mcu_cortex_m.kernels.thumb.tiles import MAX_OPERANDS, Sums, Tile

# From so many steps, loading three words of weights at once pays for freeing a register.
_STEPS_FOR_LONG_LOADS = 24


class DspTile(Tile):
    """Three pixels, with `smlad` on pairs of halfwords."""

    pixels = 3
    depth = 2

    def __init__(self, op: Weighted, channels: int, style: Style) -> None:
        super().__init__(op, channels, style)
        self.products = products = Products(op, self.requantizer)
        self.packed, self.word_count, self.load = (
            products.packed,
            products.word_count,
            load_of(op.input),
        )
        self.even = channels % 2 == 0
        if products.long:
            self.group, self.channels, self.block = 1, 1, products.per_word

    def stream(self, filters: Array, first: int) -> Array:
        products, chosen = self.products, slice(first, first + len(filters))
        odd = (np.arange(self.requantizer.start.size) - first) % 2 == 1
        words = pad_rows(products.words(odd & self.packed)[chosen], self.group)
        passes = len(words) // self.group
        by_pass = pad_rows(filters, self.group).reshape(passes, self.group, -1, 2)
        operands = by_pass[:, ::-1].transpose(0, 2, 1, 3).reshape(passes, -1, 2)
        starts = products.starts(chosen)
        parts = [
            starts.reshape(passes, starts.size // passes),
            products.weights(operands),
            as_words(words.reshape(passes, -1)),
        ]
        return np.hstack(parts).ravel()

    def widen(self, asm: Assembly, source: Cursor, target: str, offsets: Array) -> None:
        with temporaries(asm, len(offsets)) as lows, temporaries(asm, len(offsets)) as highs:
            for column, registers in zip(offsets.T, (lows, highs), strict=False):
                for register, offset in zip(registers, column, strict=True):
                    asm(f"{self.load} {register}, {source.at(offset)}")
            if offsets.shape[1] == 2:
                asm(*(f"pkhbt {a}, {a}, {b}, lsl #16" for a, b in zip(lows, highs, strict=True)))
            asm(transfer("st", target, lows))

    def widen_word(self, asm: Assembly, source: Cursor, target: str, offsets: Array) -> None:
        """Writes a word of each pixel: int16 as one step, and bytes as 0 and 2, then 1 and 3."""
        if self.load == "ldrsh":
            with temporaries(asm, len(offsets)) as words:
                for register, offset in zip(words, offsets, strict=True):
                    asm(f"ldr {register}, {source.at(offset)}")
                asm(transfer("st", target, words))
            return
        with temporaries(asm, len(offsets)) as evens, temporaries(asm, len(offsets)) as odds:
            for register, offset in zip(odds, offsets, strict=True):
                asm(f"ldr {register}, {source.at(offset)}")
            for even, odd in zip(evens, odds, strict=True):
                asm(f"sxtb16 {even}, {odd}", f"sxtb16 {odd}, {odd}, ror #8")
            asm(transfer("st", target, [*evens, *odds]))

    def prices(self) -> tuple[float, float, float]:
        """The cycles of a step, of widening its operands, and of the outputs of a pass."""
        style, sums = self.style, Sums(CORE[-2 * MAX_OPERANDS :])
        steps, widening, outputs = pieces = [Assembly("first", "second") for _ in range(3)]
        self.words_at_once = 2
        with self._masking(steps):
            self._steps(steps, style.cursor(steps, "r0"), 4, style.cursor(steps, "r1"), sums)
        self.widen_word(widening, Cursor(widening, "r0"), "r1", np.arange(self.pixels))
        for channel in range(self.channels):
            for value in self.outputs(outputs, Cursor(outputs, "r0"), sums, channel, self.pixels):
                outputs(f"strb {value}, [r1]")
        step, widened, stored = map(style.cycles, pieces)
        return step / 4, widened / 2, stored

    def crowded(self, steps: int, unroll: int) -> bool:
        long_loads = self.packed and steps >= _STEPS_FOR_LONG_LOADS and not self.style.dual_issue
        return self.products.nibbles or long_loads or self._loops(steps, unroll)

    def _start(self, asm: Assembly, stream: Cursor, sums: Sums) -> None:
        if self.products.starts_at_zero:
            asm(*(f"mov {register}, #0" for register in sums.starts))
        else:
            stream.take_words(sums.starts)
        if self.products.long:
            sums.spread(asm)

    @contextmanager
    def _masking(self, asm: Assembly) -> Iterator[bool]:
        with temporaries(asm, int(self.products.nibbles)) as masks:
            self.mask = "".join(masks)
            asm(*(f"mov {mask}, #{NIBBLE_MASK}" for mask in masks))
            yield bool(masks)

    def _steps(
        self, asm: Assembly, stream: Cursor, steps: int, operands: Cursor, sums: Sums
    ) -> None:
        with (
            temporaries(asm, len(sums.registers[0])) as values,
            temporaries(asm, self.words_at_once) as words,
        ):
            weights = self.products.operands(
                asm, stream, steps * self.group, words, self.mask, in_place=not stream.singly
            )
            for _ in range(steps):
                weight = next(weights)
                operands.take_words(values)
                if self.products.long:
                    for low, high, value in zip(*sums.registers, values, strict=True):
                        asm(f"smlald {low}, {high}, {value}, {weight}")
                    continue
                if self.channels == 2:
                    sums.add_products(asm, "smlad", 1, values, weight)
                sums.add_products(asm, "smlad", 0, values, next(weights))

    def outputs(
        self, asm: Assembly, stream: Cursor, sums: Sums, channel: int, pixels: int
    ) -> Iterator[str]:
        if self.packed and channel == 0 and self.channels == 2:
            asm(*(f"sub {b}, {b}, {a}" for a, b in zip(*sums.registers, strict=True)))
        halves = sums.registers if self.products.long else sums.registers[channel : channel + 1]
        # Where they fit, the words of both channels come in one load.
        together = self.channels == 2 and self.word_count == 2 and self.even
        if channel == 0 or not together:
            self.words = [asm.take("") for _ in range(self.word_count * (1 + together))]
            stream.take_words(self.words)
        words, self.words = self.words[: self.word_count], self.words[self.word_count :]
        with temporaries(asm, 1) as (spare,):
            for total in zip(*halves, strict=True):
                self.products.finish(asm, total, words, spare, self.packed and channel == 1)
                yield total[0]
        asm.release(*words)
