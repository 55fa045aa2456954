"""Prints bound calls as C, for the bundle."""

from typing import assert_never

from mcu_core.codegen.c_text import Fields, braces, integer, struct
from mcu_core.ir import Op
from mcu_core.model.targets import Target
from mcu_core.stages.kernels import Kernel, KernelContext, KernelLibrary
from mcu_cortex_m.cmsis_nn import calls
from mcu_cortex_m.cmsis_nn.binding import bind
from mcu_cortex_m.cmsis_nn.c_calls import (
    INCLUDE,
    activation,
    arithmetic,
    dims,
    fully_connected_params,
    kernel_calling,
    pool,
    quantization,
    scratch_context,
    tile,
)
from mcu_cortex_m.cmsis_nn.calls import Call, InstructionSet
from mcu_cortex_m.cmsis_nn.wide import wide_kernel

_CORES = {
    InstructionSet.MVE: "defined(__ARM_FEATURE_MVE)",
    InstructionSet.DSP: "defined(__ARM_FEATURE_DSP) && !defined(__ARM_FEATURE_MVE)",
    InstructionSet.SCALAR: "defined(__arm__) && !defined(__ARM_FEATURE_DSP)",
}
# By kind: the function, its parameter structure and its size function.
_CONVOLUTIONS = {
    "regular": ("arm_convolve_wrapper_s8", "conv", "arm_convolve_wrapper_s8_get_buffer_size"),
    "depthwise": (
        "arm_depthwise_conv_wrapper_s8",
        "dw_conv",
        "arm_depthwise_conv_wrapper_s8_get_buffer_size",
    ),
    "transposed": (
        "arm_transpose_conv_wrapper_s8",
        "transpose_conv",
        "arm_transpose_conv_s8_get_buffer_size",
    ),
}


class CmsisNnKernels(KernelLibrary):
    """Arguments differ by instruction set, so on any other core portable C takes over."""

    name = "cmsis-nn"
    description = "Calls of Arm's CMSIS-NN, which the user links"

    def __init__(self, instruction_set: InstructionSet) -> None:
        self.instruction_set = instruction_set
        self.condition = f"{_CORES[instruction_set]} && !defined(CMSIS_NN_USE_SINGLE_ROUNDING)"

    def supports(self, target: Target) -> bool:
        return InstructionSet.of(target) is self.instruction_set

    def select(self, op: Op, context: KernelContext) -> Kernel | None:
        call = bind(op, self.instruction_set)
        return wide_kernel(op, self.instruction_set) if call is None else _kernel(call)


def _kernel(call: Call) -> Kernel:
    match call:
        case calls.Convolution():
            return _convolution(call)
        case calls.FullyConnected():
            return _fully_connected(call)
        case calls.BatchMatmul():
            return _batch_matmul(call)
        case calls.Pool():
            return pool(call)
        case calls.Add() | calls.Mul():
            return arithmetic(call)
        case calls.Extreme():
            return _extreme(call)
        case calls.Softmax():
            sizes = (call.rows, call.length, call.multiplier, call.shift, call.diff_min)
            statement = f"arm_softmax_s8(input0, {', '.join(map(integer, sizes))}, output0);"
            return Kernel("arm_softmax_s8", statement, INCLUDE)
        case calls.Pad():
            setup = dims(input=(1, *call.input), before=(0, *call.before), after=(0, *call.after))
            arguments = f"input0, output0, {call.value}, &input_dims, &before_dims, &after_dims"
            return kernel_calling("arm_pad_s8", setup, [arguments])
        case calls.Transpose():
            return _transpose(call)
        case _:
            assert_never(call)


