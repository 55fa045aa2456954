"""Any function of one tensor, as one table."""

from itertools import pairwise

import numpy as np
import torch

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.fx.builder import dtype_of, is_float, name_of
from mcu_core.fx.structure import INDEX_BOUND, Chain, clamp_limits
from mcu_core.ir.grids import Grid, fill_undefined
from mcu_core.lowering.call import Call
from mcu_core.lowering.elementwise import add_views, lookup
from mcu_core.lowering.emitter import Emitter, grid_of, reach_of, safe_rescale
from mcu_core.lowering.views import View
from mcu_core.quantizer.ranges import evaluate, pure_gain

INDEX = Grid(1.0, 0, "int32")
# The last table has an entry for every step.
_ZOOMS = (32, 256)
_WIDE = (torch.int32, torch.int64)


def integer_grid(dtype: torch.dtype) -> Grid:
    """How integers are stored: as they are, with bool as int8 and all wider ones as int32."""
    names = {torch.bool: "int8", torch.int8: "int8", torch.uint8: "uint8"}
    return Grid(1.0, 0, names.get(dtype, "int32"))


def clamp_steps(grid: Grid, limits: tuple[float, float]) -> tuple[int, int]:
    low, high = grid.quantize(np.array(limits))
    return int(low), int(high)


def lower_chain(out: Emitter, chain: Chain, x: View, grid: Grid | None) -> View:
    """`grid` is None for an integer result."""
    tensor, end = x.tensor, chain.members[-1]
    casts_only = all(name_of(node) == "to" and dtype_of(node) in _WIDE for node in chain.members)
    if casts_only and not is_float(chain.source) and tensor.dtype in ("int16", "int32"):
        return x
    if tensor.dtype == "int16" and not is_float(chain.source):
        x = out.convert(x, INDEX)
        tensor = x.tensor
    if tensor.dtype == "int32":
        points = np.arange(chain.source.meta[INDEX_BOUND])
    else:
        points = grid_of(tensor).table_points()
    if tensor.dtype == "int16":
        if grid is None:
            # Interpolating would blur the steps of an integer result.
            x = out.convert(x, Grid.covering(grid_of(tensor).range))
            return lower_chain(out, chain, x, None)
        gain, limits = pure_gain(chain), clamp_limits(end) if len(chain.members) == 1 else None
        if gain or limits:
            rescale = safe_rescale(tensor.scale * (gain or 1) / grid.scale, reach_of(tensor))
            clamp = clamp_steps(grid, limits) if limits else grid.limits
            return x.on(
                out.emit(ir.Requantize, [tensor], tensor.shape, grid, rescale=rescale, clamp=clamp)
            )
        if grid.dtype == "int16" and (gain := _square_gain(chain, points)):
            # A table would add a constant error to small squares, which a sum of them adds up.
            rescale = safe_rescale(gain * tensor.scale**2 / grid.scale, reach_of(tensor) ** 2)
            fields = {"rescale": rescale, "clamp": grid.limits}
            return x.on(out.emit(ir.Mul, [tensor, tensor], tensor.shape, grid, **fields))
        return _interpolated(out, chain, x, grid)
    values = chain(torch.from_numpy(points).to(dtype_of(chain.source))).numpy()
    table, grid = _steps(values, grid, dtype_of(end))
    if tensor.dtype == "int32":
        return x.on(out.emit(ir.Gather, [out.constant(table, grid), tensor], tensor.shape, axis=0))
    return lookup(out, x, table, grid)


def _square_gain(chain: Chain, points: Array) -> float | None:
    """The factor, if the chain is a positive multiple of its input's square."""
    values, squares = evaluate(chain, points), np.square(points, dtype=np.float64)
    gain = float(values[0] / squares[0])
    return gain if 0 < gain < np.inf and np.allclose(values, gain * squares, 1e-5, 0) else None


def _interpolated(out: Emitter, chain: Chain, x: View, grid: Grid) -> View:
    """A function that bends sharply near zero is a sum of tables, each zoomed in on the last."""

    def function(points: Array) -> Array:
        return np.asarray(np.clip(fill_undefined(evaluate(chain, points)), *grid.range))

    levels = [grid_of(x.tensor)]
    tolerance = grid.range.span / (255 if grid.dtype == "int8" else 4096)
    for times in _ZOOMS:
        points, near = levels[-1].table_points(), levels[0].zoomed(times).table_points()
        if np.abs(np.interp(near, points, function(points)) - function(near)).max() <= tolerance:
            break
        levels.append(levels[0].zoomed(times))
    if len(levels) == 1:
        return lookup(out, x, grid.quantize(function(levels[0].table_points())), grid)

    # Each outer table adds what the function gains beyond the edges of the table inside it.
    centre = function(levels[-1].table_points())
    outer_tables = []
    for outer, inner in reversed(list(pairwise(levels))):
        points, near = outer.table_points(), inner.table_points()
        outer_tables.append((outer, function(points), function(np.clip(points, near[0], near[-1]))))
    reach = max(float(np.abs([centre, y, y - edges]).max()) for _, y, edges in outer_tables)
    fits = grid.dtype == "int16" and reach <= grid.range.magnitude
    parts = grid if fits else Grid.wide(reach)

    total = lookup(out, out.convert(x, levels[-1]), parts.quantize(centre), parts)
    for outer, values, edges in outer_tables:
        # A difference of rounded values, so that the sum of the tables is rounded only once.
        rest = parts.quantize(values).astype(np.int64) - parts.quantize(edges)
        sides = lookup(out, out.convert(x, outer), np.clip(rest, *parts.limits), parts)
        result = grid if outer is levels[0] else parts
        call = Call(out, chain.members[-1], lambda _: x, result, result.limits)
        total = add_views(call, total, sides)
    return total


def _steps(values: Array, grid: Grid | None, dtype: torch.dtype) -> tuple[Array, Grid]:
    if grid is not None:
        return grid.quantize(fill_undefined(values)), grid
    grid = integer_grid(dtype)
    return np.clip(values.astype(np.int64), *grid.limits), grid
