"""The register tile of a convolution: a few pixels by two output channels.

The pixels' windows wait in scratch, widened and interleaved so that one `ldm` feeds a step. The
constants are one stream, which holds for each pair of channels the starts of its sums, its
weights, and each channel's requantization words.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Weighted
from mcu_cortex_m.kernels.assembly import Assembly
from mcu_cortex_m.kernels.thumb import packing
from mcu_cortex_m.kernels.thumb.emit import (
    Cursor,
    Style,
    as_words,
    pad_rows,
    temporaries,
    transfer,
    unrolled,
)
from mcu_cortex_m.kernels.thumb.wide import for_layer

# Operands in a step: one for each pixel, or three for four packed pixels.
MAX_OPERANDS = 3


class Tile(ABC):
    """The arithmetic of one instruction set. A step takes `depth` values from each window."""

    pixels: int
    depth: int
    # Output channels that are summed together, and steps that share their loads of weights.
    group = 2
    block = 2

    def __init__(self, op: Weighted, channels: int, style: Style) -> None:
        self.requantizer, self.style = for_layer(op, style), style
        self.packed = self.requantizer.packable
        self.channels = min(channels, 2)
        self.word_count = self.requantizer.word_count

    @abstractmethod
    def stream(self, filters: Array, first: int) -> Array:
        """The constants for `filters` [channel, step, depth], which start at channel `first`."""

    @abstractmethod
    def widen(self, asm: Assembly, source: Cursor, target: str, offsets: Array) -> None:
        """Writes the operands of one step, from bytes at `offsets` [pixel, depth or fewer]."""

    @abstractmethod
    def _steps(
        self, asm: Assembly, stream: Cursor, steps: int, operands: Cursor, sums: "Sums"
    ) -> None:
        """Accumulates a block of steps, or the last few."""

    @abstractmethod
    def outputs(
        self, asm: Assembly, stream: Cursor, sums: "Sums", channel: int, pixels: int
    ) -> Iterator[str]:
        """The register with each pixel's output, in turn."""

    def accumulate(
        self, asm: Assembly, stream: Cursor, operands: Cursor, sums: "Sums", steps: int, unroll: int
    ) -> None:
        """Takes two registers more than there are operands, and one more if it is `crowded`."""
        self._start(asm, stream, sums)
        loops = self._loops(steps, unroll)
        # Without a loop, the register of its counter holds one more word of weights.
        self.words_at_once = 3 if self.crowded(steps, unroll) and not loops and self.packed else 2
        block = max(self.block, self.words_at_once if self.depth == 2 else 0)
        blocks, rest = divmod(steps, block)
        most = max(unroll // block, 1) if loops else blocks
        if loops:
            sums.spread(asm)
        with self._masking(asm) as spill:
            for _ in unrolled(asm, blocks, most, stream, operands, spill=spill):
                self._steps(asm, stream, block, operands, sums)
            if rest:
                self._steps(asm, stream, rest, operands, sums)
        if not stream.singly:
            stream.settle()

    def crowded(self, steps: int, unroll: int) -> bool:
        return self._loops(steps, unroll)

    def _loops(self, steps: int, unroll: int) -> bool:
        return steps // self.block > max(unroll // self.block, 1)

    def _start(self, asm: Assembly, stream: Cursor, sums: "Sums") -> None:
        stream.take_words(sums.starts)

    @contextmanager
    def _masking(self, asm: Assembly) -> Iterator[bool]:
        """Tells whether a mask takes the register that would count the loop."""
        yield False


def _in_pairs(values: Array, first: int, count: int) -> Array:
    return pad_rows(values[first : first + count], 2)


class Sums:
    """Accumulators [channel][operand]. The last of a channel starts out with the initial value."""

    def __init__(self, registers: Sequence[str]) -> None:
        half = len(registers) // 2
        self.registers = [registers[:half], registers[half:]]
        self.starts = [registers[half - 1], registers[-1]]
        self._started = [False, False]

    def spread(self, asm: Assembly) -> None:
        for registers in [] if all(self._started) else self.registers:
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


class ScalarTile(Tile):
    """`mla` on words: four pixels in three registers if they pack, and otherwise three."""

    depth = 1

    def __init__(self, op: Weighted, channels: int, style: Style) -> None:
        super().__init__(op, channels, style)
        self.pixels = 4 if self.packed else 3
        # The fourth pixel has no accumulator, and adds its start last. Fast code finds a copy
        # among the words, and compact code keeps it on the stack.
        self.repeats_start = self.packed and not style.compact
        self.word_count += self.repeats_start

    def _start(self, asm: Assembly, stream: Cursor, sums: Sums) -> None:
        stream.take_words(sums.starts)
        if self.packed and self.style.compact:
            self.kept = [asm.slot(register) for register in sums.starts]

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

    def _steps(
        self, asm: Assembly, stream: Cursor, steps: int, operands: Cursor, sums: Sums
    ) -> None:
        with (
            temporaries(asm, len(sums.registers[0])) as values,
            temporaries(asm, self.channels) as weights,
        ):
            for step in range(steps):
                for channel, weight in enumerate(weights):
                    asm(f"ldrsb {weight}, {stream.at(2 * step + channel)}")
                operands.take_words(values)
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
