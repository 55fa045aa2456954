"""From a sum to an int8, on a core whose multiply keeps only the low 32 bits.

The reference's own steps take four multiplies and about 50 cycles, and live in a subroutine. The
fast form estimates the output with one multiply, and calls that subroutine only where the estimate
lies too close to a step to be sure, which is about once in 50 outputs.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir.analysis.bounds import Requantization
from mcu_cortex_m.kernels.thumb1.assembly import Thumb1Assembly

# An estimate has the output's level above the lower clamp in its top byte.
_FRACTION_BITS = 24


class Requantizer(ABC):
    """`start` is added to each channel's sum. `words` [channel, word] follow it in the stream.

    The first `held` of them are loaded into registers. The others are `skipped` afterwards.
    """

    held = 0

    def __init__(self, exact: Requantization, start: Array, words: Sequence[Array]) -> None:
        self.exact, self.start = exact, np.resize(start, exact.channels)
        self.words = np.array(words, np.int64).reshape(len(words), exact.channels).T
        self.skipped = 4 * (len(words) - self.held)

    @abstractmethod
    def emit(
        self,
        asm: Thumb1Assembly,
        total: str,
        result: str,
        spare: str,
        held: Sequence[str],
        stream: str,
    ) -> None:
        """Puts the output for `total`, which may be a high register, in the low byte of `result`.

        `stream` points past the held words. Changes `lr` and `spare`.
        """


class Stepwise(Requantizer):
    """The reference's steps. A rescale that all channels share is part of the code."""

    def __init__(self, exact: Requantization, bias: Array) -> None:
        super().__init__(exact, bias, [] if exact.uniform else [_shifts(exact), exact.multiplier])

    def emit(
        self,
        asm: Thumb1Assembly,
        total: str,
        result: str,
        spare: str,
        held: Sequence[str],
        stream: str,
    ) -> None:
        exact = self.exact

        def subroutine() -> None:
            with asm.borrowing(4, but=(result, spare, stream)) as (shifts, *others):
                if exact.uniform:
                    asm.constant(shifts, int(_shifts(exact)[0]))
                    asm.constant(result, int(exact.multiplier[0]))
                else:
                    asm(f"ldr {shifts}, [{stream}]", f"ldr {result}, [{stream}, #4]")
                _reference_steps(asm, exact, spare, result, shifts, others)
            asm("bx lr")

        asm(f"mov {spare}, {total}")
        asm.call((self, result, spare, stream), subroutine)


class Estimating(Requantizer):
    """Sums are counted from an origin, at or below which the output is the lower clamp.

    Those outside 0..span are clamped. For the others, `sum * slope` is never below the output's
    level, and it is above it only with a fraction of at most `margin`. Both sides of every step
    fix the origin and the margin, so that is a proof. A channel that has no such line gets a slope
    of 0, and so always takes the reference's steps.
    """

    held = 3

    def __init__(self, exact: Requantization, bias: Array) -> None:
        origin, span, slope, margin = _estimates(exact)
        # Only the top half of the word matters as a margin, so the shifts ride in the other.
        margin_and_shifts = ((margin >> 8) + 1) << 16 | _shifts(exact)
        words = [span, slope, margin_and_shifts, origin, exact.multiplier]
        super().__init__(exact, bias - origin, words)

    def emit(
        self,
        asm: Thumb1Assembly,
        total: str,
        result: str,
        spare: str,
        held: Sequence[str],
        stream: str,
    ) -> None:
        """`result` may be the register of the slope."""
        span, slope, margin = held
        low, high = self.exact.clamp
        inside, sure, level = asm.label(), asm.label(), asm.label()

        def subroutine() -> None:
            asm(f"ldr {result}, [{stream}]", f"adds {spare}, {spare}, {result}")
            asm(f"ldr {result}, [{stream}, #4]")
            with asm.borrowing(3, but=(result, spare, margin)) as others:
                _reference_steps(asm, self.exact, spare, result, margin, others)
            asm.advance(result, -low)
            asm(f"lsls {result}, {result}, #{_FRACTION_BITS}", "bx lr")

        asm(f"cmp {total}, {span}", f"bls {inside}")
        if result == slope:
            asm(f"asrs {spare}, {total}, #31")
        else:
            asm(f"mov {spare}, {total}", f"asrs {spare}, {spare}, #31")
        asm(f"movs {result}, #{high - low}", f"bics {result}, {spare}", f"b {level}")
        asm.place(inside)
        if result == slope:
            asm(f"muls {result}, {total}")
        else:
            asm(f"mov {result}, {total}", f"muls {result}, {slope}")
        asm(f"lsls {spare}, {result}, #8", f"cmp {spare}, {margin}", f"bhi {sure}")
        asm(f"mov {spare}, {total}")
        asm.call((self, result, spare, margin, stream), subroutine)
        asm.place(sure)
        asm(f"lsrs {result}, {result}, #{_FRACTION_BITS}")
        asm.place(level)
        asm.advance(result, low)


