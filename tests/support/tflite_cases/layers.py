"""Convolutions, products, pools and resizes."""

import math

import numpy as np

from tests.support.tflite_cases.base import ALL, NARROW, case, fused
from tests.support.tflite_files import SAME, VALID


def _window(f, dilated):
    """The kernel's size, the image's size before and after, and the options."""
    padding, size, stride = f.pick(SAME, VALID), f.sizes(2, 4), f.sizes(2, 3)
    dilation = f.sizes(2, 3) if dilated and f.pick(0, 0, 1) else [1, 1]
    extent = (np.array(size) - 1) * dilation + 1
    before = np.array(f.sizes(2, 8)) + (extent - 1) * padding
    after = -((padding * (extent - 1) - before) // stride)
    options = {"padding": padding, "strideH": stride[0], "strideW": stride[1], **fused(f)}
    if dilated:
        options |= {"dilationHFactor": dilation[0], "dilationWFactor": dilation[1]}
    return size, before, after, options


def _bits(f):
    return f.pick(8, 8, 8, 4) if f.dtype == "int8" else 8


def _bias_type(f):
    return f.pick("int64", "int64", "int32") if f.dtype == "int16" else None


@case(ALL)
def conv_2d(f, kind):
    size, before, after, options = _window(f, dilated=True)
    batch, groups, depth = f.pick(1, 1, 2), f.pick(1, 1, 1, 2, 3), f.pick(1, 3, 4, 8, 17)
    outputs = groups * f.between(1, 9)
    x = f.input([batch, *before, groups * depth])
    reach = 1 / math.sqrt(depth * math.prod(size))
    weights = f.weights([outputs, *size, depth], reach, f.pick(0, 0, None), _bits(f))
    bias = f.pick([f.bias(outputs, x, weights, _bias_type(f))], [f.bias(outputs, x, weights)], [])
    y = f.activation([batch, *after, outputs])
    return f.add(kind, [x, weights, *bias], y, "Conv2D", **options)


@case(ALL)
def depthwise_conv_2d(f, kind):
    size, before, after, options = _window(f, dilated=True)
    batch, depth, multiplier = f.pick(1, 1, 2), f.pick(1, 3, 4, 8, 17), f.pick(1, 1, 2, 3)
    x, outputs = f.input([batch, *before, depth]), depth * multiplier
    weights = f.weights([1, *size, outputs], math.prod(size) ** -0.5, f.pick(3, 3, None), _bits(f))
    inputs = [x, weights, f.bias(outputs, x, weights)][: f.pick(3, 3, 2)]
    y = f.activation([batch, *after, outputs])
    return f.add(kind, inputs, y, "DepthwiseConv2D", depthMultiplier=multiplier, **options)


@case(ALL)
def transpose_conv(f, kind):
    size, large, small, options = _window(f, dilated=False)
    batch, depth, outputs = f.pick(1, 1, 2), f.between(1, 9), f.between(1, 9)
    x, shape = f.input([batch, *small, depth]), [batch, *large, outputs]
    weights = f.weights([outputs, *size, depth], 0.5 / math.sqrt(depth), f.pick(0, 0, None))
    inputs = [f.integers(shape), weights, x, f.bias(outputs, x, weights)][: f.pick(4, 4, 3)]
    return f.add(kind, inputs, f.activation(shape), "TransposeConv", **options)


@case(ALL)
def fully_connected(f, kind):
    rows, depth, outputs = f.sizes(f.between(1, 2), 3), 2 * f.between(1, 40), f.between(1, 20)
    keep, bits = f.pick(False, True), _bits(f)
    x = f.input([*rows, depth] if keep or f.pick(0, 1) else [*rows, 2, depth // 2])
    axis = f.pick(None, 0) if bits == 8 else None
    zero_point = f.pick(0, 0, 0, f.between(-128, 127)) if axis is None and bits == 8 else 0
    weights = f.weights([outputs, depth], depth**-0.5, axis, bits, zero_point)
    bias = f.pick(f.bias(outputs, x, weights, _bias_type(f)), f.bias(outputs, x, weights), -1)
    y = f.activation([*(rows if keep else [math.prod(rows)]), outputs])
    return f.add(kind, [x, weights, bias], y, "FullyConnected", keepNumDims=keep, **fused(f))


@case(NARROW)
def fully_connected_of_two_inputs(f, kind):
    rows, depth, outputs = f.sizes(3, 9)
    inputs = [f.input([rows, depth]), f.input([outputs, depth], 0.5), -1]
    return f.add("FULLY_CONNECTED", inputs, f.activation([rows, outputs], 8), "FullyConnected")


@case(["int8"])
def sums_that_wrap(f, kind):
    x, weights = f.input([2, 8], 1e-3), f.weights([6, 8], 1e-3)
    scale, edge = f.scale(x) * f.scale(weights), np.iinfo(np.int32)
    bias = f.tensor([6], "int32", scale, data=np.int32([edge.max, edge.min, 0] * 2))
    return f.add("FULLY_CONNECTED", [x, weights, bias], f.activation([2, 6], 0.3), "FullyConnected")


@case(ALL)
def batch_matmul(f, kind):
    batch, (rows, depth, columns) = f.sizes(f.between(0, 3), 3), f.sizes(3, 9)
    left, right = ([f.pick(size, size, 1) for size in batch] for _ in range(2))
    right, swaps = right[f.between(0, len(right)) :], {"adjX": f.pick(0, 1), "adjY": f.pick(0, 1)}
    x = f.input([*left, *[rows, depth][:: -1 if swaps["adjX"] else 1]])
    shape = [*right, *[depth, columns][:: -1 if swaps["adjY"] else 1]]
    y = f.pick(f.input, f.constant)(shape, 0.5)
    output = f.activation([*np.broadcast_shapes(left, right), rows, columns], 8)
    return f.add(kind, [x, y], output, "BatchMatMul", **swaps)


@case(ALL, "AVERAGE_POOL_2D", "MAX_POOL_2D")
@case(["float32"], "L2_POOL_2D")
def pool(f, kind):
    size, before, after, options = _window(f, dilated=False)
    batch, depth = f.pick(1, 1, 2), f.between(1, 9)
    x = f.input([batch, *before, depth])
    y = f.like(x, [batch, *after, depth])
    return f.add(kind, [x], y, "Pool2D", filterHeight=size[0], filterWidth=size[1], **options)


@case(ALL, "RESIZE_NEAREST_NEIGHBOR")
@case(NARROW, "RESIZE_BILINEAR")
def resize(f, kind):
    batch, height, width, depth = f.pick(1, 2), *f.sizes(3, 7)
    size = f.pick([2 * height, 2 * width], [height, 3 * width], f.sizes(2, 15))
    x, mode = f.input([batch, height, width, depth]), f.between(0, 2)
    table, y = kind.title().replace("_", ""), f.like(x, [batch, *size, depth])
    options = {"alignCorners": mode == 1, "halfPixelCenters": mode == 2}
    return f.add(kind, [x, f.integers(size)], y, table, **options)


@case(["int8"])
def multiplier_to_the_last_bit(f, kind):
    """Each sum lies next to a half step, where float32 arithmetic on the scales would show."""
    x, weights, y = f.input([1, 4]), f.weights([255, 4], 1e-4), f.tensor([1, 255], "int8", 0.03)
    f.draw = lambda shape, _: np.full(shape, f.graph.tensors[x].quantization.zeroPoint[0], np.int8)
    scale = f.scale(x) * f.scale(weights)
    sums = np.arange(-126.5, 128) * f.scale(y) / scale + f.random.integers(-3, 3, 255)
    bias = f.tensor([255], "int32", scale, data=sums.astype(np.int32))
    return f.add("FULLY_CONNECTED", [x, weights, bias], y, "FullyConnected")
