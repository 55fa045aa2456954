"""From a sum to an output, in the cheapest form that is proved for the layer.

Packed kernels end with sums that are 256 times too large. Those are called scaled, and the
cheaper forms take them at no cost.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Rescale, Rescaling, Weighted
from mcu_core.ir.analysis.bounds import Requantization, folded_bias
from mcu_core.ir.analysis.line_fit import MAX_SHIFT, Lines, fit_lines
from mcu_cortex_m.kernels.assembly import Assembly

_PACKED_LIMIT = 1 << 23
# Leaves room to scale a line by 256.
_WEIGHTED_MAX_SHIFT = 13


class Requantizer(ABC):
    """Each channel's sum starts at `start`. `words` are the constants that `emit` needs."""

    # Whether the sums need 64 bits.
    long = False

    def __init__(self, exact: Requantization, bias: Array, start: Array, dsp: bool) -> None:
        self.exact, self.dsp = exact, dsp
        self.bits = 8 * exact.op.output.itemsize
        self.start = np.resize(start, exact.channels).astype(np.int64)
        self.bounds = np.stack([exact.low, exact.high]) - bias + self.start

    @property
    def packable(self) -> bool:
        """Whether every sum fits in 24 bits."""
        return bool((abs(self.bounds) < _PACKED_LIMIT).all())

    @property
    def word_count(self) -> int:
        return int(self.words().shape[1])

    @abstractmethod
    def words(self, scaled: Array | bool = False) -> Array:
        """[channel, word], given which channels arrive scaled."""

    @abstractmethod
    def emit(
        self, asm: Assembly, value: str, words: Sequence[str], spare: str, scaled: bool = False
    ) -> None:
        """Turns the sum in `value` into the output."""


class OneRounding(Requantizer):
    """One multiply and one saturating shift."""

    def __init__(self, exact: Requantization, bias: Array, dsp: bool, lines: Lines, origin: Array):
        super().__init__(exact, bias, lines.offset + bias - origin, dsp)
        self.lines = lines
        self.shift = _common(lines.shift)
        totals = lines.unshifted(np.stack([exact.low, exact.high]) - origin)
        self.scales = bool((abs(totals) < _PACKED_LIMIT).all())

    def words(self, scaled: Array | bool = False) -> Array:
        extra = 8 * np.asarray(scaled & self.scales, np.int64)
        columns = [self.lines.multiplier, self.lines.addend << extra, self.lines.shift + extra]
        return np.stack(columns[: 3 if self.shift is None else 2], axis=1)

    def emit(
        self, asm: Assembly, value: str, words: Sequence[str], spare: str, scaled: bool = False
    ) -> None:
        if scaled and not self.scales:
            asm(f"asr {value}, {value}, #8")
        if self.dsp:
            asm(f"smmla {value}, {value}, {words[0]}, {words[1]}")
        else:
            asm(f"smull {spare}, {value}, {value}, {words[0]}", f"add {value}, {value}, {words[1]}")
        shift = words[2] if self.shift is None else self.shift + 8 * (scaled and self.scales)
        saturate(asm, value, shift, self.exact.clamp)


