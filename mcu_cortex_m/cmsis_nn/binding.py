"""Turns integer operators into CMSIS-NN's arguments. Both outputs are printed from these."""

import math
from dataclasses import replace
from typing import Literal

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array, Shape
from mcu_cortex_m.cmsis_nn import calls
from mcu_cortex_m.cmsis_nn.calls import Call, Geometry, InstructionSet, Requantization
from mcu_cortex_m.cmsis_nn.faults import known_fault
from mcu_cortex_m.cmsis_nn.upstream import buffer_bytes

# Broadcasting takes a call for each row, which shorter rows do not repay.
_SHORTEST_ROW = 4
# Helium gathers eight rows of a matrix through 16-bit offsets.
_WIDEST_TRANSPOSE = 65535 // 7


def bind(op: ir.Op, isa: InstructionSet) -> Call | None:
    """The call that gives the reference's bytes. None if there is no kernel, or a known fault."""
    if any(tensor.dtype != "int8" for tensor in (*op.inputs, *op.outputs)) or known_fault(op):
        return None
    match op:
        case ir.Conv2d():
            return _regular(op, geometry_of(op, op.window, op.weights.shape), op.weights, isa)
        case ir.DepthwiseConv2d():
            return _depthwise(op, isa)
        case ir.TransposeConv2d():
            return _transposed(op, isa)
        case ir.Linear():
            return _linear(op, isa)
        case ir.Matmul():
            return _matmul(op, isa)
        case ir.Pool():
            return _pool(op, isa)
        case ir.ReduceMax():
            outer, count, inner = op.input.shape
            geometry = Geometry((1, outer, count, inner), (1, 1, count, 1), (1, outer, 1, inner))
            return calls.Pool("max", geometry, (-128, 127))
        case ir.Add() | ir.Mul() | ir.Minimum() | ir.Maximum():
            return bind_elementwise(op)
        case ir.Softmax():
            length = op.input.shape[-1]
            rows = op.input.size // length
            return calls.Softmax(rows, length, op.multiplier, op.shift, op.diff_min)
        case ir.Pad():
            return _pad(op)
        case ir.Transpose():
            return _transpose(op)
    return None


def result_of(op: ir.Rescaling, channels: int | None = None) -> Requantization:
    rescale = op.rescale if channels is None else op.rescale.for_channels(channels)
    return Requantization(rescale, op.output.zero_point, op.clamp)


def _offsets(op: ir.Op) -> tuple[int, int]:
    return -op.inputs[0].zero_point, -op.inputs[1].zero_point


def geometry_of(op: ir.Op, window: ir.Window, filter_dims: Shape) -> Geometry:
    padding = window.padding[::2]
    return Geometry(
        op.input.shape, filter_dims, op.output.shape, window.stride, padding, window.dilation
    )


def _sizes(geometry: Geometry) -> dict[str, Shape]:
    return {
        "input_nhwc": geometry.input,
        "filter_nhwc": geometry.filter,
        "output_nhwc": geometry.output,
        "stride_hw": geometry.stride,
        "padding_hw": geometry.padding,
        "dilation_hw": geometry.dilation,
    }


def _convolution(
    kind: Literal["regular", "depthwise", "transposed"],
    op: ir.Weighted,
    geometry: Geometry,
    weights: Array,
    *scratch_bytes: int,
) -> calls.Convolution:
    return calls.Convolution(
        kind,
        geometry,
        -op.input.zero_point,
        weights.reshape(geometry.filter),
        op.bias.astype(np.int32),
        result_of(op, geometry.output[3]),
        scratch_bytes,
    )


def general_form(geometry: Geometry) -> Geometry:
    """The same convolution on the same bytes, in a form that CMSIS-NN takes no shortcut on.

    Its 1x1 and 1xN kernels need a horizontal dilation of 1, and a filter one pixel wide can have
    any. A single row is the same bytes as a single column.
    """
    if geometry.filter[2] > 1:
        dims = [(n, w, h, c) for n, h, w, c in (geometry.input, geometry.filter, geometry.output)]
        pairs = [pair[::-1] for pair in (geometry.stride, geometry.padding, geometry.dilation)]
        geometry = Geometry(*dims, *pairs)
    return replace(geometry, dilation=(geometry.dilation[0], 2))


