"""The lowest and highest value that each channel can hold, for any input of the graph."""

from typing import NamedTuple

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.ir.ops import wide
from mcu_core.passes.dead_channels.links import (
    DEPTHWISE,
    ELEMENTWISE,
    POOLS,
    Filters,
    channels_of,
    is_dense,
    links_of,
)


class Ranges(NamedTuple):
    low: Array
    high: Array

    @property
    def constant(self) -> Array:
        return np.asarray(self.low == self.high)

    def including(self, value: int) -> "Ranges":
        return Ranges(np.minimum(self.low, value), np.maximum(self.high, value))


def channel_ranges(graph: ir.Graph) -> dict[ir.Tensor, Ranges]:
    ranges = {tensor: _without_knowledge(tensor) for tensor in graph.tensors()}
    for op in graph.ops:
        ranges[op.output] = _after(op, ranges) or ranges[op.output]
    return ranges


def centred_input(op: Filters, given: Ranges) -> Ranges:
    """What the weights meet: the input less its zero point, or the 0 of any padding."""
    centred = Ranges(given.low - op.input.zero_point, given.high - op.input.zero_point)
    window = getattr(op, "window", ir.Window((1, 1)))
    has_gaps = isinstance(op, ir.TransposeConv2d | wide.WideTransposeConv2d)
    return centred.including(0) if has_gaps or any(window.padding) else centred


def sum_ranges(op: Filters, given: Ranges) -> Ranges:
    """Of the accumulators of a dense or depthwise layer."""
    low, high = centred_input(op, given)
    positive, negative = np.maximum(op.weights, 0), np.minimum(op.weights, 0)
    return Ranges(
        products(op, positive, low) + products(op, negative, high) + op.bias,
        products(op, positive, high) + products(op, negative, low) + op.bias,
    )


def products(op: Filters, weights: Array, channels: Array) -> Array:
    """Each filter's sum, for an input with one value in each channel."""
    if isinstance(op, DEPTHWISE):
        return np.asarray(weights.sum((0, 1), np.int64) * channels)
    # Unlike a matrix product, einsum makes no copy of all the weights in int64.
    by_tap = weights.reshape(len(weights), -1, weights.shape[-1])
    return np.asarray(np.einsum("oti,i->o", by_tap, channels.astype(np.int64)))


def _without_knowledge(tensor: ir.Tensor) -> Ranges:
    if tensor.data is not None:
        rows = tensor.data.reshape(-1, channels_of(tensor)).astype(np.int64)
        return Ranges(rows.min(0), rows.max(0))
    return Ranges(*(np.full(channels_of(tensor), limit) for limit in tensor.limits))


def _after(op: ir.Op, ranges: dict[ir.Tensor, Ranges]) -> Ranges | None:
    links = links_of(op)
    if is_dense(op) or (links and isinstance(op, DEPTHWISE)):
        assert isinstance(op, Filters)
        return Ranges(*map(op.finish, sum_ranges(op, ranges[op.input])))
    if links is None or isinstance(op, ir.Resample):
        return None
    given = ranges[op.input]
    if isinstance(op, ir.ReduceSum):
        count = op.input.shape[1]
        return Ranges(*(op.finish(count * (end - op.input.zero_point)) for end in given))
    if isinstance(op, POOLS):
        return Ranges(*(np.clip(end, *op.clamp) for end in given))
    if isinstance(op, ELEMENTWISE):
        # Not all of these are monotonic, so only constants pass through.
        known = np.logical_and.reduce(np.broadcast_arrays(*(ranges[x].constant for x in op.inputs)))
        value = np.asarray(op.compute(*(ranges[x].low for x in op.inputs)), np.int64)
        return Ranges(*(np.where(known, value, limit) for limit in op.output.limits))
    # The rest only move values.
    lowest, highest = op.output.limits
    moved = Ranges(*(np.full(channels_of(op.output), limit) for limit in (highest, lowest)))
    for link in links:
        np.minimum.at(moved.low, link.outputs, ranges[link.source].low[link.inputs])
        np.maximum.at(moved.high, link.outputs, ranges[link.source].high[link.inputs])
    if not isinstance(op, ir.Pad):
        return moved
    gets_value = (moved.low > moved.high) | any((*op.before[:-1], *op.after[:-1]))
    return Ranges(*np.where(gets_value, moved.including(op.value), moved))
