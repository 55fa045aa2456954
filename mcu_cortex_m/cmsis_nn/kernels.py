"""Prints bound calls as C, for the bundle."""

from collections.abc import Iterable, Sequence
from typing import assert_never

from mcu_core.base.arrays import Array, Shape
from mcu_core.codegen.c_text import Fields, block, braces, indent, integer, struct
from mcu_core.ir import Op
from mcu_core.model.targets import Target
from mcu_core.stages.kernels import Kernel, KernelContext, KernelLibrary
from mcu_cortex_m.cmsis_nn import calls
from mcu_cortex_m.cmsis_nn.binding import bind
from mcu_cortex_m.cmsis_nn.calls import Call, InstructionSet

_INCLUDE = '#include <stddef.h>\n#include "arm_nnfunctions.h"'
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
        return None if call is None else _kernel(call)


def _kernel(call: Call) -> Kernel:
    match call:
        case calls.Convolution():
            return _convolution(call)
        case calls.FullyConnected():
            return _fully_connected(call)
        case calls.BatchMatmul():
            return _batch_matmul(call)
        case calls.Pool():
            return _pool(call)
        case calls.Add() | calls.Mul():
            return _arithmetic(call)
        case calls.Extreme():
            return _extreme(call)
        case calls.Softmax():
            sizes = (call.rows, call.length, call.multiplier, call.shift, call.diff_min)
            statement = f"arm_softmax_s8(input0, {', '.join(map(integer, sizes))}, output0);"
            return Kernel("arm_softmax_s8", statement, _INCLUDE)
        case calls.Pad():
            setup = _dims(input=(1, *call.input), before=(0, *call.before), after=(0, *call.after))
            arguments = f"input0, output0, {call.value}, &input_dims, &before_dims, &after_dims"
            return _simple("arm_pad_s8", setup, [arguments])
        case calls.Transpose():
            return _transpose(call)
        case _:
            assert_never(call)


def _checked(function: str, arguments: Iterable[str | int]) -> list[str]:
    lines = [""]
    for argument in ", ".join(x if isinstance(x, str) else integer(x) for x in arguments).split():
        if len(lines[-1]) + len(argument) > 80:
            lines.append("")
        lines[-1] = f"{lines[-1]} {argument}".lstrip()
    lines[-1] += ");"
    call = [f"const arm_cmsis_nn_status status = {function}(", *indent(lines)]
    return [*call, "if (status != ARM_CMSIS_NN_SUCCESS) return status;"]


def _simple(
    function: str,
    setup: Sequence[str],
    arguments: Iterable[str | int],
    scratch_bytes: int = 0,
    constants: dict[str, Array] | None = None,
) -> Kernel:
    code = "\n".join([*setup, *_checked(function, arguments)])
    return Kernel(function, code, _INCLUDE, constants=constants or {}, scratch_bytes=scratch_bytes)


def _dims(**shapes: Shape) -> list[str]:
    return [f"static const cmsis_nn_dims {k}_dims = {braces(v)};" for k, v in shapes.items()]


def _context(name: str, nbytes: int, offset: int = 0) -> str:
    start = f"(int8_t *)scratch + {offset}" if offset else "scratch"
    return f"const cmsis_nn_context {name} = {{{start if nbytes else 'NULL'}, {nbytes}}};"


def _tile(pair: Shape) -> Fields:
    return {"w": pair[1], "h": pair[0]}


def _activation(clamp: tuple[int, int]) -> Fields:
    return {"min": clamp[0], "max": clamp[1]}


def _quantization(
    result: calls.Requantization, *, per_channel: bool
) -> tuple[str, dict[str, Array]]:
    """The definition of `quant`, and the constants that it points to."""
    if not per_channel:
        fields = {"multiplier": result.multiplier, "shift": result.shift}
        return struct("cmsis_nn_per_tensor_quant_params", "quant", fields), {}
    # CMSIS-NN declares these pointers without const, and only reads through them.
    pointers = "(int32_t *)(uintptr_t)multipliers, (int32_t *)(uintptr_t)shifts"
    arrays = {"multipliers": result.rescale.multiplier, "shifts": result.rescale.shift}
    return f"const cmsis_nn_per_channel_quant_params quant = {{\n    {pointers}}};", arrays


