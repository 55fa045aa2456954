"""Softmax, log-softmax and layer norm as tables, sums and products in int16."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.ir.grids import Grid
from mcu_core.ir.ops.wide_softmax import WideSoftmax
from mcu_core.lowering.emitter import grid_of
from mcu_ethos_u.passes.layers import Layers
from mcu_ethos_u.passes.rewrite import Rewrite

# Further below a row's maximum, an exponential is less than half a step of int16.
_DISTANCES = Grid.wide(12.0)
_UNIT = Grid.wide(1.0)
# A table covers this many times its lowest argument well, and the next one 32 times as much.
_FIRST_SPAN, _ZOOM = 16, 32
# In squared steps of the input. Less is lost in the input's own rounding.
_LEAST_VARIANCE = 0.25


@dataclass(frozen=True)
class ExpandNormalizations(Rewrite):
    """Softmax, log-softmax and layer norm in int16. The reference's forms need 32 or 64 bits."""

    name = "expand-normalizations"
    exact = False

    def replacement(self, op: ir.Op, new: Layers) -> ir.Tensor | None:
        if isinstance(op, ir.Softmax):
            return _softmax(new, op, math.ldexp(op.multiplier, op.shift - 31 - 26))
        if isinstance(op, WideSoftmax):
            return _softmax(new, op, math.ldexp(op.multiplier, op.shift - 31) * 10 / 65535)
        if isinstance(op, ir.LogSoftmax) and not op.rescale.per_channel:
            return _log_softmax(new, op)
        return _layer_norm(new, op) if isinstance(op, ir.LayerNorm) else None


def _of_row_sums(
    new: Layers,
    terms: ir.Tensor,
    function: Callable[[Array], Array],
    ends: list[float],
    grid: Grid,
) -> ir.Tensor:
    """A function that bends most near its lowest argument, as a sum of tables.

    Each table covers the arguments between two of `ends`, and is constant outside them.
    """
    total = None
    for low, high in pairwise(ends):
        middle, base = (low + high) / 2, function(np.array(low, float)) if total else 0
        sums = new.row_sums(terms, Grid.wide((high - low) / 2), offset=-middle)

        def piece(x: Array, middle: float = middle, base: Array | int = base) -> Array:
            return function(x + middle) - base

        part = new.function(sums, piece, grid)
        total = new.add(total, part, grid) if total else part
    assert total is not None
    return total


def _ends(low: float, first: float, high: float) -> list[float]:
    ends = [low, first]
    while ends[-1] < high:
        ends.append(ends[-1] * _ZOOM)
    return [*ends[:-1], high]


def _row_maxima(new: Layers, x: ir.Tensor) -> ir.Tensor:
    rows = new.reshape(x, -1, x.shape[-1], 1)
    return new.reshape(new.emit(ir.ReduceMax, [rows], (rows.shape[0], 1)), *x.shape[:-1], 1)


def _sum_ends(powers: ir.Tensor) -> list[float]:
    """The largest exponential of a row is 1, so their sum is at least that."""
    return _ends(1, _FIRST_SPAN, max(powers.shape[-1], 2))


def _softmax(new: Layers, op: ir.Op, scale: float) -> ir.Tensor:
    """One step of the input is `scale`."""
    x, gain = op.input, scale / op.input.scale
    distances = new.add(x, _row_maxima(new, x), _DISTANCES, (gain, -gain))
    powers = new.function(distances, lambda d: np.exp(np.minimum(d, 0)), _UNIT)
    shares = Grid(1 / 256, -128) if op.output.dtype == "int8" else Grid(2.0**-15, 0, "int16")
    return new.mul(
        powers, _of_row_sums(new, powers, np.reciprocal, _sum_ends(powers), _UNIT), shares
    )


def _log_softmax(new: Layers, op: ir.LogSoftmax) -> ir.Tensor:
    x, grid = op.input, grid_of(op.output)
    distances = new.add(x, _row_maxima(new, x), Grid(x.scale, 127), (1, -1))
    table = np.minimum(op.powers[::-1], 2**15 - 1).astype(np.int16)
    powers = new.emit(ir.Lookup, [distances], x.shape, _UNIT, table=table)
    ends = _sum_ends(powers)
    logarithm = _of_row_sums(new, powers, np.log2, ends, Grid.wide(math.log2(ends[-1])))
    # The reference rescales base-2 logarithms in Q16.
    unit = float(op.rescale.factor[0]) * grid.scale
    return new.add(
        distances, logarithm, grid, (op.step * unit / x.scale, -unit * 2**16), clamp=op.clamp
    )


def _layer_norm(new: Layers, op: ir.LayerNorm) -> ir.Tensor:
    """Everything before the gain counts in steps of the input."""
    count, grid = op.input.shape[-1], grid_of(op.output)
    x = new.reshape(op.input, *op.input.shape, grid=Grid(1.0, op.input.zero_point))
    fine = Grid(1 / 128, 0, "int16")
    deviations = new.add(x, new.row_sums(x, fine, 1 / count), fine, (1, -1))
    squares = new.mul(deviations, deviations, Grid(2.0, 0, "int16"))
    epsilon = op.epsilon / 2**16 / count**2

    def inverse_spread(total: Array) -> Array:
        return np.asarray(np.maximum(total / count + epsilon, _LEAST_VARIANCE) ** -0.5)

    ends = [count * variance for variance in _ends(0, 512, 128**2)]
    factors = Grid.wide(float(inverse_spread(np.array(0.0))))
    inverse = _of_row_sums(new, squares, inverse_spread, ends, factors)
    normal = new.mul(deviations, inverse, Grid.wide(math.sqrt(count)))
    # The reference rescales `normal * gain * 256 + offset`.
    unit = np.array(op.rescale.factor * grid.scale, ndmin=len(x.shape))
    gains, offsets = op.gain * unit * 256, op.offset * unit
    # Any product beyond this saturates the result.
    products = Grid.wide(grid.range.magnitude + float(np.abs(offsets).max()))
    if not offsets.any():
        return new.mul(normal, new.real_constant(gains), grid, clamp=op.clamp)
    scaled = new.mul(normal, new.real_constant(gains), products)
    return new.add(scaled, new.real_constant(offsets), grid, clamp=op.clamp)
