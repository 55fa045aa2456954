"""Operators that only move data."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mcu_core.frontend.decompose.movement import rules as core_rules
from mcu_core.fx.builder import Operand, dtype_of, rank_of, shape_of
from mcu_ethos_u.rewrites.builder import NpuBuilder, movement_rules, rules

# A gather with constant indices becomes at most this many slices.
_MAX_SLICES = 64


@movement_rules.on("reshape view _unsafe_view")
def _reshape(b: NpuBuilder, x: Operand, shape: Any) -> Any:
    if not isinstance(shape, Sequence):
        return NotImplemented
    rest = math.prod(shape_of(x)) // abs(math.prod(shape))
    return b.view(x, [rest if size == -1 else size for size in shape])


@movement_rules.on("permute permute_copy")
def _permute(b: NpuBuilder, x: Operand, order: Sequence[int]) -> Any:
    return b.permute(x, order)


@movement_rules.on("transpose transpose_copy t")
def _transpose(b: NpuBuilder, x: Operand, first: int = 0, second: int = -1) -> Any:
    order = list(range(rank_of(x)))
    if order:
        order[first], order[second] = order[second], order[first]
    return b.permute(x, order)


@movement_rules.on("slice slice_copy")
def _slice(b: NpuBuilder, x: Operand, axis: int, start: Any, end: Any, step: int) -> Any:
    taken = range(shape_of(x)[axis])[start:end:step]
    if len(taken) <= 1 or step == 1:
        return b.slice(x, axis, taken.start, taken.start + len(taken))
    return b.subsample(b.slice(x, axis, start, end), axis % rank_of(x), step)


@movement_rules.on("select select_copy")
def select(b: NpuBuilder, x: Operand, axis: int, index: int) -> Any:
    shape = list(shape_of(x))
    index %= shape.pop(axis)
    return b.view(b.slice(x, axis, index, index + 1), shape)


@movement_rules.on("unbind unbind_copy")
def _unbind(b: NpuBuilder, x: Operand, axis: int) -> Any:
    return [select(b, x, axis, index) for index in range(shape_of(x)[axis])]


@movement_rules.on("split split_copy split_with_sizes split_with_sizes_copy unsafe_split")
def split(b: NpuBuilder, x: Operand, sizes: int | Sequence[int], axis: int) -> Any:
    length = shape_of(x)[axis]
    edges = (
        [*range(0, length, sizes), length] if isinstance(sizes, int) else [0, *accumulate(sizes)]
    )
    return [b.slice(x, axis, start, end) for start, end in pairwise(edges)]


@movement_rules.on("stack")
def stack(b: NpuBuilder, parts: Sequence[Operand], axis: int) -> Any:
    if len(set(map(dtype_of, parts))) > 1:
        return NotImplemented
    shape = list(shape_of(parts[0]))
    axis %= len(shape) + 1
    shape.insert(axis, 1)
    return b.cat([b.view(part, shape) for part in parts], axis)


def gather(b: NpuBuilder, x: Operand, axis: int, indices: Sequence[int]) -> Any:
    """Concatenates a slice for each run of consecutive indices."""
    runs: list[list[int]] = []
    for index in indices:
        if runs and runs[-1][1] == index:
            runs[-1][1] += 1
        else:
            runs.append([index, index + 1])
    slices = {(start, end): b.slice(x, axis, start, end) for start, end in runs}
    return b.cat([slices[start, end] for start, end in runs], axis)


def extend(b: NpuBuilder, x: Operand, axis: int, start: int, length: int) -> Any:
    """A stretch of one axis, which repeats the edge where it lies outside the tensor."""
    last = shape_of(x)[axis] - 1
    return gather(b, x, axis, [min(max(i, 0), last) for i in range(start, start + length)])


@rules.on("index_select")
def _index_select(b: NpuBuilder, x: Operand, axis: int, indices: Operand) -> Any:
    if isinstance(indices, Node) or not rank_of(x):
        return NotImplemented
    chosen = (indices.flatten() % shape_of(x)[axis]).tolist()
    if sum(second != first + 1 for first, second in pairwise(chosen)) >= _MAX_SLICES:
        return NotImplemented
    return gather(b, x, axis, chosen)


@rules.on("index")
def _index(b: NpuBuilder, x: Operand, indices: Sequence[Any]) -> Any:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    axis, index = given[0]
    if len(given) > 1 or not isinstance(index, Tensor) or index.dim() != 1:
        return NotImplemented
    return _index_select(b, x, axis, index if index.element_size() > 1 else index.nonzero())


@rules.on("flip")
def _flip(b: NpuBuilder, x: Operand, axes: Sequence[int]) -> Any:
    if not rank_of(x) or any(shape_of(x)[axis] > _MAX_SLICES for axis in axes):
        return NotImplemented
    for axis in axes:
        x = gather(b, x, axis, range(shape_of(x)[axis])[::-1])
    return x


rules["roll"] = core_rules["roll"]


@rules.on("unfold unfold_copy")
def _unfold(b: NpuBuilder, x: Operand, axis: int, size: int, step: int) -> Any:
    shape = shape_of(x)
    if not shape or (shape[axis] - size) // step >= _MAX_SLICES:
        return NotImplemented
    axis %= len(shape)
    windows = torch.arange(shape[axis]).unfold(0, size, step)
    spread = gather(b, x, axis, windows.flatten().tolist())
    apart = b.view(spread, [*shape[:axis], *windows.shape, *shape[axis + 1 :]])
    return b.permute(apart, [*range(axis + 1), *range(axis + 2, len(shape) + 1), axis + 1])


@rules.on("constant_pad_nd")
def _constant_pad(b: NpuBuilder, x: Operand, amounts: Sequence[int], value: float) -> Any:
    sides = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    return b.pad(x, sides, float(value))


@rules.on("pad")
def _pad(b: NpuBuilder, x: Operand, amounts: Sequence[int], mode: str, value: Any = None) -> Any:
    if mode == "constant":
        return _constant_pad(b, x, amounts, value or 0.0)
    for index, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        axis = rank_of(x) - 1 - index
        size = shape_of(x)[axis]
        wanted = range(-before, size + after)
        if mode == "replicate":
            x = extend(b, x, axis, -before, len(wanted))
        elif mode == "reflect":
            x = gather(b, x, axis, [size - 1 - abs(size - 1 - abs(i)) for i in wanted])
        else:
            x = gather(b, x, axis, [i % size for i in wanted])
    return x


rules.on("reflection_pad1d reflection_pad2d")(partial(_pad, mode="reflect"))
rules.on("replication_pad1d replication_pad2d")(partial(_pad, mode="replicate"))
