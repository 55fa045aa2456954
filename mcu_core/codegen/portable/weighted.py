"""Convolutions, linear layers and matrix products."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.codegen.c_text import Fields, struct
from mcu_core.codegen.portable.loops import axes_of, nest, unrolling
from mcu_core.codegen.portable.rescaling import (
    Rescaler,
    centred,
    pairs,
    range_fields,
    window_fields,
)
from mcu_core.codegen.portable.sources import Code
from mcu_core.ir import (
    Conv2d,
    ConvAdd,
    DepthwiseConv2d,
    Linear,
    Matmul,
    Tensor,
    TransposeConv2d,
    Weighted,
    Window,
)
from mcu_core.ir.analysis.geometry import window_lead
from mcu_core.ir.analysis.overlap import row_lead
from mcu_core.ir.analysis.strides import strides_of
from mcu_core.stages.kernels import KernelContext


def conv2d(op: Conv2d, context: KernelContext) -> Code:
    code = _convolution(op, op.input, op.output, op.weights, op.window, op.groups)
    return replace(code, overlap={0: window_lead(op)})


def transpose_conv2d(op: TransposeConv2d, context: KernelContext) -> Code:
    return _convolution(op, op.input, op.output, op.weights, op.window, op.groups)


def linear(op: Linear, context: KernelContext) -> Code:
    outputs, inputs = op.weights.shape
    rows = op.input.size // inputs
    source, output = (Tensor("", (1, 1, rows, channels)) for channels in (inputs, outputs))
    code = _convolution(op, source, output, op.weights[:, None, None], Window((1, 1)), 1)
    return replace(code, overlap={0: row_lead(rows, inputs, outputs)})


def conv_add(op: ConvAdd, context: KernelContext) -> Code:
    conv, add = op.conv, op.add
    fields: Fields = {
        "zero_points": [tensor.zero_point for tensor in add.inputs],
        "multipliers": [rescale.multiplier[0] for rescale in add.input_rescales],
        "shifts": [rescale.shift[0] for rescale in add.input_rescales],
        "left_shift": add.left_shift,
        "rescale": pairs(add.rescale)[0],
        "range": range_fields(add),
    }
    code = _convolution(
        conv, conv.input, conv.output, conv.weights, conv.window, conv.groups, "&add, input1"
    )
    return replace(
        code,
        lines=[struct("mcu_residual_params", "add", fields), *code.lines],
        overlap={0: window_lead(conv), 1: 0},
    )


def depthwise_conv2d(op: DepthwiseConv2d, context: KernelContext) -> Code:
    overlap = {0: window_lead(op)}
    channels = op.input.shape[-1]
    if op.depth_multiplier > 1:
        grouped = op.weights.transpose(2, 0, 1)[..., None]
        code = _convolution(op, op.input, op.output, grouped, op.window, channels)
        return replace(code, overlap=overlap)
    fields: Fields = {
        "batch": op.input.shape[0],
        "channels": channels,
        **_arithmetic(op),
        **window_fields(op.input, op.output, op.window),
    }
    lines = [
        struct("mcu_depthwise_params", "params", fields),
        "mcu_depthwise(&params, input0, output0, weights, bias, rescales);",
    ]
    return Code(lines, ["depthwise"], _constants(op, op.weights.astype(np.int8)), overlap)


def _arithmetic(op: Weighted) -> Fields:
    return {
        "input_offset": -op.input.zero_point,
        "rescale_step": 2 * op.rescale.per_channel,
        "range": range_fields(op),
    }


def _constants(op: Weighted, weights: Array) -> dict[str, Array]:
    return {"weights": weights, "bias": op.bias.astype(np.int32), "rescales": pairs(op.rescale)}


def _convolution(
    op: Weighted,
    source: Tensor,
    output: Tensor,
    weights: Array,
    window: Window,
    groups: int,
    residual: str = "NULL, NULL",
) -> Code:
    transposed = isinstance(op, TransposeConv2d)
    steps: dict[str, int] = {}
    for name, stride, dilation in zip(
        ("row", "column"), window.stride, window.dilation, strict=True
    ):
        common = math.gcd(stride, dilation)
        steps[f"{name}_taps"] = stride // common if transposed else 1
        steps[f"{name}_step"] = -dilation // common if transposed else dilation
    fields: Fields = {
        "batch": source.shape[0],
        "groups": groups,
        "group_inputs": weights.shape[-1],
        "group_outputs": weights.shape[0] // groups,
        "transposed": transposed,
        **steps,
        **_arithmetic(op),
        **window_fields(source, output, window),
    }
    lines = [
        struct("mcu_conv_params", "params", fields),
        f"mcu_conv(&params, input0, output0, weights, bias, rescales, {residual});",
    ]
    return Code(lines, ["conv"], _constants(op, _pack(weights, groups)))


def _pack(weights: Array, groups: int) -> Array:
    """The layout that mcu_conv.h describes, with 128 added."""
    filters = (weights.astype(np.int16) + 128).astype(np.uint8)
    filters = filters.reshape(groups, len(weights) // groups, -1)
    _, count, size = filters.shape
    blocks = filters[:, : count - count % 4].reshape(groups, count // 4, 4, size).swapaxes(2, 3)
    parts = (blocks, filters[:, count - count % 4 :])
    return np.concatenate([part.reshape(groups, part.size // groups) for part in parts], axis=1)


def matmul(op: Matmul, context: KernelContext) -> Code:
    left, right = op.inputs
    left_batch, left_row, _ = strides_of(left.shape)
    right_batch, right_row, _ = strides_of(right.shape)
    shape = (max(left.shape[0], right.shape[0]), left.shape[1], right.shape[1])
    strides = {
        "left": (left_batch, left_row, 0),
        "right": (right_batch, 0, right_row),
        "output": strides_of(shape),
        "channel": (0, 0, int(op.rescale.per_channel)),
    }
    depth = axes_of(left.shape[-1:], left=(1,), right=(1,))
    rescaler = Rescaler()

    def product(at: Mapping[str, str]) -> list[str]:
        x, y = centred(left, f"x[{at['left']}]"), centred(right, f"y[{at['right']}]")
        return [f"sum += (uint32_t)({x} * {y});"]

    def dot(at: Mapping[str, str]) -> list[str]:
        return [
            f"const int8_t *const x = &input0[{at['left']}], *const y = &input1[{at['right']}];",
            "uint32_t sum = 0;",
            *nest(depth, {"left": 0, "right": 0}, product, unroll=unrolling(context), counter="k"),
            *rescaler.finish(op, "(int32_t)sum", at["output"], at["channel"]),
        ]

    lines = nest(axes_of(shape, **strides), dict.fromkeys(strides, 0), dot)
    return Code(lines, ["arithmetic"], rescaler.tables, own_function=True)