def _convolution(call: calls.Convolution) -> Kernel:
    function, params, size_function = _CONVOLUTIONS[call.kind]
    geometry = call.geometry
    fields: dict[str, int | Fields] = {
        "input_offset": call.input_offset,
        "output_offset": call.result.offset,
        "stride": tile(geometry.stride),
        "padding": tile(geometry.padding),
        "dilation": tile(geometry.dilation),
        "activation": activation(call.result.clamp),
    }
    scratch_bytes = call.scratch_bytes[0]
    contexts = {"context": scratch_context("context", scratch_bytes)}
    if call.kind == "depthwise":
        fields["ch_mult"] = geometry.output[3] // geometry.input[3]
    elif call.kind == "transposed":
        fields["padding_offsets"] = tile(geometry.output_padding)
        contexts["reversed"] = scratch_context("reversed", call.scratch_bytes[1], scratch_bytes)
    quant, constants = quantization(call.result, per_channel=True)
    setup = [
        struct(f"cmsis_nn_{params}_params", "params", fields),
        *dims(input=geometry.input, filter=geometry.filter, output=geometry.output),
        *dims(bias=(1, 1, 1, geometry.output[3])),
        quant,
        *contexts.values(),
    ]
    if scratch_bytes:
        # The library that gets linked may be another release than the one that sized the arena.
        asked = f"{size_function}(\n        &params, &input_dims, &filter_dims, &output_dims)"
        setup.append(f"if ({asked} > context.size) return ARM_CMSIS_NN_ARG_ERROR;")
    arguments = [
        *(f"&{name}" for name in contexts),
        "&params, &quant, &input_dims, input0, &filter_dims, weights",
        "&bias_dims, bias, &output_dims, output0",
    ]
    constants = {"weights": call.weights, "bias": call.bias, **constants}
    return kernel_calling(function, setup, arguments, sum(call.scratch_bytes), constants)


def _fully_connected(call: calls.FullyConnected) -> Kernel:
    channels, depth = call.weights.shape
    per_channel = call.result.rescale.per_channel
    quant, constants = quantization(call.result, per_channel=per_channel)
    if call.kernel_sums is None:
        context, bias = scratch_context("context", 0), "bias"
        constants["bias"] = call.bias
    else:
        pointer = "(void *)(uintptr_t)kernel_sums"
        context, bias = f"const cmsis_nn_context context = {{{pointer}, {4 * channels}}};", "NULL"
        constants["kernel_sums"] = call.kernel_sums
    fields = fully_connected_params((call.input_offset, 0), call.result)
    setup = [
        struct("cmsis_nn_fc_params", "params", fields),
        *dims(input=(call.rows, 1, 1, depth), filter=(depth, 1, 1, channels)),
        *dims(bias=(1, 1, 1, channels), output=(call.rows, 1, 1, channels)),
        quant,
        context,
    ]
    arguments = [
        "&context, &params, &quant, &input_dims, input0, &filter_dims, weights",
        f"&bias_dims, {bias}, &output_dims, output0",
    ]
    function = f"arm_fully_connected{'_per_channel' if per_channel else ''}_s8"
    return kernel_calling(function, setup, arguments, 0, {"weights": call.weights, **constants})


def _batch_matmul(call: calls.BatchMatmul) -> Kernel:
    fields = {"fc_params": fully_connected_params(call.input_offsets, call.result)}
    setup = [
        struct("cmsis_nn_bmm_params", "params", fields),
        *dims(left=(1, *call.left), right=(1, *call.right), output=(1, *call.output)),
        quantization(call.result, per_channel=False)[0],
        scratch_context("context", call.scratch_bytes),
    ]
    arguments = "&context, &params, &quant, &left_dims, input0, &right_dims, input1, &output_dims"
    return kernel_calling("arm_batch_matmul_s8", setup, [arguments, "output0"], call.scratch_bytes)


def _extreme(call: calls.Extreme) -> Kernel:
    counts = call.rows.counts
    left, right, output = ((1, 1, n, call.rows.length) for n in (*counts, max(counts)))
    arguments = ["NULL, input0, &left_dims, input1, &right_dims, output0, &output_dims"]
    return kernel_calling(
        f"arm_{call.kind}_s8", dims(left=left, right=right, output=output), arguments
    )


def _transpose(call: calls.Transpose) -> Kernel:
    rank = len(call.input)
    ones = (1,) * (4 - rank)
    setup = [
        f"static const uint32_t order[] = {braces(call.permutation)};",
        f"static const cmsis_nn_transpose_params params = {{{rank}, order}};",
        *dims(input=call.input + ones, output=call.output + ones),
    ]
    return kernel_calling(
        "arm_transpose_s8", setup, ["input0, output0, &input_dims, &output_dims, &params"]
    )
