"""Counters, caches, detectors and branches through ExecuTorch's portable kernels, exactly."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.codegen.pte.builder import Builder, JumpUnless, KernelCall, OptionalTensors, Value
from mcu_core.ir.analysis.failures import arithmetic_span, span_of
from mcu_core.ir.ops.integers import COMPARISONS, DIVISIONS, CheckedIndex, IntegerArithmetic, Select
from mcu_core.ir.ops.ranking import WHOLE_OVERLAP, NonMaxSuppression, TopK
from mcu_core.ir.ops.scatter import Scatter


@contextmanager
def only_if(builder: Builder, guard: Sequence[tuple[Value, bool]]) -> Iterator[None]:
    """Jumps over what is emitted inside, unless each condition has the given truth."""
    jumps = {}
    for condition, side in guard:
        is_met = _compare(builder, "ne" if side else "eq", condition.flatten(), 0)
        jumps[len(builder.instructions)] = is_met
        builder.instructions.append(JumpUnless(is_met, 0, is_met))
    yield
    for position, is_met in jumps.items():
        builder.instructions[position] = JumpUnless(is_met, len(builder.instructions), is_met)


def _as(builder: Builder, x: Value, dtype: str) -> Value:
    return x if x.dtype == dtype else builder.cast(x, builder.temporary(x.shape, dtype))


def _compare(builder: Builder, name: str, left: Value, right: Value | int) -> Value:
    other = right if isinstance(right, Value) else builder.constant([right], left.dtype)
    out = builder.temporary(np.broadcast_shapes(left.shape, other.shape), "bool")
    return builder.call(f"aten::{name}.Tensor_out", left, other, out=out)


def _fail_outside(builder: Builder, wide: Value, low: int, high: int) -> None:
    """A program cannot assert, but reading a table past its end fails it."""
    outside = builder.binary(
        "bitwise_or", _compare(builder, "lt", wide, low), _compare(builder, "gt", wide, high)
    )
    builder.take(builder.constant([0], "int8"), 0, _as(builder, outside, "int32"))


def _divide(builder: Builder, function: str, left: Value, right: Value) -> Value:
    """All four from `floor_divide`, whose kernel works in integers and fails on a zero."""
    quotient = builder.binary("floor_divide", left, right)

    def rest() -> Value:
        return builder.binary("sub", left, builder.binary("mul", quotient, right))

    if function in ("trunc_divide", "fmod"):
        inexact, negative = _compare(builder, "ne", rest(), 0), _compare(builder, "lt", quotient, 0)
        rounded_down = _as(builder, builder.binary("bitwise_and", inexact, negative), "int64")
        quotient = builder.binary("add", quotient, rounded_down)
    return quotient if function.endswith("divide") else rest()


def _arithmetic(
    builder: Builder, op: IntegerArithmetic, inputs: Sequence[Value], out: Value
) -> None:
    is_plain = op.function in COMPARISONS and inputs[0].dtype == inputs[1].dtype
    left, right = inputs if is_plain else (_as(builder, x, "int64") for x in inputs)
    if op.function in COMPARISONS:
        builder.cast(_compare(builder, op.function, left, right), out)
        return
    if op.function in DIVISIONS:
        result = _divide(builder, op.function, left, right)
    else:
        result = builder.binary(op.function, left, right)
    low, high = arithmetic_span(op.function, *map(span_of, op.inputs))
    if not op.wraps and (low < op.output.limits[0] or high > op.output.limits[1]):
        _fail_outside(builder, result, *op.output.limits)
    builder.cast(result, out)


def _checked_index(builder: Builder, op: CheckedIndex, inputs: Sequence[Value], out: Value) -> None:
    given = _as(builder, inputs[0], "int32")
    _fail_outside(builder, given, op.lowest, op.count - 1)
    is_negative = _as(builder, _compare(builder, "lt", given, 0), "int32")
    builder.binary("add", given, builder.binary("mul", is_negative, op.count), out=out)


def _select(builder: Builder, op: Select, inputs: Sequence[Value], out: Value) -> None:
    condition = inputs[0].flatten() if inputs[0].size == 1 else inputs[0]
    builder.call(
        "aten::where.self_out", _compare(builder, "ne", condition, 0), *inputs[1:], out=out
    )


def write_rows(builder: Builder, table: Value, indices: Sequence[Value], rows: Value) -> None:
    arguments = (table, OptionalTensors(tuple(indices)), rows, False, table)
    builder.instructions.append(KernelCall("aten::index_put_", arguments))


def _scatter(builder: Builder, op: Scatter, inputs: Sequence[Value], out: Value) -> None:
    old, indices, rows = inputs
    outer, count = math.prod(old.shape[: op.axis]), old.shape[op.axis]
    inner = old.size // (outer * count)
    _fail_outside(builder, indices, 0, count - 1)
    if old.view != out.view:
        builder.copy(old, out)
    places = (builder.constant(np.arange(outer)[:, None], "int32"), indices.flatten())
    table = out.reshape((outer, count, inner))
    write_rows(builder, table, places, rows.reshape((outer, indices.size, inner)))


def _top_k(builder: Builder, op: TopK, inputs: Sequence[Value], out: Value) -> None:
    """The kernel orders equal values as it likes, so each value's index is made a part of it."""
    length = inputs[0].shape[1]
    keys = builder.binary("mul", _as(builder, inputs[0], "int64"), length)
    builder.binary("sub" if op.largest else "add", keys, np.arange(length)[:, None], out=keys)
    results = tuple(builder.temporary(out.shape, "int64") for _ in range(2))
    arguments = (keys, out.shape[1], 1, op.largest, True, *results, results)
    builder.instructions.append(KernelCall("aten::topk.values", arguments))
    builder.cast(results[1], out)


