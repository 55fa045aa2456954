"""Operators that take values at indices."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mcu_core.frontend.importers.tflite.call import (
    Call,
    Mover,
    Rules,
    V,
    axis_of,
    checked_shape,
    require,
)
from mcu_core.frontend.importers.tflite.movement.arrays import Constants
from mcu_core.frontend.importers.tflite.movement.shapes import (
    cut,
    joined,
)

rules = Rules()

_MOST_BATCHES = 256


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


def _indices(b: Mover[V], call: Call, position: int) -> tuple[Mover[Any], Any]:
    """Indices stay an array where they are constant, and then have the constants' mover."""
    mover: Mover[Any] = Constants() if call.is_constant(position) else b
    return mover, call.values[position]


@rules.on("GATHER", "EMBEDDING_LOOKUP")
def _gather(b: Mover[V], call: Call) -> V:
    """With `batch_dims`, each batch has its own indices, and so its own lookup."""
    table, chooser = (0, 1) if call.kind == "GATHER" else (1, 0)
    x, (mover, indices) = b.operand(call, table), _indices(b, call, chooser)
    shape, index_shape = b.shape(x), mover.shape(indices)
    axis, shared = axis_of(call["axis"], len(shape)), call["batch_dims"]
    shared += len(index_shape) * (shared < 0)
    if not 0 <= shared <= axis or shape[:shared] != index_shape[:shared]:
        raise ValueError("its batches do not fit")
    if not shared:
        return _taken(b, x, indices, index_shape, axis)
    batches, parts = math.prod(shape[:shared]), []
    require(batches <= _MOST_BATCHES, f"it has more than {_MOST_BATCHES} batches")
    x = b.reshape(x, (batches, *shape[shared:]))
    indices = mover.reshape(indices, (batches, *index_shape[shared:]))
    for batch in range(batches):
        row, own = (
            cut(b, x, 0, range(batch, batch + 1)),
            cut(mover, indices, 0, range(batch, batch + 1)),
        )
        parts.append(_taken(b, row, own, index_shape[shared:], axis - shared + 1))
    return b.reshape(joined(b, parts, 0), (*shape[:shared], *b.shape(parts[0])[1:]))


@rules.on("GATHER_ND")
def _gather_nd(b: Mover[V], call: Call) -> V:
    x, (mover, indices) = b.operand(call, 0), _indices(b, call, 1)
    shape, (*index_shape, depth) = b.shape(x), mover.shape(indices)
    if depth > 1:
        columns = tuple(np.moveaxis(call.constant(1), -1, 0))
        indices = np.asarray(np.ravel_multi_index(columns, shape[:depth]))
    rows = b.reshape(x, [math.prod(shape[:depth]), *shape[depth:]])
    return _taken(b, rows, indices, index_shape, 0)
