"""The register tile of a convolution: a few pixels by two output channels.

The pixels' windows wait in scratch, widened and interleaved so that one `ldm` feeds a step. The
constants are one stream, which holds for each pair of channels the starts of its sums, its
weights, and each channel's requantization words.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from mcu_core.base.arrays import Array
from mcu_cortex_m.kernels.assembly import Assembly
from mcu_cortex_m.kernels.thumb import packing
from mcu_cortex_m.kernels.thumb.emit import (
    Cursor,
    as_words,
    pad_rows,
    temporaries,
    transfer,
    unrolled,
)
from mcu_cortex_m.kernels.thumb.requantize import Requantizer

# Operands in a step: one for each pixel, or three for four packed pixels.
MAX_OPERANDS = 3


class Tile(ABC):
    """The arithmetic of one instruction set. A step takes `depth` values from each window."""

    pixels: int
    depth: int

    def __init__(self, requantizer: Requantizer, channels: int, compact: bool) -> None:
        self.requantizer, self.compact = requantizer, compact
        self.packed = requantizer.packable
        self.channels = min(channels, 2)
        self.word_count = requantizer.word_count

    @abstractmethod
    def stream(self, filters: Array, first: int) -> Array:
        """The constants for `filters` [channel, step, depth], which start at channel `first`."""

    @abstractmethod
    def widen(self, asm: Assembly, source: Cursor, target: str, offsets: Array) -> None:
        """Writes the operands of one step, from bytes at `offsets` [pixel, depth or fewer]."""

    @abstractmethod
    def _steps(
        self, asm: Assembly, stream: Cursor, steps: int, operands: str, sums: "Sums"
    ) -> None:
        """Accumulates two steps, or the last one."""

    @abstractmethod
    def outputs(
        self, asm: Assembly, stream: Cursor, sums: "Sums", channel: int, pixels: int
    ) -> Iterator[str]:
        """The register with each pixel's int8 output, in turn."""

    def accumulate(
        self, asm: Assembly, stream: Cursor, operands: str, sums: "Sums", steps: int, unroll: int
    ) -> None:
        """Takes two registers more than there are operands, and one more if it `loops`."""
        starts = [registers[-1] for registers in sums.registers]
        stream.take_words(starts)
        self._starts_loaded(asm, starts)
        if self.loops(steps, unroll):
            sums.spread(asm)
        for _ in unrolled(asm, steps // 2, unroll // 2, stream):
            self._steps(asm, stream, 2, operands, sums)
        if steps % 2:
            self._steps(asm, stream, 1, operands, sums)
        stream.settle()

    @staticmethod
    def loops(steps: int, unroll: int) -> bool:
        return steps // 2 > unroll // 2

    def _starts_loaded(self, asm: Assembly, starts: Sequence[str]) -> None:  # noqa: B027
        """Called while the registers hold each channel's initial value."""


def _in_pairs(values: Array, first: int, count: int) -> Array:
    return pad_rows(values[first : first + count], 2)


class Sums:
    """Accumulators [channel][operand]. The last of a channel starts out with the initial value."""

    def __init__(self, registers: Sequence[str]) -> None:
        half = len(registers) // 2
        self.registers = [registers[:half], registers[half:]]
        self._started = [False, False]

    def spread(self, asm: Assembly) -> None:
        for registers in self.registers:
            asm(*(f"mov {register}, {registers[-1]}" for register in registers[:-1]))
        self._started = [True, True]

    def add_products(
        self, asm: Assembly, instruction: str, channel: int, operands: Sequence[str], weight: str
    ) -> None:
        registers = self.registers[channel]
        for register, operand in zip(registers, operands, strict=True):
            before = register if self._started[channel] else registers[-1]
            asm(f"{instruction} {register}, {operand}, {weight}, {before}")
        self._started[channel] = True


class DspTile(Tile):
    """Three pixels, with `smlad` on pairs of halfwords."""

    pixels = 3
    depth = 2

    def stream(self, filters: Array, first: int) -> Array:
        count, requantizer = len(filters), self.requantizer
        odd = (np.arange(requantizer.start.size) - first) % 2 == 1
        start = _in_pairs(requantizer.start, first, count)
        words = _in_pairs(requantizer.words(odd & self.packed), first, count)
        filters = pad_rows(filters, 2)
        parts = [
            as_words(packing.pair_starts(start[::2], start[1::2], self.packed)),
            as_words(packing.pair_weights(filters[::2], filters[1::2], self.packed), "<i2"),
            as_words(words.reshape(len(words) // 2, -1)),
        ]
        return np.hstack(parts).ravel()

    def widen(self, asm: Assembly, source: Cursor, target: str, offsets: Array) -> None:
        with temporaries(asm, len(offsets)) as lows, temporaries(asm, len(offsets)) as highs:
            for column, registers in zip(offsets.T, (lows, highs), strict=False):
                for register, offset in zip(registers, column, strict=True):
                    asm(f"ldrsb {register}, {source.at(offset)}")
            if offsets.shape[1] == 2:
                asm(*(f"pkhbt {a}, {a}, {b}, lsl #16" for a, b in zip(lows, highs, strict=True)))
            asm(transfer("st", target, lows))

    def widen_word(self, asm: Assembly, source: Cursor, target: str, offsets: Array) -> None:
        """Writes two steps from a word of each pixel: bytes 0 and 2, then bytes 1 and 3."""
        with temporaries(asm, len(offsets)) as evens, temporaries(asm, len(offsets)) as odds:
            for register, offset in zip(odds, offsets, strict=True):
                asm(f"ldr {register}, {source.at(offset)}")
            for even, odd in zip(evens, odds, strict=True):
                asm(f"sxtb16 {even}, {odd}", f"sxtb16 {odd}, {odd}, ror #8")
            asm(transfer("st", target, [*evens, *odds]))

    def _steps(self, asm: Assembly, stream: Cursor, steps: int, operands: str, sums: Sums) -> None:
        with temporaries(asm, len(sums.registers[0])) as values, temporaries(asm, 2) as words:
            if self.packed:
                stream.take_words(words[:steps])
            for step in range(steps):
                word = words[step if self.packed else 0]
                if not self.packed:
                    stream.take_words([word])
                asm(transfer("ld", operands, values))
                for channel, weight in packing.pair_operands(asm, word, words[1], self.packed):
                    if channel < self.channels:
                        sums.add_products(asm, "smlad", channel, values, weight)

    def outputs(
        self, asm: Assembly, stream: Cursor, sums: Sums, channel: int, pixels: int
    ) -> Iterator[str]:
        if self.packed and channel == 0 and self.channels == 2:
            asm(*(f"sub {b}, {b}, {a}" for a, b in zip(*sums.registers, strict=True)))
        with temporaries(asm, self.word_count + 1) as (*words, spare):
            stream.take_words(words)
            for value in sums.registers[channel]:
                self.requantizer.emit(asm, value, words, spare, self.packed and channel == 1)
                yield value


class ScalarTile(Tile):
    """`mla` on words: four pixels in three registers if they pack, and otherwise three."""

    depth = 1

    def __init__(self, requantizer: Requantizer, channels: int, compact: bool) -> None:
        super().__init__(requantizer, channels, compact)
        self.pixels = 4 if self.packed else 3
        # The fourth pixel has no accumulator, and adds its start last. Fast code finds a copy
        # among the words, and compact code keeps it on the stack.
        self.repeats_start = self.packed and not compact
        self.word_count += self.repeats_start

    def _starts_loaded(self, asm: Assembly, starts: Sequence[str]) -> None:
        if self.packed and self.compact:
            self.kept = [asm.slot(register) for register in starts]

    def stream(self, filters: Array, first: int) -> Array:
        count = len(filters)
        start = _in_pairs(self.requantizer.start, first, count)
        words = _in_pairs(self.requantizer.words(self.packed), first, count)
        if self.repeats_start:
            words = np.column_stack([words, start])
        pairs = len(start) // 2
        weights = pad_rows(filters, 2).reshape(pairs, 2, -1).transpose(0, 2, 1)
        parts = [start.reshape(pairs, 2), weights, words.reshape(pairs, -1)]
        return np.hstack([*map(as_words, parts, ("<i4", "i1", "<i4"))]).ravel()

    def widen(self, asm: Assembly, source: Cursor, target: str, offsets: Array) -> None:
        with temporaries(asm, len(offsets)) as values:
            for register, offset in zip(values, offsets[:, 0], strict=True):
                asm(f"ldrsb {register}, {source.at(offset)}")
            if len(values) > MAX_OPERANDS:
                packing.fold_fourth(asm, values[:3], values[3])
            asm(transfer("st", target, values[:MAX_OPERANDS]))

    def _steps(self, asm: Assembly, stream: Cursor, steps: int, operands: str, sums: Sums) -> None:
        with (
            temporaries(asm, len(sums.registers[0])) as values,
            temporaries(asm, self.channels) as weights,
        ):
            for step in range(steps):
                for channel, weight in enumerate(weights):
                    asm(f"ldrsb {weight}, {stream.at(2 * step + channel)}")
                asm(transfer("ld", operands, values))
                for channel, weight in enumerate(weights):
                    sums.add_products(asm, "mla", channel, values, weight)
        stream.move(4)

    def outputs(
        self, asm: Assembly, stream: Cursor, sums: Sums, channel: int, pixels: int
    ) -> Iterator[str]:
        registers = sums.registers[channel]
        with temporaries(asm, self.word_count) as words, temporaries(asm, 2) as (free, spare):
            stream.take_words(words)
            folded = pixels > MAX_OPERANDS
            for pixel, value in enumerate(
                packing.unfold(asm, registers, free) if folded else registers
            ):
                if pixel == MAX_OPERANDS:
                    start = words[-1] if self.repeats_start else spare
                    if not self.repeats_start:
                        asm(f"ldr {start}, {self.kept[channel]}")
                    asm(f"add {value}, {value}, {start}, lsl #8")
                elif self.packed and not folded:
                    asm(f"lsl {value}, {value}, #8")
                self.requantizer.emit(asm, value, words, spare, self.packed)
                yield value
