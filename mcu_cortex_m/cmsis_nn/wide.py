"""Calls of CMSIS-NN's 16-bit functions. They are only in the C, as ExecuTorch has none."""

import math

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.codegen.c_text import Fields, integer, struct
from mcu_core.ir.ops import wide
from mcu_core.ir.ops.tflite_rows import FineSoftmax
from mcu_core.ir.ops.tflite_weighted import WrappingConv2d
from mcu_core.ir.ops.wide_softmax import EXP_TABLE, RECIPROCAL_TABLE, WideSoftmax
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.cmsis_nn import c_calls, calls
from mcu_cortex_m.cmsis_nn.binding import bind_elementwise, geometry_of, result_of
from mcu_cortex_m.cmsis_nn.c_calls import dims, kernel_calling, quantization, scratch_context
from mcu_cortex_m.cmsis_nn.calls import Geometry, InstructionSet
from mcu_cortex_m.cmsis_nn.faults import LARGEST_DIM

# CMSIS-NN sums so many products in 32 bits before it goes on in 64.
_NARROW_SUM = 512


def wide_kernel(op: ir.Op, isa: InstructionSet) -> Kernel | None:
    """The call that gives the reference's bytes, if the library has one."""
    if isinstance(op, FineSoftmax):
        return _fine_softmax(op)
    tensors = (*op.inputs, *op.outputs)
    if any((x.dtype, x.zero_point) != ("int16", 0) or max(x.shape) > LARGEST_DIM for x in tensors):
        return None
    if isinstance(op, wide.WideWeighted) and not _sums_fit(op):
        return None
    match op:
        case wide.WideConv2d(groups=1) | WrappingConv2d(groups=1, transposed=False):
            return _convolution(op, geometry_of(op, op.window, op.weights.shape), isa)
        case wide.WideDepthwiseConv2d():
            return _depthwise(op, isa)
        case wide.WideLinear():
            return _linear(op, isa)
        case wide.WideMatmul():
            return _matmul(op)
        case wide.WidePool():
            return _pool(op, isa)
        case WideSoftmax() if op.input.shape[-1] > 1:  # CMSIS-NN wraps a lone 1.0 around to -1
            return _softmax(op)
        case ir.Add() | ir.Mul() if isinstance(call := bind_elementwise(op), calls.Add | calls.Mul):
            return c_calls.arithmetic(call, bits=16)
    return None


def _sums_fit(op: wide.WideWeighted) -> bool:
    first = np.abs(op.filters[:, :_NARROW_SUM].astype(np.int64)).sum(axis=1)
    return bool(op.filters.shape[1] <= LARGEST_DIM and first.max() < 2**16)


def _windowed(
    op: wide.WideWeighted | WrappingConv2d,
    function: str,
    geometry: Geometry,
    scratch_bytes: int,
    multiplier: int | None = None,
) -> Kernel:
    """`multiplier` is that of a depthwise convolution, which takes its bias as a plain pointer."""
    fields: dict[str, int | Fields] = {
        **{key: c_calls.tile(getattr(geometry, key)) for key in ("stride", "padding", "dilation")},
        "activation": c_calls.activation(op.clamp),
    }
    quant, constants = quantization(result_of(op, geometry.output[3]), per_channel=True)
    if multiplier:
        setup = [struct("cmsis_nn_dw_conv_params", "params", {**fields, "ch_mult": multiplier})]
    else:
        narrow = int(op.bias.dtype == np.int32)
        bias = f"const cmsis_nn_bias_data bias_data = {{bias, {narrow}}};"
        setup = [struct("cmsis_nn_conv_params", "params", fields), bias]
    # The library that gets linked may be another release than the one that sized the arena.
    asked = (
        f"{function}_get_buffer_size(\n        &params, &input_dims, &filter_dims, &output_dims)"
    )
    setup += [
        *dims(input=geometry.input, filter=geometry.filter, output=geometry.output),
        *dims(bias=(1, 1, 1, geometry.output[3])),
        quant,
        scratch_context("context", scratch_bytes),
        f"if ({asked} > context.size) return ARM_CMSIS_NN_ARG_ERROR;",
    ]
    arguments = [
        "&context, &params, &quant, &input_dims, input0, &filter_dims, weights, &bias_dims",
        f"{'bias' if multiplier else '&bias_data'}, &output_dims, output0",
    ]
    constants |= {"weights": op.weights, "bias": op.bias}
    return kernel_calling(function, setup, arguments, scratch_bytes, constants)


