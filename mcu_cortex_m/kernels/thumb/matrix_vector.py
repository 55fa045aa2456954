"""A linear layer on one row, read in place: no scratch, and a group of channels at a time.

The constants are one stream, which holds for each group the starts of its sums, its weights, and
the requantization words of each channel, or of all if they share them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Conv2d, Linear, Weighted
from mcu_core.ir.analysis.bounds import Requantization, filters_of
from mcu_core.ir.analysis.geometry import Geometry, round_up
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.assembly import CORE, Assembly, Function
from mcu_cortex_m.kernels.thumb import packing
from mcu_cortex_m.kernels.thumb.emit import (
    Cursor,
    Style,
    as_words,
    loop,
    pad_rows,
    pointers_of,
    store_of,
    temporaries,
    unrolled,
)
from mcu_cortex_m.kernels.thumb.products import NIBBLE_MASK, Products
from mcu_cortex_m.kernels.thumb.requantize import Requantizer
from mcu_cortex_m.kernels.thumb.wide import for_layer


def is_one_row(op: Conv2d | Linear) -> bool:
    """Whether each output channel is one sum over the whole input."""
    whole = op.weights[0].size == op.input.size and op.output.size == len(op.weights)
    return whole and not Geometry.of(op).padded


def matrix_vector(op: Weighted, style: Style) -> Kernel:
    function, stream, overread = matrix_vector_function(op, style)
    call = function.call("input0", "output0", "stream")
    return style.kernel("linear", [function], call, {"stream": stream}, overread=overread)


def matrix_vector_function(op: Weighted, style: Style) -> tuple[Function, Array, int]:
    """A function of `(input, output, stream)`, its stream, and how far it reads past its input."""
    shared = Requantization(op).uniform
    shared = shared and not style.wide and not (style.dsp and op.weight_bits == 4)
    requantizer = for_layer(op, style, shared=shared)
    kind = _Dual if style.dsp else _Folded if requantizer.packable else _Plain
    writer = kind(op, requantizer, shared, style)
    stream = writer.emit()
    summary = f"Linear layer, {op.input.size} to {op.output.size} values."
    overread = -op.input.size % writer.depth * op.input.itemsize
    return style.finish(writer.asm, "linear", summary), stream, overread


class _MatrixVector(ABC):
    """Takes `depth` inputs a step, for a `group` of channels that is a multiple of `unit`."""

    depth = 1
    group = 8
    unit = 4
    scaled = False

    def __init__(self, op: Weighted, requantizer: Requantizer, shared: bool, style: Style):
        self.op, self.requantizer, self.shared, self.style = op, requantizer, shared, style
        self.filters = filters_of(op)
        self.steps = -(-self.filters.shape[1] // self.depth)
        self.asm = asm = Assembly(*pointers_of(op), "const int32_t *stream")
        self.input, self.output = asm.slot(asm.arguments[0]), asm.slot(asm.arguments[1])
        self.stream = style.cursor(asm, asm.arguments[2])
        asm.release(*asm.arguments[:2])

    def emit(self) -> Array:
        """Writes the code, and returns the stream."""
        channels = len(self.filters)
        groups, rest = divmod(channels, self.group)
        unroll = self.style.unroll(8 if self.depth > 1 else 16, 2)
        if groups:
            with loop(self.asm, groups, self.stream, spill=True):
                self._group(self.group, unroll)
        if rest:
            self._group(rest, unroll if groups < 2 else min(unroll, 2))
        words, parts = self._words(), []
        for first in range(0, channels, self.group):
            chosen = slice(first, first + self.group)
            constants = self._pack(chosen, pad_rows(self.filters[chosen], self.unit))
            parts += [*constants, as_words(words[:1] if self.shared else words[chosen])]
        return np.concatenate([part.ravel() for part in parts])

    def _group(self, channels: int, unroll: int) -> None:
        asm, count = self.asm, self._accumulators(round_up(channels, self.unit))
        store, item = store_of(self.op.output), self.op.output.itemsize
        with asm.registers(*[""] * count, pool=CORE[-count:]) as sums:
            self._start(sums)
            with temporaries(asm, 1) as (pointer,):
                asm(f"ldr {pointer}, {self.input}")
                self._accumulate(self.style.cursor(asm, pointer), sums, unroll)
            self.stream.settle()
            with temporaries(asm, self._words().shape[1] + 2) as (output, spare, *words):
                asm(f"ldr {output}, {self.output}")
                for channel, value in enumerate(self._results(sums, channels)):
                    if channel == 0 or not self.shared:
                        self.stream.take_words(words)
                    self._finish(value, words, spare)
                    asm(f"{store} {value}, [{output}], #{item}")
                asm(f"str {output}, {self.output}")

    def _words(self) -> Array:
        return self.requantizer.words(self.scaled)

    def _start(self, sums: Sequence[str]) -> None:
        self.stream.take_words(sums)

    def _finish(self, value: str, words: Sequence[str], spare: str) -> None:
        self.requantizer.emit(self.asm, value, words, spare, self.scaled)

    def _starts(self, chosen: slice) -> Array:
        return pad_rows(self.requantizer.start[chosen], self.unit)

    def _accumulators(self, channels: int) -> int:
        return channels

    def _results(self, sums: Sequence[str], channels: int) -> Iterator[str]:
        yield from sums[:channels]

    @abstractmethod
    def _pack(self, chosen: slice, filters: Array) -> tuple[Array, Array]:
        """The words of a group's starts and weights."""

    @abstractmethod
    def _accumulate(self, source: Cursor, sums: Sequence[str], unroll: int) -> None: ...


