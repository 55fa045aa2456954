"""Operators that rearrange values in a fixed way."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mcu_core.frontend.importers.onnx.call import (
    BoundedBuilder,
    Call,
    Converters,
    UnsupportedNodeError,
    axis_of,
    broadcast,
    constant,
    integers,
    require_small,
)
from mcu_core.fx.builder import Operand, aten, rank_of, shape_of

converters = Converters()


@converters.on("Reshape", moves=True)
def _reshape(call: Call, x: Operand, shape: Operand) -> Any:
    sizes = integers(shape, "shape")
    if not call["allowzero"]:
        sizes = [size or shape_of(x)[axis] for axis, size in enumerate(sizes)]
    return call.b.reshape(x, sizes)


@converters.on("Flatten", moves=True)
def flatten(call: Call, x: Operand) -> Any:
    shape, axis = shape_of(x), call["axis"]
    return call.b.reshape(x, (math.prod(shape[:axis]), math.prod(shape[axis:])))


@converters.on("Squeeze", moves=True)
def _squeeze(call: Call, x: Operand, axes: Any = None) -> Any:
    shape = shape_of(x)
    chosen = [axis_of(axis, len(shape)) for axis in call.integers("axes", axes) or ()]
    chosen = chosen or [axis for axis, size in enumerate(shape) if size == 1]
    return call.b.reshape(x, [size for axis, size in enumerate(shape) if axis not in chosen])


@converters.on("Unsqueeze", moves=True)
def _unsqueeze(call: Call, x: Operand, axes: Any = None) -> Any:
    shape, added = list(shape_of(x)), call.integers("axes", axes) or []
    for axis in sorted(axis_of(axis, len(shape) + len(added)) for axis in added):
        shape.insert(axis, 1)
    return call.b.reshape(x, shape)


@converters.on("Transpose", moves=True)
def _transpose(call: Call, x: Operand) -> Any:
    order = call.get("perm", range(rank_of(x))[::-1])
    if sorted(order) != list(range(rank_of(x))):
        raise ValueError(f"{order} is not an order of its axes")
    return call.b.permute(x, order)


@converters.on("Concat")
def concatenate(call: Call, *parts: Operand) -> Any:
    return call.b.cat(parts, axis_of(call["axis"], max(map(rank_of, parts))))


def split(b: BoundedBuilder, x: Operand, axis: int, sizes: Sequence[int]) -> list[Any]:
    if sum(sizes) != shape_of(x)[axis] or min(sizes) < 0:
        raise ValueError(f"the parts {list(sizes)} do not make up the axis")
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [b.slice(x, axis, start, end) for start, end in edges]


@converters.on("Split", moves=True)
def _split(call: Call, x: Operand, given: Any = None) -> Any:
    total, count = shape_of(x)[call["axis"]], call.output_count
    each = -(-total // count)
    sizes = call.integers("split", given) or [*[each] * (count - 1), total - each * (count - 1)]
    return tuple(split(call.b, x, call["axis"], sizes))


@converters.on("Slice", moves=True)
def _slice(call: Call, x: Operand, *given: Any) -> Any:
    names = ("starts", "ends", "axes", "steps")
    starts, ends, axes, steps = itertools.starmap(
        call.integers, itertools.zip_longest(names, given)
    )
    assert starts is not None and ends is not None
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        size = shape_of(x)[axis]
        if step > 0:
            x = call.b.slice(x, axis, start, end, min(step, max(size, 1)))
        else:
            # Unlike in Python, a start before the first element still takes that element.
            taken = range(size)[max(start, -size) : end : step]
            x = call.b.take(x, axis % rank_of(x), torch.tensor(taken, dtype=torch.int64))
    return x


@converters.on("Expand", moves=True)
def _expand(call: Call, x: Operand, shape: Operand) -> Any:
    return call.b.expand(x, broadcast(shape_of(x), integers(shape, "shape")))


@converters.on("Tile", moves=True)
def _tile(call: Call, x: Operand, repeats: Operand) -> Any:
    counts = integers(repeats, "repeats")
    require_small(size * count for size, count in zip(shape_of(x), counts, strict=True))
    return x if set(counts) <= {1} else call.b.call(aten.repeat.default, x, counts)


def pad_constant(
    b: BoundedBuilder, x: Operand, edges: Sequence[tuple[int, int]], value: float = 0
) -> Any:
    """`edges` has the widths before and after each of the last axes."""
    edges = [(0, 0)] * (rank_of(x) - len(edges)) + list(edges)
    require_small(size + sum(pair) for size, pair in zip(shape_of(x), edges, strict=True))
    padded = list(itertools.dropwhile(lambda pair: not any(pair), edges))
    widths = [width for pair in reversed(padded) for width in pair]
    return b.call(aten.constant_pad_nd.default, x, widths, value) if widths else x


@converters.on("Pad")
def _pad(call: Call, x: Operand, pads: Any = None, value: Any = None, axes: Any = None) -> Any:
    widths, rank = call.integers("pads", pads) or [], rank_of(x)
    chosen = call.integers("axes", axes) or range(rank)
    edges = [(0, 0)] * rank
    for axis, before, after in zip(
        chosen, widths[: len(chosen)], widths[len(chosen) :], strict=True
    ):
        edges[axis] = (before, after)
    if call["mode"] == "constant":
        is_given = value is not None and 0 not in shape_of(value)
        fill = constant(value, "value").item() if is_given else call.get("value", 0)
        return pad_constant(call.b, x, edges, fill)
    mode: Any = {"reflect": "reflect", "edge": "edge", "wrap": "wrap"}[call["mode"]]
    for axis, (before, after) in enumerate(edges):
        size = shape_of(x)[axis]
        require_small([size + abs(before) + abs(after)])
        kept = np.arange(max(-before, 0), size - max(-after, 0))
        places = np.pad(kept, (max(before, 0), max(after, 0)), mode)
        x = call.b.take(x, axis, torch.from_numpy(places))
    return x


@converters.on("DepthToSpace", moves=True)
def _depth_to_space(call: Call, x: Operand) -> Any:
    b, block, (batch, _, height, width) = call.b, call["blocksize"], shape_of(x)
    if {"DCR": False, "CRD": True}[call.get("mode", "DCR")]:
        return b.call(aten.pixel_shuffle.default, x, block)
    blocks = b.permute(b.reshape(x, (batch, block, block, -1, height, width)), (0, 3, 4, 1, 5, 2))
    return b.reshape(blocks, (batch, -1, height * block, width * block))


@converters.on("SpaceToDepth", moves=True)
def _space_to_depth(call: Call, x: Operand) -> Any:
    b, block, (batch, channels, height, width) = call.b, call["blocksize"], shape_of(x)
    blocks = b.reshape(x, (batch, channels, height // block, block, width // block, block))
    moved = b.permute(blocks, (0, 3, 5, 1, 2, 4))
    return b.reshape(moved, (batch, -1, height // block, width // block))


@converters.on("Trilu")
def _triangle(call: Call, x: Operand, diagonal: Any = None) -> Any:
    offset = 0 if diagonal is None else int(constant(diagonal, "diagonal"))
    return call.b.call(aten.triu.default if call["upper"] else aten.tril.default, x, offset)


@converters.on("ReverseSequence", moves=True)
def _reverse_sequences(call: Call, x: Operand, lengths: Operand) -> Any:
    b, batch_axis, time_axis = call.b, call["batch_axis"], call["time_axis"]
    times, parts = torch.arange(shape_of(x)[time_axis]), []
    for row, length in enumerate(integers(lengths, "lengths")):
        order = torch.where(times < length, length - 1 - times, times)
        parts.append(b.take(b.slice(x, batch_axis, row, row + 1), time_axis, order))
    return b.cat(parts, batch_axis)


@converters.on("Col2Im")
def _fold(call: Call, x: Operand, image: Operand, block: Operand) -> Any:
    size, pads = integers(image, "image shape"), call.get("pads", [0] * 4)
    if len(size) != 2:
        raise UnsupportedNodeError("its image has other than two spatial axes")
    padded = [n + before + after for n, before, after in zip(size, pads[:2], pads[2:], strict=True)]
    kernel = integers(block, "block shape")
    require_small([shape_of(x)[0], shape_of(x)[1] // math.prod(kernel), *padded])
    geometry = (call.get("dilations", [1, 1]), [0, 0], call.get("strides", [1, 1]))
    x = call.b.call(aten.col2im.default, x, padded, kernel, *geometry)
    for axis in (0, 1):
        x = call.b.slice(x, 2 + axis, pads[axis], pads[axis] + size[axis])
    return x
