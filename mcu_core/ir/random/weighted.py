"""Random operators that multiply and accumulate."""

import dataclasses
import math
from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.ir.random.draw import Draw
from mcu_core.ir.random.elementwise import add_of


def _fields(draw: Draw, x: ir.Tensor, y: ir.Tensor, weights: Array, by_output: Array) -> Any:
    """`by_output` has the weights of each output channel in a row."""
    rows = by_output.reshape(len(by_output), -1).astype(np.int64)
    spread = 74 * math.sqrt((rows**2).sum(axis=1).mean() + 1)
    if draw.one_in(10):
        spread = max(spread, 2.0 ** draw.between(16, 27))  # a bias that outweighs the products
    # Cancelling the mean product keeps outputs in range for any input zero point.
    bias = x.zero_point * rows.sum(axis=1) + draw.arrays.uniform(-spread, spread, len(rows))
    rescale, clamp = draw.rescale(spread, 1 if draw.one_in(3) else len(rows)), draw.clamp(y)
    if not draw.one_in(3):
        offset = (sum(clamp) / 2 - y.zero_point) / np.maximum(rescale.factor, 2.0**-40)
        bias += np.clip(offset, -(2**28), 2**28)
    return {
        "name": "op",
        "inputs": (x,),
        "outputs": (y,),
        "weights": weights,
        "bias": (bias * (not draw.one_in(12))).astype(np.int32),
        "rescale": rescale,
        "clamp": clamp,
    }