def _shifts(exact: Requantization) -> Array:
    return np.asarray(exact.left_shift | exact.right_shift << 8)


def _estimates(exact: Requantization) -> tuple[Array, ...]:
    """Each channel's origin, span, slope and margin."""
    one, (bottom, top) = 1 << _FRACTION_BITS, exact.clamp
    steps = exact.thresholds()
    sums = np.clip(np.vstack([steps - 1, steps, exact.low, exact.high]), exact.low, exact.high)
    levels = exact.op.finish(sums) - bottom
    factor = np.ldexp(exact.multiplier, exact.left_shift - exact.right_shift - 31)
    slope = np.clip(np.rint(factor * one), 1, one).astype(np.int64)
    origin = np.where(levels > 0, sums + levels * one // -slope, exact.high + 1).min(axis=0)
    inside = (sums >= origin) & (levels < top - bottom)
    span = np.where(inside, sums - origin, 0).max(axis=0)
    margin = np.where(inside, (sums - origin) * slope - (levels + 1) * one, 0).max(axis=0)
    margin = np.maximum(margin, 0)
    reach = np.maximum(abs(exact.low - origin), abs(exact.high - origin))
    usable = (margin < one // 2) & (span * slope < 2**32) & (reach < 2**31) & exact.monotonic
    pairs = ((origin, 0), (span, 2**32 - 1), (slope, 0), (margin, 0))
    return tuple(np.where(usable, found, otherwise) for found, otherwise in pairs)


def _reference_steps(
    asm: Thumb1Assembly,
    exact: Requantization,
    value: str,
    multiplier: str,
    shifts: str,
    others: Sequence[str],
) -> None:
    """Leaves the output in `multiplier`. `shifts` has the left one in byte 0, the right in 1."""
    value_low, multiplier_low, part = others
    rounded, raised, lowered = asm.label(), asm.label(), asm.label()
    asm(f"lsls {value}, {shifts}")
    asm.comment("The high product, from four of 16 by 16 bits")
    asm(
        f"uxth {value_low}, {value}",
        f"asrs {value}, {value}, #16",
        f"uxth {multiplier_low}, {multiplier}",
        f"asrs {multiplier}, {multiplier}, #16",
        f"movs {part}, {value_low}",
        f"muls {part}, {multiplier_low}",
        f"lsrs {part}, {part}, #16",
        f"muls {multiplier_low}, {value}",
        f"adds {part}, {part}, {multiplier_low}",
        f"muls {value_low}, {multiplier}",
        f"muls {multiplier}, {value}",
        f"uxth {value}, {part}",
        f"adds {value}, {value}, {value_low}",
        f"asrs {part}, {part}, #16",
        f"adds {multiplier}, {multiplier}, {part}",
        f"adds {multiplier}, {multiplier}, {multiplier}",
        f"asrs {value}, {value}, #15",
        f"adcs {multiplier}, {value}",
    )
    result = multiplier
    asm.comment("The shift to the right. Taking one off a negative value rounds its halves down")
    asm(f"lsls {part}, {shifts}, #16", f"lsrs {part}, {part}, #24", f"beq {rounded}")
    asm(f"asrs {value}, {result}, #31", f"adds {result}, {result}, {value}")
    asm(f"movs {value}, #0", f"asrs {result}, {part}", f"adcs {result}, {value}")
    asm.place(rounded)
    for limit, condition, label in zip(exact.clamp, ("ge", "le"), (raised, lowered), strict=True):
        asm.constant(value, limit - exact.zero_point)
        asm(f"cmp {result}, {value}", f"b{condition} {label}", f"movs {result}, {value}")
        asm.place(label)
    asm.advance(result, exact.zero_point)


def requantizer_for(exact: Requantization, bias: Array, uses: int, compact: bool) -> Requantizer:
    """The fast form's 24 bytes a channel are worth their flash if they have a few `uses`."""
    return Stepwise(exact, bias) if compact or uses < 4 else Estimating(exact, bias)
