"""Softmax, log-softmax and layer norm."""

import math

import numpy as np

from mcu_core import ir
from mcu_core.ir.grids import SOFTMAX_GRID, Grid
from mcu_core.lowering.call import Call, array_of
from mcu_core.lowering.elementwise import lookup
from mcu_core.lowering.emitter import Emitter, safe_rescale
from mcu_core.lowering.views import View
from mcu_core.quantizer.planning import LONGEST_PLAIN_SOFTMAX

_LOGARITHMS = Grid.wide(16.0)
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
    rows = call.out.rows(call.input, call.args[1])
    x = rows.tensor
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


def layer_norm(call: Call) -> View:
    _, (count,), weight, bias, epsilon = call.args[:5]
    rows = call.out.rows(call.input, -1)
    x = rows.tensor
    gain, offset = (array_of(part).astype(np.float64)[rows.places] for part in (weight, bias))
    # The accumulator is in steps of `unit` / 256: normal values are in Q12, and shifted by 4.
    unit = max(np.abs(gain).max() / 32767, np.abs(offset).max() / 2**21, 1e-30)
    bound = (math.sqrt(count) * np.abs(gain).max() + np.abs(offset).max()) / unit * 256
    result = call.out.emit(
        ir.LayerNorm,
        [x],
        x.shape,
        call.grid,
        gain=np.rint(gain / unit).astype(np.int16),
        offset=np.rint(offset / unit * 256).astype(np.int32),
        epsilon=min(max(round(epsilon * (count / x.scale) ** 2 * 2**16), 1), 2**60),
        rescale=safe_rescale(unit / 256 / call.grid.scale, bound),
        clamp=call.clamp,
    )
    return rows.same_layout(result)
