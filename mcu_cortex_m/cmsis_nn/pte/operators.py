"""Prints bound calls as `cortex_m` operators. `rewrites` has left only what they can express."""

from collections.abc import Sequence
from dataclasses import replace
from typing import assert_never

import numpy as np

from mcu_core.base.arrays import Array, Shape
from mcu_core.codegen.pte.builder import Builder, Value
from mcu_cortex_m.cmsis_nn import calls
from mcu_cortex_m.cmsis_nn.binding import pointwise
from mcu_cortex_m.cmsis_nn.calls import Call, InstructionSet

_INT8 = (-128, 127)
_ADD_LEFT_SHIFT = 20


def has_operator(call: Call) -> bool:
    """The operators fix or derive some of what CMSIS-NN takes freely."""
    if isinstance(call, calls.Add):
        return call.left_shift == _ADD_LEFT_SHIFT
    return not isinstance(call, calls.Pool) or _ceil_mode(call.geometry) is not None


def _ceil_mode(geometry: calls.Geometry) -> bool | None:
    """The mode in which even padding gives this output size, if there is one."""
    sizes = zip(
        geometry.input[1:3], geometry.filter[1:3], geometry.stride, geometry.padding, strict=True
    )
    floor, ceil = [], []
    for size, window, stride, padding in sizes:
        last, rest = divmod(size + 2 * padding - window, stride)
        floor.append(last + 1)
        ceil.append(last + 1 + (rest > 0 and last >= 0 and (last + 1) * stride < size + padding))
    found = list(geometry.output[1:3])
    return False if found == floor else True if found == ceil else None


def emit_call(
    builder: Builder, call: Call, inputs: Sequence[Value], out: Value, isa: InstructionSet
) -> None:
    source = inputs[0]
    match call:
        case calls.Convolution():
            _convolution(builder, call, source, out)
        case calls.FullyConnected() if call.result.rescale.per_channel:
            # The linear operator reads only its first multiplier.
            _convolution(builder, pointwise(call, isa), source, out)
        case calls.FullyConnected():
            _linear(builder, call, source, out)
        case calls.BatchMatmul():
            _batch_matmul(builder, call, inputs, out)
        case calls.Pool():
            _pool(builder, call, source, out)
        case calls.Add() | calls.Mul():
            _arithmetic(builder, call, inputs, out)
        case calls.Extreme():
            counts, length = call.rows.counts, call.rows.length
            pair = [x.reshape((count, length)) for x, count in zip(inputs, counts, strict=True)]
            builder.call(
                f"cortex_m::{call.kind}.out", *pair, out=out.reshape((max(counts), length))
            )
        case calls.Softmax():
            shape = (call.rows, call.length)
            # The input's zero point cancels out, and the kernel ignores it.
            arguments = (1, 0, -128, call.multiplier, call.shift, call.diff_min)
            source, out = source.reshape(shape), out.reshape(shape)
            builder.call("cortex_m::softmax.out", source, *arguments, out=out)
        case calls.Pad():
            # On four axes, the operator would take some shapes for channels-last ones.
            padded = list(map(sum, zip(call.input, call.before, call.after, strict=True)))
            pads = (source.reshape(call.input), (0, *call.before), (0, *call.after))
            builder.call("cortex_m::pad.out", *pads, call.value, out=out.reshape(padded))
        case calls.Transpose():
            source, out = source.reshape(call.input), out.reshape(call.output)
            builder.call("cortex_m::transpose.out", source, call.permutation, out=out)
        case _:
            assert_never(call)


def look_up(builder: Builder, source: Value, table: Array, out: Value) -> None:
    """`table` holds the output byte for each input byte, read as int8 from -128."""
    source, out = (value.reshape(source.shape, "int8") for value in (source, out))
    lut = builder.constant(table.view(np.int8))
    builder.call("cortex_m::quantized_activation.out", source, lut, out=out)


def _clamp(builder: Builder, value: Value, clamp: tuple[int, int]) -> None:
    """For the operators that take no activation range."""
    if tuple(clamp) != _INT8:
        look_up(builder, value, np.clip(np.arange(-128, 128), *clamp).astype(np.int8), value)


