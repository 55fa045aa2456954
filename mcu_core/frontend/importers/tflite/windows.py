"""The geometry of TFLite's convolutions, pools and resizes, and its fused activations."""

import math
from collections.abc import Sequence

import numpy as np

from mcu_core.base.arrays import Array, Shape
from mcu_core.frontend.importers.tflite.call import Call, axis_of, checked_shape, require
from mcu_core.ir import Window

_SAME, _VALID = 0, 1
NO_ACTIVATION, TANH_ACTIVATION = 0, 4
_ACTIVATION_LIMITS = {0: (-math.inf, math.inf), 1: (0, math.inf), 2: (-1, 1), 3: (0, 6)}
RELU_LIMITS = {
    "RELU": (0, math.inf),
    "RELU6": (0, 6),
    "RELU_N1_TO_1": (-1, 1),
    "RELU_0_TO_1": (0, 1),
}


def activation_limits(call: Call) -> tuple[float, float]:
    activation = call["fused_activation_function"]
    require(activation in _ACTIVATION_LIMITS, "its fused activation is not a ReLU")
    return _ACTIVATION_LIMITS[activation]


def window_over(call: Call, image: Shape, size: Sequence[int]) -> Window:
    """The operator's window of this height and width, over an NHWC shape."""
    stride = (call["stride_h"], call["stride_w"])
    down, across = (call.node.options.get(f"dilation_{side}_factor", 1) for side in "hw")
    valid = min(*size, *stride, down, across) >= 1 and call["padding"] in (_SAME, _VALID)
    if len(image) != 4 or not valid:
        raise ValueError("its input is no image, or its window is not valid")
    plain = Window((size[0], size[1]), stride, dilation=(down, across))
    padding = []
    for length, step, extent in zip(image[1:3], stride, plain.extent, strict=True):
        checked_shape([length + step, extent])
        total = max((length - 1) // step * step + extent - length, 0) * (call["padding"] == _SAME)
        padding += [total // 2, total - total // 2]
    top, bottom, left, right = padding
    checked_shape([image[0], image[1] + top + bottom, image[2] + left + right, image[3]])
    return Window(plain.size, stride, (top, bottom, left, right), plain.dilation)


def linear_shapes(call: Call, shape: Shape, weights: Shape) -> tuple[Shape, Shape]:
    """The input of a fully connected layer as rows, and its output's shape."""
    require(not call["weights_format"], "its weights are shuffled")
    (outputs, depth), declared = weights, call.output
    rows = shape[:-1] if shape[-1:] == (depth,) else (math.prod(shape) // depth,)
    if not declared.free_axes and declared.shape[-1:] == (outputs,):
        result = declared.shape
    else:
        result = (*(rows if call["keep_num_dims"] else [math.prod(rows)]), outputs)
    return (*rows, depth), result


def reduced_axes(call: Call, shape: Shape) -> tuple[list[int], Shape]:
    """The axes that a reduction removes, in order, and its output's shape."""
    axes = sorted({axis_of(axis, len(shape)) for axis in call.integers(1)})
    sizes = (1 if axis in axes else size for axis, size in enumerate(shape))
    return axes, tuple(x for axis, x in enumerate(sizes) if call["keep_dims"] or axis not in axes)


def resized_shape(call: Call, image: Shape) -> Shape:
    batch, _, _, channels = image
    height, width = call.integers(1)
    return checked_shape([batch, height, width, channels])


def source_positions(call: Call, inputs: int, outputs: int) -> Array:
    """Where each output of a resize lies in its input, before any half pixel is taken off."""
    corners = bool(call["align_corners"]) and outputs > 1
    step = np.float32(inputs - corners) / np.float32(outputs - corners)
    offset = np.float32(0.5 if call["half_pixel_centers"] else 0)
    return np.asarray((np.arange(outputs, dtype=np.float32) + offset) * step)