def conv2d_of(
    draw: Draw, shape: tuple[int, ...], channels: int, window: ir.Window, groups: int = 1
) -> ir.Conv2d:
    """A convolution of this NHWC input shape, with drawn values."""
    y = draw.tensor((shape[0], *window.output_size(*shape[1:3]), channels))
    weights = draw.weights((channels, *window.size, shape[3] // groups))
    fields = _fields(draw, draw.tensor(shape), y, weights, weights)
    return ir.Conv2d(window=window, groups=groups, **fields)


def depthwise_conv2d_of(
    draw: Draw, shape: tuple[int, ...], window: ir.Window, multiplier: int = 1
) -> ir.DepthwiseConv2d:
    y = draw.tensor((shape[0], *window.output_size(*shape[1:3]), shape[3] * multiplier))
    weights = draw.weights((*window.size, y.shape[3]))
    fields = _fields(draw, draw.tensor(shape), y, weights, weights.transpose(2, 0, 1))
    return ir.DepthwiseConv2d(window=window, **fields)


def linear_of(draw: Draw, shape: tuple[int, ...], features: int) -> ir.Linear:
    weights = draw.weights((features, shape[-1]))
    x, y = draw.tensor(shape), draw.tensor((*shape[:-1], features))
    return ir.Linear(**_fields(draw, x, y, weights, weights))


def conv2d(draw: Draw) -> ir.Conv2d:
    window, height, width = draw.window()
    groups = draw.pick((1,) * 8 + (2, 3))
    most = (67 if math.prod(window.size) <= 3 else 33) // groups
    inputs = draw.between(1, 3) if draw.one_in(5) else draw.channels(most)
    shape = (draw.batch(), height, width, groups * inputs)
    return conv2d_of(draw, shape, groups * draw.channels(most), window, groups)


def conv_add(draw: Draw) -> ir.ConvAdd:
    conv = conv2d(draw)
    residual = draw.tensor(conv.output.shape)
    add = add_of(draw, conv.output, residual, "int8")
    return ir.ConvAdd(
        name="op", inputs=(conv.input, residual), outputs=add.outputs, conv=conv, add=add
    )


def depthwise_conv2d(draw: Draw) -> ir.DepthwiseConv2d:
    window, height, width = draw.window()
    multiplier = draw.pick((1,) * 8 + (2, 3, 4))
    shape = (draw.batch(), height, width, draw.channels(67 // multiplier))
    return depthwise_conv2d_of(draw, shape, window, multiplier)


def transpose_conv2d(draw: Draw) -> ir.TransposeConv2d:
    size = draw.pick(((2, 2), (3, 3), (4, 4), (1, 1), (1, 4), (5, 3)))
    stride = draw.pick(((1, 1), (2, 2), (2, 2), (1, 2), (3, 3)))
    window = ir.Window(size, stride, dilation=draw.pick(((1, 1),) * 5 + ((2, 2),)))
    groups = draw.pick((1, 1, 1, 1, 2))
    image = draw.between(1, 5), draw.between(1, 6)
    pads = [draw.between(0, (extent - 1) // 2) for extent in window.extent]
    sizes = [
        (count - 1) * step + extent - 2 * pad + draw.pick((0, 0, step - 1))
        for count, step, extent, pad in zip(image, stride, window.extent, pads, strict=True)
    ]
    window = dataclasses.replace(window, padding=(pads[0], pads[0], pads[1], pads[1]))
    x = draw.tensor((draw.batch(), *image, groups * draw.channels(17)))
    y = draw.tensor((x.shape[0], *sizes, groups * draw.channels(17)))
    weights = draw.weights((y.shape[3], *size, x.shape[3] // groups))
    fields = _fields(draw, x, y, weights, weights[:, :: stride[0], :: stride[1]])
    return ir.TransposeConv2d(window=window, groups=groups, **fields)


def linear(draw: Draw) -> ir.Linear:
    rows = draw.pick(((1,), (1,), (1,), (2,), (3,), (5,), (2, 4), (1, 9)))
    inputs = draw.pick((draw.channels(), draw.channels(), 128, draw.between(68, 700)))
    return linear_of(draw, (*rows, inputs), draw.pick((draw.channels(), 10, draw.between(1, 130))))


def matmul(draw: Draw) -> ir.Matmul:
    batch, depth = draw.batch(), draw.channels()
    left, right = (
        draw.tensor((1 if draw.one_in(4) else batch, draw.channels(17), depth)) for _ in range(2)
    )
    y = draw.tensor((max(left.shape[0], right.shape[0]), left.shape[1], right.shape[1]))
    offset = abs(left.zero_point * right.zero_point) * depth
    rescale = draw.rescale(offset + 8000 * math.sqrt(depth))
    return ir.Matmul(
        name="op", inputs=(left, right), outputs=(y,), rescale=rescale, clamp=draw.clamp(y)
    )


def _projection(draw: Draw, rows: int, columns: int, value_spread: float) -> ir.Projection:
    weights = draw.weights((rows, columns))
    spread = value_spread * math.sqrt((weights.astype(np.int64) ** 2).sum(axis=1).mean() + 1)
    bias = draw.arrays.uniform(-spread, spread, rows).astype(np.int32)
    factors = 4096 / spread * draw.arrays.uniform(0.5, 4, 1 if draw.one_in(2) else rows)
    return ir.Projection(weights, bias, ir.Rescale.of(factors))


def _recurrent(draw: Draw, gates: int, states: int) -> Any:
    steps, batch, size = draw.between(1, 5), draw.batch(), draw.channels(17)
    x, y = draw.tensor((steps, batch, draw.channels(20))), draw.tensor((steps, batch, size))
    before, after = ([draw.tensor((batch, size), "int16") for _ in range(states)] for _ in "ab")
    return {
        "name": "op",
        "inputs": (x, *before),
        "outputs": (y, *after),
        "from_input": _projection(draw, gates * size, x.shape[2], 100),
        "from_hidden": _projection(draw, gates * size, size, 15000),
        "rescale": ir.Rescale.of(draw.arrays.uniform(0.5, 2) / 256),
        "reverse": draw.one_in(3),
    }


def lstm(draw: Draw) -> ir.Lstm:
    cell_scale = draw.arrays.uniform(1, 16) / 2**15
    return ir.Lstm(
        to_hidden=ir.Rescale.of(draw.arrays.uniform(0.9, 1.5) / 2**15),
        to_cell=ir.Rescale.of(2.0**-30 / cell_scale),
        from_cell=ir.Rescale.of(cell_scale * 2**12),
        **_recurrent(draw, gates=4, states=2),
    )


def gru(draw: Draw) -> ir.Gru:
    to_hidden = ir.Rescale.of(draw.arrays.uniform(0.5, 1.5))
    return ir.Gru(to_hidden=to_hidden, **_recurrent(draw, gates=3, states=1))
