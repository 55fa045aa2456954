"""Pools, reductions and resampling."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.codegen.c_text import Fields, block, integer, struct
from mcu_core.codegen.portable.loops import Loop, axes_of, nest, unrolling
from mcu_core.codegen.portable.rescaling import Rescaler, centred, window_fields
from mcu_core.codegen.portable.sources import Code
from mcu_core.ir import Argmax, AvgPool, Op, Pool, ReduceMax, ReduceSum, Resample
from mcu_core.ir.analysis.geometry import window_lead
from mcu_core.ir.analysis.overlap import lead
from mcu_core.ir.analysis.strides import strides_of
from mcu_core.stages.kernels import KernelContext

_SUM = "result += {0};"
_MAXIMUM = "result = {0} > result ? {0} : result;"


def _fold(
    op: Op,
    outer: Sequence[Loop],
    inner: Sequence[Loop],
    start: str,
    step: str,
    end: Callable[[str, str], list[str]],
    unroll: int,
) -> list[str]:
    """For each output: `start`, `step` on each of its inputs, and `end` of index and channel."""

    def one_input(at: Mapping[str, str]) -> list[str]:
        return [step.format(f"first[{at['input']}]", at.get("position"))]

    def one_output(at: Mapping[str, str]) -> list[str]:
        operands = dict.fromkeys(inner[0].strides if inner else ["input", "position"], 0)
        return [
            f"const {op.input.dtype}_t *const first = &input0[{at['input']}];",
            start,
            *nest(inner, operands, one_input, unroll=unroll, counter="k"),
            *end(at["output"], at["channel"]),
        ]

    return nest(outer, {"input": 0, "output": 0, "channel": 0}, one_output)


def pool(op: Pool, context: KernelContext) -> Code:
    window, is_average = op.window, isinstance(op, AvgPool)
    overlap = {0: window_lead(op)}
    if any(window.padding):
        fields: Fields = {
            "batch": op.input.shape[0],
            "channels": op.input.shape[3],
            "average": is_average,
            "low": op.clamp[0],
            "high": op.clamp[1],
            **window_fields(op.input, op.output, window),
        }
        call = [struct("mcu_pool_params", "params", fields), "mcu_pool(&params, input0, output0);"]
        return Code(call, ["pool"], overlap=overlap)

    image, row, pixel, _ = strides_of(op.input.shape)
    steps = (image, row * window.stride[0], pixel * window.stride[1], 1)
    shape = op.output.shape
    outer = axes_of(shape, input=steps, output=strides_of(shape), channel=(0, 0, 0, 0))
    inner = axes_of(window.size, input=(row * window.dilation[0], pixel * window.dilation[1]))
    count = window.size[0] * window.size[1]

    def end(index: str, channel: str) -> list[str]:
        value = "result"
        if is_average:
            value = f"(result < 0 ? result - {count // 2} : result + {count // 2}) / {count}"
        if tuple(op.clamp) != (-128, 127):
            value = f"mcu_clamp({value}, {op.clamp[0]}, {op.clamp[1]})"
        return [f"output0[{index}] = (int8_t)({value});"]

    start, step = (0, _SUM) if is_average else (-128, _MAXIMUM)
    lines = _fold(op, outer, inner, f"int32_t result = {start};", step, end, unrolling(context, 8))
    return Code(lines, ["arithmetic"], overlap=overlap, own_function=True)


def reduction(op: ReduceSum | ReduceMax | Argmax, context: KernelContext) -> Code:
    outer, count, inner = op.input.shape
    lowest = integer(np.iinfo(op.input.dtype).min)
    rescaler = Rescaler()
    if isinstance(op, ReduceSum):
        start = f"uint32_t result = {-count * op.input.zero_point % 2**32}u;"
        step = "result += (uint32_t){0};"
    elif isinstance(op, ReduceMax):
        start, step = f"int32_t result = {lowest};", _MAXIMUM
    else:
        start = f"int32_t result = 0, best = {lowest};"
        step = "\n".join(["if ({0} > best) {{", "    best = {0};", "    result = {1};", "}}"])

    def end(index: str, channel: str) -> list[str]:
        if isinstance(op, ReduceSum):
            return rescaler.finish(op, "(int32_t)result", index, channel)
        return [f"output0[{index}] = ({op.output.dtype}_t)result;"]

    by_channel = isinstance(op, ReduceSum) and op.rescale.per_channel
    outputs = axes_of(
        (outer, inner), input=(count * inner, 1), output=(inner, 1), channel=(0, int(by_channel))
    )
    inputs = axes_of((count,), input=(inner,), position=(1,))
    unroll = 1 if isinstance(op, Argmax) else unrolling(context, 8)
    lines = _fold(op, outputs, inputs, start, step, end, unroll)

    firsts = np.add.outer(np.arange(outer) * count * inner, np.arange(inner))
    reads = firsts * np.dtype(op.input.dtype).itemsize
    ends = np.arange(1, outer * inner + 1) * np.dtype(op.output.dtype).itemsize
    overlap = {0: lead(reads, ends, buffered=True)}
    return Code(lines, ["arithmetic"], rescaler.tables, overlap, own_function=True)


def resample(op: Resample, context: KernelContext) -> Code:
    batch, height, width, channels = op.input.shape
    (rows, row_taps), (columns, column_taps) = op.rows.shape, op.columns.shape
    shape = (batch, rows, columns, channels)
    strides = {
        "input": (height * width * channels, 0, 0, 1),
        "row": (0, row_taps, 0, 0),
        "column": (0, 0, column_taps, 0),
        "output": strides_of(shape),
        "channel": (0, 0, 0, int(op.rescale.per_channel)),
    }
    rescaler = Rescaler()

    def tap(at: Mapping[str, str]) -> list[str]:
        value = centred(op.input, f"line[columns[{at['column']}]]")
        return [f"across += {value} * column_weights[{at['column']}];"]

    def body(at: Mapping[str, str]) -> list[str]:
        taps = axes_of((column_taps,), column=(1,))
        line = [
            f"const int8_t *const line = &input0[{at['input']} + rows[{at['row']} + j]];",
            "int32_t across = 0;",
            *nest(taps, {"column": at["column"]}, tap, unroll=unrolling(context, 2), counter="k"),
            f"sum += across * row_weights[{at['row']} + j];",
        ]
        return [
            "int32_t sum = 0;",
            *block(f"for (int32_t j = 0; j < {row_taps}; ++j)", line),
            *rescaler.finish(op, "sum", at["output"], at["channel"]),
        ]

    lines = nest(axes_of(shape, **strides), dict.fromkeys(strides, 0), body)
    constants: dict[str, Array] = {
        "rows": (op.rows * width * channels).astype(np.int32),
        "row_weights": op.row_weights.astype(np.int16),
        "columns": (op.columns * channels).astype(np.int32),
        "column_weights": op.column_weights.astype(np.int16),
    }
    firsts = np.add.outer(np.arange(batch) * height, op.rows.min(axis=1)) * width * channels
    ends = np.arange(1, batch * rows + 1) * columns * channels
    overlap = {0: lead(firsts, ends)}
    return Code(lines, ["arithmetic"], constants | rescaler.tables, overlap, own_function=True)