def _shortcut_is_wrong(geometry: Geometry, isa: InstructionSet) -> bool:
    """The 1x1 kernels know no padding, and Helium's 1xN only even padding with a stride of 1."""
    (_, height, width, _), (_, rows, columns, _) = geometry.input, geometry.output
    (step_y, step_x), left, size = geometry.stride, geometry.padding[1], geometry.filter[1:3]
    if geometry.dilation[1] != 1:
        return False
    if size == (1, 1) and geometry.padding == (0, 0) and geometry.dilation[0] == 1:
        return (rows - 1) * step_y >= height or (columns - 1) * step_x >= width
    if isa is InstructionSet.MVE and height == size[0] == 1:
        right = columns - 1 + size[1] - width - left
        fits = width >= size[1] > 1 and step_x == 1 and right == left < size[1]
        return not fits or geometry.padding[0] > 0
    return False


def _regular(
    op: ir.Weighted, geometry: Geometry, weights: Array, isa: InstructionSet
) -> calls.Convolution:
    if _shortcut_is_wrong(geometry, isa):
        geometry = general_form(geometry)
    scratch = buffer_bytes("convolve_wrapper", isa, **_sizes(geometry))
    return _convolution("regular", op, geometry, weights, scratch)


def _depthwise(op: ir.DepthwiseConv2d, isa: InstructionSet) -> Call | None:
    if op.input.shape[3] == 1:
        # Helium would reorder the weights like this on every call, in scratch memory.
        weights = op.weights.transpose(2, 0, 1)[..., np.newaxis]
        return bind(ir.Conv2d(**{**vars(op), "weights": weights}), isa)
    geometry = geometry_of(op, op.window, (1, *op.weights.shape))
    sizes = _sizes(geometry)
    scratch = buffer_bytes("depthwise_conv_wrapper", isa, ch_mult=op.depth_multiplier, **sizes)
    return _convolution("depthwise", op, geometry, op.weights, scratch)


def _transposed(op: ir.TransposeConv2d, isa: InstructionSet) -> calls.Convolution | None:
    geometry = geometry_of(op, op.window, op.weights.shape)
    extras = zip(geometry.output_padding, geometry.stride, strict=True)
    if op.groups > 1 or geometry.dilation != (1, 1) or not all(0 <= n < s for n, s in extras):
        return None
    sizes = _sizes(geometry)
    scratch = buffer_bytes("transpose_conv", isa, **sizes)
    del sizes["output_nhwc"]
    reverse = buffer_bytes("transpose_conv_reverse_conv", isa, **sizes)
    return _convolution("transposed", op, geometry, op.weights, scratch, reverse)


def pointwise(call: calls.FullyConnected, isa: InstructionSet) -> calls.Convolution:
    """A fully connected layer as a 1x1 convolution."""
    channels, depth = call.weights.shape
    rows = call.rows
    geometry = Geometry((1, 1, rows, depth), (channels, 1, 1, depth), (1, 1, rows, channels))
    return calls.Convolution(
        "regular",
        geometry,
        call.input_offset,
        call.weights.reshape(geometry.filter),
        call.bias,
        replace(call.result, rescale=call.result.rescale.for_channels(channels)),
        (buffer_bytes("convolve_wrapper", isa, **_sizes(geometry)),),
    )


def _linear(op: ir.Linear, isa: InstructionSet) -> Call:
    offset, bias = -op.input.zero_point, op.bias.astype(np.int32)
    sums = None
    if isa is InstructionSet.MVE:
        sums = (op.weights.sum(axis=1, dtype=np.int64) * offset + bias).astype(np.int32)
    rows = op.input.size // op.weights.shape[1]
    call = calls.FullyConnected(rows, offset, op.weights, bias, sums, result_of(op))
    # The convolution shares each loaded weight between rows.
    return pointwise(call, isa) if rows > 1 and op.rescale.per_channel else call


