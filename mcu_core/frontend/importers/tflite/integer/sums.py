"""ADD_N and CUMSUM on int8. Both sum exactly in int16, and then rescale."""

from dataclasses import replace

import numpy as np

from mcu_core import ir
from mcu_core.frontend.importers.tflite.call import Call, Rules, axis_of, require
from mcu_core.frontend.importers.tflite.integer.builder import IntegerBuilder, grid_of
from mcu_core.frontend.importers.tflite.integer.operands import activation
from mcu_core.ir.ops.wide import WideLinear
from mcu_core.model.memory_format import inverse

rules = Rules()

_MOST_TERMS = 128
# TFLite Micro's sums have so many bits below the point, and so hold this much before they wrap.
_FRACTION_BITS, _LARGEST_SUM = 19, 4095


def _summed(
    b: IntegerBuilder, kind: type[ir.Op], x: ir.Tensor, shape: tuple[int, ...], **fields: object
) -> ir.Tensor:
    grid = replace(grid_of(x), zero_point=0, dtype="int16")
    return b.emit(kind, [x], shape, grid, rescale=ir.Rescale.of(1.0), clamp=grid.limits, **fields)


def _finished(b: IntegerBuilder, call: Call, sums: ir.Tensor) -> ir.Tensor:
    """TFLite Micro starts each sum at minus the input's zero point, not at 0. So does this."""
    grid, start = grid_of(call.output), -call.tensor(0).zero_point
    exact = ir.Rescale.of(sums.scale / grid.scale / 2**_FRACTION_BITS)
    totals = np.arange(-_LARGEST_SUM, _LARGEST_SUM + 1)
    expected = np.clip(exact.apply(totals << _FRACTION_BITS) + grid.zero_point, *grid.limits)
    # An Add keeps only 14 bits below the point, so a nearby multiplier may be the one that agrees.
    for nudge in (0, *(sign << bits for bits in range(4, 17) for sign in (-1, 1))):
        multiplier = np.minimum(exact.multiplier.astype(np.int64) + nudge, 2**31 - 1)
        rescale = ir.Rescale(multiplier.astype(np.int32), exact.shift + _FRACTION_BITS - 14)
        found = np.clip(rescale.apply(totals << 14) + grid.zero_point, *grid.limits)
        if agrees := np.array_equal(found, expected):
            break
    require(agrees, "no rescale gives TFLite Micro's bytes for its scales")
    first = b.inner([1] * len(sums.shape), grid_of(sums), np.array(start))
    halves = (ir.Rescale.of(0.5), ir.Rescale.of(0.5))
    return b.emit(
        ir.Add,
        [sums, first],
        sums.shape,
        grid,
        input_rescales=halves,
        left_shift=15,
        rescale=rescale,
    )


@rules.on("ADD_N")
def _add_n(b: IntegerBuilder, call: Call) -> ir.Tensor:
    terms = [activation(b, call, index, "int8") for index in range(len(call.values))]
    require(len(terms) <= _MOST_TERMS, f"it has more than {_MOST_TERMS} inputs")
    stacked = b.concat([b.reshape(x, (1, 1, x.size)) for x in terms], 1)
    sums = _summed(b, ir.ReduceSum, stacked, (1, terms[0].size))
    return b.reshape(_finished(b, call, sums), terms[0].shape)


@rules.on("CUMSUM")
def _cumsum(b: IntegerBuilder, call: Call) -> ir.Tensor:
    """A product with a triangle of ones."""
    x = activation(b, call, 0, "int8")
    axis = axis_of(call.integers(1)[0], len(x.shape))
    count, order = x.shape[axis], [*range(axis), *range(axis + 1, len(x.shape)), axis]
    require(count <= _MOST_TERMS, f"its axis has more than {_MOST_TERMS} values")
    ones = np.tri(count, k=-call["exclusive"], dtype=np.int8)
    weights, rows = ones.T.copy() if call["reverse"] else ones, b.transpose(x, order)
    sums = _summed(b, WideLinear, rows, rows.shape, weights=weights, bias=np.zeros(count, np.int64))
    return b.transpose(_finished(b, call, sums), inverse(order))