class _Dual(_MatrixVector):
    """`smlad` or `smlald`, on four inputs a step."""

    depth = 4
    group = 6
    unit = 2

    def __init__(self, op: Weighted, requantizer: Requantizer, shared: bool, style: Style):
        super().__init__(op, requantizer, shared, style)
        self.products = Products(op, requantizer)
        self.bytes = op.input.dtype == "int8"
        if self.products.long:
            self.group = 2

    def _pack(self, chosen: slice, filters: Array) -> tuple[Array, Array]:
        # [step, input, input, pair, channel], to be [step, operand, pair, channel, half].
        columns = pad_rows(filters.T, 4).reshape(self.steps, 2, 2, -1, 2)[..., ::-1]
        operands = columns.transpose((0, 2, 3, 4, 1) if self.bytes else (0, 1, 3, 4, 2))
        weights = self.products.weights(operands.reshape(self.steps, -1, 2))
        return pad_rows(self.products.starts(chosen), 2), weights

    def _words(self) -> Array:
        return self.products.words()

    def _accumulators(self, channels: int) -> int:
        return channels * (1 + self.products.long)

    def _start(self, sums: Sequence[str]) -> None:
        width = 1 + self.products.long
        self.totals = {sums[i]: sums[i : i + width] for i in range(0, len(sums), width)}
        if self.products.starts_at_zero:
            self.asm(*(f"mov {total}, #0" for total in sums))
        else:
            self.stream.take_words(sums)

    def _accumulate(self, source: Cursor, sums: Sequence[str], unroll: int) -> None:
        asm, products, totals = self.asm, self.products, list(self.totals.values())
        with temporaries(asm, 5) as (word, halves, *registers):
            mask = registers.pop() if products.nibbles else ""
            if mask:
                asm(f"mov {mask}, #{NIBBLE_MASK}")
            for _ in unrolled(asm, self.steps, unroll, source, self.stream):
                source.take_words([word] if self.bytes else [word, halves])
                weights = products.operands(
                    asm, self.stream, 2 * len(totals), registers, mask, in_place=not source.singly
                )
                if self.bytes:
                    asm(f"sxtb16 {halves}, {word}, ror #8", f"sxtb16 {word}, {word}")
                for value in (word, halves):
                    for index in range(len(totals)):
                        total, weight = ", ".join(totals[index ^ 1]), next(weights)
                        if products.long:
                            asm(f"smlald {total}, {value}, {weight}")
                        else:
                            asm(f"smlad {total}, {value}, {weight}, {total}")

    def _results(self, sums: Sequence[str], channels: int) -> Iterator[str]:
        if self.products.packed:
            for first, second in zip(sums[::2], sums[1:channels:2], strict=False):
                self.asm(f"sub {second}, {second}, {first}", f"asr {second}, {second}, #8")
        yield from list(self.totals)[:channels]

    def _finish(self, value: str, words: Sequence[str], spare: str) -> None:
        self.products.finish(self.asm, self.totals[value], words, spare)