class TwoRoundings(Requantizer):
    """The reference's own steps, for sums with a bit to spare and a shift to the right."""

    def __init__(self, exact: Requantization, bias: Array, dsp: bool) -> None:
        super().__init__(exact, bias, bias, dsp)
        self.shifts = np.minimum(exact.right_shift + (exact.multiplier == 0), MAX_SHIFT)
        self.addend = ((2 * exact.zero_point + 1) << self.shifts) >> 1
        self.shift = _common(self.shifts)
        # A product of two int16 can be just too large to double.
        self.saturates = dsp and self.bits == 16 and bool((self.bounds[1] == 1 << 30).all())

    @property
    def proved(self) -> bool:
        exact = self.exact

        def candidate(sums: Array) -> Array:
            return np.asarray((exact.high_product(sums) - (sums < 0) + self.addend) >> self.shifts)

        if (abs(self.bounds) >= (1 << 30) + self.saturates).any() or exact.left_shift.any():
            return False
        if self.bits == 8:
            return bool(self.shifts.all() and exact.agrees(candidate).all())
        # Steps of int16 are too many to try. The sum's sign serves for that of its high product,
        # as they differ only where the product is 0, which rounds to 0 either way.
        highest = (2**31 - 1) * exact.multiplier + 2**31 >> 32
        kept = not self.saturates or (highest == exact.high_product(self.bounds[1])).all()
        return bool(
            exact.monotonic
            and kept
            and (self.shifts == exact.right_shift).all()
            and self.shifts.all()
        )

    def words(self, scaled: Array | bool = False) -> Array:
        columns = [self.exact.multiplier, self.addend, self.shifts]
        return np.stack(columns[: 3 if self.shift is None else 2], axis=1)

    def emit(
        self, asm: Assembly, value: str, words: Sequence[str], spare: str, scaled: bool = False
    ) -> None:
        doubling = (
            f"qadd {spare}, {value}, {value}" if self.saturates else f"lsl {spare}, {value}, #1"
        )
        asm(f"asr {spare}, {value}, #7" if scaled else doubling)
        if self.dsp:
            asm(f"add {value}, {words[1]}, {value}, asr #31")
            asm(f"smmlar {value}, {spare}, {words[0]}, {value}")
        else:
            asm(
                f"smull {spare}, {value}, {spare}, {words[0]}",
                f"add {value}, {value}, {value}, asr #31",
                f"lsls {spare}, {spare}, #1",
                f"adc {value}, {value}, {words[1]}",
            )
        saturate(
            asm, value, words[2] if self.shift is None else self.shift, self.exact.clamp, self.bits
        )


class NoRightShift(Requantizer):
    """With DSP, for one channel whose rescale is at least a half, as when int8 becomes int16."""

    @property
    def proved(self) -> bool:
        exact = self.exact
        room = (abs(self.bounds) << exact.left_shift < 1 << 30).all()
        return bool(self.dsp and exact.channels == 1 and room and not exact.right_shift.any())

    def words(self, scaled: Array | bool = False) -> Array:
        return np.array([[self.exact.multiplier[0], self.exact.zero_point]])

    def emit(
        self, asm: Assembly, value: str, words: Sequence[str], spare: str, scaled: bool = False
    ) -> None:
        asm(f"lsl {value}, {value}, #{self.exact.left_shift[0] + 1}")
        asm(f"smmlar {value}, {value}, {words[0]}, {words[1]}")
        saturate(asm, value, 0, self.exact.clamp, self.bits)


class General(Requantizer):
    """Any sum, multiplier and shift."""

    def words(self, scaled: Array | bool = False) -> Array:
        exact = self.exact
        return np.stack([exact.multiplier, exact.left_shift, exact.right_shift], axis=1)

    def emit(
        self, asm: Assembly, value: str, words: Sequence[str], spare: str, scaled: bool = False
    ) -> None:
        if scaled:
            asm(f"asr {value}, {value}, #8")
        asm(f"lsl {value}, {value}, {words[1]}")
        rescale(asm, value, words[0], words[2], spare)
        asm(f"ssat {value}, #{self.bits + 8}, {value}")
        asm.add(value, value, self.exact.zero_point)
        saturate(asm, value, 0, self.exact.clamp, self.bits)


def rescale(asm: Assembly, value: str, multiplier: str, right_shift: str, spare: str) -> None:
    """The reference's high multiply and rounding shift. The shift is a register or `#n`."""
    asm(
        f"smull {spare}, {value}, {value}, {multiplier}",
        f"adds {spare}, {spare}, #{1 << 30}",
        f"adc {value}, {value}, #0",
        f"adds {spare}, {spare}, {spare}",
        f"adc {value}, {value}, {value}",
    )
    if right_shift.startswith("#"):
        shift_half_away(asm, value, int(right_shift[1:]))
        return
    negate_if_negative = f"eor {value}, {value}, {spare}", f"sub {value}, {value}, {spare}"
    asm(f"asr {spare}, {value}, #31", *negate_if_negative)
    # The last bit shifted out rounds the magnitude. A shift of 0 leaves the carry as it was.
    asm(f"cmn {value}, #0", f"lsrs {value}, {value}, {right_shift}", f"adc {value}, {value}, #0")
    asm(*negate_if_negative)


def shift_half_away(asm: Assembly, value: str, bits: int) -> None:
    """Taking one off a negative value makes its halves round down. No product is that low."""
    if bits:
        asm(f"add {value}, {value}, {value}, asr #31", f"asrs {value}, {value}, #{bits}")
        asm(f"adc {value}, {value}, #0")


