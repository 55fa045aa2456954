"""Convolutions, pools, resizes, products and recurrent layers."""

import math
from typing import Any

import numpy as np
import torch

from mcu_core.frontend.importers.tflite.call import Call, Rules, checked_shape, require
from mcu_core.frontend.importers.tflite.floating.builder import FloatBuilder
from mcu_core.frontend.importers.tflite.lstm import (
    BIASES,
    CELL,
    HIDDEN,
    HIDDEN_WEIGHTS,
    INPUT_WEIGHTS,
    require_plain_lstm,
)
from mcu_core.frontend.importers.tflite.windows import (
    linear_shapes,
    resized_shape,
    source_positions,
    window_over,
)
from mcu_core.fx.builder import Operand, aten, rank_of, shape_of

rules = Rules()

_CHANNELS_FIRST, _CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)
# From here on tanh is within 3e-7 of 1, so an LSTM's clip matters only to its next step.
_HARMLESS_CLIP = 8
_MOST_STEPS = 1000


@rules.on("CONV_2D", "DEPTHWISE_CONV_2D")
def _convolution(b: FloatBuilder, call: Call) -> Any:
    x, weights = b.operand(call, 0), b.weights(call, 1)
    weights = weights.permute((0, 3, 1, 2) if call.kind == "CONV_2D" else (3, 0, 1, 2))
    batch, height, width, channels = shape_of(x)
    window = window_over(call, shape_of(x), weights.shape[2:])
    checked_shape([batch, *window.output_size(height, width), len(weights)])
    x, (top, bottom, left, right) = b.transpose(x, _CHANNELS_FIRST), window.padding
    if (top, left) != (bottom, right):
        x, top, left = b.call(aten.constant_pad_nd.default, x, [left, right, top, bottom]), 0, 0
    steps = (list(window.stride), [top, left], list(window.dilation), channels // weights.shape[1])
    y = b.call(aten.conv2d.default, x, weights.contiguous(), b.bias(call, 2), *steps)
    return b.transpose(b.activated(call, y), _CHANNELS_LAST)


@rules.on("TRANSPOSE_CONV")
def _transpose_conv(b: FloatBuilder, call: Call) -> Any:
    x, weights = b.operand(call, 2), b.weights(call, 1).permute(3, 0, 1, 2).contiguous()
    shape = checked_shape((shape_of(x)[0], *call.integers(0)[1:]))
    window = window_over(call, shape, weights.shape[2:])
    if window.output_size(*shape[1:3]) != shape_of(x)[1:3]:
        raise ValueError("its output's size does not fit its input")
    # torch cuts as much from the end as from the start, and may then add to the end.
    cuts = list(window.padding[::2])
    axes = zip(shape[1:3], shape_of(x)[1:3], window.stride, window.size, cuts, strict=True)
    added = [
        max(size - (count - 1) * step - taps + 2 * cut, 0) for size, count, step, taps, cut in axes
    ]
    x, bias = b.transpose(x, _CHANNELS_FIRST), b.bias(call, 3)
    y = b.call(aten.conv_transpose2d.input, x, weights, bias, list(window.stride), cuts, added)
    return b.slice(b.transpose(b.activated(call, y), _CHANNELS_LAST), list(map(range, shape)))


@rules.on("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def _pool(b: FloatBuilder, call: Call) -> Any:
    """torch pads both ends alike, and TFLite may pad the end by one more.

    With a stride, torch's `ceil_mode` adds that one. Without, both ends get it, and the first
    output is dropped.
    """
    x = b.operand(call, 0)
    window = window_over(call, shape_of(x), (call["filter_height"], call["filter_width"]))
    before, after = window.padding[::2], window.padding[1::2]
    dropped = [
        (end - start) * (step == 1)
        for start, end, step in zip(before, after, window.stride, strict=True)
    ]
    geometry = (list(window.size), list(window.stride), np.add(before, dropped).tolist())
    counts, y = window.output_size(*shape_of(x)[1:3]), b.transpose(x, _CHANNELS_FIRST)
    if call.kind == "MAX_POOL_2D":
        y = b.call(aten.max_pool2d.default, y, *geometry, [1, 1], before != after)
    else:
        y = b.call(aten.square.default, y) if call.kind == "L2_POOL_2D" else y
        y = b.call(aten.avg_pool2d.default, y, *geometry, before != after, False)
        y = b.call(aten.sqrt.default, y) if call.kind == "L2_POOL_2D" else y
    y = b.activated(call, y)
    for axis, (first, count) in enumerate(zip(dropped, counts, strict=True), 2):
        y = b.fx.slice(y, axis, first, first + count)
    return b.transpose(y, _CHANNELS_LAST)


@rules.on("RESIZE_BILINEAR")
def _resize_bilinear(b: FloatBuilder, call: Call) -> Any:
    x = b.operand(call, 0)
    shape, corners = resized_shape(call, shape_of(x)), bool(call["align_corners"])
    if corners != bool(call["half_pixel_centers"]):
        source = b.transpose(x, _CHANNELS_FIRST)
        y = b.call(aten.upsample_bilinear2d.vec, source, list(shape[1:3]), corners, None)
        return b.transpose(y, _CHANNELS_LAST)
    # torch lacks TensorFlow 1's positions, so each axis blends two selections.
    for axis in (1, 2):
        last = shape_of(x)[axis] - 1
        positions = np.clip(source_positions(call, last + 1, shape[axis]) - corners / 2, 0, last)
        first = positions.astype(np.int64)
        share = torch.tensor(positions - first, dtype=torch.float32).reshape(-1, *[1] * (3 - axis))
        near, far = (b.take(x, index, axis) for index in (first, np.minimum(first + 1, last)))
        parts = b.binary(aten.mul.Tensor, near, 1 - share), b.binary(aten.mul.Tensor, far, share)
        x = b.binary(aten.add.Tensor, *parts)
    return x


@rules.on("FULLY_CONNECTED")
def _fully_connected(b: FloatBuilder, call: Call) -> Any:
    x = b.operand(call, 0)
    weights = b.weights(call, 1) if call.is_constant(1) else b.operand(call, 1)
    rows, shape = linear_shapes(call, shape_of(x), shape_of(weights))
    checked_shape([*rows[:-1], shape_of(weights)[0]])
    y = b.call(aten.linear.default, b.reshape(x, rows), weights, b.bias(call, 2))
    return b.reshape(b.activated(call, y), shape)


@rules.on("BATCH_MATMUL")
def _batch_matmul(b: FloatBuilder, call: Call) -> Any:
    sides = []
    for index, swapped in enumerate((call["adj_x"], call["adj_y"])):
        x = b.operand(call, index)
        sides.append(b.transpose(x, (*range(rank_of(x) - 2), -1, -2)) if swapped else x)
    left, right = map(shape_of, sides)
    checked_shape([*np.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1]])
    return b.call(aten.matmul.default, *sides)


@rules.on("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(b: FloatBuilder, call: Call) -> Any:
    require_plain_lstm(call)
    order = (0, 1, 2) if call["time_major"] else (1, 0, 2)
    x = b.transpose(b.operand(call, 0), order)
    parts = (INPUT_WEIGHTS, HIDDEN_WEIGHTS, BIASES)
    weights = [torch.cat([b.weights(call, index) for index in part]) for part in parts]
    (steps, batch, depth), size = shape_of(x), weights[1].shape[1]
    if [part.shape for part in weights] != [(4 * size, depth), (4 * size, size), (4 * size,)]:
        raise ValueError("its weights do not fit its input")
    checked_shape([steps, batch, 4 * size])
    weights.append(torch.zeros(4 * size))
    hidden, cell = (b.reshape(b.operand(call, index), (1, batch, size)) for index in (HIDDEN, CELL))
    clip = call["cell_clip"] if call["cell_clip"] > 0 else math.inf
    outputs: list[Operand] = []
    # torch's layer has no clip, so one that has is run a step at a time.
    require(
        clip == math.inf or steps <= _MOST_STEPS, f"it clips its cell in over {_MOST_STEPS} steps"
    )
    if clip == math.inf:
        sequence, hidden, cell = _torch_lstm(b, x, hidden, cell, weights)
        outputs.append(sequence)
    for step in range(steps) if clip < math.inf else ():
        row = b.fx.slice(x, 0, step, step + 1)
        if clip >= _HARMLESS_CLIP:
            output, hidden, cell = _torch_lstm(b, row, hidden, cell, weights)
            cell = b.clamped(cell, -clip, clip)
        else:
            hidden, cell = _clipped_step(b, row, hidden, cell, weights, clip)
            output = hidden
        outputs.append(output)
    call.assign(HIDDEN, b.reshape(hidden, (batch, size)))
    call.assign(CELL, b.reshape(cell, (batch, size)))
    return b.transpose(b.concat(outputs, 0), order)


def _torch_lstm(b: FloatBuilder, x: Operand, hidden: Operand, cell: Operand, weights: Any) -> Any:
    return b.call(aten.lstm.input, x, [hidden, cell], weights, True, 1, 0.0, False, False, False)


def _clipped_step(
    b: FloatBuilder, x: Operand, hidden: Operand, cell: Operand, weights: Any, clip: float
) -> tuple[Any, Any]:
    size = shape_of(cell)[-1]
    projected = b.call(aten.linear.default, x, weights[0], weights[2])
    sums = b.binary(aten.add.Tensor, projected, b.call(aten.linear.default, hidden, weights[1]))
    admit, forget, candidate, emit = (
        b.call(function.default, b.fx.slice(sums, 2, gate * size, (gate + 1) * size))
        for gate, function in enumerate((aten.sigmoid, aten.sigmoid, aten.tanh, aten.sigmoid))
    )
    kept, added = (
        b.binary(aten.mul.Tensor, forget, cell),
        b.binary(aten.mul.Tensor, admit, candidate),
    )
    cell = b.clamped(b.binary(aten.add.Tensor, kept, added), -clip, clip)
    return b.binary(aten.mul.Tensor, emit, b.call(aten.tanh.default, cell)), cell


@rules.on("SVDF")
def _svdf(b: FloatBuilder, call: Call) -> Any:
    """Each output is a grouped convolution over the memories of its filters."""
    x, times, rank = b.operand(call, 0), b.weights(call, 2), call["rank"]
    batch, (filters, memory) = shape_of(x)[0], times.shape
    newest = b.reshape(b.call(aten.linear.default, x, b.weights(call, 1)), (batch, filters, 1))
    state = b.reshape(b.operand(call, 4), (batch, filters, memory))
    state = b.concat([b.fx.slice(state, 2, 1, memory), newest], 2)
    call.assign(4, b.reshape(state, (batch, filters * memory)))
    units = filters // rank
    rows, weights = (
        b.reshape(state, (batch, units, rank, memory)),
        times.reshape(units, 1, rank, memory),
    )
    y = b.call(aten.conv2d.default, rows, weights, b.bias(call, 3), [1, 1], [0, 0], [1, 1], units)
    return b.reshape(b.activated(call, y), (batch, units))
