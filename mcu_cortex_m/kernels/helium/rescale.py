"""Turns vectors of four int32 sums into int8, by the cheapest form that is proved exact."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Rescale, Rescaling
from mcu_core.ir.analysis.bounds import Requantization
from mcu_core.ir.fixed_point import shift_half_up
from mcu_cortex_m.kernels.assembly import VECTOR, Assembly
from mcu_cortex_m.kernels.helium.vectors import GENERAL, VECTOR_BYTES, Pointer, splat


def lanes_of(values: Array, channels: Sequence[int], dtype: str) -> bytes:
    """The entries of `channels`, little-endian, with zeros for channels past the last."""
    padded = np.concatenate([values, np.zeros_like(values[:1])])
    chosen = padded[np.minimum(channels, len(values))]
    return bytes(chosen.astype(np.dtype(dtype).newbyteorder("<")).tobytes())


def as_words(table: bytes) -> Array:
    return np.frombuffer(table, "<i4").astype(np.int32)


def clamp_bytes(asm: Assembly, values: Sequence[str], spare: str, clamp: tuple[int, int]) -> None:
    for operation, bound, natural in zip(("vmax", "vmin"), clamp, (-128, 127), strict=True):
        if bound != natural:
            splat(asm, spare, bound, 8)
            asm(*(f"{operation}.s8 {value}, {value}, {spare}" for value in values))


class ChannelRescale:
    """The table and the code that rescale vectors by channel, step for step as the reference."""

    def __init__(self, rescale: Rescale, channels: int, *, rounds_up: bool = False) -> None:
        rescale = rescale.for_channels(channels)
        self._multiplier, self._rounds_up = rescale.multiplier, rounds_up
        self._left, self._right = np.maximum(rescale.shift, 0), np.maximum(-rescale.shift, 0)

    @cached_property
    def table_bytes(self) -> int:
        return len(self.table(range(4)))

    def table(self, channels: Sequence[int]) -> bytes:
        """The constants for a vector whose lanes hold these channels."""
        left = lanes_of(self._left, channels, "int8") if self._left.any() else b""
        return left + lanes_of(self._multiplier, channels, "int32") + self._shift_table(channels)

    def _shift_table(self, channels: Sequence[int]) -> bytes:
        return lanes_of(-self._right, channels, "int8")

    def multiply(self, values: Sequence[str], spare: str, table: Pointer, offset: int) -> int:
        """The first half. Returns the offset of the second half's constants."""
        if self._left.any():
            table.load(spare, offset, "b.s32")
            table.asm(*(f"vshl.s32 {value}, {value}, {spare}" for value in values))
            offset += 4
        table.load(spare, offset)
        table.asm(*(f"vqrdmulh.s32 {value}, {value}, {spare}" for value in values))
        return offset + VECTOR_BYTES

    def apply(self, values: Sequence[str], spare: str, table: Pointer, offset: int) -> None:
        """Rescales `values`, which share one table. The register of `table` is below r8."""
        asm, offset = table.asm, self.multiply(values, spare, table, offset)
        # Taking one from a negative value makes a shift that rounds up round away from zero.
        for value in () if self._rounds_up else values:
            if self._right.all():
                asm(f"vshr.s32 {spare}, {value}, #31")
            else:
                table.load(spare, offset, "b.s32")
                asm(f"vand {spare}, {spare}, {value}", f"vshr.s32 {spare}, {spare}, #31")
            asm(f"vqadd.s32 {value}, {value}, {spare}")
        table.load(spare, offset, "b.s32")
        asm(*(f"vrshl.s32 {value}, {value}, {spare}" for value in values))