def rescale_small(
    asm: Assembly, value: str, multiplier: str, shifts: tuple[int, int], reach: int, spare: str
) -> None:
    """With DSP, shifts left, multiplies and shifts right, for a value within -reach..reach - 1."""
    left, right = shifts
    if reach << left <= 1 << 30:
        asm(f"lsl {value}, {value}, #{left + 1}", f"smmulr {value}, {value}, {multiplier}")
        shift_half_away(asm, value, right)
        return
    asm(*[f"lsl {value}, {value}, #{left}"] * (left > 0))
    rescale(asm, value, multiplier, f"#{right}", spare)


def rescale_by(asm: Assembly, value: str, scale: Rescale, spare: str, reach: int = 1 << 31) -> None:
    """The whole of a rescale that has one entry. With DSP, a small `reach` saves steps."""
    shift = int(scale.shift[0])
    if reach << max(shift, 0) <= 1 << 30:
        asm.constant(spare, int(scale.multiplier[0]))
        rescale_small(asm, value, spare, (max(shift, 0), max(-shift, 0)), reach, spare)
        return
    if shift > 0:
        asm(f"lsl {value}, {value}, #{shift}")
    asm.constant(spare, int(scale.multiplier[0]))
    rescale(asm, value, spare, f"#{max(-shift, 0)}", spare)


def saturate(
    asm: Assembly, value: str, shift: int | str, clamp: tuple[int, int], bits: int = 8
) -> None:
    """Shifts right by a constant or a register, and clamps to a range within so many bits."""
    if isinstance(shift, str):
        asm(f"asr {value}, {value}, {shift}")
        shift = 0
    shifted = f"{value}, asr #{shift}" if shift else value
    if clamp == (0, (1 << bits - 1) - 1):
        asm(f"usat {value}, #{bits - 1}, {shifted}")
        return
    asm(f"ssat {value}, #{bits}, {shifted}")
    narrow(asm, value, clamp, bits)


def narrow(asm: Assembly, value: str, clamp: tuple[int, int], bits: int = 8) -> None:
    """Clamps a value of so many bits, by moving each limit to where an instruction saturates."""
    low, high = clamp
    moved = (1 << bits - 1) - 1 - high
    if moved:
        asm.add(value, value, moved)
        asm(f"ssat {value}, #{bits}, {value}")
    if low > -(1 << bits - 1):
        asm.add(value, value, -moved - low)
        asm(f"usat {value}, #{bits}, {value}")
        moved = -low
    asm.add(value, value, -moved)


def _common(values: Array) -> int | None:
    return int(values[0]) if (values == values[0]).all() else None


def _choose(
    exact: Requantization,
    bias: Array,
    dsp: bool,
    *,
    shared: bool = False,
    max_shift: int = MAX_SHIFT,
) -> Requantizer:
    """The cheapest form for sums that lack `bias`.

    If `shared`, channels with equal rescales and bounds get equal words.
    """
    origin = np.zeros_like(bias) if shared else bias
    if exact.op.output.dtype == "int8" and (lines := fit_lines(exact, origin, max_shift)):
        return OneRounding(exact, bias, dsp, lines, origin)
    if (rounded := TwoRoundings(exact, bias, dsp)).proved:
        return rounded
    return General(exact, bias, bias, dsp)


def for_one_channel(op: Rescaling, bounds: tuple[int, int], bias: int, dsp: bool) -> Requantizer:
    """For an operator with one rescale, whose sums with `bias` stay within `bounds`."""
    one_channel = replace(op, outputs=(replace(op.output, shape=(1,)),))
    exact, start = Requantization(one_channel, bounds), np.array([bias])
    rising = NoRightShift(exact, start, start, dsp)
    return rising if rising.proved else _choose(exact, start, dsp)


def for_weighted(
    op: Weighted, dsp: bool, *, centred: bool = False, shared: bool = False
) -> Requantizer:
    """For sums over stored inputs, or over `centred` ones, which have lost their zero point."""
    exact = Requantization(op)
    if shared:
        exact = Requantization(op, (int(exact.low.min()), int(exact.high.max())))
    bias = (op.bias if centred else folded_bias(op)).astype(np.int64)
    return _choose(exact, bias, dsp, shared=shared, max_shift=_WEIGHTED_MAX_SHIFT)
