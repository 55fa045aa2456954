"""Arithmetic on two tensors, gains and offsets, and lookup tables."""

from dataclasses import replace

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array, Shape
from mcu_core.ir.grids import Grid
from mcu_core.lowering.call import Call, array_of
from mcu_core.lowering.emitter import Emitter, grid_of, reach_of, safe_rescale
from mcu_core.lowering.views import View, permuted
from mcu_core.lowering.weighted import weighted_fields
from mcu_core.quantizer.weights import quantize_weights, weight_scales


def _operands(call: Call, left: View, right: View) -> tuple[list[ir.Tensor], Shape, Shape]:
    """Both in one order of axes, that order, and the result's shape."""
    order = call.out.common_order([left, right])
    if left.shape != right.shape:
        return (
            [call.out.arrange(x, order) for x in (left, right)],
            order,
            permuted(call.shape, order),
        )
    # Keeping a producer's shape, such as a convolution's, lets the two be fused.
    shapes = [x.tensor.shape for x in (left, right) if x.holds(order) and x.tensor.data is None]
    shape = max(shapes, key=lambda sizes: len(sizes) == 4, default=permuted(call.shape, order))
    return [call.out.arrange(x, order, shape) for x in (left, right)], order, shape


def add_views(call: Call, left: View, right: View, sign: int = 1) -> View:
    inputs, order, shape = _operands(call, left, right)
    shift = 15 if any(x.dtype == "int16" for x in inputs) else 20
    unit = 2 * max(x.scale for x in inputs)
    bound = sum(reach_of(x) * x.scale / unit for x in inputs) * 2**shift
    result = call.out.emit(
        ir.Add,
        inputs,
        shape,
        call.grid,
        input_rescales=(
            ir.Rescale.of(inputs[0].scale / unit),
            ir.Rescale.of(sign * inputs[1].scale / unit),
        ),
        left_shift=shift,
        rescale=safe_rescale(unit / 2**shift / call.grid.scale, bound),
        clamp=call.clamp,
    )
    return View.of(result, call.shape, order)


def _mul(call: Call, left: View, right: View) -> View:
    (first, second), order, shape = _operands(call, left, right)
    factor = first.scale * second.scale / call.grid.scale
    rescale = safe_rescale(factor, reach_of(first) * reach_of(second))
    result = call.out.emit(
        ir.Mul, [first, second], shape, call.grid, rescale=rescale, clamp=call.clamp
    )
    return View.of(result, call.shape, order)


def add(call: Call) -> View:
    return add_views(call, call.input, call.view(call.args[1]), -1 if call.name == "sub" else 1)


def mul(call: Call) -> View:
    return _mul(call, call.input, call.view(call.args[1]))


def extremum(call: Call) -> View:
    views = [call.out.convert(call.view(x), call.grid) for x in call.args]
    order = call.out.common_order(views)
    kind = ir.Minimum if call.name == "minimum" else ir.Maximum
    inputs = [call.out.arrange(view, order) for view in views]
    return View.of(call.out.emit(kind, inputs, permuted(call.shape, order)), call.shape, order)


def affine(call: Call) -> View:
    """A gain and an offset along one axis. In int8 that is a 1x1 depthwise convolution."""
    offset, x, gain = array_of(call.args[0]), call.view(call.args[1]), array_of(call.args[2])
    if "int16" in (x.tensor.dtype, call.grid.dtype):
        return _wide_affine(call, x, gain, offset)
    rows = call.out.rows(x, int(np.argmax(gain.shape)))
    gains, offsets = gain.ravel()[rows.places], offset.ravel()[rows.places]
    scales = weight_scales(gains, offsets, x.tensor.scale, 255)
    steps = quantize_weights(gains, offsets, x.tensor.scale, scales)
    shape = rows.tensor.shape
    image = call.out.reshape(
        rows.tensor, shape if len(shape) == 4 else (1, 1, x.tensor.size // len(gains), len(gains))
    )
    fields = weighted_fields(call, image, steps.weights, steps.bias, scales.astype(np.float64))
    weights, window = steps.weights.reshape(1, 1, -1), ir.Window((1, 1))
    return rows.same_layout(
        call.out.emit(
            ir.DepthwiseConv2d,
            [image],
            image.shape,
            call.grid,
            weights=weights,
            window=window,
            **fields,
        )
    )


def _wide_affine(call: Call, x: View, gain: Array, offset: Array) -> View:
    def constant(values: Array) -> View:
        grid = Grid.wide(float(np.abs(values).max()))
        return View.of(call.out.constant(grid.quantize(values), grid), values.shape)

    if np.all(gain == 1):
        return add_views(call, x, constant(offset))
    if not offset.any():
        return _mul(call, x, constant(gain))
    # Any product beyond this saturates the result.
    grid = Grid.wide(call.grid.range.magnitude + float(np.abs(offset).max()))
    product = _mul(replace(call, grid=grid, clamp=grid.limits), x, constant(gain))
    return add_views(call, product, constant(offset))


def prelu(call: Call) -> View:
    rows = call.out.rows(call.input, 1)
    x, slopes = rows.tensor, array_of(call.args[1]).astype(np.float64)[rows.places]
    factor = x.scale / call.grid.scale
    rescale, negative = (safe_rescale(factor * gain, reach_of(x)) for gain in (1, slopes))
    return rows.same_layout(
        call.out.emit(
            ir.Prelu, [x], x.shape, call.grid, rescale=rescale, negative=negative, clamp=call.clamp
        )
    )


def lookup(out: Emitter, x: View, table: Array, grid: Grid) -> View:
    """Applies a table of steps on `grid`, with an entry for each of `table_points`."""
    tensor = x.tensor
    if tensor.dtype == grid.dtype == "int8" and np.array_equal(table, np.arange(-128, 128)):
        return (
            x
            if grid == grid_of(tensor)
            else x.on(out.emit(ir.Reshape, [tensor], tensor.shape, grid))
        )
    return x.on(out.emit(ir.Lookup, [tensor], tensor.shape, grid, table=table.astype(grid.dtype)))
