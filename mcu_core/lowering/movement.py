"""Operators that move values. Each works in the order that its input's bytes already have."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch.fx import Node

from mcu_core import ir
from mcu_core.fx.builder import dtype_of, is_float
from mcu_core.ir.grids import Grid
from mcu_core.ir.ops.integers import IntegerArithmetic
from mcu_core.lowering.call import Call, array_of
from mcu_core.lowering.chains import INDEX, integer_grid
from mcu_core.lowering.emitter import grid_of
from mcu_core.lowering.views import View, permuted


def reshape(call: Call) -> View:
    return call.input.reshaped(call.shape)


def permute(call: Call) -> View:
    return call.out.transposed(call.input, call.args[1])


def _sliced(call: Call, starts: list[int], steps: list[int]) -> View:
    order = call.input.order()
    if len(order) > 4:  # axes of size 1 would only make the loops deeper
        axes = [axis for axis in order if max(call.shape[axis], call.input.shape[axis]) > 1]
    else:
        axes = list(order)
    x = call.out.arrange(call.input, order, permuted(call.input.shape, axes))
    fields = {"starts": permuted(starts, axes), "steps": permuted(steps, axes)}
    result = call.out.emit(ir.Slice, [x], permuted(call.shape, axes), None, **fields)
    return View.of(result, call.shape, order)


def _along(call: Call, axis: int, start: int, step: int) -> View:
    starts, steps = [0] * len(call.shape), [1] * len(call.shape)
    starts[axis], steps[axis] = start, step
    return _sliced(call, starts, steps)


def slice_(call: Call) -> View:
    _, axis, start, _, step = call.args
    return _along(call, axis, start, step)


def expand(call: Call) -> View:
    steps = [int(old == new) for old, new in zip(call.input.shape, call.shape, strict=True)]
    return _sliced(call, [0] * len(steps), steps)


def index_select(call: Call) -> View:
    _, axis, indices = call.args
    if indices.op == "get_attr" and np.all(np.diff(array_of(indices)) == -1):
        return _along(call, axis, int(array_of(indices)[0]), -1)
    order, places = call.input.order(), call.out.convert(call.view(indices), INDEX)
    inputs = [call.out.arrange(call.input, order), call.out.arrange(places, (0,))]
    shape = permuted(call.shape, order)
    return View.of(
        call.out.emit(ir.Gather, inputs, shape, axis=order.index(axis)), call.shape, order
    )


def pad(call: Call) -> View:
    _, widths, value = call.args
    view = call.out.convert(call.input, call.grid) if is_float(call.node) else call.input
    rank, order = len(call.shape), view.order()
    before, after = (([*widths[side::2]] + [0] * rank)[:rank][::-1] for side in (0, 1))
    result = call.out.emit(
        ir.Pad,
        [call.out.arrange(view, order)],
        permuted(call.shape, order),
        before=permuted(before, order),
        after=permuted(after, order),
        value=int(grid_of(view.tensor).quantize(np.array(value))),
    )
    return View.of(result, call.shape, order)


def on_result_grid(call: Call, parts: Sequence[Node]) -> list[View]:
    """For an operator whose result holds values of these."""
    views, grid = [call.view(part) for part in parts], call.grid
    if dtype_of(call.node) == torch.int16:
        grid = Grid(1.0, 0, "int16")
    elif not is_float(call.node):
        grid = integer_grid(dtype_of(call.node))
    return [call.out.convert(view, grid) for view in views]


def cat(call: Call) -> View:
    parts, axis = call.args
    views = on_result_grid(call, parts)
    order = call.out.common_order(views)
    inputs = [call.out.arrange(view, order) for view in views]
    shape = permuted(call.shape, order)
    return View.of(
        call.out.emit(ir.Concat, inputs, shape, axis=order.index(axis)), call.shape, order
    )


def cast(call: Call) -> View:
    """Integers that are used as numbers. The conversion to the result's grid follows."""
    x, scale = call.input.tensor, call.grid.scale
    if x.dtype == "int32" and scale <= 1:
        # That conversion shifts left, where a counter far beyond the grid would wrap around.
        for function, limit in (("minimum", x.reach), ("maximum", -x.reach)):
            bound = call.out.constant(np.full((1,) * len(x.shape), limit), INDEX)
            x = call.out.emit(IntegerArithmetic, [x, bound], x.shape, function=function)
    return call.input.on(x)


def to_fixed_point(call: Call) -> View:
    """The input is stored in that form, so only its scale goes."""
    x = call.input.tensor
    return call.input.on(call.out.emit(ir.Reshape, [x], x.shape, INDEX))


def from_fixed_point(call: Call) -> View:
    step = 2.0 ** -call.args[1]
    view = cast(replace(call, grid=replace(call.grid, scale=call.grid.scale / step)))
    x = view.tensor
    return view.on(call.out.emit(ir.Reshape, [x], x.shape, Grid(step, 0, "int32")))