def _convolution(
    op: wide.WideWeighted | WrappingConv2d, geometry: Geometry, isa: InstructionSet
) -> Kernel:
    """The scratch holds the windows of four pixels on Helium, and elsewhere of two."""
    taps = math.prod(geometry.filter[1:])
    values = 4 * -(-taps // 8) * 8 if isa is InstructionSet.MVE else 2 * taps
    return _windowed(op, "arm_convolve_wrapper_s16", geometry, 2 * values)


def _depthwise(op: wide.WideDepthwiseConv2d, isa: InstructionSet) -> Kernel | None:
    if max(op.window.padding[:2]) > op.window.extent[0]:
        return None  # as with int8, the DSP kernel would overrun its scratch
    window_bytes = 2 * op.weights.size
    scratch = {InstructionSet.MVE: 4 * window_bytes + 8, InstructionSet.DSP: window_bytes}
    geometry = geometry_of(op, op.window, (1, *op.weights.shape))
    function = "arm_depthwise_conv_wrapper_s16"
    return _windowed(op, function, geometry, scratch.get(isa, 0), op.depth_multiplier)


def _linear(op: wide.WideLinear, isa: InstructionSet) -> Kernel:
    channels, depth = op.weights.shape
    rows = op.input.size // depth
    if op.rescale.per_channel:
        shapes = (1, 1, rows, depth), (channels, 1, 1, depth), (1, 1, rows, channels)
        return _convolution(op, Geometry(*shapes), isa)
    setup = [
        struct("cmsis_nn_fc_params", "params", {"activation": c_calls.activation(op.clamp)}),
        *dims(input=(rows, 1, 1, depth), filter=(depth, 1, 1, channels)),
        *dims(bias=(1, 1, 1, channels), output=(rows, 1, 1, channels)),
        quantization(result_of(op), per_channel=False)[0],
        scratch_context("context", 0),
    ]
    arguments = [
        "&context, &params, &quant, &input_dims, input0, &filter_dims, weights",
        "&bias_dims, bias, &output_dims, output0",
    ]
    constants: dict[str, Array] = {"weights": op.weights, "bias": op.bias}
    return kernel_calling("arm_fully_connected_s16", setup, arguments, 0, constants)


def _matmul(op: wide.WideMatmul) -> Kernel | None:
    left, right = (tensor.shape for tensor in op.inputs)
    if right[0] == 1:
        left = (1, left[0] * left[1], left[2])
    if left[0] != right[0] or op.rescale.per_channel:
        return None
    fields = {"fc_params": {"activation": c_calls.activation(op.clamp)}}
    setup = [
        struct("cmsis_nn_bmm_params", "params", fields),
        *dims(left=(1, *left), right=(1, *right), output=(1, *left[:2], right[1])),
        quantization(result_of(op), per_channel=False)[0],
        scratch_context("context", 0),
    ]
    arguments = "&context, &params, &quant, &left_dims, input0, &right_dims, input1, &output_dims"
    return kernel_calling("arm_batch_matmul_s16", setup, [arguments, "output0"])


def _pool(op: wide.WidePool, isa: InstructionSet) -> Kernel | None:
    if op.window.extent != op.window.size:
        return None
    geometry = geometry_of(op, op.window, (1, *op.window.size, 1))
    if isinstance(op, wide.WideMaxPool):
        return c_calls.pool(calls.Pool("max", geometry, op.clamp), bits=16)
    scratch = 4 * op.input.shape[3] if isa is InstructionSet.DSP else 0
    return c_calls.pool(calls.Pool("average", geometry, op.clamp, scratch), bits=16)


def _softmax(op: WideSoftmax) -> Kernel:
    length = op.input.shape[-1]
    setup = ["const cmsis_nn_softmax_lut_s16 tables = {powers, reciprocals};"]
    arguments = (
        "input0",
        op.input.size // length,
        length,
        op.multiplier,
        op.shift,
        "&tables, output0",
    )
    constants = {"powers": EXP_TABLE, "reciprocals": RECIPROCAL_TABLE}
    return kernel_calling("arm_softmax_s16", setup, arguments, 0, constants)


def _fine_softmax(op: FineSoftmax) -> Kernel:
    length = op.input.shape[-1]
    sizes = (op.input.size // length, length, op.multiplier, op.shift, op.diff_min)
    statement = f"arm_softmax_s8_s16(input0, {', '.join(map(integer, sizes))}, output0);"
    return Kernel("arm_softmax_s8_s16", statement, c_calls.INCLUDE)
