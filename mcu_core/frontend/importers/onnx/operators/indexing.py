"""Operators that read or write at indices."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mcu_core.frontend.importers.onnx.call import (
    BoundedBuilder,
    Call,
    Converters,
    UnsupportedNodeError,
    axis_of,
    constant,
    require_small,
)
from mcu_core.frontend.importers.onnx.operators.ranking import is_padded
from mcu_core.fx.builder import Operand, aten, dtype_of, is_float, rank_of, shape_of
from mcu_core.fx.control import mcuflow

converters = Converters()

_REDUCTIONS = {"add": aten.add.Tensor, "mul": aten.mul.Tensor}
_REDUCTIONS |= {"max": aten.maximum.default, "min": aten.minimum.default}
_MOST_REPEATS = 64


def _from_front(indices: Tensor, sizes: Any) -> Tensor:
    if ((indices < -sizes) | (indices >= sizes)).any():
        raise IndexError("an index is out of range")
    return torch.where(indices < 0, indices + sizes, indices).long()


def gather(b: BoundedBuilder, x: Operand, axis: int, indices: Operand) -> Any:
    """Replaces one axis with those of the indices."""
    shape, axis = shape_of(x), axis_of(axis, rank_of(x))
    result = (*shape[:axis], *shape_of(indices), *shape[axis + 1 :])
    require_small(result)
    if isinstance(indices, Tensor):
        return b.reshape(b.take(x, axis, _from_front(indices.flatten(), shape[axis])), result)
    places = indices if rank_of(indices) else b.reshape(indices, (1,))
    taken = b.reshape(b.call(aten.index.Tensor, x, [*[None] * axis, places]), result)
    return (
        _without_padding(b, taken, indices, len(shape) - axis - 1) if is_padded(indices) else taken
    )


def _without_padding(b: BoundedBuilder, taken: Operand, indices: Operand, trailing: int) -> Any:
    """Blanks the rows that stand for no box: floats become 0, and integers -1."""
    shape = (
        (1,) * (rank_of(taken) - rank_of(indices) - trailing) + shape_of(indices) + (1,) * trailing
    )
    is_box = b.reshape(b.call(aten.ge.Scalar, indices, 0), shape)
    blank = torch.full((1,) * len(shape), 0 if is_float(taken) else -1).to(dtype_of(taken))
    return b.call(mcuflow.select.default, is_box, taken, blank)


@converters.on("Gather", moves=True)
def _gather(call: Call, x: Operand, indices: Operand) -> Any:
    return gather(call.b, x, call["axis"], indices)


@converters.on("GatherElements", moves=True)
def _gather_elements(call: Call, x: Operand, indices: Operand) -> Any:
    if isinstance(indices, Tensor):
        indices = _from_front(indices, shape_of(x)[call["axis"]])
    return call.b.call(aten.gather.default, x, call["axis"], call.b.cast(indices, torch.int64))


def _columns(b: BoundedBuilder, indices: Operand) -> list[Any]:
    """One tensor of indices for each axis that the last axis of `indices` counts."""
    return [b.select(indices, -1, axis) for axis in range(shape_of(indices)[-1])]


def _positions(shape: Sequence[int], axis: int) -> Tensor:
    """Counts along one axis, and broadcasts along the others."""
    return torch.arange(shape[axis]).view([-1 if a == axis else 1 for a in range(len(shape))])


@converters.on("GatherND", moves=True)
def _gather_nd(call: Call, x: Operand, indices: Operand) -> Any:
    *outer, depth = shape_of(indices)
    batch_axes = call.get("batch_dims", 0)
    require_small([*outer, *shape_of(x)[batch_axes + depth :]])
    columns = [_positions(outer, axis) for axis in range(batch_axes)] + _columns(call.b, indices)
    if len(columns) == 1:
        return gather(call.b, x, 0, columns[0])
    taken = call.b.call(aten.index.Tensor, x, columns)
    if is_padded(indices):
        return _without_padding(call.b, taken, columns[-1], rank_of(x) - len(columns))
    return taken


def _as_box(places: Tensor) -> list[range] | None:
    """The range on each axis, if the places [count, axes] fill a box in row-major order."""
    box = [range(int(low), int(high) + 1) for low, high in zip(places[0], places[-1], strict=True)]
    if math.prod(map(len, box)) != len(places):
        return None
    filled = torch.cartesian_prod(*(torch.arange(r.start, r.stop) for r in box))
    return box if torch.equal(filled.view(places.shape), places) else None


def _write_box(b: BoundedBuilder, x: Operand, part: Operand, box: list[range], axis: int) -> Any:
    """Joins the new part with what lies around it, which needs no table of indices."""
    if axis == len(box):
        return part
    start, stop = box[axis].start, box[axis].stop
    middle = _write_box(b, b.slice(x, axis, start, stop), part, box, axis + 1)
    return b.cat([b.slice(x, axis, 0, start), middle, b.slice(x, axis, stop, None)], axis)


def _reduce_in_rounds(
    b: BoundedBuilder, x: Operand, places: Tensor, updates: Operand, reduction: str
) -> Any:
    """For places that repeat, as in an overlap-add. Round `n` brings each its `n`th update."""
    outer, rest = shape_of(x)[: places.shape[1]], shape_of(x)[places.shape[1] :]
    rows = torch.from_numpy(np.ravel_multi_index(tuple(places.T.numpy()), outer))
    counts = rows.bincount(minlength=math.prod(outer))
    if counts.max() > _MOST_REPEATS:
        raise UnsupportedNodeError(f"an index of it repeats more than {_MOST_REPEATS} times")
    in_order, firsts = rows.argsort(stable=True), counts.cumsum(0) - counts
    total = b.reshape(x, (len(counts), *rest))
    # A row whose updates have run out takes one that changes nothing.
    if reduction in ("add", "mul"):
        neutral: Operand = torch.full((1, *rest), int(reduction == "mul"), dtype=dtype_of(x))
    else:
        neutral = total
    source = b.cat([updates, neutral], 0)
    idle = len(rows) + torch.arange(len(counts)) % shape_of(neutral)[0]
    for turn in range(int(counts.max())):
        due = in_order[(firsts + turn).clamp(max=len(rows) - 1)]
        taken = b.take(source, 0, torch.where(turn < counts, due, idle))
        total = b.call(_REDUCTIONS[reduction], total, taken)
    return b.reshape(total, shape_of(x))


def _scatter(call: Call, x: Operand, columns: list[Any], updates: Operand) -> Any:
    """`columns` has indices for each of the first axes of `x`."""
    b, shape, reduction = call.b, shape_of(x), call.get("reduction", "none")
    if 0 in shape_of(updates):
        return x
    if not all(isinstance(column, Tensor) for column in columns):
        if reduction != "none":
            raise UnsupportedNodeError("it has a reduction, and indices that are computed")
        return b.call(aten.index_put.default, x, columns, updates)
    places = torch.stack(torch.broadcast_tensors(*columns), -1).reshape(-1, len(columns))
    places, rest = _from_front(places, torch.tensor(shape[: len(columns)])), shape[len(columns) :]
    updates, columns = b.reshape(updates, (len(places), *rest)), list(places.T)
    if reduction != "none":
        if len(places.unique(dim=0)) < len(places):
            return _reduce_in_rounds(b, x, places, updates, reduction)
        updates = b.call(_REDUCTIONS[reduction], b.call(aten.index.Tensor, x, columns), updates)
    if box := _as_box(places):
        return _write_box(b, x, b.reshape(updates, (*map(len, box), *rest)), box, 0)
    return b.call(aten.index_put.default, x, columns, updates)


@converters.on("ScatterND")
def _scatter_nd(call: Call, x: Operand, indices: Operand, updates: Operand) -> Any:
    return _scatter(call, x, _columns(call.b, indices), updates)


@converters.on("ScatterElements Scatter")
def _scatter_elements(call: Call, x: Operand, indices: Operand, updates: Operand) -> Any:
    columns: list[Any] = [_positions(shape_of(indices), axis) for axis in range(rank_of(x))]
    columns[call["axis"]] = indices
    return _scatter(call, x, columns, updates)


@converters.on("TensorScatter")
def _write_cache(call: Call, cache: Operand, update: Operand, starts: Any = None) -> Any:
    b, axis = call.b, axis_of(call["axis"], rank_of(cache))
    outer = shape_of(update)[: axis + 1]
    columns: list[Any] = [_positions(outer, each) for each in range(axis + 1)]
    if starts is not None:
        columns[axis] = b.add(b.reshape(starts, (-1,) + (1,) * axis), columns[axis])
    if call["mode"] == "circular":
        columns[axis] = b.call(aten.remainder.Scalar, columns[axis], shape_of(cache)[axis])
    return _scatter(call, cache, columns, update)


@converters.on("Compress", moves=True)
def _compress(call: Call, x: Operand, condition: Operand) -> Any:
    kept = constant(condition, "condition").nonzero().flatten()
    if call["axis"] is None:
        return gather(call.b, call.b.reshape(x, (-1,)), 0, kept)
    return gather(call.b, x, call["axis"], kept)


@converters.on("OneHot")
def _one_hot(call: Call, indices: Operand, depth: Operand, values: Operand) -> Any:
    count, (off, on) = int(constant(depth, "depth")), constant(values, "values")
    require_small([count, count])
    require_small([*shape_of(indices), count])
    indices = call.b.cast(indices, torch.int64)
    if isinstance(indices, Tensor):  # one that is out of range gives a row without a 1
        hot = torch.where(indices < 0, indices + count, indices)[..., None] == torch.arange(count)
        rows = torch.where(hot, on, off)
    else:
        rows = gather(call.b, torch.where(torch.eye(count, dtype=torch.bool), on, off), 0, indices)
    return call.b.move_axis(call.b.cast(rows, dtype_of(values)), -1, call["axis"])