class VectorRescale(ChannelRescale):
    """Also adds the zero point and narrows, and takes a short form where that is proved equal.

    The short form replaces the sign fix, the right shift and the addition by one more multiply, by
    2**-shift. One unit more in that factor pushes halves away from zero.
    """

    def __init__(self, by: Requantization, *, compact: bool = False) -> None:
        super().__init__(by.op.rescale, by.channels, rounds_up=by.may_round_up())
        self.zero_point, self.clamp = by.zero_point, by.clamp
        low, high = by.unclamped_range()
        self.fits_16_bits = low >= -(2**15) and high < 2**15
        self._power = np.minimum((2**31 >> by.right_shift) + (not self._rounds_up), 2**31 - 1)

        def short_form(sums: Array) -> Array:
            return shift_half_up(by.high_product(sums) * self._power, 31) + self.zero_point

        self._short = not compact and bool(by.agrees(short_form).all())

    def _shift_table(self, channels: Sequence[int]) -> bytes:
        if self._short:
            return lanes_of(self._power, channels, "int32")
        return super()._shift_table(channels)

    def emit(
        self, values: Sequence[str], spare: str, table: Pointer, offset: int, zero_point: str
    ) -> None:
        """As `apply`, and then adds the register `zero_point`."""
        if self._short:
            table.load(spare, self.multiply(values, spare, table, offset))
            table.asm(*(f"vqrdmlash.s32 {value}, {spare}, {zero_point}" for value in values))
            return
        self.apply(values, spare, table, offset)
        if self.zero_point:
            table.asm(*(f"vqadd.s32 {value}, {value}, {zero_point}" for value in values))

    def narrow_each(self, asm: Assembly, values: Sequence[str], spare: str) -> None:
        """Leaves each result in the low byte of its word."""
        for bits in (16,) if self.fits_16_bits else (32, 16):
            asm(*(f"vqmovnb.s{bits} {value}, {value}" for value in values))
        clamp_bytes(asm, values, spare, self.clamp)

    def interleave(self, asm: Assembly, even: str, odd: str) -> None:
        """Leaves eight int16 results in `even`."""
        if not self.fits_16_bits:
            asm(f"vqmovnb.s32 {even}, {even}")
        asm(f"vqmovnt.s32 {even}, {odd}")


class Scalars:
    """Constants in registers: set where they are asked for, so ahead of the loop that uses them."""

    def __init__(self, asm: Assembly, pool: Sequence[str] = GENERAL) -> None:
        self.asm, self._pool = asm, pool
        self._held: dict[tuple[int, int], str] = {}

    def word(self, value: int) -> str:
        if (0, value) not in self._held:
            self._held[0, value] = self.asm.take("", self._pool)
            self.asm.constant(self._held[0, value], value)
        return self._held[0, value]

    def vector(self, value: int, bits: int = 32) -> str:
        key = (bits, value)
        if key not in self._held:
            self._held[key] = self.asm.take("", VECTOR[::-1])
            splat(self.asm, self._held[key], value, bits)
        return self._held[key]

    def release(self) -> None:
        self.asm.release(*self._held.values())

    def rescale(self, by: Rescale, value: str, spare: str, *, round_up: bool = False) -> list[str]:
        """The lines that apply one multiplier and shift to every lane."""
        shift = int(by.shift[0])
        lines = [f"vshl.i32 {value}, {value}, #{shift}"] if shift > 0 else []
        lines.append(f"vqrdmulh.s32 {value}, {value}, {self.word(int(by.multiplier[0]))}")
        if shift < 0 and not round_up:
            lines += [f"vshr.s32 {spare}, {value}, #31", f"vqadd.s32 {value}, {value}, {spare}"]
        return lines + [f"vrshr.s32 {value}, {value}, #{-shift}"] * (shift < 0)

    def finish(self, op: Rescaling, value: str, spare: str) -> list[str]:
        """The lines that rescale, add the zero point and clamp."""
        round_up = op.clamp[0] >= op.output.zero_point
        return self.rescale(op.rescale, value, spare, round_up=round_up) + self.confine(op, value)

    def confine(self, op: Rescaling, value: str) -> list[str]:
        """The lines that add the zero point and clamp."""
        zero_point, lines = op.output.zero_point, []
        if zero_point:
            lines.append(f"vqadd.s32 {value}, {value}, {self.word(zero_point)}")
        for operation, bound in zip(("vmax", "vmin"), op.clamp, strict=True):
            lines.append(f"{operation}.s32 {value}, {value}, {self.vector(bound)}")
        return lines

    def clamp_bytes(self, clamp: tuple[int, int], value: str) -> list[str]:
        bounds = zip(("vmax", "vmin"), clamp, (-128, 127), strict=True)
        return [
            f"{operation}.s8 {value}, {value}, {self.vector(bound, 8)}"
            for operation, bound, natural in bounds
            if bound != natural
        ]
