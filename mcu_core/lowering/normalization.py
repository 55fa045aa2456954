"""Softmax and log-softmax."""

import math

import numpy as np

from mcu_core import ir
from mcu_core.ir.grids import SOFTMAX_GRID, WIDE_SOFTMAX_GRID, Grid
from mcu_core.ir.ops.wide_softmax import WideSoftmax
from mcu_core.lowering.call import Call
from mcu_core.lowering.elementwise import lookup
from mcu_core.lowering.emitter import Emitter, grid_of, safe_rescale
from mcu_core.lowering.views import View
from mcu_core.quantizer.planning import LONGEST_PLAIN_SOFTMAX

_LOGARITHMS = Grid.wide(16.0)
_COARSEST_WIDE_SCORES = 4.0
_LONGEST_STEP = 2**22 - 1


def _log_softmax(out: Emitter, x: ir.Tensor, grid: Grid) -> ir.Tensor:
    # With coarse inputs the logarithm of the sum hardly counts, so that it may lose its unit.
    step = max(min(round(x.scale / math.log(2) * 2**16), _LONGEST_STEP), 1)
    unit = x.scale / step if step == _LONGEST_STEP else math.log(2) / 2**16
    powers = np.rint(np.exp(-np.arange(256) * x.scale) * 2**15).astype(np.uint16)
    rescale = safe_rescale(unit / grid.scale, 255 * step + 2**20)
    return out.emit(
        ir.LogSoftmax,
        [x],
        x.shape,
        grid,
        powers=powers,
        step=step,
        rescale=rescale,
        clamp=grid.limits,
    )


def log_softmax(call: Call) -> View:
    rows = call.out.rows(call.input, call.args[1])
    return rows.same_layout(_log_softmax(call.out, rows.tensor, call.grid))


def softmax(call: Call) -> View:
    """On another grid than 256ths, which long rows need, it is the exponential of the logarithm."""
    given = call.input
    if given.tensor.dtype == "int16" and given.tensor.scale > _COARSEST_WIDE_SCORES:
        given = call.out.convert(given, Grid.covering(grid_of(given.tensor).range))
    rows = call.out.rows(given, call.args[1])
    x = rows.tensor
    if x.dtype == "int16":
        parameters = WideSoftmax.parameters(x.scale)
        result = call.out.emit(WideSoftmax, [x], x.shape, WIDE_SOFTMAX_GRID, **parameters)
        return rows.same_layout(result)
    if call.grid == SOFTMAX_GRID and x.shape[-1] <= LONGEST_PLAIN_SOFTMAX:
        parameters = ir.Softmax.parameters(x.scale)
        return rows.same_layout(call.out.emit(ir.Softmax, [x], x.shape, call.grid, **parameters))
    logarithms = rows.same_layout(_log_softmax(call.out, x, _LOGARITHMS))
    return _exponential(call, logarithms)


def _exponential(call: Call, logarithms: View) -> View:
    """The table is int16 with headroom, since interpolating int8 entries would round twice."""
    grid = Grid.wide(1.25 * call.grid.range.magnitude)
    table = grid.quantize(np.exp(_LOGARITHMS.table_points()))
    return lookup(call.out, logarithms, table, grid)
