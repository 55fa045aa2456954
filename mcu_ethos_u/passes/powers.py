"""Sums of squares, and functions of them, in int16."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.ir.grids import Grid
from mcu_core.ir.ops.power import FRACTION_BITS, LARGEST_ENTRY, Bands, Curve, Power
from mcu_core.ir.ops.wide import WideConv2d
from mcu_core.lowering.emitter import grid_of
from mcu_ethos_u.passes.layers import Layers
from mcu_ethos_u.passes.rewrite import Rewrite

# A table has this many segments from zero up.
_SEGMENTS = 128
_LARGEST_ZOOM = 16
# More squares than this would each round to nothing where a level's range starts.
_MOST_SQUARES = 4096
# The sums of a longer band could overflow when they are rescaled.
_LONGEST_BAND = 1025


@dataclass(frozen=True)
class ExpandPowers(Rewrite):
    """Computes a sum of squares at several magnifications, since 16 bits cannot hold its range.

    Each level saturates at a sixteenth of the one before, and has a table for its own stretch of
    the function. The result is the sum of the tables.
    """

    name = "expand-powers"
    exact = False

    def replacement(self, op: ir.Op, new: Layers) -> ir.Tensor | None:
        if not isinstance(op, Power):
            return None
        grid, longest_band = grid_of(op.output), int(op.bands.lengths.max()) if op.bands else 1
        count = sum(op.sizes) * longest_band
        if count > _MOST_SQUARES or longest_band > _LONGEST_BAND:
            return None

        def steps(powers: ArrayLike) -> Array:
            """The output, in steps from its zero point."""
            fine = op.curve(np.rint(np.clip(powers, 0, 0.999 * 2**64))) / 2**FRACTION_BITS
            return np.asarray(np.clip(fine, *grid.limits) - grid.zero_point)

        sums = _BandSums(op, op.bands, new) if op.bands else _Squares(op, new)
        top = sums.top
        while top > 2 and steps(top / 2) == steps(top) != steps(0):
            top /= 2
        zoom = min(_LARGEST_ZOOM, 2 ** ((2 * _MOST_SQUARES // count).bit_length() - 1))
        ends = [top]
        while ends[-1] > _SEGMENTS * sums.unit and not _fits_one_table(
            steps, ends[-1], grid, count
        ):
            ends.append(ends[-1] / zoom)

        values = steps(np.linspace(0, top, 4096))
        parts = Grid(grid.scale * max(np.abs(values).max(), np.ptp(values), 1) / 32766, 0, "int16")
        if grid.dtype == "int16" and parts.scale <= 1.001 * grid.scale and values.min() >= 0:
            parts = grid
        pieces = []
        for high, low in pairwise([*ends, 0]):

            def piece(powers: Array, low: float = low) -> Array:
                base = steps(low) if low else 0
                return (steps(np.maximum(powers, low)) - base) * grid.scale

            pieces.append(new.function(sums.up_to(high), piece, parts))
        total = new.total(pieces, parts)
        return total if parts == grid else new.requantize(total, grid)


def _fits_one_table(steps: Callable[[Array], Array], top: float, grid: Grid, count: int) -> bool:
    """Whether interpolation is good enough in the first segments, where a function bends most.

    The sum that is looked up also carries the roundings of its `count` squares.
    """
    entries = np.linspace(0, top, _SEGMENTS + 1)
    probes = np.geomspace(1, top / _LARGEST_ZOOM, 256).round()
    noise = _level(top).scale * (count / 12) ** 0.5
    error = np.abs(np.interp(probes + noise, entries, steps(entries)) - steps(probes)).max()
    return bool(error <= (0.5 if grid.dtype == "int8" else 2))


def _level(top: float) -> Grid:
    return Grid(top / 2**15, 0, "int16")


def _above(value: float) -> float:
    """The next power of two."""
    return 2.0 ** int(value).bit_length()


class _Squares:
    """The sums of squares, as the reference counts them: below `top`, in steps of `unit`."""

    def __init__(self, op: Power, new: Layers) -> None:
        self._op, self._new = op, new
        terms = zip(op.inputs, op.sizes, op.gains, strict=True)
        self.top = _above(sum(x.reach**2 * size * gain for x, size, gain in terms) >> op.shift)
        self.unit: float = max(min(op.gains) >> op.shift, 1)

    def up_to(self, top: float) -> ir.Tensor:
        """Larger sums saturate."""
        op, new, grid, totals = self._op, self._new, _level(top), []
        shape = (*op.output.shape[:-1], op.bins)
        for x, size, hop, gain in zip(op.inputs, op.sizes, op.hops, op.gains, strict=True):
            unit = Grid((gain / 2**op.shift) ** 0.5 or 1e-9, x.zero_point, x.dtype)
            x = new.reshape(x, *x.shape, grid=unit)
            # Cutting off the values whose squares saturate keeps the products within 32 bits.
            finest = top**0.5 / 2**15
            while x.scale / finest * x.reach > 2**22:
                x = new.requantize(x, Grid(max(finest, x.scale / 2**13), 0, "int16"))
            squares = new.mul(x, x, grid)
            if size == hop == 1:
                totals.append(squares)
            elif size * op.bins == x.shape[-1] and (size == hop or op.bins == 1):
                totals.append(
                    new.row_sums(
                        new.reshape(squares, *shape, size) if op.bins > 1 else squares, grid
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
                totals.append(
                    new.emit(WideConv2d, [image], (1, image.shape[1], op.bins, 1), **fields)
                )
        shaped = [new.reshape(total, *shape) for total in totals]
        return new.total(shaped, grid)


class _Magnitudes:
    """As `_Squares`, after the root that a filter bank may take first. One int16 holds those."""

    def __init__(self, op: Power, root: Curve, new: Layers) -> None:
        self._new = new
        self.top = _above(root(np.linspace(0, 0.999 * _Squares(op, new).top, 256)).max())
        self.unit = self.top / 2**15
        table = np.minimum(np.rint(root.table * (2**FRACTION_BITS / self.unit)), LARGEST_ENTRY)
        fields = {name: getattr(op, name) for name in ("sizes", "hops", "gains", "shift")}
        shape, curve = (*op.output.shape[:-1], op.bins), replace(root, table=table.astype(np.int32))
        self._values = new.emit(Power, op.inputs, shape, _level(self.top), curve=curve, **fields)

    def up_to(self, top: float) -> ir.Tensor:
        return self._new.requantize(self._values, _level(top))


class _BandSums:
    """As `_Squares`, after a filter bank. Each call of `up_to` must ask for a lower top.

    A bin with a small weight can saturate where its band does not. So each level adds what the
    levels before it found above its own top.
    """

    def __init__(self, op: Power, bands: Bands, new: Layers) -> None:
        self._new, self._offsets = new, bands.offsets
        self._bins = _Magnitudes(op, bands.root, new) if bands.root else _Squares(op, new)
        self._gain = _above(bands.weights.max(initial=1))
        matrix = bands.matrix(op.bins)
        self._weights = matrix * int(2**15 / self._gain)
        self.top = _above(self._bins.top * matrix.sum(1).max() + float(bands.offsets.max()))
        self.unit = self._bins.unit * self._gain / _LARGEST_ZOOM
        self._limit = self._bins.top
        self._values = self._bins.up_to(self._limit)
        self._excess: list[ir.Tensor] = []

    def up_to(self, top: float) -> ir.Tensor:
        new, grid = self._new, _level(top)
        while self._limit > top / self._gain:
            self._limit = max(self._limit / _LARGEST_ZOOM, top / self._gain)
            coarse, fine = grid_of(self._values), _level(self._limit * self._gain)
            limit = new.constant(
                np.full([1] * len(self._values.shape), self._limit / coarse.scale), coarse
            )
            excess = new.add(self._values, limit, coarse, (1, -1), clamp=(0, coarse.limits[1]))
            self._excess = [new.total([*self._weighted(excess, fine), *self._excess], fine)]
            self._values = self._bins.up_to(self._limit)
        parts = self._weighted(self._values, grid, np.minimum(self._offsets, top))
        return new.total([*parts, *self._excess], grid)

    def _weighted(self, x: ir.Tensor, grid: Grid, offsets: ArrayLike = 0) -> list[ir.Tensor]:
        """The products with the weights' upper and lower bits, since the NPU's have only eight."""
        upper, lower, unit = self._weights >> 8, (self._weights & 255) >> 1, self._gain / 2**15
        bias = np.divide(offsets, 256 * unit * x.scale)
        return [
            self._new.linear(x, upper, 256 * unit, grid, bias),
            self._new.linear(x, lower, 2 * unit, grid),
        ]
