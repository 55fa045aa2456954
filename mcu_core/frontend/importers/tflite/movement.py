"""Operators that only move values, for the integer graph, the float graph and constants alike."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from mcu_core.base.arrays import Array, Shape
from mcu_core.frontend.importers.tflite.call import (
    Call,
    Mover,
    Rules,
    V,
    axis_of,
    checked_shape,
    require,
)
from mcu_core.frontend.importers.tflite.windows import resized_shape, source_positions

rules = Rules()


def cut(b: Mover[V], x: V, axis: int, indices: range) -> V:
    axes = list(map(range, b.shape(x)))
    return b.slice(x, [*axes[:axis], indices, *axes[axis + 1 :]])


def with_rank(b: Mover[V], x: V, rank: int) -> V:
    return b.reshape(x, (1,) * (rank - len(b.shape(x))) + b.shape(x))


def choice_shape(call: Call, condition: Shape, values: Shape) -> Shape:
    """The shape with which a condition broadcasts. In SELECT, one with one axis chooses rows."""
    return condition + (1,) * (len(values) - len(condition)) * (call.kind == "SELECT")


def _regroup(b: Mover[V], x: V, split: Sequence[int], order: Sequence[int], shape: Any) -> V:
    return b.reshape(b.transpose(b.reshape(x, split), order), shape)


def _part(b: Mover[V], call: Call, x: V, axes: Sequence[range]) -> V | Array:
    """A part with no values is a constant. Loops make those, and join them to others."""
    return b.slice(x, axes) if all(axes) else np.zeros(list(map(len, axes)), call.output.dtype)


@rules.on("RESHAPE")
def _reshape(b: Mover[V], call: Call) -> V:
    x, declared = b.operand(call, 0), call.output
    size = math.prod(b.shape(x))
    if declared.size == size and not declared.free_axes:
        return b.reshape(x, declared.shape)
    sizes = call.integers(1) if call.has(1) else np.ravel(call["new_shape"])[:8].tolist()
    rest = size // abs(math.prod(sizes))
    return b.reshape(x, [rest if length == -1 else length for length in sizes])


@rules.on("SQUEEZE")
def _squeeze(b: Mover[V], call: Call) -> V:
    x, named = b.operand(call, 0), call["squeeze_dims"]
    shape = b.shape(x)
    axes = {axis_of(a, len(shape)) for a in named[:8]} if isinstance(named, np.ndarray) else set()
    axes = axes or {axis for axis, size in enumerate(shape) if size == 1}
    return b.reshape(x, [size for axis, size in enumerate(shape) if axis not in axes])


def _with_axis(b: Mover[V], x: V, axis: int) -> V:
    shape = b.shape(x)
    place = axis_of(axis, len(shape) + 1)
    return b.reshape(x, (*shape[:place], 1, *shape[place:]))


@rules.on("EXPAND_DIMS")
def _expand_dims(b: Mover[V], call: Call) -> V:
    (axis,) = call.integers(1)
    return _with_axis(b, b.operand(call, 0), axis)


@rules.on("TRANSPOSE")
def _transpose(b: Mover[V], call: Call) -> V:
    x = b.operand(call, 0)
    return b.transpose(x, [axis_of(axis, len(b.shape(x))) for axis in call.integers(1)])


@rules.on("SLICE")
def _slice(b: Mover[V], call: Call) -> V | Array:
    x, axes = b.operand(call, 0), []
    for length, start, size in zip(b.shape(x), call.integers(1), call.integers(2), strict=True):
        axes.append(range(start, length if size == -1 else start + size))
        if not 0 <= axes[-1].start <= axes[-1].stop <= length:
            raise ValueError("it reads outside its input")
    return _part(b, call, x, axes)


@rules.on("STRIDED_SLICE")
def _strided_slice(b: Mover[V], call: Call) -> V | Array:
    x = b.operand(call, 0)
    entries = list(zip(*map(call.integers, (1, 2, 3)), strict=True))
    lengths, axes, shape = list(b.shape(x)), list[range](), list[int]()

    def marked(mask: str, position: int) -> bool:
        return bool(call[f"{mask}_mask"] >> position & 1)

    def keep(count: int) -> None:
        for _ in range(count):
            shape.append(lengths.pop(0))
            axes.append(range(shape[-1]))

    for position, (begin, end, step) in enumerate(entries):
        if marked("ellipsis", position):
            later = range(position + 1, len(entries))
            keep(len(lengths) - sum(not marked("new_axis", each) for each in later))
        elif marked("new_axis", position):
            shape.append(1)
        elif marked("shrink_axis", position):
            index = axis_of(0 if marked("begin", position) else begin, lengths.pop(0))
            axes.append(range(index, index + 1))
        else:
            whole = range(lengths.pop(0))
            first = None if marked("begin", position) else begin
            # With the option `offset`, the end counts from the start.
            stop = end + whole[first::step].start if call["offset"] else end
            axes.append(whole[first : None if marked("end", position) else stop : step])
            shape.append(len(axes[-1]))
    keep(len(lengths))
    return b.reshape(b.slice(x, axes), shape) if all(axes) else np.zeros(shape, call.output.dtype)


def _split(b: Mover[V], call: Call, x: V, axis: int, sizes: Sequence[int]) -> list[V | Array]:
    whole = list(map(range, b.shape(x)))
    if sum(sizes) != len(whole[axis]) or min(sizes) < 0 or len(sizes) != len(call.node.outputs):
        raise ValueError("its parts do not add up to its input")
    parts = (range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True))
    return [_part(b, call, x, [*whole[:axis], part, *whole[axis + 1 :]]) for part in parts]


@rules.on("SPLIT")
def _split_evenly(b: Mover[V], call: Call) -> list[V | Array]:
    x, count = b.operand(call, 1), len(call.node.outputs)
    axis = axis_of(call.integers(0)[0], len(b.shape(x)))
    return _split(b, call, x, axis, [b.shape(x)[axis] // count] * count)


@rules.on("SPLIT_V")
def _split_by_sizes(b: Mover[V], call: Call) -> list[V | Array]:
    x, sizes = b.operand(call, 0), call.integers(1)
    axis = axis_of(call.integers(2)[0], len(b.shape(x)))
    rest = b.shape(x)[axis] - sum(sizes) - 1
    return _split(b, call, x, axis, [rest if size == -1 else size for size in sizes])


@rules.on("UNPACK")
def _unpack(b: Mover[Any], call: Call) -> list[Any]:
    x = b.operand(call, 0)
    shape = b.shape(x)
    axis = axis_of(call["axis"], len(shape))
    parts = _split(b, call, x, axis, [1] * len(call.node.outputs))
    return [b.reshape(part, shape[:axis] + shape[axis + 1 :]) for part in parts]


def _joined(b: Mover[V], parts: Sequence[V], axis: int) -> V:
    axis = axis_of(axis, len(b.shape(parts[0])))
    checked_shape([sum(math.prod(b.shape(part)) for part in parts)])
    return b.concat(parts, axis) if len(parts) > 1 else parts[0]


@rules.on("CONCATENATION")
def _concatenation(b: Mover[V], call: Call) -> V:
    require(not call["fused_activation_function"], "it has a fused activation")
    filled = [i for i, x in enumerate(call.values) if not call.is_constant(i) or x.size] or [0]
    return _joined(b, [b.operand(call, index) for index in filled], call["axis"])


@rules.on("PACK")
def _pack(b: Mover[V], call: Call) -> V:
    parts = [_with_axis(b, b.operand(call, i), call["axis"]) for i in range(len(call.values))]
    return _joined(b, parts, call["axis"])


def _pairs(b: Mover[V], x: V, widths: Sequence[int]) -> list[tuple[int, int]]:
    pairs = list(zip(widths[::2], widths[1::2], strict=True))
    if min(widths, default=0) < 0:
        raise ValueError("its padding is negative")
    checked_shape([size + sum(pair) for size, pair in zip(b.shape(x), pairs, strict=True)])
    return pairs


def _padded(b: Mover[V], call: Call, x: V, widths: Sequence[int], fill: Array | None = None) -> V:
    value = np.array(call.output.zero_point) if fill is None else fill.reshape(())
    return b.pad(x, _pairs(b, x, widths), value, call.output) if any(widths) else x


@rules.on("PAD", "PADV2")
def _pad(b: Mover[V], call: Call) -> V:
    fill = call.constant(2) if call.has(2) else None
    return _padded(b, call, b.operand(call, 0), call.integers(1), fill)


@rules.on("MIRROR_PAD")
def _mirror_pad(b: Mover[V], call: Call) -> V:
    x = b.operand(call, 0)
    skipped = 0 if call["mode"] else 1  # a reflection does not repeat the edge
    for axis, (before, after) in enumerate(_pairs(b, x, call.integers(1))):
        whole = range(b.shape(x)[axis])
        first, last = whole[skipped:][:before][::-1], whole[::-1][skipped:][:after]
        if (len(first), len(last)) != (before, after):
            raise ValueError("its padding is wider than its input")
        x = _joined(b, [cut(b, x, axis, part) for part in (first, whole, last) if part], axis)
    return x


@rules.on("REVERSE_V2")
def _reverse(b: Mover[V], call: Call) -> V:
    x = b.operand(call, 0)
    axes = {axis_of(axis, len(b.shape(x))) for axis in call.integers(1)}
    return b.slice(x, [range(n)[:: -1 if i in axes else 1] for i, n in enumerate(b.shape(x))])


@rules.on("BROADCAST_TO")
def _broadcast_to(b: Mover[V], call: Call) -> V:
    shape = checked_shape(call.integers(1))
    return b.broadcast(with_rank(b, b.operand(call, 0), len(shape)), shape)


@rules.on("FILL")
def _fill(b: Mover[V], call: Call) -> V:
    shape = checked_shape(call.integers(0))
    return b.broadcast(b.reshape(b.operand(call, 1), [1] * len(shape)), shape)


def _repeated(b: Mover[V], x: V, counts: Sequence[int], each: bool) -> V:
    """Repeats each index along an axis, or else the whole axis."""
    pairs = list(zip(b.shape(x), counts, strict=True))
    narrow, wide = (
        [n for size, count in pairs for n in (size, count**power)[:: 1 if each else -1]]
        for power in (0, 1)
    )
    spread = b.broadcast(b.reshape(x, narrow), checked_shape(wide))
    return b.reshape(spread, [size * count for size, count in pairs])


@rules.on("TILE")
def _tile(b: Mover[V], call: Call) -> V:
    return _repeated(b, b.operand(call, 0), call.integers(1), each=False)


@rules.on("RESIZE_NEAREST_NEIGHBOR")
def _resize_nearest(b: Mover[V], call: Call) -> V:
    x, sources = b.operand(call, 0), []
    before = b.shape(x)
    after = resized_shape(call, before)
    for inputs, outputs in zip(before[1:3], after[1:3], strict=True):
        positions = source_positions(call, inputs, outputs).astype(np.float64)
        nearest = np.floor(positions + (0.5 if call["align_corners"] else 0))
        sources.append(np.minimum(nearest, inputs - 1).astype(np.int32))
    counts = [new // old for old, new in zip(before, after, strict=True)]
    repeats = (np.repeat(np.arange(before[axis]), counts[axis]) for axis in (1, 2))
    if all(map(np.array_equal, sources, repeats)):
        return _repeated(b, x, counts, each=True)
    return b.take(b.take(x, sources[1], 2), sources[0], 1)


def _taken(b: Mover[V], x: V, indices: Any, index_shape: Sequence[int], axis: int) -> V:
    shape = b.shape(x)
    result = checked_shape([*shape[:axis], *index_shape, *shape[axis + 1 :]])
    if not isinstance(indices, np.ndarray):
        return b.reshape(b.take(x, b.reshape(indices, [math.prod(index_shape)]), axis), result)
    flat = indices.ravel()
    if flat.dtype.kind not in "iu" or flat.min() < 0 or flat.max() >= shape[axis]:
        raise ValueError("an index is out of range")
    run = range(int(flat[0]), int(flat[0]) + flat.size)
    taken = cut(b, x, axis, run) if np.array_equal(flat, run) else b.take(x, flat, axis)
    return b.reshape(taken, result)


@rules.on("GATHER", "EMBEDDING_LOOKUP")
def _gather(b: Mover[V], call: Call) -> V:
    table, chooser = (0, 1) if call.kind == "GATHER" else (1, 0)
    x, indices = b.operand(call, table), call.values[chooser]
    shape, index_shape = (
        b.shape(x),
        indices.shape if call.is_constant(chooser) else b.shape(indices),
    )
    axis, batched = axis_of(call["axis"], len(shape)), call["batch_dims"] % (len(index_shape) + 1)
    require(call["batch_dims"] >= 0 or not batched, "its batch_dims is negative")
    require(math.prod(shape[:batched]) == 1, "it has other indices for each batch")
    return _taken(b, x, indices, index_shape[batched:], axis)


@rules.on("GATHER_ND")
def _gather_nd(b: Mover[V], call: Call) -> V:
    x, indices = b.operand(call, 0), call.constant(1)
    shape, depth = b.shape(x), indices.shape[-1]
    flat = np.asarray(np.ravel_multi_index(tuple(np.moveaxis(indices, -1, 0)), shape[:depth]))
    return _taken(b, b.reshape(x, [math.prod(shape[:depth]), *shape[depth:]]), flat, flat.shape, 0)


@rules.on("SPACE_TO_DEPTH")
def _space_to_depth(b: Mover[V], call: Call) -> V:
    x, block = b.operand(call, 0), call["block_size"]
    batch, height, width, channels = b.shape(x)
    split = (batch, height // block, block, width // block, block, channels)
    shape = (batch, height // block, width // block, block * block * channels)
    return _regroup(b, x, split, (0, 1, 3, 2, 4, 5), shape)


@rules.on("DEPTH_TO_SPACE")
def _depth_to_space(b: Mover[V], call: Call) -> V:
    x, block = b.operand(call, 0), call["block_size"]
    batch, height, width, channels = b.shape(x)
    split = (batch, height, width, block, block, channels // block**2)
    return _regroup(
        b, x, split, (0, 1, 3, 2, 4, 5), (batch, height * block, width * block, split[5])
    )


def _as_image(b: Mover[V], call: Call) -> tuple[V, list[int], list[int]]:
    """The input, blocks and margins of a move between space and batch, with two spatial axes."""
    x, blocks, margins = b.operand(call, 0), call.integers(1), call.integers(2)
    if len(b.shape(x)) == 3:
        return _with_axis(b, x, 2), [*blocks, 1], [*margins, 0, 0]
    return x, blocks, margins


@rules.on("SPACE_TO_BATCH_ND")
def _space_to_batch(b: Mover[V], call: Call) -> V:
    x, (down, across), margins = _as_image(b, call)
    x = _padded(b, call, x, [0, 0, *margins, 0, 0])
    batch, height, width, channels = b.shape(x)
    split = (batch, height // down, down, width // across, across, channels)
    spatial = (height // down, width // across)[: len(call.integers(1))]
    return _regroup(b, x, split, (2, 4, 0, 1, 3, 5), (down * across * batch, *spatial, channels))


@rules.on("BATCH_TO_SPACE_ND")
def _batch_to_space(b: Mover[V], call: Call) -> V:
    x, (down, across), (top, bottom, left, right) = _as_image(b, call)
    batch, height, width, channels = b.shape(x)
    split = (down, across, batch // (down * across), height, width, channels)
    x = _regroup(
        b, x, split, (2, 3, 0, 4, 1, 5), (split[2], height * down, width * across, channels)
    )
    rows, columns = range(top, height * down - bottom), range(left, width * across - right)
    if min(top, bottom, left, right) < 0 or not rows or not columns:
        raise ValueError("its crops do not fit")
    x = b.slice(x, [range(split[2]), rows, columns, range(channels)])
    return b.reshape(x, (split[2], *(len(rows), len(columns))[: len(call.integers(1))], channels))


@rules.on("DYNAMIC_UPDATE_SLICE")
def _update_slice(b: Mover[V], call: Call) -> V:
    """From the last axis to the first, the update grows by the values on either side of it."""
    x, update = b.operand(call, 0), b.operand(call, 1)
    shape, spans = b.shape(x), []
    for size, count, start in zip(shape, b.shape(update), call.integers(2), strict=True):
        first = min(max(start, 0), size - count)
        spans.append(range(first, first + count))
    for axis, span in reversed(list(enumerate(spans))):
        before, after = (
            [b.slice(x, [*spans[:axis], side, *map(range, shape[axis + 1 :])])] if side else []
            for side in (range(span.start), range(span.stop, shape[axis]))
        )
        update = _joined(b, [*before, update, *after], axis)
    return update
