"""Sums of squares, and functions of them, in int16."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.ir.grids import Grid
from mcu_core.ir.ops.power import FRACTION_BITS, Power
from mcu_core.ir.ops.wide import WideConv2d
from mcu_ethos_u.passes.layers import Layers, grid_of
from mcu_ethos_u.passes.rewrite import Rewrite

# A table has this many segments from zero up.
_SEGMENTS = 128
_LARGEST_ZOOM = 16
# More squares than this would each round to nothing where a level's range starts.
_MOST_SQUARES = 4096


@dataclass(frozen=True)
class ExpandPowers(Rewrite):
    """Computes a sum of squares at several magnifications, since 16 bits cannot hold its range.

    Each level saturates at a sixteenth of the one before, and has a table for its own stretch of
    the function. The result is the sum of the tables. A filter bank stays on the host core.
    """

    name = "expand-powers"
    exact = False

    def replacement(self, op: ir.Op, new: Layers) -> ir.Tensor | None:
        if not isinstance(op, Power) or op.bands is not None or sum(op.sizes) > _MOST_SQUARES:
            return None
        grid = grid_of(op.output)

        def steps(powers: Array) -> Array:
            """The output, in steps from its zero point."""
            fine = op.curve(np.rint(np.maximum(powers, 0)).astype(np.int64)) / 2**FRACTION_BITS
            return np.asarray(np.clip(fine, *grid.limits) - grid.zero_point)

        terms = zip(op.inputs, op.sizes, op.gains, strict=True)
        top = (
            2.0
            ** (sum(x.reach**2 * size * gain for x, size, gain in terms) >> op.shift).bit_length()
        )
        while (
            top > 2
            and steps(np.array([top / 2]))[0] == steps(np.array([top]))[0] != steps(np.zeros(1))[0]
        ):
            top /= 2
        zoom = min(_LARGEST_ZOOM, 2 ** ((2 * _MOST_SQUARES // sum(op.sizes)).bit_length() - 1))
        ends = [top]
        finest_unit = max(min(op.gains) >> op.shift, 1)
        while ends[-1] > _SEGMENTS * finest_unit and not _fits_one_table(steps, ends[-1], grid):
            ends.append(ends[-1] / zoom)

        values = steps(np.linspace(0, top, 4096))
        parts = Grid(grid.scale * max(np.abs(values).max(), np.ptp(values), 1) / 32766, 0, "int16")
        if grid.dtype == "int16" and parts.scale <= 1.001 * grid.scale and values.min() >= 0:
            parts = grid
        pieces = []
        for high, low in pairwise([*ends, 0]):

            def piece(powers: Array, low: float = low) -> Array:
                base = steps(np.array([low])) if low else 0
                return (steps(np.maximum(powers, low)) - base) * grid.scale

            pieces.append(new.function(_powers(op, new, high), piece, parts))
        total = reduce(lambda left, right: new.add(left, right, parts), pieces)
        return total if parts == grid else new.requantize(total, grid)


def _fits_one_table(steps: Callable[[Array], Array], top: float, grid: Grid) -> bool:
    """Whether interpolation is good enough in the first segments, where a function bends most."""
    entries = np.linspace(0, top, _SEGMENTS + 1)
    probes = np.geomspace(1, top / _LARGEST_ZOOM, 256).round()
    error = np.abs(np.interp(probes, entries, steps(entries)) - steps(probes)).max()
    return bool(error <= (0.5 if grid.dtype == "int8" else 2))


def _powers(op: Power, new: Layers, top: float) -> ir.Tensor:
    """The sums of squares, in the reference's unit, saturating at `top`."""
    grid, totals = Grid(top / 2**15, 0, "int16"), []
    for x, size, hop, gain in zip(op.inputs, op.sizes, op.hops, op.gains, strict=True):
        unit = Grid((gain / 2**op.shift) ** 0.5 or 1e-9, x.zero_point, x.dtype)
        x = new.reshape(x, *x.shape, grid=unit)
        # Values whose squares saturate are cut off first, which keeps the products within 32 bits.
        finest = top**0.5 / 2**15
        while x.scale / finest * x.reach > 2**22:
            x = new.requantize(x, Grid(max(finest, x.scale / 2**13), 0, "int16"))
        squares = new.mul(x, x, grid)
        if size == hop == 1:
            totals.append(squares)
        elif size * op.bins == x.shape[-1] and (size == hop or op.bins == 1):
            totals.append(
                new.row_sums(
                    new.reshape(squares, *op.output.shape, size) if op.bins > 1 else squares, grid
                )
            )
        else:
            image = new.reshape(squares, 1, -1, x.shape[-1], 1)
            fields: dict[str, Any] = {
                "weights": np.ones((1, 1, size, 1), np.int8),
                "bias": np.zeros(1, np.int64),
                "rescale": ir.Rescale.of(1),
                "window": ir.Window((1, size), (1, hop)),
            }
            totals.append(new.emit(WideConv2d, [image], (1, image.shape[1], op.bins, 1), **fields))
    shaped = [new.reshape(total, *op.output.shape) for total in totals]
    return reduce(lambda left, right: new.add(left, right, grid), shaped)
