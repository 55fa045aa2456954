"""Any function of one tensor, as one table."""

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
        return _interpolated(out, chain, x, grid)
    values = chain(torch.from_numpy(points).to(dtype_of(chain.source))).numpy()
    table, grid = _steps(values, grid, dtype_of(end))
    if tensor.dtype == "int32":
        return x.on(out.emit(ir.Gather, [out.constant(table, grid), tensor], tensor.shape, axis=0))
    return lookup(out, x, table, grid)


def _interpolated(out: Emitter, chain: Chain, x: View, grid: Grid) -> View:
    """A function that bends sharply near zero is the sum of two tables, one of them zoomed in."""

    def function(points: Array) -> Array:
        return np.asarray(np.clip(fill_undefined(evaluate(chain, points)), *grid.range))

    given = grid_of(x.tensor)
    points, near = given.table_points(), given.zoomed().table_points()
    error = np.abs(np.interp(near, points, function(points)) - function(near)).max()
    if error <= grid.range.span / 255:
        return lookup(out, x, grid.quantize(function(points)), grid)
    parts = Grid.wide(grid.range.span)
    middle = lookup(out, out.convert(x, given.zoomed()), parts.quantize(function(near)), parts)
    rest = function(points) - function(np.clip(points, near[0], near[-1]))
    sides = lookup(out, x, parts.quantize(rest), parts)
    call = Call(out, chain.members[-1], lambda _: x, grid, grid.limits)
    return add_views(call, middle, sides)


def _steps(values: Array, grid: Grid | None, dtype: torch.dtype) -> tuple[Array, Grid]:
    if grid is not None:
        return grid.quantize(fill_undefined(values)), grid
    grid = integer_grid(dtype)
    return np.clip(values.astype(np.int64), *grid.limits), grid