def _nms(builder: Builder, op: NonMaxSuppression, inputs: Sequence[Value], out: Value) -> None:
    """A loop that keeps one box of every class in each round."""
    (batch, classes, length), count = inputs[1].shape, out.shape[2]
    boxes = _as(builder, inputs[0], "int64").reshape((batch, 1, length, 4))

    def columns(x: Value, *which: int) -> Value:
        return builder.take(x, 3, builder.constant(which, "int32"))

    def area(low: Value, high: Value) -> Value:
        sides = builder.binary("maximum", builder.binary("sub", high, low), 0)
        return builder.binary("mul", columns(sides, 0), columns(sides, 1))

    corners = columns(boxes, 0, 1), columns(boxes, 2, 3)
    low, high = (builder.binary(name, *corners) for name in ("minimum", "maximum"))
    areas = area(low, high)
    # Positive for the boxes that still wait.
    ranks = builder.binary("sub", _as(builder, inputs[1], "int64"), op.lowest_score - 1)
    ranks = ranks.reshape((batch, classes, length, 1))
    kept = builder.temporary((count, batch * classes), "int64")
    builder.call("aten::full.out", kept.shape, -1, out=kept)
    with builder.loop(range(count), kept) as place:
        best, top = (
            builder.call(
                name, ranks, axis, True, out=builder.temporary((batch, classes, 1, 1), "int64")
            )
            for name, axis in (("aten::argmax.out", 2), ("aten::amax.out", (2,)))
        )
        found, nothing = builder.temporary(best.shape, "int64"), builder.constant([-1], "int64")
        builder.call(
            "aten::where.self_out", _compare(builder, "gt", top, 0), best, nothing, out=found
        )
        write_rows(builder, kept, [place], found.reshape((1, batch * classes)))
        rows = builder.binary("add", best, length * np.arange(batch).reshape(-1, 1, 1, 1))
        best_low, best_high, best_area = (
            builder.take(x.reshape((batch * length, x.shape[3])), 0, rows).reshape(
                (batch, classes, 1, x.shape[3])
            )
            for x in (low, high, areas)
        )
        shared = area(
            builder.binary("maximum", low, best_low), builder.binary("minimum", high, best_high)
        )
        either = builder.binary("sub", builder.binary("add", areas, best_area), shared)
        allowed = builder.binary("mul", either, op.iou_threshold)
        is_apart = _compare(builder, "le", builder.binary("mul", shared, WHOLE_OVERLAP), allowed)
        is_other = _compare(builder, "ne", builder.constant(np.arange(length)[:, None]), best)
        stays = _as(builder, builder.binary("bitwise_and", is_apart, is_other), "int64")
        builder.binary("mul", ranks, stays, out=ranks)
    by_class = out.reshape((batch * classes, count))
    builder.call("aten::permute_copy.out", _as(builder, kept, "int32"), (1, 0), out=by_class)


EMITTERS: dict[type[ir.Op], Callable[[Builder, Any, Sequence[Value], Value], None]] = {
    IntegerArithmetic: _arithmetic,
    CheckedIndex: _checked_index,
    Select: _select,
    Scatter: _scatter,
    TopK: _top_k,
    NonMaxSuppression: _nms,
}
