"""From the int32 sums of a weighted operator to its outputs: bias, rescaling and narrowing."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Weighted
from mcu_core.ir.analysis.bounds import Requantization, folded_bias
from mcu_core.ir.fixed_point import shift_half_up
from mcu_core.ir.ops.wide import WideRescaling, WideWeighted, reduced_multiplier
from mcu_cortex_m.kernels.assembly import Assembly
from mcu_cortex_m.kernels.helium.rescale import ChannelRescale, clamp_lanes, lanes_of
from mcu_cortex_m.kernels.helium.vectors import VECTOR_BYTES, Pointer


class Ending(ABC):
    """Works on vectors of four channels. Their constants come from a table, below r8."""

    zero_point: int
    clamp: tuple[int, int]
    # For sums of the stored inputs, where padding holds the zero point.
    bias: Array
    output_bytes = 1
    bias_bytes = VECTOR_BYTES
    fits_16_bits = False
    outgrows_int32 = False
    _addition = "vadd.i32"

    @abstractmethod
    def table(self, channels: Sequence[int]) -> bytes:
        """What `emit` reads, for a vector whose lanes hold these channels."""

    @abstractmethod
    def emit(
        self, values: Sequence[str], spare: str, table: Pointer, offset: int, zero_point: str
    ) -> None:
        """Rescales `values`, which share one table, and adds the register `zero_point`."""

    @cached_property
    def table_bytes(self) -> int:
        return len(self.table(range(4)))

    def bias_table(self, channels: Sequence[int]) -> bytes:
        rough = lanes_of(self.bias >> 8, channels, "int32") if self.outgrows_int32 else b""
        return lanes_of(self.bias, channels, "int32") + rough

    def add_bias(self, values: Sequence[str], spare: str, table: Pointer, offset: int) -> None:
        table.load(spare, offset)
        table.asm(*(f"{self._addition} {value}, {value}, {spare}" for value in values))

    def saturate_totals(
        self, totals: Sequence[tuple[str, str]], spare: str, table: Pointer
    ) -> list[str]:
        """Adds the bias to sums that are given in 256ths and modulo 2**32, and saturates them."""
        for index, offset in enumerate((VECTOR_BYTES, 0)):
            table.load(spare, offset)
            table.asm(*(f"vadd.i32 {pair[index]}, {pair[index]}, {spare}" for pair in totals))
        for rough, wrapped in totals:
            table.asm(
                f"vshl.i32 {spare}, {rough}, #8",
                f"vsub.i32 {wrapped}, {wrapped}, {spare}",
                f"vqshl.s32 {rough}, {rough}, #8",
                f"vqadd.s32 {wrapped}, {wrapped}, {rough}",
            )
        return [wrapped for _, wrapped in totals]

    def narrow_each(self, asm: Assembly, values: Sequence[str], spare: str) -> None:
        """Leaves each result at the bottom of its word."""
        for bits in (32,) * (not self.fits_16_bits) + (16,) * (self.output_bytes == 1):
            asm(*(f"vqmovnb.s{bits} {value}, {value}" for value in values))
        clamp_lanes(asm, values, spare, self.clamp, 8 * self.output_bytes)

    def interleave(self, asm: Assembly, even: str, odd: str) -> None:
        """Leaves eight int16 results in `even`."""
        if not self.fits_16_bits:
            asm(f"vqmovnb.s32 {even}, {even}")
        asm(f"vqmovnt.s32 {even}, {odd}")


class Int8Ending(Ending):
    """The reference's two roundings, or a short form where that is allowed and proved equal.

    The short form replaces the sign fix, the right shift and the addition by one more multiply, by
    2**-shift. One unit more in that factor pushes halves away from zero.
    """

    def __init__(self, op: Weighted, *, compact: bool, multiplier_is_busy: bool = False) -> None:
        by = Requantization(op)
        self.zero_point, self.clamp = by.zero_point, by.clamp
        self.bias = folded_bias(op)
        rounds_up = by.may_round_up()
        self._general = ChannelRescale(op.rescale, by.channels, rounds_up=rounds_up)
        low, high = by.unclamped_range()
        self.fits_16_bits = low >= -(2**15) and high < 2**15
        self._power = np.minimum((2**31 >> by.right_shift) + (not rounds_up), 2**31 - 1)

        def short_form(sums: Array) -> Array:
            return shift_half_up(by.high_product(sums) * self._power, 31) + self.zero_point

        # The general form is longer, but leaves the multiplier free for dot products.
        wanted = not compact and not multiplier_is_busy
        self._short = wanted and bool(by.agrees(short_form).all())

    def table(self, channels: Sequence[int]) -> bytes:
        if self._short:
            return self._general.factors(channels) + lanes_of(self._power, channels, "int32")
        return self._general.table(channels)

    def emit(
        self, values: Sequence[str], spare: str, table: Pointer, offset: int, zero_point: str
    ) -> None:
        if self._short:
            table.load(spare, self._general.multiply(values, spare, table, offset))
            table.asm(*(f"vqrdmlash.s32 {value}, {spare}, {zero_point}" for value in values))
            return
        self._general.apply(values, spare, table, offset)
        if self.zero_point:
            table.asm(*(f"vqadd.s32 {value}, {value}, {zero_point}" for value in values))


class WideEnding(Ending):
    """The one rounding of a 64-bit sum, in 32 bits.

    That is `exact` if sums which are too great for it give the same clamped output as the greatest
    that it can hold. A high multiply that rounds down, followed by a shift that rounds to nearest,
    is one rounding.
    """

    _addition = "vqadd.s32"

    def __init__(self, op: WideRescaling, bias: Array, low: Array, high: Array) -> None:
        """`low` and `high` bound each channel's sum without its bias."""
        self.zero_point, self.clamp, self.bias = op.output.zero_point, op.clamp, bias
        self.output_bytes = op.output.itemsize
        rescale = op.rescale.for_channels(len(bias))
        self._multiplier = reduced_multiplier(rescale) << 16
        self._right = np.maximum(-rescale.shift, 1).astype(np.int64)
        self._left = rescale.shift + self._right
        self.outgrows_int32 = bool(np.abs([low, high, bias]).max() >= 2**31)
        self.bias_bytes = VECTOR_BYTES * (1 + self.outgrows_int32)
        ends = np.array([low + bias, high + bias])
        # Totals that were kept in 256ths are only sure to saturate near the limit.
        limit = ((2**31 >> self.outgrows_int32) >> self._left) - 1
        saturates = (op.finish(np.clip(ends, -limit, limit)) == op.finish(ends)).all()
        self.exact = bool(saturates and np.abs([low, high, bias]).max() < 2**37)
        reach = np.abs(ends) * (self._multiplier / 2.0**31) * 2.0**rescale.shift
        self.fits_16_bits = bool(reach.max() + abs(self.zero_point) < 2**15 - 2)

    @staticmethod
    def of(op: WideWeighted) -> "WideEnding":
        filters, limits = op.filters.astype(np.int64), np.iinfo(op.input.dtype)
        ends = filters * limits.min, filters * limits.max
        bias = op.bias - op.input.zero_point * filters.sum(axis=1)
        return WideEnding(op, bias, np.minimum(*ends).sum(axis=1), np.maximum(*ends).sum(axis=1))

    def table(self, channels: Sequence[int]) -> bytes:
        left = lanes_of(self._left, channels, "int8") if self._left.any() else b""
        multiplier = lanes_of(self._multiplier, channels, "int32")
        return left + multiplier + lanes_of(-self._right, channels, "int8")

    def emit(
        self, values: Sequence[str], spare: str, table: Pointer, offset: int, zero_point: str
    ) -> None:
        steps = [("vqshl", "b.s32", 4)] if self._left.any() else []
        for verb, form, size in [*steps, ("vqdmulh", "", VECTOR_BYTES), ("vrshl", "b.s32", 4)]:
            table.load(spare, offset, form)
            table.asm(*(f"{verb}.s32 {value}, {value}, {spare}" for value in values))
            offset += size
        if self.zero_point:
            table.asm(*(f"vqadd.s32 {value}, {value}, {zero_point}" for value in values))


def has_ending(op: Weighted | WideWeighted) -> bool:
    return isinstance(op, Weighted) or WideEnding.of(op).exact


def outgrows_int32(op: Weighted | WideWeighted) -> bool:
    return isinstance(op, WideWeighted) and WideEnding.of(op).outgrows_int32
