"""Portable C for the operators that only .tflite files have."""

from collections.abc import Sequence

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.codegen.c_text import Fields, struct
from mcu_core.codegen.portable.elementwise import each_element
from mcu_core.codegen.portable.rescaling import Rescaler, centred, pairs, range_fields, store
from mcu_core.codegen.portable.sources import Code
from mcu_core.codegen.portable.wide import wide_pairs, window_params
from mcu_core.ir import Op, Rescale, Tensor, q31
from mcu_core.ir.analysis.geometry import window_lead
from mcu_core.ir.ops.tflite_elementwise import (
    SIGMOID_TABLE,
    Difference,
    Divide,
    IntegerPrelu,
    WideSigmoid,
)
from mcu_core.ir.ops.tflite_rows import CoarseLogSoftmax, FineSoftmax, L2Normalize
from mcu_core.ir.ops.tflite_weighted import SequenceLstm, Svdf, WrappingConv2d
from mcu_core.stages.kernels import KernelContext


def difference(op: Difference, context: KernelContext) -> Code:
    rescaler = Rescaler()

    def element(values: Sequence[str], index: str, channel: str) -> list[str]:
        left, right = (
            rescaler.rescale(f"{centred(tensor, value)} * {1 << op.left_shift}", rescale, "", "")
            for value, tensor, rescale in zip(values, op.inputs, op.input_rescales, strict=True)
        )
        result = "difference * difference" if op.squared else "difference"
        first = f"const int32_t difference = {left}\n    - {right};"
        return [first, *rescaler.finish(op, result, index, channel)]

    return each_element(op, element, ["arithmetic"], {})


def integer_prelu(op: IntegerPrelu, context: KernelContext) -> Code:
    rescaler = Rescaler()

    def element(values: Sequence[str], index: str, channel: str) -> list[str]:
        value, slope = map(centred, op.inputs, values)
        negative = rescaler.rescale(f"value * {slope}", op.negative, "", "")
        positive = rescaler.rescale("value", op.rescale, "", "")
        return [
            f"const int32_t value = {value};",
            f"const int32_t scaled = value < 0\n    ? {negative}\n    : {positive};",
            store(op, "scaled", index),
        ]

    return each_element(op, element, ["arithmetic"], {})


def divide(op: Divide, context: KernelContext) -> Code:
    def element(values: Sequence[str], index: str, channel: str) -> list[str]:
        arguments = [*map(centred, op.inputs, values), *map(str, pairs(op.rescale)[0])]
        quotient = f"const int32_t scaled = mcu_divide({', '.join(arguments)});"
        return [quotient, store(op, "scaled", index)]

    return each_element(op, element, ["arithmetic", "tflite_rows"], {})


def wide_sigmoid(op: WideSigmoid, context: KernelContext) -> Code:
    function = "mcu_table_tanh" if op.tanh else "mcu_table_logistic"

    def element(values: Sequence[str], index: str, channel: str) -> list[str]:
        argument = f"({values[0]} * {op.multiplier} + {1 << op.shift >> 1}) >> {op.shift}"
        return [f"output0[{index}] = (int16_t){function}(table, {argument});"]

    return each_element(op, element, ["tflite_sigmoid"], {"table": SIGMOID_TABLE})


def _along_rows(op: Op, arguments: str, tables: dict[str, Array]) -> Code:
    length = op.input.shape[-1]
    call = f"mcu_{op.kind}(input0, output0, {op.input.size // length}, {length}, {arguments});"
    overlap = {0: 0} if op.output.dtype == "int8" else {}
    constants = {name: table.astype(np.int32) for name, table in tables.items()}
    return Code([call], ["tflite_rows"], constants, overlap)


def fine_softmax(op: FineSoftmax, context: KernelContext) -> Code:
    powers = q31.exp_of_negative(op.exponents())
    return _along_rows(op, f"powers, {len(powers)}", {"powers": powers})


