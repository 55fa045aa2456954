"""Finds the multipliers with which one NPU operation gives the bytes of an `Add`.

The reference rounds each scaled input twice. The NPU's add rounds it once, or on U55 and U65 twice
at other bits. So either the scaling must leave nothing to round, or all pairs of inputs are tried.
"""

from collections.abc import Iterator
from itertools import islice, product
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array

# U55 and U65 multiply both inputs by the same 16-bit integer, or else one by a fixed factor and the
# other by less. Vela accepts two different integers too, and then compiles them wrongly.
_LARGEST_SHARED_FACTOR = 2**15 - 1
FIXED_FACTORS = {"int8": 2**19, "int16": 2**14}
_HEADROOM_BITS = 20
# Changes to a 31-bit multiplier that are tried, nearest first.
_NUDGES = (0, *(sign * 4**power for power in range(5) for sign in (1, -1)))


class AddScaling(NamedTuple):
    """Each centred input is multiplied by its rescale, with one rounding. No shift comes first."""

    inputs: tuple[ir.Rescale, ir.Rescale]
    output: ir.Rescale


_found: WeakKeyDictionary[ir.Add, AddScaling | None] = WeakKeyDictionary()


def single_operation(op: ir.Add) -> AddScaling | None:
    """None if the add needs several operations to be exact."""
    if op not in _found:
        _found[op] = _search(op)
    return _found[op]


def _search(op: ir.Add) -> AddScaling | None:
    left, right = op.inputs
    if left.dtype != right.dtype or any(x.per_channel for x in (*op.input_rescales, op.rescale)):
        return None
    factors = [float(x.factor[0]) * 2**op.left_shift for x in op.input_rescales]
    if max(factors) <= 0 or 0 in factors:
        return None
    smaller, larger = sorted(map(abs, factors))
    fits = (
        larger <= _LARGEST_SHARED_FACTOR
        if smaller == larger
        else larger == FIXED_FACTORS[left.dtype]
    )
    if fits and smaller.is_integer():
        return AddScaling((ir.Rescale.of(factors[0]), ir.Rescale.of(factors[1])), op.rescale)
    if left.dtype != "int8":
        return None
    steps = np.arange(-128, 128)
    expected = op.compute(steps[:, None], steps[None, :])
    # An int16 result shows almost every change, so that no other multiplier would do.
    candidates = islice(_candidates(factors, op.rescale), 1 if op.output.dtype == "int16" else None)
    return next((x for x in candidates if _agrees_on_all_pairs(op, x, expected)), None)


def _candidates(factors: list[float], output: ir.Rescale) -> Iterator[AddScaling]:
    sizes = [abs(factor) for factor in factors]
    if max(sizes) != FIXED_FACTORS["int8"] or min(sizes) < 2.0**-10:
        return
    if sizes[0] == sizes[1]:
        if output.shift[0] <= 25:
            first, second = (ir.Rescale.of(factor / 2**5) for factor in factors)
            shifted = ir.Rescale(output.multiplier, output.shift + 5)
            yield from (AddScaling((first, second), _nudged(shifted, n)) for n in _NUDGES)
        return
    smaller = int(np.argmin(sizes))
    for output_nudge, input_nudge in product(_NUDGES, _NUDGES):
        scales = [ir.Rescale.of(factor) for factor in factors]
        scales[smaller] = _nudged(scales[smaller], 4 * input_nudge)
        yield AddScaling((scales[0], scales[1]), _nudged(output, output_nudge))


def _nudged(rescale: ir.Rescale, amount: int) -> ir.Rescale:
    moved = np.clip(rescale.multiplier.astype(np.int64) + amount, 1 - 2**31, 2**31 - 1)
    return ir.Rescale(moved.astype(np.int32), rescale.shift)


def _agrees_on_all_pairs(op: ir.Add, scaling: AddScaling, expected: Array) -> bool:
    for scaled in (_as_tosa_scales, _as_u55_scales):
        left, right = (
            np.sign(rescale.multiplier) * scaled(np.arange(-128, 128) - tensor.zero_point, rescale)
            for tensor, rescale in zip(op.inputs, scaling.inputs, strict=True)
        )
        found = scaling.output.apply(left[:, None] + right) + op.output.zero_point
        if not np.array_equal(np.clip(found, *op.clamp), expected):
            return False
    return True


def _as_tosa_scales(centred: Array, rescale: ir.Rescale) -> Array:
    shift = 31 - int(rescale.shift[0])
    return (centred * abs(int(rescale.multiplier[0])) + (1 << shift - 1)) >> shift


def _as_u55_scales(centred: Array, rescale: ir.Rescale) -> Array:
    """Vela first drops the multiplier's trailing zeros, which moves the first rounding."""
    multiplier, shift = abs(int(rescale.multiplier[0])), 31 - int(rescale.shift[0])
    while multiplier % 2 == 0 and shift:
        multiplier, shift = multiplier // 2, shift - 1
    shift += _HEADROOM_BITS
    nudge = np.where(centred < 0, -(2**30), 2**30) if shift > 31 else 0
    return np.asarray(
        ((centred << _HEADROOM_BITS) * multiplier + (1 << shift - 1) + nudge) >> shift
    )
