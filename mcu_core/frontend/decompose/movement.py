"""Operators that only move values."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from mcu_core.frontend.decompose.decomposer import Decomposer, UnsupportedError, require_float
from mcu_core.frontend.decompose.indices import require_exact
from mcu_core.fx.builder import Operand, aten, rank_of, shape_of
from mcu_core.fx.cleanup import Rules

rules = Rules()


# The builder has already normalised these.
rules["reshape"] = lambda b, *arguments: b.keep(aten.reshape.default, *arguments)
rules["expand"] = lambda b, x, shape, _: b.keep(aten.expand.default, x, shape)


@rules.on("permute permute_copy")
def _permute(b: Decomposer, x: Operand, order: Sequence[int]) -> Any:
    axes = [axis % len(order) for axis in order]
    return x if axes == sorted(axes) else b.keep(aten.permute.default, x, axes)


@rules.on("transpose transpose_copy swapaxes swapdims")
def _transpose(b: Decomposer, x: Operand, first: int, second: int) -> Any:
    return b.transpose(x, first, second)


@rules.on("t t_copy numpy_T")
def _reverse_axes(b: Decomposer, x: Operand) -> Any:
    return b.permute(x, range(rank_of(x))[::-1])


@rules.on("cat")
def _cat(b: Decomposer, parts: list[Operand], axis: int) -> Any:
    dtype = b.evaluate(aten.cat.default, (parts, axis), {}).dtype
    joined = b.keep(aten.cat.default, [b.cast(part, dtype) for part in parts], axis)
    b.inherit_bound(joined, parts)
    return joined


@rules.on("stack")
def _stack(b: Decomposer, parts: list[Operand], axis: int) -> Any:
    shape = list(shape_of(parts[0]))
    shape.insert(axis % (len(shape) + 1), 1)
    return b.cat([b.reshape(part, shape) for part in parts], axis)


@rules.on("select select_copy")
def _select(b: Decomposer, x: Operand, axis: int, index: int) -> Any:
    shape = list(shape_of(x))
    index %= shape.pop(axis)
    return b.reshape(b.slice(x, axis, index, index + 1), shape)


@rules.on("split split_copy split_with_sizes split_with_sizes_copy unsafe_split")
def _split(b: Decomposer, x: Operand, sizes: Any, axis: int) -> Any:
    if isinstance(sizes, int):
        sizes = [sizes] * -(-shape_of(x)[axis] // sizes)
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [b.slice(x, axis, start, end) for start, end in edges]


@rules.on("chunk unsafe_chunk")
def _chunk(b: Decomposer, x: Operand, count: int, axis: int) -> Any:
    return _split(b, x, -(-shape_of(x)[axis] // count), axis)


@rules.on("unbind unbind_copy")
def _unbind(b: Decomposer, x: Operand, axis: int) -> Any:
    return [_select(b, x, axis, index) for index in range(shape_of(x)[axis])]


@rules.on("flip")
def _flip(b: Decomposer, x: Operand, axes: Sequence[int]) -> Any:
    for axis in axes:
        x = b.take(x, axis, torch.arange(shape_of(x)[axis]).flip(0))
    return x


@rules.on("roll")
def _roll(b: Decomposer, x: Operand, shifts: Sequence[int], axes: Sequence[int]) -> Any:
    if not axes:
        return b.reshape(_roll(b, b.reshape(x, (-1,)), shifts, [0]), shape_of(x))
    for shift, axis in zip(shifts, axes, strict=True):
        cut = -shift % shape_of(x)[axis]
        x = b.cat([b.slice(x, axis, cut, None), b.slice(x, axis, 0, cut)], axis)
    return x


@rules.on("repeat tile")
def _repeat(b: Decomposer, x: Operand, repeats: Sequence[int]) -> Any:
    rank = max(rank_of(x), len(repeats))
    x = b.reshape(x, (1,) * (rank - rank_of(x)) + shape_of(x))
    counts = [1] * (rank - len(repeats)) + list(repeats)
    sizes = zip(counts, shape_of(x), strict=True)
    if all(1 in pair for pair in sizes):
        return b.expand(x, [count if count > 1 else -1 for count in counts])
    for axis, count in enumerate(counts):
        x = b.cat([x] * count, axis)
    return x


@rules.on("repeat_interleave")
def _repeat_interleave(b: Decomposer, x: Operand, repeats: Any, axis: Any = None, *_: Any) -> Any:
    if isinstance(repeats, Node) or repeats is None:
        raise UnsupportedError("with counts that depend on the input")
    if axis is None:
        x, axis = b.reshape(x, (-1,)), 0
    return b.take(x, axis, torch.arange(shape_of(x)[axis]).repeat_interleave(repeats))


@rules.on("constant_pad_nd")
def _constant_pad(b: Decomposer, x: Operand, widths: Sequence[int], value: Any) -> Any:
    for axis, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        x = b.slice(x, -axis, max(-before, 0), after if after < 0 else None)
    widths = [max(width, 0) for width in widths]
    if not any(widths):
        return x
    emit = b.keep if isinstance(x, Node) else b.call
    return emit(aten.constant_pad_nd.default, x, widths, value)


@rules.on("pad")
def _pad(b: Decomposer, x: Operand, widths: Sequence[int], mode: str, value: Any = None) -> Any:
    if mode == "constant":
        return _constant_pad(b, x, widths, value or 0)
    for axis, edges in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        places = torch.arange(shape_of(x)[-axis], dtype=torch.float64)[None]
        x = b.take(x, -axis, functional.pad(places, edges, mode))
    return x


@rules.on("reflection_pad1d reflection_pad2d reflection_pad3d")
def _reflection_pad(b: Decomposer, x: Operand, widths: Sequence[int]) -> Any:
    return _pad(b, x, widths, "reflect")


@rules.on("replication_pad1d replication_pad2d replication_pad3d")
def _replication_pad(b: Decomposer, x: Operand, widths: Sequence[int]) -> Any:
    return _pad(b, x, widths, "replicate")


def _rearrange(
    b: Decomposer, x: Operand, split: Sequence[int], order: Sequence[int], shape: Sequence[int]
) -> Any:
    return b.reshape(b.permute(b.reshape(x, split), order), shape)


@rules.on("channel_shuffle native_channel_shuffle")
def _channel_shuffle(b: Decomposer, x: Operand, groups: int) -> Any:
    batch, channels, *_ = shape_of(x)
    return _rearrange(b, x, (batch, groups, channels // groups, -1), (0, 2, 1, 3), shape_of(x))


@rules.on("pixel_shuffle")
def _pixel_shuffle(b: Decomposer, x: Operand, factor: int) -> Any:
    *batch, _, height, width = shape_of(x)
    split, shape = (-1, factor, factor, height, width), (-1, height * factor, width * factor)
    return _rearrange(b, x, split, (0, 3, 1, 4, 2), (*batch, *shape))


@rules.on("pixel_unshuffle")
def _pixel_unshuffle(b: Decomposer, x: Operand, factor: int) -> Any:
    *batch, _, height, width = shape_of(x)
    split = (-1, height // factor, factor, width // factor, factor)
    return _rearrange(b, x, split, (0, 2, 4, 1, 3), (*batch, -1, split[1], split[3]))


@rules.on("unfold unfold_copy")
def _unfold(b: Decomposer, x: Operand, axis: int, size: int, step: int) -> Any:
    shape, axis = shape_of(x), axis % rank_of(x)
    windows = torch.arange(shape[axis]).unfold(0, size, step)
    order = [*range(axis + 1), *range(axis + 2, len(shape) + 1), axis + 1]
    return b.permute(gather_rows(b, x, axis, windows), order)


@rules.on("index_select")
def _index_select(b: Decomposer, x: Operand, axis: int, indices: Operand) -> Any:
    return gather_rows(b, x, axis, b.reshape(indices, (-1,)))


def gather_rows(b: Decomposer, x: Operand, axis: int, indices: Operand) -> Any:
    """Replaces one axis with those of the indices."""
    shape, axis = shape_of(x), axis % rank_of(x)
    if isinstance(indices, Tensor):
        taken = b.take(x, axis, indices)
    else:
        require_exact(b, indices)
        taken = b.keep(aten.index_select.default, x, axis, b.reshape(indices, (-1,)))
    return b.reshape(taken, (*shape[:axis], *shape_of(indices), *shape[axis + 1 :]))


@rules.on("embedding")
def _embedding(b: Decomposer, table: Operand, indices: Operand, *_: Any) -> Any:
    return gather_rows(b, table, 0, indices)


@rules.on("embedding_bag _embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    b: Decomposer, table: Operand, indices: Operand, offsets: Any, *rest: Any
) -> Any:
    _, mode, _, weights, last_offset, *padding = rest
    count = shape_of(offsets)[0] - last_offset
    regular = torch.arange(shape_of(offsets)[0]) * (shape_of(indices)[0] // count)
    padded = any(index is not None and index >= 0 for index in padding)
    if isinstance(offsets, Node) or not torch.equal(offsets.long(), regular) or padded:
        raise UnsupportedError("with offsets or padding_idx")
    if weights is not None or shape_of(indices)[0] % count:
        raise UnsupportedError("with per_sample_weights or bags of unequal size")
    rows = gather_rows(b, table, 0, b.reshape(indices, (count, -1)))
    return [b.call((aten.sum.dim_IntList, aten.mean.dim, aten.amax.default)[mode], rows, [1])]


@rules.on("one_hot")
def _one_hot(b: Decomposer, indices: Operand, count: int) -> Any:
    return b.cast(gather_rows(b, torch.eye(count, dtype=torch.bool), 0, indices), torch.int64)


def by_places(b: Decomposer, function: Any, *sources: Operand) -> Any:
    """Any fixed rearrangement: runs it on the places of the values, and gathers those."""
    sizes = [math.prod(shape_of(source)) for source in sources]
    ranges = torch.arange(sum(sizes), dtype=torch.float64).split(sizes)
    places = function(*(r.view(shape_of(x)) for r, x in zip(ranges, sources, strict=True)))
    return gather_rows(b, b.cat([b.reshape(source, (-1,)) for source in sources], 0), 0, places)


@rules.on("slice_scatter")
def _strided_scatter(b: Decomposer, x: Operand, part: Operand, *where: Any) -> Any:
    return by_places(b, lambda old, new: aten.slice_scatter.default(old, new, *where), x, part)


@rules.on("diagonal diagonal_copy")
def _diagonal(b: Decomposer, x: Operand, *where: int) -> Any:
    return by_places(b, lambda places: places.diagonal(*where), x)


@rules.on("im2col")
def _patches(b: Decomposer, x: Operand, size: Any, dilation: Any, padding: Any, stride: Any) -> Any:
    require_float(x)
    padded = _constant_pad(b, x, [padding[1], padding[1], padding[0], padding[0]], 0)
    return by_places(b, lambda places: functional.unfold(places, size, dilation, 0, stride), padded)


@rules.on("col2im")
def _fold(b: Decomposer, x: Operand, size: Any, kernel: Any, *geometry: Any) -> Any:
    """Adds overlapping patches back together, along the width and then along the height."""
    require_float(x)
    axes = list(zip(size, kernel, *geometry, strict=True))
    rows, columns = (
        (length + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
        for length, taps, dilation, padding, stride in axes
    )
    patches = b.permute(b.reshape(x, (-1, *kernel, rows, columns)), (0, 1, 3, 2, 4))
    strips = _overlap_add(b, b.reshape(patches, (-1, kernel[1], columns)), *axes[1])
    strips = b.permute(b.reshape(strips, (-1, kernel[0], rows, size[1])), (0, 3, 1, 2))
    image = _overlap_add(b, b.reshape(strips, (-1, kernel[0], rows)), *axes[0])
    image = b.permute(b.reshape(image, (-1, size[1], size[0])), (0, 2, 1))
    return b.reshape(image, (*shape_of(x)[:-2], -1, *size))


def _overlap_add(
    b: Decomposer, x: Operand, length: int, taps: int, dilation: int, padding: int, stride: int
) -> Any:
    """[batch, taps, patches] to [batch, length].

    A patch is cut into pieces of `stride` taps. Piece `i` of all the patches is then one run of
    the result, which starts at `i * stride`.
    """
    batch, _, patches = shape_of(x)
    spread = _constant_pad(b, b.reshape(x, (batch, taps, 1, patches)), [0, 0, 0, dilation - 1], 0)
    pieces = -(-((taps - 1) * dilation + 1) // stride)
    missing = pieces * stride - taps * dilation
    spread = _constant_pad(b, b.reshape(spread, (batch, -1, patches)), [0, 0, 0, missing], 0)
    runs = []
    for piece in range(pieces):
        taken = b.slice(spread, 1, piece * stride, (piece + 1) * stride)
        runs.append(_constant_pad(b, taken, [piece, pieces - 1 - piece], 0))
    total = b.call(aten.sum.dim_IntList, _stack(b, runs, 0), [0])
    line = b.reshape(b.transpose(total, 1, 2), (batch, -1))
    return _constant_pad(b, line, [-padding, length + padding - shape_of(line)[1]], 0)
