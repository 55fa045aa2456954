"""The rescale of the wide operators: a 16-bit multiplier, and one rounding.

A wide layer goes to the same generators as an int8 one, described by its twin's class. What sets it
apart is the types of its tensors, and the requantizers here.
"""

from collections.abc import Sequence
from dataclasses import fields

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Op, Rescaling, Weighted
from mcu_core.ir.analysis.bounds import Requantization, accumulator_bounds, filters_of
from mcu_core.ir.ops.wide import WideRescaling, reduced_multiplier
from mcu_cortex_m.kernels.assembly import Assembly
from mcu_cortex_m.kernels.thumb.emit import Style
from mcu_cortex_m.kernels.thumb.requantize import Requantizer, for_weighted, saturate

# Leaves room in 32 bits for a zero point that is shifted so far.
_MAX_SHIFT = 22


def twin_of(op: WideRescaling) -> Op:
    """For its shapes and values only: its own arithmetic is not that of `op`."""
    twin: Op = op.twin(**{field.name: getattr(op, field.name) for field in fields(op)})
    return twin


class _Wide(Requantizer):
    def __init__(self, exact: Requantization, bias: Array, start: Array) -> None:
        super().__init__(exact, bias, start, dsp=True)
        rescale = exact.op.rescale.for_channels(exact.channels)
        self.multiplier = reduced_multiplier(rescale)
        # Any shift suits a multiplier of 0, so it takes that of the others.
        shifts = 15 - rescale.shift.astype(np.int64)
        self.shifts = np.where(self.multiplier > 0, shifts, shifts.min())


class WideLine(_Wide):
    """A high multiply and a saturating shift, for sums that fit 32 bits with their bias.

    The multiplier, and if need be the sum, move left until the output lies in the top word.
    """

    def __init__(self, exact: Requantization, bias: Array) -> None:
        super().__init__(exact, bias, bias)
        self.before = max(17 - int(self.shifts.min()), 0)
        self.after = np.maximum(self.shifts + self.before - 32, 1)
        self.common = bool(self.after.max() <= self.shifts.min() + self.before - 16)
        if self.common:
            self.after[:] = self.after.max()

    @property
    def proved(self) -> bool:
        return bool(
            (abs(self.bounds) < 1 << 31 - self.before).all() and self.after.max() <= _MAX_SHIFT
        )

    def words(self, scaled: Array | bool = False) -> Array:
        multiplier = self.multiplier << 32 + self.after - self.before - self.shifts
        addend = 2 * self.exact.zero_point + 1 << self.after - 1
        return np.stack([multiplier, addend, self.after][: 2 if self.common else 3], axis=1)

    def emit(
        self, asm: Assembly, value: str, words: Sequence[str], spare: str, scaled: bool = False
    ) -> None:
        if left := self.before - 8 * scaled:
            asm(f"{'lsl' if left > 0 else 'asr'} {value}, {value}, #{abs(left)}")
        asm(f"smmla {value}, {value}, {words[0]}, {words[1]}")
        shift = int(self.after[0]) if self.common else words[2]
        saturate(asm, value, shift, self.exact.clamp, self.bits)


class WideGeneral(_Wide):
    """A 64-bit product, to which the bias, the zero point and the rounding are added as one."""

    def __init__(self, exact: Requantization, bias: Array) -> None:
        super().__init__(exact, bias, 0 * bias)
        self.long = bool((abs(self.bounds) >= 1 << 31).any())
        self.addend = bias * self.multiplier + (2 * exact.zero_point + 1 << self.shifts - 1)
        self.common = bool(np.ptp(self.shifts) == 0)

    def words(self, scaled: Array | bool = False) -> Array:
        """The last has a byte for each shift: of the low word, the high word, and the result.

        Where all channels have one shift, the code holds it instead.
        """
        within = np.minimum(self.shifts, 32)
        shifts = within | 32 - within << 8 | self.shifts - within << 16
        columns = [self.multiplier, self.addend, self.addend >> 32, shifts]
        return np.stack(columns[: 3 if self.common else 4], axis=1)

    def emit(
        self, asm: Assembly, value: str, words: Sequence[str], spare: str, scaled: bool = False
    ) -> None:
        if scaled:
            asm(f"asr {value}, {value}, #8")
        asm(f"smull {spare}, {value}, {value}, {words[0]}")
        asm(f"adds {spare}, {spare}, {words[1]}", f"adc {value}, {value}, {words[2]}")
        self._shift(asm, value, spare, value, words)

    def emit_long(
        self, asm: Assembly, low: str, high: str, words: Sequence[str], spare: str
    ) -> None:
        """Leaves the output in `low`."""
        asm(f"mla {high}, {high}, {words[0]}, {words[2]}", f"mov {spare}, {words[1]}")
        asm(f"umlal {spare}, {high}, {low}, {words[0]}")
        self._shift(asm, low, spare, high, words)

    def _shift(self, asm: Assembly, result: str, low: str, high: str, words: Sequence[str]) -> None:
        if self.common:
            if (shift := int(self.shifts[0])) < 32:
                asm(
                    f"lsr {low}, {low}, #{shift}", f"orr {result}, {low}, {high}, lsl #{32 - shift}"
                )
            elif result != high:
                asm(f"mov {result}, {high}")
            saturate(asm, result, max(shift - 32, 0), self.exact.clamp, self.bits)
            return
        # A shift by a register reads its lowest byte, so the word of shifts turns full circle.
        shifts = words[3]
        asm(f"lsr {low}, {low}, {shifts}", f"ror {shifts}, {shifts}, #8")
        asm(f"lsl {high}, {high}, {shifts}", f"ror {shifts}, {shifts}, #8")
        asm(f"orr {result}, {low}, {high}")
        saturate(asm, result, shifts, self.exact.clamp, self.bits)
        asm(f"ror {shifts}, {shifts}, #16")


def for_wide(op: Rescaling, bounds: tuple[Array | int, Array | int], bias: Array) -> Requantizer:
    """For sums that lack `bias`, and with it stay within `bounds`."""
    exact = Requantization(op, bounds)
    line = WideLine(exact, bias)
    return line if line.proved else WideGeneral(exact, bias)


def for_layer(
    op: Weighted, style: Style, *, centred: bool = False, shared: bool = False
) -> Requantizer:
    """As `for_weighted`, for a layer that may be wide."""
    if not style.wide:
        return for_weighted(op, style.dsp, centred=centred, shared=shared)
    offset = 0 if centred else op.input.zero_point * filters_of(op).sum(axis=1)
    return for_wide(op, accumulator_bounds(op), op.bias - offset)
