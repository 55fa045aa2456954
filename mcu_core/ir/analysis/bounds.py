"""What accumulators can hold, and proofs that cheaper arithmetic gives the reference's bytes."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Add, DepthwiseConv2d, Rescaling, Weighted
from mcu_core.ir.fixed_point import shift_half_up, wrap32

_INT32 = (-(2**31), 2**31 - 1)


def stored_filters(op: Weighted) -> Array:
    """The weights as int8 [output channel, everything else]."""
    weights = np.moveaxis(op.weights, -1, 0) if isinstance(op, DepthwiseConv2d) else op.weights
    return weights.reshape(len(weights), -1)


def filters_of(op: Weighted) -> Array:
    """The same as int64, which is safe to compute with, but takes eight times the memory."""
    return stored_filters(op).astype(np.int64)


def folded_bias(op: Weighted, zero_point: int | None = None) -> Array:
    """The int32 bias for sums over stored inputs, where padding holds the zero point."""
    offset = op.input.zero_point if zero_point is None else zero_point
    return wrap32(op.bias - offset * stored_filters(op).sum(1, np.int64)).astype(np.int32)


def product_bounds(filters: Array, least: int, greatest: int) -> tuple[Array, Array]:
    """The least and the greatest sum of each filter's products, for inputs within these limits."""
    positive = np.maximum(filters, 0).sum(1, np.int64)
    negative = filters.sum(1, np.int64) - positive
    return positive * least + negative * greatest, positive * greatest + negative * least


def accumulator_bounds(op: Weighted) -> tuple[Array, Array]:
    """The least and the greatest sum of each channel, bias included, over all inputs."""
    limits, zero_point = np.iinfo(op.input.dtype), op.input.zero_point
    low, high = product_bounds(stored_filters(op), limits.min - zero_point, limits.max - zero_point)
    return op.bias + low, op.bias + high


class Requantization:
    """The step from accumulators to int8, by channel. All arrays are int64 [channel]."""

    def __init__(self, op: Rescaling, bounds: tuple[Array | int, Array | int] | None = None):
        """`bounds` default to those of a weighted operator, or else to all of int32."""
        if bounds is None:
            bounds = accumulator_bounds(op) if isinstance(op, Weighted) else _INT32
        self.op = op
        self.zero_point = op.output.zero_point
        self.clamp = op.clamp
        self.channels = op.output.shape[-1]
        rescale = op.rescale.for_channels(self.channels)
        self.multiplier = rescale.multiplier.astype(np.int64)
        self.left_shift = np.maximum(rescale.shift, 0).astype(np.int64)
        self.right_shift = np.maximum(-rescale.shift, 0).astype(np.int64)
        self.low, self.high = (np.resize(np.asarray(x, np.int64), self.channels) for x in bounds)

    @property
    def uniform(self) -> bool:
        """Whether all channels share one multiplier and shift."""
        parts = (self.multiplier, self.left_shift, self.right_shift)
        return all((part == part[0]).all() for part in parts)

    @property
    def monotonic(self) -> bool:
        """Whether a greater sum never gives a smaller output. Wrapping would break that."""
        room = 2**31 >> self.left_shift
        return bool(((-room <= self.low) & (self.high < room) & (self.multiplier >= 0)).all())

    def unclamped_range(self) -> tuple[int, int]:
        """Bounds on the output with its zero point, before it is clamped."""
        if not self.monotonic:
            return _INT32[0] + self.zero_point, _INT32[1] + self.zero_point
        low, high = (self.op.rescale.apply(x) + self.zero_point for x in (self.low, self.high))
        return int(low.min()), int(high.max())

    def thresholds(self) -> Array:
        """[step, channel]: the least sum that gives each output above the lower clamp."""
        steps = np.arange(self.clamp[0] + 1, self.clamp[1] + 1)[:, None] - self.zero_point
        half = (1 << self.right_shift) >> 1
        high = (steps << self.right_shift) - half + ((steps <= 0) & (half > 0))
        wanted = (np.clip(high, -(2**31), 2**31) << 31) - 2**30
        return np.asarray(-(-wanted // np.maximum(self.multiplier << self.left_shift, 1)))

    def agrees(self, candidate: Callable[[Array], Array]) -> Array:
        """For each channel, whether `candidate`, once clamped, is right for every possible sum.

        It maps int64 sums [n, channel] to outputs with the zero point, and must not fall as the
        sum rises within the bounds. Two such staircases are equal if they are equal at the bounds
        and on both sides of each step, so this is a proof.
        """
        if not self.monotonic:
            return np.zeros(self.channels, bool)
        steps = self.thresholds()
        sums = np.clip(np.vstack([steps - 1, steps, self.low, self.high]), self.low, self.high)
        return np.asarray((np.clip(candidate(sums), *self.clamp) == self.op.finish(sums)).all(0))

    def high_product(self, sums: Array) -> Array:
        """The reference's first rounding, which precedes its right shift."""
        return shift_half_up((sums << self.left_shift) * self.multiplier, 31)

    def may_round_up(self) -> bool:
        """Whether the right shift may round halves up, as it may after a ReLU."""
        half = (1 << self.right_shift) >> 1

        def candidate(sums: Array) -> Array:
            shifted = (self.high_product(sums) + half) >> self.right_shift
            return np.asarray(shifted + self.zero_point)

        return self.clamp[0] >= self.zero_point or bool(self.agrees(candidate).all())


@dataclass(frozen=True)
class AffineSum:
    """`(a * factors[0] + b * factors[1] + offset) >> shift` on stored values, then the clamp.

    The total fits in int32, though its terms may wrap on the way.
    """

    factors: tuple[int, int]
    offset: int
    shift: int


def affine_sum(op: Add) -> AffineSum | None:
    """An int8 add with one rounding, checked on all 65,536 pairs. None if no form is found."""
    rescales = (op.rescale, *op.input_rescales)
    tensors = (*op.inputs, op.output)
    if any(r.per_channel for r in rescales) or any(t.dtype != "int8" for t in tensors):
        return None
    a, b = np.arange(-128, 128)[:, None], np.arange(-128, 128)[None, :]
    wanted = op.compute(a, b)
    scales = [float(r.factor[0] * op.rescale.factor[0]) * 2**op.left_shift for r in rescales[1:]]
    centre = op.output.zero_point - sum(
        scale * tensor.zero_point for scale, tensor in zip(scales, op.inputs, strict=True)
    )
    reach = int(128 * sum(map(abs, scales)) + abs(centre)) + 2
    shift = min(31 - reach.bit_length(), 24)
    if shift < 17:
        return None
    # Each pair confines the offset to an interval, which is open at a clamp.
    floor = np.where(wanted > op.clamp[0], wanted << shift, -(2**40))
    ceiling = np.where(wanted < op.clamp[1], (wanted + 1) << shift, 2**40) - 1
    for nudges in sorted(product(range(-3, 4), repeat=2), key=lambda n: abs(n[0]) + abs(n[1])):
        first, second = (round(s * 2**shift) + n for s, n in zip(scales, nudges, strict=True))
        total = a * first + b * second
        least = max(int((floor - total).max()), _INT32[0] - int(total.min()))
        if least <= min((ceiling - total).min(), _INT32[1] - total.max()):
            return AffineSum((first, second), least, shift)
    return None