def _convolution(builder: Builder, call: calls.Convolution, source: Value, out: Value) -> None:
    geometry, result = call.geometry, call.result
    window: list[Shape | int] = [geometry.stride, geometry.padding, geometry.dilation]
    name = "conv2d"
    if call.kind == "depthwise":
        name = "depthwise_conv2d"
        window.append(geometry.output[3] // geometry.input[3])
    elif call.kind == "transposed":
        name = "transpose_conv2d"
        window.insert(2, geometry.output_padding)
    builder.call(
        f"cortex_m::quantized_{name}_nhwc.out",
        source.reshape(geometry.input),
        builder.constant(call.weights),
        builder.constant(call.bias),
        *window,
        call.input_offset,
        result.offset,
        builder.constant(result.rescale.multiplier),
        builder.constant(result.rescale.shift),
        *result.clamp,
        *map(builder.scratch, call.scratch_bytes),
        out=out.reshape(geometry.output),
    )


def _linear(builder: Builder, call: calls.FullyConnected, source: Value, out: Value) -> None:
    (channels, depth), result = call.weights.shape, call.result
    builder.call(
        "cortex_m::quantized_linear.out",
        source.reshape((call.rows, depth)),
        builder.constant(call.weights),
        # Helium ignores the bias, but without it another core would be wrong and not know.
        builder.constant(call.bias),
        None if call.kernel_sums is None else builder.constant(call.kernel_sums),
        call.input_offset,
        0,
        result.offset,
        (result.multiplier,),
        (result.shift,),
        *result.clamp[::-1],
        out=out.reshape((call.rows, channels)),
    )


def _batch_matmul(
    builder: Builder, call: calls.BatchMatmul, inputs: Sequence[Value], out: Value
) -> None:
    builder.call(
        "cortex_m::quantized_batch_matmul.out",
        inputs[0].reshape(call.left),
        call.input_offsets[0],
        inputs[1].reshape(call.right),
        call.input_offsets[1],
        call.result.offset,
        call.result.multiplier,
        call.result.shift,
        builder.scratch(call.scratch_bytes),
        out=out.reshape(call.output),
    )
    _clamp(builder, out, call.result.clamp)


def _pool(builder: Builder, call: calls.Pool, source: Value, out: Value) -> None:
    geometry = call.geometry
    window = (source.reshape(geometry.input), geometry.filter[1:3], geometry.stride)
    out = out.reshape(geometry.output)
    # Both kernels work on stored values, so zero points are 0 and the multiplier stands for 1.
    if call.kind == "max":
        arguments = (geometry.padding, (1, 1), False, 0, 0, *call.clamp)
        builder.call("cortex_m::quantized_max_pool2d_nhwc.out", *window, *arguments, out=out)
        return
    scratch = builder.scratch(call.scratch_bytes)
    rest = (geometry.padding, _ceil_mode(geometry), 0, 2**30, 1, scratch)
    builder.call("cortex_m::quantized_avg_pool2d_nhwc.out", *window, *rest, out=out)
    _clamp(builder, out, call.clamp)


def _arithmetic(
    builder: Builder, call: calls.Add | calls.Mul, inputs: Sequence[Value], out: Value
) -> None:
    counts, result = call.rows.counts, call.result

    def as_rows(value: Value, count: int) -> Value:
        if max(counts) == 1:
            return value.flatten()
        # The operators broadcast only over the channels of channels-last NCHW tensors.
        return replace(value, shape=(1, call.rows.length, count, 1), channels_last=True)

    arguments: list[Value | int] = []
    for index, value in enumerate(inputs):
        arguments += [as_rows(value, counts[index]), -call.input_offsets[index]]
        if isinstance(call, calls.Add):
            rescale = call.input_rescales[index]
            arguments += [int(rescale.multiplier[0]), int(rescale.shift[0])]
    arguments += [result.offset, result.multiplier, result.shift]
    rows = as_rows(out, max(counts))
    if isinstance(call, calls.Add):
        builder.call("cortex_m::quantized_add.out", *arguments, *result.clamp, out=rows)
    else:
        builder.call("cortex_m::quantized_mul.out", *arguments, out=rows)
        _clamp(builder, out, result.clamp)
