"""Rescales and clamps vectors of four int32, step for step as the reference does."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Rescale, Rescaling
from mcu_cortex_m.kernels.assembly import VECTOR, Assembly
from mcu_cortex_m.kernels.helium.vectors import GENERAL, VECTOR_BYTES, Pointer, splat


def lanes_of(values: Array, channels: Sequence[int], dtype: str) -> bytes:
    """The entries of `channels`, little-endian, with zeros for channels past the last."""
    padded = np.concatenate([values, np.zeros_like(values[:1])])
    chosen = padded[np.minimum(channels, len(values))]
    return bytes(chosen.astype(np.dtype(dtype).newbyteorder("<")).tobytes())


def as_words(table: bytes) -> Array:
    return np.frombuffer(table, "<i4").astype(np.int32)


def clamp_lanes(
    asm: Assembly, values: Sequence[str], spare: str, clamp: tuple[int, int], bits: int
) -> None:
    """For lanes of 8 or 16 bits."""
    limits = -(1 << bits - 1), (1 << bits - 1) - 1
    for operation, bound, natural in zip(("vmax", "vmin"), clamp, limits, strict=True):
        if bound != natural:
            splat(asm, spare, bound, bits)
            asm(*(f"{operation}.s{bits} {value}, {value}, {spare}" for value in values))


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
        return self.factors(channels) + lanes_of(-self._right, channels, "int8")

    def factors(self, channels: Sequence[int]) -> bytes:
        """The part of the table that `multiply` reads."""
        left = lanes_of(self._left, channels, "int8") if self._left.any() else b""
        return left + lanes_of(self._multiplier, channels, "int32")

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

    def rescale(self, by: Rescale, value: str, *, round_up: bool = False) -> list[str]:
        """The lines that apply one multiplier and shift to every lane."""
        shift = int(by.shift[0])
        lines = self._multiply(by, value)
        if shift < 0 and not round_up:
            # This takes one from a negative value, so that the shift rounds away from zero.
            lines.append(f"vqdmlah.s32 {value}, {value}, {self.word(1)}")
        return lines + [f"vrshr.s32 {value}, {value}, #{-shift}"] * (shift < 0)

    def _multiply(self, by: Rescale, value: str) -> list[str]:
        lines = [f"vshl.i32 {value}, {value}, #{by.shift[0]}"] if by.shift[0] > 0 else []
        return [*lines, f"vqrdmulh.s32 {value}, {value}, {self.word(int(by.multiplier[0]))}"]

    def finish(self, op: Rescaling, value: str, *, spare_vector: bool = True) -> list[str]:
        """The lines that rescale, add the zero point and clamp.

        With a `spare_vector`, a multiply by 2**-shift may do the shift and the addition. One unit
        more in that factor pushes halves away from zero, and is too little to move any other value
        that escapes the clamp, provided that those are below 2**(31 - shift).
        """
        right, zero_point = -int(op.rescale.shift[0]), op.output.zero_point
        reach = max(abs(bound - zero_point) for bound in op.clamp) + 2
        if spare_vector and right > 0 and reach << 2 * right <= 2**31:
            factor = self.vector((2**31 >> right) + 1)
            shift = f"vqrdmlash.s32 {value}, {factor}, {self.word(zero_point)}"
            return [*self._multiply(op.rescale, value), shift, *self._clamp(op, value)]
        round_up = op.clamp[0] >= zero_point
        return self.rescale(op.rescale, value, round_up=round_up) + self.confine(op, value)

    def confine(self, op: Rescaling, value: str) -> list[str]:
        """The lines that add the zero point and clamp."""
        zero_point = op.output.zero_point
        lines = [f"vqadd.s32 {value}, {value}, {self.word(zero_point)}"] if zero_point else []
        return lines + self._clamp(op, value)

    def _clamp(self, op: Rescaling, value: str) -> list[str]:
        """Only as much of each lane as the output's type takes is then valid."""
        if op.output.dtype == "int16" and tuple(op.clamp) == (-(2**15), 2**15 - 1):
            return [f"vqmovnb.s32 {value}, {value}"]
        bounds = zip(("vmax", "vmin"), op.clamp, strict=True)
        return [f"{verb}.s32 {value}, {value}, {self.vector(bound)}" for verb, bound in bounds]

    def clamp_lanes(self, clamp: tuple[int, int], value: str, bits: int = 8) -> list[str]:
        limits = -(1 << bits - 1), (1 << bits - 1) - 1
        return [
            f"{operation}.s{bits} {value}, {value}, {self.vector(bound, bits)}"
            for operation, bound, natural in zip(("vmax", "vmin"), clamp, limits, strict=True)
            if bound != natural
        ]
