"""How `smlad` and `smlald` meet a layer's weights, in convolutions and linear layers alike.

An operand is a register with the weights of one channel for two inputs. Each half of a stored word
holds the weights of several operands, the first at the top:

- Two bytes, which `sxtb16` takes out.
- Two packed bytes, if the sums fit in 24 bits: see `packing`.
- Four 4-bit weights. A mask takes each out at the top of its half, so the sums are 4096 times
  too large.

Channels come in pairs, and the second of a pair is multiplied first.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Weighted
from mcu_core.ir.analysis.bounds import product_bounds, stored_filters
from mcu_cortex_m.kernels.assembly import Assembly
from mcu_cortex_m.kernels.thumb.emit import Cursor, as_words, pad_rows
from mcu_cortex_m.kernels.thumb.requantize import Requantizer
from mcu_cortex_m.kernels.thumb.wide import WideGeneral

_NIBBLE_SHIFT = 12
NIBBLE_MASK = 0xF000F000


class Products:
    """With `long`, a sum takes two registers: its low word and its high one."""

    def __init__(self, op: Weighted, requantizer: Requantizer) -> None:
        self.requantizer = requantizer
        self.nibbles = op.weight_bits == 4
        self.long = requantizer.long
        if self.nibbles:
            limits = np.iinfo(op.input.dtype)
            bounds = product_bounds(stored_filters(op), limits.min, limits.max)
            self.long |= bool(np.abs(bounds).max() << _NIBBLE_SHIFT >= 1 << 31)
        # A packed weight of -128 has no room for what its partner borrows.
        self.packed = requantizer.packable and not self.nibbles and bool(op.weights.min() > -128)
        self.per_word = 4 if self.nibbles else 2
        # Sums of 4-bit weights have no room for their start either, and add it last.
        self.starts_at_zero = self.nibbles and not self.long
        self.word_count = requantizer.word_count + self.starts_at_zero

    def starts(self, chosen: slice) -> Array:
        """[channel, word]: what the sums start from. Short ones are padded to whole pairs."""
        start = self.requantizer.start[chosen]
        if self.long:
            return as_words(start[:, None] << _NIBBLE_SHIFT * self.nibbles, "<i8")
        start = pad_rows(start, 2)
        if self.packed:
            start[1::2] = start[::2] + 256 * start[1::2]
        return as_words(start[:, None])[:, : 1 - self.starts_at_zero]

    def weights(self, operands: Array) -> Array:
        """[row, word], from [row, operand, half]."""
        rows, bits = len(operands), 16 // self.per_word
        operands = np.pad(operands, ((0, 0), (0, -operands.shape[1] % self.per_word), (0, 0)))
        fields = operands.reshape(rows, -1, self.per_word, 2)
        if not self.packed:
            fields = fields & (1 << bits) - 1
        places = bits * np.arange(self.per_word)[::-1, None]
        return as_words((fields << places).sum(axis=2), "<i2")

    def words(self, scaled: Array | bool = False) -> Array:
        """[channel, word]: what `finish` needs."""
        columns = [self.requantizer.words(scaled), self.requantizer.start]
        return np.column_stack(columns[: 1 + self.starts_at_zero])

    def operands(
        self,
        asm: Assembly,
        stream: Cursor,
        count: int,
        registers: Sequence[str],
        mask: str = "",
        *,
        in_place: bool = True,
    ) -> Iterator[str]:
        """The register of each operand, in turn. 4-bit weights need `mask` to hold NIBBLE_MASK."""
        *loaded, spare = registers
        if self.packed and in_place:
            loaded.append(spare)
        while count > 0:
            words = loaded[: -(-count // self.per_word)]
            stream.take_words(words)
            for word in words:
                for index in range(min(count, self.per_word)):
                    yield self._operand(asm, word, index, word if spare in loaded else spare, mask)
                count -= self.per_word

    def _operand(self, asm: Assembly, word: str, index: int, spare: str, mask: str) -> str:
        if self.nibbles:
            asm(f"and {spare}, {mask}, {word}" + f", lsl #{4 * index}" * (index > 0))
            return spare
        if self.packed:
            # With a register to spare, the widening runs beside the first multiply.
            asm(*[f"sxtb16 {spare}, {word}"] * (index == (spare == word)))
            return spare if index else word
        operand = word if index else spare
        asm(f"sxtb16 {operand}, {word}" + ", ror #8" * (index == 0))
        return operand

    def finish(
        self,
        asm: Assembly,
        total: Sequence[str],
        words: Sequence[str],
        spare: str,
        scaled: bool = False,
    ) -> None:
        """Turns a sum into the output, in its first register."""
        low, high, requantizer = total[0], total[-1], self.requantizer
        if self.starts_at_zero:
            asm(f"add {low}, {words[-1]}, {low}, asr #{_NIBBLE_SHIFT}")
        elif self.nibbles:
            asm(f"lsr {low}, {low}, #{_NIBBLE_SHIFT}")
            asm(f"orr {low}, {low}, {high}, lsl #{32 - _NIBBLE_SHIFT}")
            asm(*[f"asr {high}, {high}, #{_NIBBLE_SHIFT}"] * requantizer.long)
        if isinstance(requantizer, WideGeneral) and requantizer.long:
            requantizer.emit_long(asm, low, high, words, spare)
        else:
            requantizer.emit(asm, low, words, spare, scaled)
