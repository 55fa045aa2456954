"""TFLite's int16 softmax, and the tables of 513 entries that it interpolates in."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir.fixed_point import Rescale, saturate, shift_half_up
from mcu_core.ir.ops.base import Op

OUTPUT_SCALE = 2.0**-15
# A row's sum of powers then fits int32.
MAX_ROW = 65_535
_MAX_SHIFT = 15


def round_half_away(values: Array) -> Array:
    """C's `round`, in the type of the values."""
    rounded = np.trunc(values.astype(np.float64) + np.copysign(0.5, values))
    return np.asarray(rounded.astype(values.dtype))


def fine_table(
    function: Callable[[Array], Array],
    input_scale: float,
    input_zero_point: int,
    output_scale: float,
    output_zero_point: int = 0,
) -> Array:
    """A function of int16 at every 128th value, computed in float32 as TFLite Micro does.

    Each entry is moved by half the error that interpolation makes in the middle of its interval.
    """
    single = np.float32
    low, high = (single(input_scale) * single(end - input_zero_point) for end in (-32768, 32767))
    bottom, top = (
        single(output_scale) * single(end - output_zero_point) for end in (-32768, 32767)
    )
    step, gain = (high - low) / single(512), single(65536) / (top - bottom)
    points = low + np.arange(513, dtype=single) * step

    def scaled(values: Array) -> Array:
        return np.asarray(function(values).astype(single) * gain)

    entries = round_half_away(scaled(points[:-1]))
    middle = round_half_away(scaled(points[:-1] + step / single(2)))
    error = round_half_away((scaled(points[1:]) + entries) / single(2)) - middle
    last = round_half_away(scaled(np.array([high])))
    table = np.concatenate([entries - round_half_away(error / single(2)), last])
    return saturate(table, "int16").astype(np.int16)


def fine_lookup(table: Array, values: Array) -> Array:
    """Interpolates int16 values in a table of 513 entries."""
    index, entries = 256 + (values >> 7), table.astype(np.int64)
    slope = entries[index + 1] - entries[index]
    return np.asarray(entries[index] + shift_half_up(slope * (values & 127), 7))


# In Q15: exp(x) for x from -10 to 0, and 1 / (1 + x) for x from 0 to 1.
EXP_TABLE = fine_table(lambda x: np.exp(x.astype(np.float64)), 10 / 65535, 32767, 2 / 65535)
RECIPROCAL_TABLE = fine_table(lambda x: 1 / (1 + x), 1 / 65535, -32768, 2 / 65535)


@dataclass(frozen=True, eq=False, kw_only=True)
class WideSoftmax(Op):
    """Along the last axis, from int16 to int16 in Q15.

    `multiplier` and `shift` take a distance from the row's maximum to steps of 10 / 65535.
    A value more than 10 below the maximum counts as 10 below it.
    """

    row_by_row = True

    multiplier: int
    shift: int

    @staticmethod
    def parameters(input_scale: float) -> dict[str, int]:
        """`multiplier` and `shift` for an input scale, which must be below 5."""
        rescale = Rescale.of(input_scale / (10 / 65535))
        return {"multiplier": int(rescale.multiplier[0]), "shift": int(rescale.shift[0])}

    def check(self) -> None:
        self.require_tensors(1)
        self.require_type((self.input, self.output), "int16")
        self.require_output_shape(self.input.shape)
        self.require(
            self.input.shape[-1] <= MAX_ROW, f"its rows must have at most {MAX_ROW} values"
        )
        in_range = self.multiplier >= 0 and -31 <= self.shift <= _MAX_SHIFT
        self.require(in_range, "its input's scale must be below 5")

    def compute(self, *inputs: Array) -> Array:
        rescale = Rescale(np.array([self.multiplier]), np.array([self.shift]))
        distance = rescale.apply(inputs[0] - inputs[0].max(-1, keepdims=True))
        powers = fine_lookup(EXP_TABLE, saturate(distance + 32767, "int16"))
        total = powers.sum(-1, keepdims=True)
        bits = np.frexp(total.astype(np.float64))[1].astype(np.int64)
        # The total as 1 + x in Q16, with x from 0 to 1.
        mantissa = shift_half_up(total << (31 - bits), 14)
        reciprocal = fine_lookup(RECIPROCAL_TABLE, saturate(mantissa - 3 * 2**15, "int16"))
        return np.asarray(
            np.clip((powers * reciprocal + (1 << (bits - 2))) >> (bits - 1), 0, 32767)
        )
