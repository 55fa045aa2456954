"""Convolutions, linear layers and matrix products."""

from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.fx.structure import is_fused_padding
from mcu_core.lowering.call import NHWC, Call, steps_and_scales
from mcu_core.lowering.emitter import reach_of, safe_rescale
from mcu_core.lowering.views import View, permuted
from mcu_core.quantizer.weights import transposed_rows


def weighted_fields(call: Call, x: ir.Tensor, rows: Array, bias: Array, scales: Array) -> Any:
    """The bias, rescale and clamp for weights [outputs, ...]."""
    sums = np.abs(rows.reshape(len(rows), -1).astype(np.int64)).sum(1)
    bound = sums * reach_of(x) + np.abs(bias.astype(np.int64))
    factors = x.scale * scales / call.grid.scale
    if call.name == "linear" and np.all(scales == scales[0]):
        factors, bound = factors[0], bound.max()
    return {"bias": bias.copy(), "rescale": safe_rescale(factors, bound), "clamp": call.clamp}


def _finish_image(
    call: Call, kind: type[ir.Op], x: ir.Tensor, weights: Array, **fields: Any
) -> View:
    shape, weights = permuted(call.shape, NHWC), np.ascontiguousarray(weights)
    result = call.out.emit(kind, [x], shape, call.grid, weights=weights, **fields)
    return View.of(result, call.shape, NHWC)


def conv2d(call: Call) -> View:
    source, weight, bias, stride, (top, left), dilation, groups = call.args
    bottom, right = top, left
    if is_fused_padding(source):
        source, (left, right, top, bottom) = source.args
    x = call.out.arrange(call.view(source), NHWC)
    rows, scales = steps_and_scales(weight)
    size = (rows.shape[2], rows.shape[3])
    window = ir.Window(size, tuple(stride), (top, bottom, left, right), tuple(dilation))
    fields = weighted_fields(call, x, rows, steps_and_scales(bias)[0], scales) | {"window": window}
    if groups > 1 and rows.shape[1] == 1:
        return _finish_image(call, ir.DepthwiseConv2d, x, rows[:, 0].transpose(1, 2, 0), **fields)
    return _finish_image(call, ir.Conv2d, x, rows.transpose(NHWC), groups=groups, **fields)


def conv_transpose2d(call: Call) -> View:
    _, weight, bias, stride, (top, left), _, groups, dilation = call.args
    x = call.out.arrange(call.input, NHWC)
    steps, scales = steps_and_scales(weight)
    rows = transposed_rows(steps, groups)
    size = (rows.shape[2], rows.shape[3])
    window = ir.Window(size, tuple(stride), (top, top, left, left), tuple(dilation))
    fields = weighted_fields(call, x, rows, steps_and_scales(bias)[0], np.resize(scales, len(rows)))
    return _finish_image(
        call, ir.TransposeConv2d, x, rows.transpose(NHWC), window=window, groups=groups, **fields
    )


def linear(call: Call) -> View:
    """After a flatten, the weights follow the order of the bytes."""
    rows = call.out.rows(call.input, -1)
    steps, scales = steps_and_scales(call.args[1])
    fields = weighted_fields(call, rows.tensor, steps, steps_and_scales(call.args[2])[0], scales)
    shape = (*rows.tensor.shape[:-1], len(steps))
    weights = np.ascontiguousarray(steps[:, rows.places])
    return rows.new_axis(
        call.out.emit(ir.Linear, [rows.tensor], shape, call.grid, weights=weights, **fields)
    )


def matmul(call: Call) -> View:
    left = call.out.arrange(call.input, (0, 1, 2))
    right = call.out.arrange(call.view(call.args[1]), (0, 2, 1))
    bound = left.shape[-1] * reach_of(left) * reach_of(right)
    rescale = safe_rescale(left.scale * right.scale / call.grid.scale, bound)
    result = call.out.emit(
        ir.Matmul, [left, right], call.shape, call.grid, rescale=rescale, clamp=call.clamp
    )
    return View.of(result, call.shape)
