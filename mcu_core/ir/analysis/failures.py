"""Which operators can fail an inference, judged by the range of each integer tensor."""

import itertools
from typing import TypeAlias

import numpy as np

from mcu_core import ir
from mcu_core.ir.ops.integers import (
    COMPARISONS,
    DIVISIONS,
    FUNCTIONS,
    CheckedIndex,
    IntegerArithmetic,
    Select,
)
from mcu_core.ir.ops.ranking import NonMaxSuppression, TopK
from mcu_core.ir.ops.scatter import Scatter

# The lowest and the highest stored value.
Span: TypeAlias = tuple[int, int]

# Their extremes lie where both inputs have theirs. For a division, the divisor must keep its sign.
_MONOTONIC = ("add", "sub", "mul", "minimum", "maximum", "floor_divide", "trunc_divide")


# What a failure means, by the kind of operator, where only its status is known.
CAUSES = {
    ir.Gather.kind: "got an index outside its table",
    Scatter.kind: "got an index outside its table",
    CheckedIndex.kind: "got an index outside its table",
    IntegerArithmetic.kind: "divided by zero, or got an integer that does not fit 32 bits",
}


def span_of(tensor: ir.Tensor) -> Span:
    """What is known without looking at the operator that writes it."""
    data = tensor.data
    return tensor.limits if data is None else (int(data.min()), int(data.max()))


def fallible_ops(graph: ir.Graph) -> list[ir.Op]:
    """Those that may meet an index out of range, an overflow or a division by zero."""
    spans: dict[ir.Tensor, Span] = {}
    found = []
    for op in graph.ops:
        given = [spans.get(tensor) or span_of(tensor) for tensor in op.inputs]
        if can_fail(op, given):
            found.append(op)
        if (span := _result(op, given)) and _within(span, op.output.limits):
            spans[op.output] = span
    return found


def can_fail(op: ir.Op, given: list[Span]) -> bool:
    """`given` has the span of each input."""
    if isinstance(op, ir.Gather | Scatter):
        return not _within(given[1], (0, op.input.shape[op.axis] - 1))
    if isinstance(op, CheckedIndex):
        return not _within(given[0], (op.lowest, op.count - 1))
    if isinstance(op, IntegerArithmetic):
        if op.function in DIVISIONS and _within((0, 0), given[1]):
            return True
        return not op.wraps and not _within(arithmetic_span(op.function, *given), op.output.limits)
    return op.may_fail


def arithmetic_span(function: str, left: Span, right: Span) -> Span:
    """Of the exact result, before any wrapping."""
    reach = max(map(abs, (*left, *right)))
    if function in COMPARISONS:
        return 0, 1
    if function == "remainder":
        return min(right[0] + 1, 0), max(right[1] - 1, 0)
    if function == "fmod":
        return min(left[0], 0), max(left[1], 0)
    if function in DIVISIONS and _within((0, 0), right):
        return -reach, reach
    if function in _MONOTONIC:
        corners = np.array(list(itertools.product(left, right)), np.int64)
        results = FUNCTIONS[function](*corners.T)
        return int(results.min()), int(results.max())
    masks = [high for low, high in (left, right) if low >= 0]
    if function == "bitwise_and" and masks:
        return 0, min(masks)
    bits = max((value if value >= 0 else ~value).bit_length() for value in (*left, *right))
    return 0 if len(masks) == 2 else -(1 << bits), (1 << bits) - 1


def _within(inner: Span, outer: Span) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _hull(spans: list[Span]) -> Span:
    return min(low for low, _ in spans), max(high for _, high in spans)


def _result(op: ir.Op, given: list[Span]) -> Span | None:
    match op:
        case ir.Reshape() | ir.Transpose() | ir.Slice() | ir.Gather() | ir.ReduceMax():
            return given[0]
        case ir.Concat():
            return _hull(given)
        case Select():
            return _hull(given[1:])
        case ir.Lookup():
            return int(op.table.min()), int(op.table.max())
        case ir.Argmax() | TopK():
            return 0, op.input.shape[1] - 1
        case NonMaxSuppression():
            return -1, op.input.shape[1] - 1
        case CheckedIndex():
            return 0, op.count - 1
        case IntegerArithmetic():
            return arithmetic_span(op.function, *given)
    return None
