"""Random wide operators for the kernel tests: their int8 twins, with other types."""

import dataclasses
import math
from typing import Any, TypeVar

import numpy as np

from mcu_core import ir
from mcu_core.ir.ops import wide
from mcu_core.ir.ops.wide_softmax import WideSoftmax
from mcu_core.ir.random import spatial, weighted
from mcu_core.ir.random.draw import Draw

W = TypeVar("W", bound=wide.WideWeighted)


def _fields(twin: ir.Op) -> dict[str, Any]:
    return {field.name: getattr(twin, field.name) for field in dataclasses.fields(twin)}


def _rescale(draw: Draw, spread: float, largest: Any, count: int, output: ir.Tensor) -> ir.Rescale:
    """A drawn rescale, made smaller where it would pass the operators' limits."""
    rescale = draw.rescale(spread, count, output.dtype)
    highest = min(wide.MAX_SHIFT, 29 - int(np.max(largest) + 1).bit_length())
    return ir.Rescale(rescale.multiplier, np.minimum(rescale.shift, highest))


def widened(
    draw: Draw, twin: ir.Weighted, kind: type[W], types: tuple[str, str] | None = None
) -> W:
    """A wide operator with the twin's shapes and weights. `types` are the input's and output's."""
    mixed = (("int16", "int8"), ("int8", "int16"), ("int8", "int8"))
    input_type, output_type = types or draw.pick((("int16", "int16"),) * 5 + mixed)
    x, y = draw.tensor(twin.input.shape, input_type), draw.tensor(twin.output.shape, output_type)
    weights = twin.weights
    if twin.weight_bits == 8 and draw.one_in(2):
        weights = np.where(weights == -127, -128, weights).astype(np.int8)
    op = dataclasses.replace(kind(**_fields(twin)), inputs=(x,), outputs=(y,), weights=weights)
    filters = op.filters.astype(np.int64)
    spread = x.reach / 2 * math.sqrt((filters**2).sum(axis=1).mean() + 1)
    if draw.one_in(10):
        spread = max(spread, 2.0 ** draw.between(28, 40))  # a bias that needs more than 32 bits
    bias = x.zero_point * filters.sum(axis=1) + draw.arrays.uniform(-spread, spread, len(filters))
    op = dataclasses.replace(op, bias=bias.astype(np.int64), clamp=draw.clamp(y))
    rescale = _rescale(draw, spread, op.largest_sums(), twin.rescale.multiplier.size, y)
    return dataclasses.replace(op, rescale=rescale)


def conv2d(draw: Draw) -> wide.WideConv2d:
    return widened(draw, weighted.conv2d(draw), wide.WideConv2d)


def depthwise_conv2d(draw: Draw) -> wide.WideDepthwiseConv2d:
    return widened(draw, weighted.depthwise_conv2d(draw), wide.WideDepthwiseConv2d)


def transpose_conv2d(draw: Draw) -> wide.WideTransposeConv2d:
    return widened(draw, weighted.transpose_conv2d(draw), wide.WideTransposeConv2d)


def linear(draw: Draw) -> wide.WideLinear:
    # Rows of over 512 values have sums that need more than 32 bits.
    long_rows = draw.one_in(5)
    shape = (draw.batch(), draw.between(513, 1500))
    twin = weighted.linear_of(draw, shape, draw.channels(9)) if long_rows else weighted.linear(draw)
    return widened(draw, twin, wide.WideLinear)


def matmul(draw: Draw) -> wide.WideMatmul:
    twin = weighted.matmul(draw)
    left, right, y = (
        draw.tensor(tensor.shape, draw.pick(("int16", "int16", "int16", "int8")))
        for tensor in (*twin.inputs, twin.output)
    )
    depth, product = left.shape[2], left.reach * right.reach
    rescale = _rescale(draw, product * math.sqrt(depth) / 3, product * depth, 1, y)
    return wide.WideMatmul(
        name="op", inputs=(left, right), outputs=(y,), rescale=rescale, clamp=draw.clamp(y)
    )


def _pool(draw: Draw, twin: ir.Pool) -> dict[str, Any]:
    x, y = (draw.tensor(tensor.shape, "int16") for tensor in (twin.input, twin.output))
    return _fields(twin) | {"inputs": (x,), "outputs": (y,), "clamp": draw.clamp(y)}


def max_pool(draw: Draw) -> wide.WideMaxPool:
    return wide.WideMaxPool(**_pool(draw, spatial.max_pool(draw)))


def avg_pool(draw: Draw) -> wide.WideAvgPool:
    return wide.WideAvgPool(**_pool(draw, spatial.avg_pool(draw)))


def softmax(draw: Draw) -> WideSoftmax:
    shape = (draw.batch(), draw.between(1, 4), draw.pick((draw.channels(), 10, 300)))
    x, y = draw.tensor(shape, "int16"), draw.tensor(shape, "int16")
    parameters: dict[str, Any] = WideSoftmax.parameters(2.0 ** draw.arrays.uniform(-17, 1))
    return WideSoftmax(name="op", inputs=(x,), outputs=(y,), **parameters)
