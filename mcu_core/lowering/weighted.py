"""Convolutions, linear layers and matrix products."""

from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.fx.builder import arguments_of
from mcu_core.fx.structure import is_fused_padding
from mcu_core.ir.ops import wide
from mcu_core.lowering.call import NHWC, Call, array_of, steps_and_scales
from mcu_core.lowering.emitter import reach_of, safe_rescale, safe_wide_rescale
from mcu_core.lowering.views import View, permuted
from mcu_core.quantizer.weights import ACCUMULATOR_LIMIT, WEIGHT_LIMITS, transposed_rows

_WIDE: dict[type[ir.Op], type[ir.Op]] = {
    ir.Conv2d: wide.WideConv2d,
    ir.DepthwiseConv2d: wide.WideDepthwiseConv2d,
    ir.TransposeConv2d: wide.WideTransposeConv2d,
    ir.Linear: wide.WideLinear,
}


def weighted_fields(call: Call, x: ir.Tensor, rows: Array, bias: Array, scales: Array) -> Any:
    """The bias, rescale and clamp for weights [outputs, ...]."""
    sums = np.abs(rows.reshape(len(rows), -1).astype(np.int16)).sum(1, np.int64)
    bound = sums * reach_of(x) + np.abs(bias.astype(np.int64))
    factors = x.scale * scales / call.grid.scale
    if call.name == "linear" and np.all(scales == scales[0]):
        factors, bound = factors[0], bound.max()
    dtype, rescale = ("int64", safe_wide_rescale) if _is_wide(call, x) else ("int32", safe_rescale)
    return {"bias": bias.astype(dtype), "rescale": rescale(factors, bound), "clamp": call.clamp}


def _is_wide(call: Call, *inputs: ir.Tensor) -> bool:
    return "int16" in (call.grid.dtype, *(x.dtype for x in inputs))


def _kind(call: Call, x: ir.Tensor, twin: type[ir.Op]) -> type[ir.Op]:
    return _WIDE[twin] if _is_wide(call, x) else twin


def _layer_fields(call: Call, x: ir.Tensor, rows: Array, scales: Array) -> Any:
    """The same for a layer, whose bias is in float if its input is int16."""
    _, weight, bias = call.args[:3]
    if bias.op == "get_attr":
        steps = np.rint(array_of(bias) / (scales * x.scale)).astype(np.int64)
    else:
        steps = steps_and_scales(bias)[0]
    bits = 4 if arguments_of(weight)[4:6] == list(WEIGHT_LIMITS[4]) else 8
    return weighted_fields(call, x, rows, steps, scales) | {"weight_bits": bits}


def _finish_image(
    call: Call, kind: type[ir.Op], x: ir.Tensor, weights: Array, **fields: Any
) -> View:
    shape, weights = permuted(call.shape, NHWC), np.ascontiguousarray(weights)
    result = call.out.emit(_kind(call, x, kind), [x], shape, call.grid, weights=weights, **fields)
    return View.of(result, call.shape, NHWC)


def conv2d(call: Call) -> View:
    source, weight, _, stride, (top, left), dilation, groups = call.args
    bottom, right = top, left
    if is_fused_padding(source):
        source, (left, right, top, bottom) = source.args
    x = call.out.arrange(call.view(source), NHWC)
    rows, scales = steps_and_scales(weight)
    size = (rows.shape[2], rows.shape[3])
    window = ir.Window(size, tuple(stride), (top, bottom, left, right), tuple(dilation))
    fields = _layer_fields(call, x, rows, scales) | {"window": window}
    if groups > 1 and rows.shape[1] == 1:
        return _finish_image(call, ir.DepthwiseConv2d, x, rows[:, 0].transpose(1, 2, 0), **fields)
    return _finish_image(call, ir.Conv2d, x, rows.transpose(NHWC), groups=groups, **fields)


def conv_transpose2d(call: Call) -> View:
    _, weight, _, stride, (top, left), _, groups, dilation = call.args
    x = call.out.arrange(call.input, NHWC)
    steps, scales = steps_and_scales(weight)
    rows = transposed_rows(steps, groups)
    size = (rows.shape[2], rows.shape[3])
    window = ir.Window(size, tuple(stride), (top, top, left, left), tuple(dilation))
    fields = _layer_fields(call, x, rows, np.resize(scales, len(rows)))
    return _finish_image(
        call, ir.TransposeConv2d, x, rows.transpose(NHWC), window=window, groups=groups, **fields
    )


def linear(call: Call) -> View:
    """After a flatten, the weights follow the order of the bytes."""
    rows = call.out.rows(call.input, -1)
    steps, scales = steps_and_scales(call.args[1])
    fields = _layer_fields(call, rows.tensor, steps, scales)
    shape = (*rows.tensor.shape[:-1], len(steps))
    weights = np.ascontiguousarray(steps[:, rows.places])
    kind = _kind(call, rows.tensor, ir.Linear)
    return rows.new_axis(
        call.out.emit(kind, [rows.tensor], shape, call.grid, weights=weights, **fields)
    )


def matmul(call: Call) -> View:
    left = call.out.arrange(call.input, (0, 1, 2))
    right = call.out.arrange(call.view(call.args[1]), (0, 2, 1))
    bound = left.shape[-1] * reach_of(left) * reach_of(right)
    factor = left.scale * right.scale / call.grid.scale
    kind: type[ir.Op] = ir.Matmul
    rescale = safe_rescale(factor, bound)
    if _is_wide(call, left, right) or bound > ACCUMULATOR_LIMIT:
        kind, rescale = wide.WideMatmul, safe_wide_rescale(factor, bound)
    result = call.out.emit(
        kind, [left, right], call.shape, call.grid, rescale=rescale, clamp=call.clamp
    )
    return View.of(result, call.shape)
