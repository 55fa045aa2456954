"""One window times all filters, up to eight at a time, with four weights to a multiply.

Weights are stored plus 128, and a word holds those of four filters `a, b, c, d`. Where the sums fit
in 24 bits, three multiplies serve all four: by the word, by the word with the bytes of each half
swapped, and by its top half. Otherwise the word is multiplied as it is and shifted right by one,
two and three bytes, and each sum is the difference of two neighbours.

The constants are one stream, which holds for each group its weights, and then each filter's start
and requantization words.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir.analysis.bounds import product_bounds
from mcu_cortex_m.kernels.assembly import Slot, register_list
from mcu_cortex_m.kernels.thumb.emit import Style, as_words, temporaries, unrolled
from mcu_cortex_m.kernels.thumb1.assembly import HIGH, ByteCursor, Thumb1Assembly, load_signed
from mcu_cortex_m.kernels.thumb1.requantize import Requantizer

_PACKED_LIMIT = 1 << 23


@dataclass(frozen=True)
class _Word:
    """The weights of up to four filters."""

    filters: int
    packed: bool

    @property
    def operand_bytes(self) -> Sequence[int]:
        """For each sum, how many weights its multiplies take."""
        return (4, 4, 2) if self.packed else range(self.filters, 0, -1)

    def multiply(
        self, asm: Thumb1Assembly, word: str, value: str, part: str, sums: Sequence[str]
    ) -> None:
        parts = [f"lsrs {part}, {word}, #{8 * index}" for index in range(1, self.filters)]
        if self.packed:
            parts = [f"rev16 {part}, {word}", f"lsrs {part}, {word}, #16"]
        for line, total in zip(parts, sums[1:], strict=True):
            asm(line, f"muls {part}, {value}", f"add {total}, {part}")
        asm(f"muls {word}, {value}", f"add {sums[0]}, {word}")

    def results(
        self, asm: Thumb1Assembly, sums: Sequence[str], value: str, spare: str
    ) -> Iterator[None]:
        """Puts each filter's sum in `value`, in turn."""
        if self.packed:
            yield from _unpack(asm, sums, value, spare)
            return
        for index, total in enumerate(sums):
            asm(f"mov {value}, {total}")
            for above in sums[index + 1 : index + 2]:
                asm(f"mov {spare}, {above}", f"lsls {spare}, {spare}, #8")
                asm(f"subs {value}, {value}, {spare}")
            yield


def _unpack(asm: Thumb1Assembly, sums: Sequence[str], value: str, spare: str) -> Iterator[None]:
    """First makes `a - (d << 24)`, `b + (d << 16)` and `c + (d << 8)`, as in `thumb.packing`."""
    whole, swapped, upper = sums
    with temporaries(asm, 1) as (known,):
        asm(f"mov {known}, {whole}", f"mov {value}, {swapped}")
        asm(f"lsls {spare}, {known}, #8", f"subs {value}, {value}, {spare}")
        asm(f"lsls {spare}, {value}, #16", f"adds {value}, {value}, {spare}")
        asm(f"mov {swapped}, {value}", f"lsls {value}, {value}, #8")
        asm(f"subs {known}, {known}, {value}", f"mov {value}, {upper}")
        asm(f"lsls {value}, {value}, #16", f"subs {known}, {known}, {value}")
        asm(f"lsls {value}, {known}, #8", f"asrs {value}, {value}, #8")
        asm(f"subs {known}, {value}, {known}")
        yield
        for mixed in (swapped, upper):
            asm(f"mov {spare}, {mixed}", f"lsls {value}, {spare}, #8")
            asm(f"subs {value}, {value}, {known}", f"asrs {value}, {value}, #8")
            asm(f"subs {known}, {spare}, {value}")
            yield
        asm(f"asrs {value}, {known}, #8")
        yield