def _matmul(op: ir.Matmul, isa: InstructionSet) -> calls.BatchMatmul | None:
    left, right = (tensor.shape for tensor in op.inputs)
    if right[0] == 1:
        left = (1, left[0] * left[1], left[2])
    if left[0] != right[0] or op.rescale.per_channel:
        return None
    scratch = buffer_bytes("fully_connected", isa, filter_nhwc=(right[2], 1, 1, right[1]))
    return calls.BatchMatmul(
        left, right, (*left[:2], right[1]), _offsets(op), result_of(op), scratch
    )


def _pool(op: ir.Pool, isa: InstructionSet) -> calls.Pool | None:
    if op.window.extent != op.window.size:
        return None
    geometry = replace(geometry_of(op, op.window, (1, *op.window.size, 1)), dilation=(1, 1))
    if isinstance(op, ir.MaxPool):
        return calls.Pool("max", geometry, op.clamp)
    _, _, width, channels = op.output.shape
    scratch = buffer_bytes("avgpool", isa, dim_dst_width=width, ch_src=channels)
    return calls.Pool("average", geometry, op.clamp, scratch)


def _rows(op: ir.Op) -> calls.BroadcastRows | None:
    first, second = op.inputs
    small, large = sorted(op.inputs, key=lambda tensor: tensor.size)
    if small.size != op.output.size:
        start = next((axis for axis, size in enumerate(small.shape) if size > 1), 0)
        trailing = small.shape[start:] == op.output.shape[start:]
        if large.size != op.output.size or not trailing or small.size < _SHORTEST_ROW:
            return None
    return calls.BroadcastRows((first.size // small.size, second.size // small.size), small.size)


def bind_elementwise(op: ir.Add | ir.Mul | ir.Minimum | ir.Maximum) -> Call | None:
    rows = _rows(op)
    if rows is None:
        return None
    if isinstance(op, ir.Minimum | ir.Maximum):
        return calls.Extreme("minimum" if isinstance(op, ir.Minimum) else "maximum", rows)
    if op.rescale.per_channel:
        return None
    if isinstance(op, ir.Mul):
        return calls.Mul(rows, _offsets(op), result_of(op))
    if any(rescale.per_channel for rescale in op.input_rescales):
        return None
    return calls.Add(rows, _offsets(op), op.input_rescales, op.left_shift, result_of(op))


def _pad(op: ir.Pad) -> calls.Pad | None:
    axes = [(1, 0, 0)]
    for size, before, after in zip(op.input.shape, op.before, op.after, strict=True):
        if before or after:
            axes.append((size, before, after))
        else:  # an axis without padding joins the one before it
            axes[-1] = (axes[-1][0] * size, axes[-1][1] * size, axes[-1][2] * size)
    axes = [(1, 0, 0), (1, 0, 0), *axes]
    if any(axis != (1, 0, 0) for axis in axes[:-3]):
        return None
    sizes, befores, afters = zip(*axes[-3:], strict=True)
    return calls.Pad(sizes, befores, afters, op.value)


def _transpose(op: ir.Transpose) -> calls.Transpose | None:
    """Drops axes of size 1 and joins axes that stay together.

    That also avoids the permutations that keep the first two axes, some of which Helium gets wrong.
    """
    shape = op.input.shape
    real = [axis for axis, size in enumerate(shape) if size > 1]
    runs: list[list[int]] = []
    for axis in (axis for axis in op.permutation if axis in real):
        if runs and real.index(axis) == real.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    ordered = sorted(runs)
    sizes = tuple(math.prod(shape[axis] for axis in run) for run in ordered)
    too_wide = len(sizes) == 2 and (sizes[0] > 65535 or sizes[1] > _WIDEST_TRANSPOSE)
    if not 2 <= len(sizes) <= 4 or too_wide:
        return None
    return calls.Transpose(sizes, tuple(map(ordered.index, runs)))
