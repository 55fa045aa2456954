"""Exact integers, scattering, ranking and branches: the operators of `fx.control`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

import mcu_core.fx.control  # noqa: F401  Defines the torch operators.
from mcu_core import ir
from mcu_core.base.arrays import Shape
from mcu_core.fx.builder import is_float
from mcu_core.ir.grids import Grid
from mcu_core.ir.ops.integers import CheckedIndex, IntegerArithmetic, Select
from mcu_core.ir.ops.ranking import WHOLE_OVERLAP, NonMaxSuppression, TopK
from mcu_core.ir.ops.scatter import Scatter
from mcu_core.lowering.call import Call
from mcu_core.lowering.chains import INDEX, integer_grid
from mcu_core.lowering.emitter import grid_of
from mcu_core.lowering.movement import on_result_grid
from mcu_core.lowering.views import View, permuted


def _in_one_order(call: Call, views: Sequence[View]) -> tuple[list[ir.Tensor], Shape]:
    order = call.out.common_order(views)
    return [call.out.arrange(view, order) for view in views], order


def _emit(
    call: Call, kind: type[ir.Op], inputs: list[ir.Tensor], order: Shape, grid: Grid, **fields: Any
) -> View:
    result = call.out.emit(kind, inputs, permuted(call.shape, order), grid, **fields)
    return View.of(result, call.shape, order)


def exact(call: Call) -> View:
    left, right, function, dtype = call.args
    views = [call.view(left), call.view(right)]
    if is_float(left):
        # They differ only if one had to be narrowed, and rounding keeps the order of values.
        coarser = max((grid_of(view.tensor) for view in views), key=lambda grid: grid.scale)
        views = [call.out.convert(view, coarser) for view in views]
    grid = Grid(1.0, 0, "int16") if dtype == torch.int16 else integer_grid(dtype)
    inputs, order = _in_one_order(call, views)
    # Torch's narrower types wrap around. Its int64 would not, and is stored in 32 bits.
    wraps = dtype != torch.int64
    return _emit(call, IntegerArithmetic, inputs, order, grid, function=function, wraps=wraps)


def checked_index(call: Call) -> View:
    x, (count, from_end) = call.input.tensor, call.args[1:]
    checked = call.out.emit(CheckedIndex, [x], x.shape, INDEX, count=count, from_end=from_end)
    return call.input.on(checked)


def select(call: Call) -> View:
    condition, values = call.input, on_result_grid(call, call.args[1:])
    if (
        condition.tensor.size == 1
    ):  # one tensor for all the results of a branch, whatever their rank
        inputs, order = _in_one_order(call, values)
        inputs.insert(0, condition.tensor)
    else:
        inputs, order = _in_one_order(call, [condition, *values])
    return _emit(call, Select, inputs, order, grid_of(inputs[1]))


def branch_input(call: Call) -> View:
    call.view(call.args[1])  # the condition must come before the operators that it guards
    return call.input


def scatter(call: Call) -> View:
    """It keeps the layout of the tensor that is written to, which may be a large state."""
    x, axis, indices, rows = call.args
    old, new = on_result_grid(call, [x, rows])
    order, places = old.order(), call.out.convert(call.view(indices), INDEX)
    inputs = [
        call.out.arrange(old, order),
        call.out.arrange(places, (0,)),
        call.out.arrange(new, order),
    ]
    return _emit(call, Scatter, inputs, order, grid_of(old.tensor), axis=order.index(axis))


def top_k(call: Call) -> View:
    _, axis, count, largest = call.args
    order = call.input.order()
    sizes, place = permuted(call.input.shape, order), order.index(axis)
    outer, inner = (int(np.prod(part)) for part in (sizes[:place], sizes[place + 1 :]))
    x = call.out.arrange(call.input, order, (outer, sizes[place], inner))
    indices = call.out.emit(TopK, [x], (outer, count, inner), INDEX, largest=largest)
    return View.of(indices, call.shape, order)


def nms(call: Call) -> View:
    boxes, scores = (call.out.arrange(call.view(x), (0, 1, 2)) for x in call.args[:2])
    iou_threshold, score_threshold = call.args[3:]
    grid = grid_of(scores)
    steps = np.arange(grid.limits[0], grid.limits[1] + 1)
    too_low = np.count_nonzero(grid.dequantize(steps) <= np.float32(score_threshold))
    return _emit(
        call,
        NonMaxSuppression,
        [boxes, scores],
        (0, 1, 2),
        INDEX,
        iou_threshold=round(iou_threshold * WHOLE_OVERLAP),
        lowest_score=grid.limits[0] + int(too_low),
    )
