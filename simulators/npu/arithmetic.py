"""Scaling, rounding and the elementwise functions, exactly, on arrays of int64."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mcu_core.base.arrays import Array
from mcu_simulators.npu.errors import StreamError

_SAFE = 1 << 62  # two numbers below this can be added in int64


def magnitude(values: Array) -> int:
    return int(np.abs(values).max())


@dataclass(frozen=True, eq=False)
class Scale:
    """`(value + bias) * multiplier >> shift`, with numbers or with one entry a channel.

    Double rounding first rounds at bit `31 - double_round`, if the shift goes beyond it.
    """

    multiplier: Array | int = 1
    shift: Array | int = 0
    rounding: str = "natural"
    double_round: int = 0
    bias: Array | int = 0

    def apply(self, values: Array) -> Array:
        if self._is_identity:
            return values
        values = values + self.bias
        if magnitude(values) * self._largest_multiplier >= _SAFE:
            exact = self._scale(values.astype(object))
            return np.asarray(np.clip(exact, -_SAFE, _SAFE), np.int64)
        return self._scale(values)

    def _scale(self, values: Array) -> Array:
        upward, if_negative = self._offsets
        product = values * self.multiplier
        product += upward
        if if_negative is not None:
            product += (values < 0) * if_negative
        product >>= self.shift
        return product

    @cached_property
    def _is_identity(self) -> bool:
        return not np.any((self.multiplier != 1) | (self.shift != 0) | (self.bias != 0))

    @cached_property
    def _largest_multiplier(self) -> int:
        return int(np.max(self.multiplier))

    @cached_property
    def _offsets(self) -> tuple[Array, Array | None]:
        """What rounding adds before the shift, and what more it adds to a negative value."""
        shift = np.asarray(self.shift, np.int64)
        half = np.where(shift > 0, 1 << np.maximum(shift - 1, 0), 0)
        nudge = np.where(shift > 31 - self.double_round, (1 << 30) >> self.double_round, 0)
        return {
            "natural": (half, None),
            "double": (half + nudge, -2 * nudge),
            "double_asymmetric": (half + nudge, None),
            "symmetric": (half, -np.sign(half)),
            "toward_zero": (0 * half, half - np.sign(half) + half),
            "down": (0 * half, None),
        }[self.rounding]


def divide_to_nearest(sums: Array, counts: Array) -> Array:
    """Halves go away from zero."""
    return np.asarray(np.sign(sums) * ((2 * np.abs(sums) + counts) // (2 * counts)))


def elementwise(mode: str, operands: list[Array], bits: int, rounding: str) -> Array:
    if mode not in ("shl", "shr", "lsr"):
        return np.asarray(_FUNCTIONS[mode](*operands), np.int64)
    values, amounts = np.broadcast_arrays(*operands)
    if amounts.min() < 0 or amounts.max() > 31:
        raise StreamError("it shifts by an amount outside 0 to 31")
    if mode == "shl":
        return np.asarray(values << amounts)
    if mode == "lsr":
        return np.asarray((values & ((1 << bits) - 1)) >> amounts)
    return Scale(1, amounts, rounding).apply(values)


def _divide(dividends: Array, divisors: Array) -> Array:
    if not divisors.all():
        raise StreamError("it divides by zero")
    return np.asarray((dividends - np.fmod(dividends, divisors)) // divisors)


def _leading_zeros(values: Array) -> Array:
    return np.asarray(32 - np.frexp(values & 0xFFFFFFFF)[1])


def _comparison(compare: np.ufunc) -> Callable[[Array, Array], Array]:
    """True has every bit set."""
    return lambda a, b: np.where(compare(a, b), -1, 0)


UNARY = ("abs", "clz", "not")
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "mul": np.multiply,
    "add": np.add,
    "sub": np.subtract,
    "div": _divide,
    "min": np.minimum,
    "max": np.maximum,
    "abs": np.abs,
    "clz": _leading_zeros,
    "cmp_eq": _comparison(np.equal),
    "cmp_ne": _comparison(np.not_equal),
    "cmp_ge": _comparison(np.greater_equal),
    "cmp_gt": _comparison(np.greater),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "and_not": lambda a, b: a & ~b,
}
