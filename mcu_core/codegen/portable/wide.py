"""Portable C for the wide operators."""

from collections.abc import Mapping
from dataclasses import replace

from mcu_core.base.arrays import Array
from mcu_core.codegen.c_text import Fields, integer, struct
from mcu_core.codegen.portable.loops import axes_of, nest, unrolling
from mcu_core.codegen.portable.rescaling import centred, pairs, range_fields, window_fields
from mcu_core.codegen.portable.sources import Code
from mcu_core.ir import Rescale, Rescaling, Tensor, Window
from mcu_core.ir.analysis.geometry import window_lead
from mcu_core.ir.analysis.overlap import row_lead
from mcu_core.ir.analysis.strides import strides_of
from mcu_core.ir.ops.wide import (
    WideAvgPool,
    WideConv2d,
    WideDepthwiseConv2d,
    WideLinear,
    WideMatmul,
    WidePool,
    WideTransposeConv2d,
    WideWeighted,
    reduced_multiplier,
)
from mcu_core.ir.ops.wide_softmax import EXP_TABLE, RECIPROCAL_TABLE, WideSoftmax
from mcu_core.stages.kernels import KernelContext


def wide_pairs(rescale: Rescale) -> Array:
    """Rows of the reduced multiplier and the bits to shift out."""
    return pairs(Rescale(reduced_multiplier(rescale), 15 - rescale.shift))


def window_params(
    op: Rescaling, source: Tensor, output: Tensor, window: Window, groups: int
) -> Fields:
    """The fields of `mcu_wide_params`, but for `transposed` and `wrapping`."""
    return {
        "batch": source.shape[0],
        "groups": groups,
        "group_inputs": source.shape[3] // groups,
        "group_outputs": output.shape[3] // groups,
        "input_bytes": source.itemsize,
        "output_bytes": output.itemsize,
        "input_offset": -source.zero_point,
        "rescale_step": 2 * op.rescale.per_channel,
        "range": range_fields(op),
        **window_fields(source, output, window),
    }


def _windowed(
    op: WideWeighted, function: str, source: Tensor, output: Tensor, window: Window, groups: int
) -> Code:
    fields = window_params(op, source, output, window, groups)
    transposed = isinstance(op, WideTransposeConv2d)
    lines = [
        struct("mcu_wide_params", "params", {**fields, "transposed": transposed}),
        f"mcu_{function}(&params, input0, output0, weights, bias, rescales);",
    ]
    constants = {"weights": op.weights, "bias": op.bias, "rescales": wide_pairs(op.rescale)}
    return Code(lines, [function], constants)


def conv2d(op: WideConv2d, context: KernelContext) -> Code:
    code = _windowed(op, "wide_conv", op.input, op.output, op.window, op.groups)
    return replace(code, overlap={0: window_lead(op)})


def depthwise_conv2d(op: WideDepthwiseConv2d, context: KernelContext) -> Code:
    code = _windowed(op, "wide_depthwise", op.input, op.output, op.window, op.input.shape[3])
    return replace(code, overlap={0: window_lead(op)})


def transpose_conv2d(op: WideTransposeConv2d, context: KernelContext) -> Code:
    return _windowed(op, "wide_conv", op.input, op.output, op.window, op.groups)


def linear(op: WideLinear, context: KernelContext) -> Code:
    rows = op.input.size // op.input.shape[-1]
    source, output = (replace(t, shape=(1, 1, rows, t.shape[-1])) for t in (op.input, op.output))
    code = _windowed(op, "wide_conv", source, output, Window((1, 1)), 1)
    return replace(code, overlap={0: row_lead(rows, source.nbytes // rows, output.nbytes // rows)})


def matmul(op: WideMatmul, context: KernelContext) -> Code:
    left, right = op.inputs
    left_batch, left_row, _ = strides_of(left.shape)
    right_batch, right_row, _ = strides_of(right.shape)
    strides = {
        "left": (left_batch, left_row, 0),
        "right": (right_batch, 0, right_row),
        "output": strides_of(op.output.shape),
        "rescale": (0, 0, 2 * op.rescale.per_channel),
    }
    depth = axes_of(left.shape[-1:], left=(1,), right=(1,))
    limits = f"{op.output.zero_point}, {op.clamp[0]}, {op.clamp[1]}"

    def product(at: Mapping[str, str]) -> list[str]:
        x, y = centred(left, f"x[{at['left']}]"), centred(right, f"y[{at['right']}]")
        return [f"sum += (int32_t){x} * {y};"]

    def dot(at: Mapping[str, str]) -> list[str]:
        return [
            f"const {left.dtype}_t *const x = &input0[{at['left']}];",
            f"const {right.dtype}_t *const y = &input1[{at['right']}];",
            "int64_t sum = 0;",
            *nest(depth, {"left": 0, "right": 0}, product, unroll=unrolling(context), counter="k"),
            f"const int32_t scaled = mcu_wide_rescale(sum, &rescales[{at['rescale']}]);",
            f"output0[{at['output']}] = ({op.output.dtype}_t)mcu_stored(scaled, {limits});",
        ]

    lines = nest(axes_of(op.output.shape, **strides), dict.fromkeys(strides, 0), dot)
    return Code(lines, ["wide"], {"rescales": wide_pairs(op.rescale)}, own_function=True)


def pool(op: WidePool, context: KernelContext) -> Code:
    fields: Fields = {
        "batch": op.input.shape[0],
        "channels": op.input.shape[3],
        "average": isinstance(op, WideAvgPool),
        "low": op.clamp[0],
        "high": op.clamp[1],
        **window_fields(op.input, op.output, op.window),
    }
    lines = [
        struct("mcu_wide_pool_params", "params", fields),
        "mcu_wide_pool(&params, input0, output0);",
    ]
    return Code(lines, ["wide_pool"], overlap={0: window_lead(op)})


def softmax(op: WideSoftmax, context: KernelContext) -> Code:
    length = op.input.shape[-1]
    sizes = f"{op.input.size // length}, {length}, {integer(op.multiplier)}, {op.shift}"
    call = f"mcu_wide_softmax(input0, output0, {sizes}, powers, reciprocals);"
    tables = {"powers": EXP_TABLE, "reciprocals": RECIPROCAL_TABLE}
    return Code([call], ["wide_softmax"], tables, {0: 0})
