"""Convolutions and matrix products, on int8 and int16."""

from collections.abc import Sequence

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.ir.ops import wide
from mcu_ethos_u.tosa.builder import Builder, Value, refuse_unless
from mcu_ethos_u.tosa.elementwise import widened

_ACCUMULATOR_BITS = 40  # of U55 and U65, for int16


def fit_window(b: Builder, x: Value, window: ir.Window) -> tuple[Value, list[int], list[int]]:
    """The image, padding and stride with which the last window ends at the edge, as TOSA needs."""
    shape, padding, stride = list(x.shape), list(window.padding), list(window.stride)
    for axis, count in enumerate(window.output_size(x.shape[1], x.shape[2])):
        stride[axis] = stride[axis] if count > 1 else 1
        reach = (count - 1) * stride[axis] + window.extent[axis] - padding[2 * axis]
        refuse_unless(reach > 0, "its windows cover only padding")
        shape[1 + axis] = min(shape[1 + axis], reach)
        padding[2 * axis + 1] = reach - shape[1 + axis]
    x = b.slice(x, [0] * 4, shape)
    return b.whole(x) if any(padding) and shape[0] > 1 else x, padding, stride


def convolve(
    b: Builder,
    x: Value,
    zero_point: int,
    weights: Array,
    window: ir.Window,
    bias: Array | None = None,
) -> Value:
    """The sums. Weights are [O, H, W, I], or [H, W, O] for a depthwise convolution."""
    operator, channels = "CONV2D", len(weights)
    if weights.ndim == 3:
        operator, channels = "DEPTHWISE_CONV2D", weights.shape[-1]
        weights = weights.reshape(*window.size, x.shape[3], -1)
    shape = (x.shape[0], *window.output_size(x.shape[1], x.shape[2]), channels)
    x, padding, stride = fit_window(b, x, window)
    sums = "int48" if x.dtype == "int16" else "int32"
    inputs = [
        x,
        b.constant(weights, "int8"),
        b.constant(np.zeros(channels) if bias is None else bias, sums),
        b.constant(zero_point, x.dtype),
        b.constant(0, "int8"),
    ]
    dilation = [
        gap if size > 1 else 1 for gap, size in zip(window.dilation, window.size, strict=True)
    ]
    attributes = (padding, stride, dilation, False, ("DType", sums.upper()))
    return b.op(operator, inputs, *attributes, shape=shape, dtype=sums)


def _finish(b: Builder, sums: Value, op: ir.Rescaling) -> Value:
    if not isinstance(op, wide.WideRescaling):
        return b.finish(sums, op)
    scaled = b.rescale(
        sums,
        wide.reduced_multiplier(op.rescale),
        15 - op.rescale.shift,
        op.output.dtype,
        (0, op.output.zero_point),
        multiplier_type="int16",
    )
    return b.clamp(scaled, op.clamp)


def _weighted(
    b: Builder, op: ir.Weighted | wide.WideWeighted, x: Value, weights: Array, window: ir.Window
) -> Value:
    zero_point = op.input.zero_point
    if isinstance(op, wide.WideWeighted):
        largest = op.largest_sums().max()
        refuse_unless(largest < 2 ** (_ACCUMULATOR_BITS - 1), "its sums can overflow the NPU's")
        if largest >= 2**31:
            x, zero_point = widened(b, x, zero_point), 0
    return _finish(b, convolve(b, x, zero_point, weights, window, op.bias), op)


def convolution(b: Builder, op: ir.Conv2d | ir.DepthwiseConv2d, x: Value) -> Value:
    refuse_unless(getattr(op, "groups", 1) == 1, "the NPU has no grouped convolution")
    return _weighted(b, op, b.reshape(x, op.input.shape), op.weights, op.window)


def linear(b: Builder, op: ir.Linear, x: Value) -> Value:
    rows = b.rows(x, op.input.shape[-1])
    return _weighted(b, op, rows, op.weights[:, None, None], ir.Window((1, 1)))


def matmul(b: Builder, op: ir.Matmul | wide.WideMatmul, *values: Value) -> Value:
    operands: Sequence[Value] = values
    zero_points = [tensor.zero_point for tensor in op.inputs]
    if isinstance(op, wide.WideMatmul):
        refuse_unless(b.is_u85, "Ethos-U55 and U65 multiply only int8 matrices")
        operands = [widened(b, x, zero) for x, zero in zip(values, zero_points, strict=True)]
        zero_points = [0, 0]
    batch, columns, depth = op.inputs[1].shape
    right = b.transpose(b.reshape(operands[1], (batch, columns, depth)), (0, 2, 1))
    left = b.whole(operands[0])
    if op.input.shape[0] < batch:
        left = b.concat([b.reshape(left, op.input.shape)] * batch, 0)
    rows = left.size // (batch * depth)
    inputs = [b.reshape(left, (batch, rows, depth)), right]
    inputs += [b.constant(zero, left.dtype) for zero in zero_points]
    sums = "int48" if left.dtype == "int16" else "int32"
    return _finish(b, b.op("MATMUL", inputs, shape=(batch, rows, columns), dtype=sums), op)