class _Plain(_MatrixVector):
    """One `mla` for each weight."""

    def _pack(self, chosen: slice, filters: Array) -> tuple[Array, Array]:
        return as_words(self._starts(chosen)[None]), as_words(filters.T, "i1")

    def _accumulate(self, source: Cursor, sums: Sequence[str], unroll: int) -> None:
        asm = self.asm
        with temporaries(asm, 3) as (value, *weights):
            for _ in unrolled(asm, self.steps, max(unroll // 2, 1), source, self.stream):
                asm(f"ldrsb {value}, {source.at()}")
                source.move(1)
                for first in range(0, len(sums), 2):
                    for index, weight in enumerate(weights):
                        asm(f"ldrsb {weight}, {self.stream.at(index)}")
                    self.stream.move(2)
                    for total, weight in zip(sums[first:], weights, strict=False):
                        asm(f"mla {total}, {value}, {weight}, {total}")


class _Folded(_MatrixVector):
    """Three `mla` for a word of four weights `a, b, c, d`, which are stored plus 128.

    The word is multiplied whole, as `b + (d << 16)` and as `c + (d << 8)`. Taking the last two
    sums out of the first leaves the three registers that `packing.unfold` expects.
    """

    scaled = True
    _OPERANDS = np.array([[1, 1 << 8, 1 << 16, 1 << 24], [0, 1, 0, 1 << 16], [0, 0, 1, 1 << 8]])

    def emit(self) -> Array:
        asm = self.asm
        asm.comment("What the 128 added to every weight contributes to each accumulator")
        with temporaries(asm, 3) as (pointer, total, value):
            source = Cursor(asm, pointer)
            asm(f"ldr {pointer}, {self.input}", f"mov {total}, #0")
            for _ in unrolled(asm, self.steps, self.style.unroll(8), source):
                asm(f"ldrsb {value}, {source.at()}", f"add {total}, {total}, {value}")
                source.move(1)
            self.excess = []
            for factor in self._OPERANDS.sum(axis=1):
                asm.constant(value, 128 * int(factor))
                asm(f"mul {value}, {value}, {total}")
                self.excess.append(asm.slot(value))
        return super().emit()

    def _accumulators(self, channels: int) -> int:
        return channels // 4 * 3

    def _pack(self, chosen: slice, filters: Array) -> tuple[Array, Array]:
        starts = self._starts(chosen).reshape(-1, 4) @ self._OPERANDS.T
        return as_words(starts), as_words(filters.T + 128, "u1")

    def _accumulate(self, source: Cursor, sums: Sequence[str], unroll: int) -> None:
        asm = self.asm
        with temporaries(asm, 3 + len(sums) // 3) as (value, part, mask, *words):
            for index, slot in enumerate(self.excess):
                asm(f"ldr {value}, {slot}", *(f"sub {x}, {x}, {value}" for x in sums[index::3]))
            asm.constant(mask, 0x00FF00FF)
            for _ in unrolled(asm, self.steps, unroll, source, self.stream):
                asm(f"ldrsb {value}, {source.at()}")
                source.move(1)
                self.stream.take_words(words)
                for index, word in enumerate(words):
                    whole, odd, upper = sums[3 * index : 3 * index + 3]
                    asm(
                        f"mla {whole}, {value}, {word}, {whole}",
                        f"and {part}, {mask}, {word}, lsr #8",
                        f"mla {odd}, {value}, {part}, {odd}",
                        f"lsrs {word}, {word}, #16",
                        f"mla {upper}, {value}, {word}, {upper}",
                    )

    def _results(self, sums: Sequence[str], channels: int) -> Iterator[str]:
        asm = self.asm
        with temporaries(asm, 1) as (free,):
            for first in range(0, channels, 4):
                three = whole, odd, upper = sums[first // 4 * 3 :][:3]
                asm(
                    f"sub {whole}, {whole}, {odd}, lsl #8",
                    f"sub {whole}, {whole}, {upper}, lsl #16",
                )
                for _, value in zip(
                    range(channels - first), packing.unfold(asm, three, free), strict=False
                ):
                    yield value
