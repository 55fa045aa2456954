"""Splits a mean, sum or maximum over a whole window in two, so that history holds subtotals.

A mean over 13 rows of 5 pixels would keep all 65 pixels for the next call. Split, it sums each new
row once, keeps the 13 sums, and adds those up.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.ir.editing import GraphEditor, without_unused_ops
from mcu_core.passes.streaming.timelines import Timeline, Timelines

# Fewer terms than this take no more bytes than their sum in int16.
_FEWEST_TERMS = 3
_INT16 = (-32768, 32767)


def with_subtotals(graph: ir.Graph, timelines: Timelines) -> ir.Graph:
    """The same bytes for each window."""
    editor, is_split = GraphEditor(graph), False
    reshaped = {op.output: op.input for op in graph.ops if isinstance(op, ir.Reshape)}
    for op in filter(_takes_all_pixels, graph.ops):
        # Flattening the pixels hides the axis of time, unless that is their first.
        source = op.input if op.input in timelines.of else reshaped.get(op.input, op.input)
        line = timelines.of.get(source)
        if line and line.steady and source.shape[line.axis + 1 :][-1:] == op.input.shape[-1:]:
            is_split |= _split(editor, op, source, line)
    return without_unused_ops(editor.graph()) if is_split else graph


def _takes_all_pixels(op: ir.Op) -> bool:
    """Whether it reduces one int8 image or sequence to a value for each channel."""
    if isinstance(op, ir.Pool):
        is_global = op.window.size == op.input.shape[1:3] and not any(op.window.padding)
    else:
        is_global = isinstance(op, ir.ReduceSum | ir.ReduceMax)
    return is_global and op.input.dtype == "int8" and op.input.shape[0] == 1


def _split(editor: GraphEditor, op: ir.Op, source: ir.Tensor, line: Timeline) -> bool:
    rows, channels = source.shape[line.axis], source.shape[-1]
    pixels, ahead_of_time = source.size // channels, math.prod(source.shape[: line.axis])
    # Each subtotal is of rows that arrive together.
    groups = rows // math.gcd(rows, int(line.shift), line.steady.start, line.steady.stop)
    terms, sums = pixels // groups, isinstance(op, ir.AvgPool | ir.ReduceSum)
    if terms < _FEWEST_TERMS or (sums and terms * 255 > _INT16[1]):
        return False
    ending: dict[str, Any] = {}
    if isinstance(op, ir.AvgPool):
        if (division := _division(pixels)) is None:
            return False
        ending = {"rescale": division, "clamp": op.clamp}
    elif isinstance(op, ir.ReduceSum):
        ending = {"rescale": op.rescale, "clamp": op.clamp}
    elif isinstance(op, ir.MaxPool) and op.clamp != op.output.limits:
        return False

    # An average pool rounds the mean of the stored values, whatever their zero point.
    is_pool = isinstance(op, ir.Pool)
    values = replace(op.input, zero_point=0) if is_pool else op.input
    subtotal = replace(values, dtype="int16", zero_point=0) if sums else values
    kind = ir.ReduceSum if sums else ir.ReduceMax
    exact = {"rescale": ir.Rescale.of(1.0), "clamp": _INT16} if sums else {}

    def viewed(tensor: ir.Tensor, *shape: int) -> ir.Tensor:
        view = editor.tensor(values if tensor is source else subtotal, f"{op.name}.terms", shape)
        return editor.make(view, ir.Reshape, [tensor])

    def reduced(tensor: ir.Tensor, outer: int, count: int) -> ir.Tensor:
        inner = tensor.size // outer // count
        result = editor.tensor(subtotal, f"{op.name}.subtotals", (outer, inner))
        return editor.make(result, kind, [viewed(tensor, outer, count, inner)], **exact)

    partial = reduced(source, 1, ahead_of_time) if ahead_of_time > 1 else source
    if terms > ahead_of_time:
        partial = reduced(partial, groups, terms // ahead_of_time)
    total = editor.tensor(values, f"{op.name}.total", (1, channels)) if is_pool else op.output
    editor.make(total, kind, [viewed(partial, 1, groups, channels)], **ending)
    if is_pool:
        editor.make(op.output, ir.Reshape, [total])
    return True


def _division(count: int) -> ir.Rescale | None:
    """Divides every sum of so many int8 values as an average pool does, if a rescale can.

    A multiplier just above 1 / count pushes exact halves away from zero.
    """
    rescale = ir.Rescale(np.array([2**31 // count + 1], np.int32), np.zeros(1, np.int32))
    totals = np.arange(-128 * count, 127 * count + 1)
    means = np.sign(totals) * ((np.abs(totals) + count // 2) // count)
    return rescale if np.array_equal(rescale.apply(totals), means) else None