class Products:
    """`filters` are [filter, value]. The window's values are bytes, `signed` or not."""

    def __init__(
        self, filters: Array, requantizer: Requantizer, signed: bool, style: Style
    ) -> None:
        self.filters, self.requantizer = filters, requantizer
        self.signed, self.style = signed, style
        least, most = product_bounds(filters, *((-128, 127) if signed else (0, 255)))
        self.packed = bool(max(-least.min(), most.max()) < _PACKED_LIMIT)
        self.group = 8 if self.packed else 4

    def stream(self, chosen: range) -> Array:
        parts, words = [], np.column_stack([self.requantizer.start, self.requantizer.words])
        for first in chosen[:: self.group]:
            group = slice(first, min(first + self.group, chosen.stop))
            parts += [as_words(self.filters[group].T + 128, "u1"), as_words(words[group])]
        return np.concatenate([part.ravel() for part in parts])

    def emit(
        self, asm: Thumb1Assembly, count: int, total: str, window: Slot, stream: Slot, output: Slot
    ) -> None:
        """Stores `count` outputs, and advances `output`. `total` holds the sum of the window.

        Takes all registers, and releases `total`.
        """
        groups, rest = divmod(count, self.group)
        layouts = [(self._words(self.group), groups), (self._words(rest), int(rest > 0))]
        layouts = [(words, times) for words, times in layouts if times]
        widths = {size for words, _ in layouts for word in words for size in word.operand_bytes}
        excess = _excess(asm, total, widths)
        asm.release(total)
        with temporaries(asm, 1) as (pointer,):
            asm(f"ldr {pointer}, {stream}")
            for words, times in layouts:
                sizes = [size for word in words for size in word.operand_bytes]
                # The last few filters deserve long code only where they are much of the work.
                unroll = self.style.unroll(8 if times == 1 and groups > 3 else 32, 2)
                with asm.repeat(times, "", spill=True):
                    _start(asm, [excess[size] for size in sizes])
                    self._accumulate(asm, words, window, pointer, unroll)
                    self._store(asm, words, pointer, output)

    def _words(self, filters: int) -> list[_Word]:
        counts = (min(filters - first, 4) for first in range(0, filters, 4))
        return [_Word(count, self.packed and count == 4) for count in counts]

    def _accumulate(
        self, asm: Thumb1Assembly, words: Sequence[_Word], window: Slot, stream: str, unroll: int
    ) -> None:
        def steps(count: int) -> None:
            with temporaries(asm, count * len(words)) as loaded, temporaries(asm, 2) as (x, part):
                asm(f"ldm {stream}!, {register_list(loaded)}")
                for step in range(count):
                    if self.signed:
                        load_signed(asm, x, source)
                    else:
                        asm(f"ldrb {x}, {source.at()}")
                    source.move(1)
                    for index, (word, sums) in enumerate(_with_sums(words)):
                        word.multiply(asm, loaded[step * len(words) + index], x, part, sums)

        at_once = 4 // len(words)
        turns, rest = divmod(self.filters.shape[1], at_once)
        with temporaries(asm, 1) as (pointer,):
            asm(f"ldr {pointer}, {window}")
            source = ByteCursor(asm, pointer)
            for _ in unrolled(asm, turns, max(unroll // at_once, 1), source, spill=True):
                steps(at_once)
            if rest:
                steps(rest)

    def _store(
        self, asm: Thumb1Assembly, words: Sequence[_Word], stream: str, output: Slot
    ) -> None:
        requantizer, stored = self.requantizer, 0
        with (
            temporaries(asm, 1 + max(requantizer.held, 2)) as (spare, *others),
            temporaries(asm, 2) as (pointer, value),
        ):
            held, result = others[: requantizer.held], others[1]
            asm(f"ldr {pointer}, {output}")
            for word, sums in _with_sums(words):
                for _ in word.results(asm, sums, value, spare):
                    asm(f"ldm {stream}!, {register_list([spare, *held])}")
                    asm(f"adds {value}, {value}, {spare}")
                    requantizer.emit(asm, value, result, spare, held, stream)
                    asm.advance(stream, requantizer.skipped)
                    asm(f"strb {result}, [{pointer}, #{stored}]")
                    stored += 1
            asm(f"adds {pointer}, #{stored}", f"str {pointer}, {output}")


def _with_sums(words: Sequence[_Word]) -> Iterator[tuple[_Word, Sequence[str]]]:
    first = 0
    for word in words:
        yield word, HIGH[first : first + len(word.operand_bytes)]
        first += len(word.operand_bytes)


def _excess(asm: Thumb1Assembly, total: str, widths: set[int]) -> dict[int, Slot]:
    """What cancels the 128 in every weight, for sums whose multiplies take so many weights."""
    slots = {}
    with temporaries(asm, 1) as (value,):
        asm(f"lsls {total}, {total}, #7", f"rsbs {total}, {total}, #0", f"movs {value}, {total}")
        for width in range(1, max(widths) + 1):
            if width > 1:
                asm(f"lsls {value}, {value}, #8", f"adds {value}, {value}, {total}")
            if width in widths:
                slots[width] = asm.slot(value)
    return slots


def _start(asm: Thumb1Assembly, slots: Sequence[Slot]) -> None:
    with temporaries(asm, 1) as (value,):
        for slot in dict.fromkeys(slots):
            asm(f"ldr {value}, {slot}")
            asm(*(f"mov {x}, {value}" for x, own in zip(HIGH, slots, strict=False) if own == slot))
