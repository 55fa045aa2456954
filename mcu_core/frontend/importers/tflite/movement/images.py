"""Operators that rearrange or repeat the pixels of an NHWC image."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mcu_core.frontend.importers.tflite.call import Call, Mover, Rules, V
from mcu_core.frontend.importers.tflite.movement.shapes import padded, repeated, with_axis
from mcu_core.frontend.importers.tflite.windows import resized_shape, source_positions

rules = Rules()


def _regroup(b: Mover[V], x: V, split: Sequence[int], order: Sequence[int], shape: Any) -> V:
    return b.reshape(b.transpose(b.reshape(x, split), order), shape)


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
        return repeated(b, x, counts, each=True)
    return b.take(b.take(x, sources[1], 2), sources[0], 1)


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
        return with_axis(b, x, 2), [*blocks, 1], [*margins, 0, 0]
    return x, blocks, margins


@rules.on("SPACE_TO_BATCH_ND")
def _space_to_batch(b: Mover[V], call: Call) -> V:
    x, (down, across), margins = _as_image(b, call)
    x = padded(b, call, x, [0, 0, *margins, 0, 0])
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
