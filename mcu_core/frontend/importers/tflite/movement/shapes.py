"""Reshapes, slices, joins and pads."""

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

rules = Rules()


def cut(b: Mover[V], x: V, axis: int, indices: range) -> V:
    axes = list(map(range, b.shape(x)))
    return b.slice(x, [*axes[:axis], indices, *axes[axis + 1 :]])


def with_rank(b: Mover[V], x: V, rank: int) -> V:
    return b.reshape(x, (1,) * (rank - len(b.shape(x))) + b.shape(x))


def choice_shape(call: Call, condition: Shape, values: Shape) -> Shape:
    """The shape with which a condition broadcasts. In SELECT, one with one axis chooses rows."""
    return condition + (1,) * (len(values) - len(condition)) * (call.kind == "SELECT")


def _part(b: Mover[V], call: Call, x: V, axes: Sequence[range]) -> V | Array:
    """A part with no values is a constant. Loops make those, and join them to others."""
    return b.slice(x, axes) if all(axes) else np.zeros(list(map(len, axes)), call.output.dtype)


@rules.on("RESHAPE")
def _reshape(b: Mover[V], call: Call) -> V:
    x, declared = b.operand(call, 0), call.output
    size = math.prod(b.shape(x))
    is_given = call.has(1) or "new_shape" in call.node.options
    if declared.size == size and not (declared.free_axes and is_given):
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


def with_axis(b: Mover[V], x: V, axis: int) -> V:
    shape = b.shape(x)
    place = axis_of(axis, len(shape) + 1)
    return b.reshape(x, (*shape[:place], 1, *shape[place:]))


@rules.on("EXPAND_DIMS")
def _expand_dims(b: Mover[V], call: Call) -> V:
    (axis,) = call.integers(1)
    return with_axis(b, b.operand(call, 0), axis)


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


def joined(b: Mover[V], parts: Sequence[V], axis: int) -> V:
    axis = axis_of(axis, len(b.shape(parts[0])))
    checked_shape([sum(math.prod(b.shape(part)) for part in parts)])
    return b.concat(parts, axis) if len(parts) > 1 else parts[0]


@rules.on("CONCATENATION")
def _concatenation(b: Mover[V], call: Call) -> V:
    require(not call["fused_activation_function"], "it has a fused activation")
    filled = [i for i, x in enumerate(call.values) if not call.is_constant(i) or x.size] or [0]
    return joined(b, [b.operand(call, index) for index in filled], call["axis"])


@rules.on("PACK")
def _pack(b: Mover[V], call: Call) -> V:
    parts = [with_axis(b, b.operand(call, i), call["axis"]) for i in range(len(call.values))]
    return joined(b, parts, call["axis"])


def _pairs(b: Mover[V], x: V, widths: Sequence[int]) -> list[tuple[int, int]]:
    pairs = list(zip(widths[::2], widths[1::2], strict=True))
    if min(widths, default=0) < 0:
        raise ValueError("its padding is negative")
    checked_shape([size + sum(pair) for size, pair in zip(b.shape(x), pairs, strict=True)])
    return pairs


def padded(b: Mover[V], call: Call, x: V, widths: Sequence[int], fill: Array | None = None) -> V:
    value = np.array(call.output.zero_point) if fill is None else fill.reshape(())
    return b.pad(x, _pairs(b, x, widths), value, call.output) if any(widths) else x


@rules.on("PAD", "PADV2")
def _pad(b: Mover[V], call: Call) -> V:
    fill = call.constant(2) if call.has(2) else None
    return padded(b, call, b.operand(call, 0), call.integers(1), fill)


@rules.on("MIRROR_PAD")
def _mirror_pad(b: Mover[V], call: Call) -> V:
    x = b.operand(call, 0)
    skipped = 0 if call["mode"] else 1  # a reflection does not repeat the edge
    for axis, (before, after) in enumerate(_pairs(b, x, call.integers(1))):
        whole = range(b.shape(x)[axis])
        first, last = whole[skipped:][:before][::-1], whole[::-1][skipped:][:after]
        if (len(first), len(last)) != (before, after):
            raise ValueError("its padding is wider than its input")
        x = joined(b, [cut(b, x, axis, part) for part in (first, whole, last) if part], axis)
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


def repeated(b: Mover[V], x: V, counts: Sequence[int], each: bool) -> V:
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
    return repeated(b, b.operand(call, 0), call.integers(1), each=False)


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
        update = joined(b, [*before, update, *after], axis)
    return update