def coarse_log_softmax(op: CoarseLogSoftmax, context: KernelContext) -> Code:
    exponents = op.exponents()
    tables = {"powers": q31.exp_of_negative(exponents), "exponents": exponents}
    return _along_rows(op, f"powers, exponents, {len(exponents)}", tables)


def l2_normalize(op: L2Normalize, context: KernelContext) -> Code:
    return _along_rows(op, str(op.input.zero_point), {})


def wrapping_conv2d(op: WrappingConv2d, context: KernelContext) -> Code:
    fields = window_params(op, op.input, op.output, op.window, op.groups)
    lines = [
        struct("mcu_wide_params", "params", {**fields, "transposed": op.transposed, "wrapping": 1}),
        "mcu_wide_conv(&params, input0, output0, weights, bias, rescales);",
    ]
    bias = op.bias.astype(np.int64)
    constants = {"weights": op.weights, "bias": bias, "rescales": pairs(op.rescale)}
    overlap = {} if op.transposed else {0: window_lead(op)}
    return Code(lines, ["wide_conv"], constants, overlap)


def _unsigned(weights: Array) -> Array:
    """With 128 added, as `mcu_dot.h` takes them."""
    return np.ascontiguousarray(weights.astype(np.int16) + 128).astype(np.uint8)


def svdf(op: Svdf, context: KernelContext) -> Code:
    state, units = op.inputs[1], op.output.shape[1]
    fields: Fields = {
        "batch": op.input.shape[0],
        "inputs": op.input.shape[1],
        "units": units,
        "rank": state.shape[1] // units,
        "memory": state.shape[2],
        "input_offset": -op.input.zero_point,
        "state_bytes": np.dtype(state.dtype).itemsize,
        "state_zero_point": state.zero_point,
        "to_state": pairs(op.to_state)[0],
        "rescale": pairs(op.rescale)[0],
        "range": range_fields(op),
    }
    lines = [
        struct("mcu_svdf_params", "params", fields),
        "mcu_svdf(&params, input0, input1, output0, output1, features, times, bias);",
    ]
    constants = {"features": _unsigned(op.feature_weights), "times": op.time_weights}
    return Code(lines, ["tflite_svdf"], constants | {"bias": op.bias})


def sequence_lstm(op: SequenceLstm, context: KernelContext) -> Code:
    def source(tensor: Tensor, rescale: Rescale) -> Fields:
        rescales = wide_pairs(rescale) if tensor.dtype == "int16" else pairs(rescale)
        return {
            "count": tensor.shape[-1],
            "offset": -tensor.zero_point,
            "rescales": rescales.ravel(),
        }

    fields: Fields = {
        "steps": op.input.shape[0],
        "batch": op.input.shape[1],
        "bytes": np.dtype(op.input.dtype).itemsize,
        "input": source(op.input, op.from_input),
        "hidden": source(op.inputs[1], op.from_hidden),
        "keep_cell": pairs(op.keep_cell)[0],
        "to_cell": pairs(op.to_cell)[0],
        "to_hidden": pairs(op.rescale)[0],
        "cell_up": max(op.cell_shift, 0),
        "cell_down": max(-op.cell_shift, 0),
        "cell_low": op.cell_clamp[0],
        "cell_high": op.cell_clamp[1],
        "range": {**range_fields(op), "zero_point": op.inputs[1].zero_point},
    }
    lines = [
        struct("mcu_lstm_params", "params", fields),
        "const mcu_lstm_weights weights = {from_input, from_hidden, bias, sigmoids};",
        "mcu_sequence_lstm(&params, &weights, input0, input1, input2, output0, output1, output2);",
    ]
    constants = {
        "from_input": _unsigned(op.input_weights.transpose(1, 2, 0)),
        "from_hidden": _unsigned(op.hidden_weights.transpose(1, 2, 0)),
        "bias": np.ascontiguousarray(op.bias.T),
        "sigmoids": SIGMOID_TABLE,
    }
    return Code(lines, ["tflite_lstm"], constants)
