"""The pieces of C that calls of CMSIS-NN share, for int8 and for int16."""

from collections.abc import Iterable, Sequence

from mcu_core.base.arrays import Array, Shape
from mcu_core.codegen.c_text import Fields, block, braces, indent, integer, struct
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.cmsis_nn import calls

INCLUDE = '#include <stddef.h>\n#include "arm_nnfunctions.h"'


def checked(function: str, arguments: Iterable[str | int]) -> list[str]:
    lines = [""]
    for argument in ", ".join(x if isinstance(x, str) else integer(x) for x in arguments).split():
        if len(lines[-1]) + len(argument) > 80:
            lines.append("")
        lines[-1] = f"{lines[-1]} {argument}".lstrip()
    lines[-1] += ");"
    call = [f"const arm_cmsis_nn_status status = {function}(", *indent(lines)]
    return [*call, "if (status != ARM_CMSIS_NN_SUCCESS) return status;"]


def kernel_calling(
    function: str,
    setup: Sequence[str],
    arguments: Iterable[str | int],
    scratch_bytes: int = 0,
    constants: dict[str, Array] | None = None,
) -> Kernel:
    code = "\n".join([*setup, *checked(function, arguments)])
    return Kernel(function, code, INCLUDE, constants=constants or {}, scratch_bytes=scratch_bytes)


def dims(**shapes: Shape) -> list[str]:
    return [f"static const cmsis_nn_dims {k}_dims = {braces(v)};" for k, v in shapes.items()]


def scratch_context(name: str, nbytes: int, offset: int = 0) -> str:
    start = f"(int8_t *)scratch + {offset}" if offset else "scratch"
    return f"const cmsis_nn_context {name} = {{{start if nbytes else 'NULL'}, {nbytes}}};"


def tile(pair: Shape) -> Fields:
    return {"w": pair[1], "h": pair[0]}


def activation(clamp: tuple[int, int]) -> Fields:
    return {"min": clamp[0], "max": clamp[1]}


def quantization(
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


def fully_connected_params(offsets: tuple[int, int], result: calls.Requantization) -> Fields:
    return {
        "input_offset": offsets[0],
        "filter_offset": offsets[1],
        "output_offset": result.offset,
        "activation": activation(result.clamp),
    }


def pool(call: calls.Pool, bits: int = 8) -> Kernel:
    geometry = call.geometry
    fields = {
        "stride": tile(geometry.stride),
        "padding": tile(geometry.padding),
        "activation": activation(call.clamp),
    }
    setup = [
        struct("cmsis_nn_pool_params", "params", fields),
        *dims(input=geometry.input, filter=geometry.filter, output=geometry.output),
        scratch_context("context", call.scratch_bytes),
    ]
    arguments = ["&context, &params, &input_dims, input0, &filter_dims, &output_dims, output0"]
    function = f"arm_{'avgpool' if call.kind == 'average' else 'max_pool'}_s{bits}"
    return kernel_calling(function, setup, arguments, call.scratch_bytes)


def arithmetic(call: calls.Add | calls.Mul, bits: int = 8) -> Kernel:
    counts, length, result = call.rows.counts, call.rows.length, call.result
    rows = max(counts)
    moved = " + at" if rows > 1 else ""
    arguments: list[str | int] = [f"input{i}{moved if n > 1 else ''}" for i, n in enumerate(counts)]
    if isinstance(call, calls.Add):
        function = f"arm_elementwise_add_s{bits}"
        for offset, rescale in zip(call.input_offsets, call.input_rescales, strict=True):
            arguments += [offset, int(rescale.multiplier[0]), int(rescale.shift[0])]
        arguments.append(call.left_shift)
    else:
        function = f"arm_elementwise_mul_s{bits}"
        arguments += call.input_offsets
    arguments += [f"output0{moved}", result.offset, result.multiplier, result.shift]
    lines = checked(function, [*arguments, *result.clamp, length])
    if rows > 1:
        lines = block(f"for (int32_t at = 0; at < {rows * length}; at += {length})", lines)
    overlap = {index: 0 for index, count in enumerate(counts) if count == rows}
    return Kernel(function, "\n".join(lines), INCLUDE, overlap=overlap)
