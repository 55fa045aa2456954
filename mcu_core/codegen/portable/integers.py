"""Exact integer arithmetic, checked indices, selection and scattering."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from mcu_core.codegen.c_text import block, c_type, integer
from mcu_core.codegen.portable.elementwise import each_element
from mcu_core.codegen.portable.loops import axes_of, nest
from mcu_core.codegen.portable.movement import index_check
from mcu_core.codegen.portable.sources import Code
from mcu_core.ir import Tensor
from mcu_core.ir.analysis.failures import arithmetic_span, can_fail, span_of
from mcu_core.ir.ops.integers import DIVISIONS, CheckedIndex, IntegerArithmetic, Select
from mcu_core.ir.ops.scatter import Scatter
from mcu_core.stages.kernels import KernelContext

# C's `/` and `%` round towards zero, and are undefined for INT32_MIN and -1.
_QUOTIENT = "(right == -1 ? -(int64_t)left : left / right)"
_REST = "(right == -1 ? 0 : left % right)"
_ROUNDED_UP = f"({_REST} != 0 && (left ^ right) < 0)"

_EXPRESSIONS = {
    "add": "(int64_t)left + right",
    "sub": "(int64_t)left - right",
    "mul": "(int64_t)left * right",
    "trunc_divide": _QUOTIENT,
    "floor_divide": f"{_QUOTIENT}\n    - {_ROUNDED_UP}",
    "fmod": _REST,
    "remainder": f"{_REST}\n    + ({_ROUNDED_UP} ? right : 0)",
    "minimum": "left < right ? left : right",
    "maximum": "left > right ? left : right",
    "bitwise_and": "left & right",
    "bitwise_or": "left | right",
    "bitwise_xor": "left ^ right",
    "eq": "left == right",
    "ne": "left != right",
    "lt": "left < right",
    "le": "left <= right",
    "gt": "left > right",
    "ge": "left >= right",
}


def _fail_if(condition: str) -> list[str]:
    return block(f"if ({condition})", ["return 2;"])


def _value(tensor: Tensor, element: str) -> str:
    """A single constant is written out, so that the C compiler can simplify a division by it."""
    low, high = span_of(tensor)
    return integer(low) if low == high else element


def arithmetic(op: IntegerArithmetic, context: KernelContext) -> Code:
    spans = [span_of(tensor) for tensor in op.inputs]
    (low, high), (lowest, highest) = arithmetic_span(op.function, *spans), op.output.limits

    def element(values: Sequence[str], index: str, channel: str) -> list[str]:
        left, right = map(_value, op.inputs, values)
        lines = [f"const int32_t left = {left}, right = {right};"]
        if op.function in DIVISIONS and spans[1][0] <= 0 <= spans[1][1]:
            if right == "0":
                return ["return 2;"]
            lines += _fail_if("right == 0")
        lines.append(f"const int64_t result = {_EXPRESSIONS[op.function]};")
        if not op.wraps and (low < lowest or high > highest):
            lines += _fail_if(f"result < {integer(lowest)} || result > {highest}")
        return [*lines, f"output0[{index}] = ({c_type(op.output.dtype)})result;"]

    # Only statements in the layer itself can fail the inference.
    return replace(each_element(op, element, [], {}), own_function=not can_fail(op, spans))


def checked_index(op: CheckedIndex, context: KernelContext) -> Code:
    def element(values: Sequence[str], index: str, channel: str) -> list[str]:
        wrapped = f"given < 0 ? given + {op.count} : given" if op.from_end else "given"
        return [
            f"const int32_t given = {values[0]};",
            *_fail_if(f"given < {op.lowest} || given >= {op.count}"),
            f"output0[{index}] = {wrapped};",
        ]

    return replace(each_element(op, element, [], {}), own_function=False)


def select(op: Select, context: KernelContext) -> Code:
    if op.input.size == 1 and all(tensor.size == op.output.size for tensor in op.inputs[1:]):
        move = f"mcu_move(output0, input0[0] ? input1 : input2, {op.output.nbytes});"
        return Code([move], ["move"], overlap={1: 0, 2: 0})

    def element(values: Sequence[str], index: str, channel: str) -> list[str]:
        return [f"output0[{index}] = {values[0]} ? {values[1]} : {values[2]};"]

    return each_element(op, element, [], {})


def scatter(op: Scatter, context: KernelContext) -> Code:
    values, indices, _ = op.inputs
    count, inner = values.shape[op.axis], math.prod(values.shape[op.axis + 1 :])
    row_bytes = inner * np.dtype(values.dtype).itemsize
    axes = axes_of(
        (math.prod(values.shape[: op.axis]), indices.size),
        output=(count * inner, 0),
        index=(0, 1),
        row=(indices.size * inner, inner),
    )

    def body(at: Mapping[str, str]) -> list[str]:
        place = f"output0[{at['output']} + {inner} * input1[{at['index']}]]"
        if inner == 1:
            return [f"{place} = input2[{at['row']}];"]
        return [f"mcu_move(&{place}, &input2[{at['row']}], {row_bytes});"]

    lines = block("if (output0 != input0)", [f"mcu_move(output0, input0, {values.nbytes});"])
    lines += nest(axes, {"output": 0, "index": 0, "row": 0}, body)
    check = index_check(indices, count)
    return Code(lines, ["move"], overlap={0: 0}, own_function=True, check=check)
