"""Sums of products on int16, for which `cortex_m` has no operators, as floats.

Each function takes the centred inputs and returns the sums, before their rescale.
"""

from collections.abc import Callable

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array, Shape
from mcu_core.codegen.pte.builder import Builder, Value
from mcu_core.ir.ops import wide

_TO_NCHW, _TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


def _permuted(builder: Builder, x: Value, order: Shape) -> Value:
    out = builder.temporary([x.shape[axis] for axis in order])
    return builder.call("aten::permute_copy.out", x, order, out=out)


def _padded(builder: Builder, image: Value, padding: tuple[int, int, int, int]) -> Value:
    if not any(padding):
        return image
    (batch, height, width, channels), (top, bottom, left, right) = image.shape, padding
    out = builder.temporary((batch, top + height + bottom, left + width + right, channels))
    return builder.call(
        "aten::constant_pad_nd.out", image, (0, 0, left, right, top, bottom), 0, out=out
    )


def _convolved(
    builder: Builder,
    image: Value,
    filters: Array,
    window: ir.Window,
    groups: int,
    shape: Shape,
    transposed: bool = False,
) -> Value:
    """NHWC to NHWC without padding. `filters` are in PyTorch's layout."""
    planes = builder.temporary([shape[axis] for axis in _TO_NCHW])
    operands = (_permuted(builder, image, _TO_NCHW), builder.constant(filters, "float32"), None)
    geometry = (window.stride, (0, 0), window.dilation, transposed, (0, 0), groups)
    builder.call("aten::convolution.out", *operands, *geometry, out=planes)
    return _permuted(builder, planes, _TO_NHWC)


def _conv(builder: Builder, op: wide.WideConv2d, image: Value) -> Value:
    image, filters = _padded(builder, image, op.window.padding), op.weights.transpose(_TO_NCHW)
    return _convolved(builder, image, filters, op.window, op.groups, op.output.shape)


def _depthwise(builder: Builder, op: wide.WideDepthwiseConv2d, image: Value) -> Value:
    image = _padded(builder, image, op.window.padding)
    filters = op.weights.transpose(2, 0, 1)[:, None]
    return _convolved(builder, image, filters, op.window, image.shape[3], op.output.shape)


def _transposed(builder: Builder, op: wide.WideTransposeConv2d, image: Value) -> Value:
    """Computes every pixel that the input reaches, then pads and crops to the output."""
    window, (batch, height, width, channels) = op.window, op.output.shape
    by_group = op.weights.reshape(op.groups, -1, *op.weights.shape[1:])
    filters = by_group.transpose(0, 4, 1, 2, 3).reshape(image.shape[3], -1, *window.size)
    rows, columns = ((image.shape[1 + i] - 1) * window.stride[i] + window.extent[i] for i in (0, 1))
    whole = (batch, rows, columns, channels)
    sums = _convolved(builder, image, filters, window, op.groups, whole, transposed=True)
    top, _, left, _ = window.padding
    below, beside = max(top + height - rows, 0), max(left + width - columns, 0)
    sums = _padded(builder, sums, (0, below, 0, beside))
    for axis, kept in ((1, top + np.arange(height)), (2, left + np.arange(width))):
        sums = builder.take(sums, axis, builder.constant(kept, "int32"))
    return sums


def _linear(builder: Builder, op: wide.WideLinear, x: Value) -> Value:
    outputs, depth = op.weights.shape
    rows = x.reshape((x.size // depth, depth))
    sums = builder.temporary((rows.shape[0], outputs))
    return builder.call("aten::mm.out", rows, builder.constant(op.weights.T, "float32"), out=sums)


def _matmul(builder: Builder, op: wide.WideMatmul, left: Value, right: Value) -> Value:
    batch = op.output.shape[0]
    repeated = builder.constant(np.zeros(batch), "int32")
    left, right = (builder.take(x, 0, repeated) if x.shape[0] < batch else x for x in (left, right))
    columns = _permuted(builder, right, (0, 2, 1))
    return builder.call("aten::bmm.out", left, columns, out=builder.temporary(op.output.shape))


SUMS: dict[type[ir.Op], Callable[..., Value]] = {
    wide.WideConv2d: _conv,
    wide.WideDepthwiseConv2d: _depthwise,
    wide.WideTransposeConv2d: _transposed,
    wide.WideLinear: _linear,
    wide.WideMatmul: _matmul,
}