def _convolution(call: calls.Convolution) -> Kernel:
    function, params, size_function = _CONVOLUTIONS[call.kind]
    geometry = call.geometry
    fields: dict[str, int | Fields] = {
        "input_offset": call.input_offset,
        "output_offset": call.result.offset,
        "stride": _tile(geometry.stride),
        "padding": _tile(geometry.padding),
        "dilation": _tile(geometry.dilation),
        "activation": _activation(call.result.clamp),
    }
    scratch_bytes = call.scratch_bytes[0]
    contexts = {"context": _context("context", scratch_bytes)}
    if call.kind == "depthwise":
        fields["ch_mult"] = geometry.output[3] // geometry.input[3]
    elif call.kind == "transposed":
        fields["padding_offsets"] = _tile(geometry.output_padding)
        contexts["reversed"] = _context("reversed", call.scratch_bytes[1], scratch_bytes)
    quant, constants = _quantization(call.result, per_channel=True)
    setup = [
        struct(f"cmsis_nn_{params}_params", "params", fields),
        *_dims(input=geometry.input, filter=geometry.filter, output=geometry.output),
        *_dims(bias=(1, 1, 1, geometry.output[3])),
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
    return _simple(function, setup, arguments, sum(call.scratch_bytes), constants)


def _fully_connected_params(offsets: tuple[int, int], result: calls.Requantization) -> Fields:
    return {
        "input_offset": offsets[0],
        "filter_offset": offsets[1],
        "output_offset": result.offset,
        "activation": _activation(result.clamp),
    }


def _fully_connected(call: calls.FullyConnected) -> Kernel:
    channels, depth = call.weights.shape
    per_channel = call.result.rescale.per_channel
    quant, constants = _quantization(call.result, per_channel=per_channel)
    if call.kernel_sums is None:
        context, bias = _context("context", 0), "bias"
        constants["bias"] = call.bias
    else:
        pointer = "(void *)(uintptr_t)kernel_sums"
        context, bias = f"const cmsis_nn_context context = {{{pointer}, {4 * channels}}};", "NULL"
        constants["kernel_sums"] = call.kernel_sums
    fields = _fully_connected_params((call.input_offset, 0), call.result)
    setup = [
        struct("cmsis_nn_fc_params", "params", fields),
        *_dims(input=(call.rows, 1, 1, depth), filter=(depth, 1, 1, channels)),
        *_dims(bias=(1, 1, 1, channels), output=(call.rows, 1, 1, channels)),
        quant,
        context,
    ]
    arguments = [
        "&context, &params, &quant, &input_dims, input0, &filter_dims, weights",
        f"&bias_dims, {bias}, &output_dims, output0",
    ]
    function = f"arm_fully_connected{'_per_channel' if per_channel else ''}_s8"
    return _simple(function, setup, arguments, 0, {"weights": call.weights, **constants})


def _batch_matmul(call: calls.BatchMatmul) -> Kernel:
    fields = {"fc_params": _fully_connected_params(call.input_offsets, call.result)}
    setup = [
        struct("cmsis_nn_bmm_params", "params", fields),
        *_dims(left=(1, *call.left), right=(1, *call.right), output=(1, *call.output)),
        _quantization(call.result, per_channel=False)[0],
        _context("context", call.scratch_bytes),
    ]
    arguments = "&context, &params, &quant, &left_dims, input0, &right_dims, input1, &output_dims"
    return _simple("arm_batch_matmul_s8", setup, [arguments, "output0"], call.scratch_bytes)


def _pool(call: calls.Pool) -> Kernel:
    geometry = call.geometry
    fields = {
        "stride": _tile(geometry.stride),
        "padding": _tile(geometry.padding),
        "activation": _activation(call.clamp),
    }
    setup = [
        struct("cmsis_nn_pool_params", "params", fields),
        *_dims(input=geometry.input, filter=geometry.filter, output=geometry.output),
        _context("context", call.scratch_bytes),
    ]
    arguments = ["&context, &params, &input_dims, input0, &filter_dims, &output_dims, output0"]
    function = "arm_avgpool_s8" if call.kind == "average" else "arm_max_pool_s8"
    return _simple(function, setup, arguments, call.scratch_bytes)


def _arithmetic(call: calls.Add | calls.Mul) -> Kernel:
    counts, length, result = call.rows.counts, call.rows.length, call.result
    rows = max(counts)
    moved = " + at" if rows > 1 else ""
    arguments: list[str | int] = [f"input{i}{moved if n > 1 else ''}" for i, n in enumerate(counts)]
    if isinstance(call, calls.Add):
        function = "arm_elementwise_add_s8"
        for offset, rescale in zip(call.input_offsets, call.input_rescales, strict=True):
            arguments += [offset, int(rescale.multiplier[0]), int(rescale.shift[0])]
        arguments.append(call.left_shift)
    else:
        function = "arm_elementwise_mul_s8"
        arguments += call.input_offsets
    arguments += [f"output0{moved}", result.offset, result.multiplier, result.shift]
    lines = _checked(function, [*arguments, *result.clamp, length])
    if rows > 1:
        lines = block(f"for (int32_t at = 0; at < {rows * length}; at += {length})", lines)
    overlap = {index: 0 for index, count in enumerate(counts) if count == rows}
    return Kernel(function, "\n".join(lines), _INCLUDE, overlap=overlap)


def _extreme(call: calls.Extreme) -> Kernel:
    counts = call.rows.counts
    left, right, output = ((1, 1, n, call.rows.length) for n in (*counts, max(counts)))
    arguments = ["NULL, input0, &left_dims, input1, &right_dims, output0, &output_dims"]
    return _simple(f"arm_{call.kind}_s8", _dims(left=left, right=right, output=output), arguments)


def _transpose(call: calls.Transpose) -> Kernel:
    rank = len(call.input)
    ones = (1,) * (4 - rank)
    setup = [
        f"static const uint32_t order[] = {braces(call.permutation)};",
        f"static const cmsis_nn_transpose_params params = {{{rank}, order}};",
        *_dims(input=call.input + ones, output=call.output + ones),
    ]
    return _simple(
        "arm_transpose_s8", setup, ["input0, output0, &input_dims, &output_dims, &params"]
    )
