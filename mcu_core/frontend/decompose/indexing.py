"""Reading and writing at indices.

Computed indices, on however many axes, become one list of rows along one axis.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mcu_core.base.arrays import Shape
from mcu_core.frontend.decompose.decomposer import Decomposer, UnsupportedError
from mcu_core.frontend.decompose.indices import checked_index
from mcu_core.frontend.decompose.integers import exact
from mcu_core.frontend.decompose.movement import by_places, gather_rows
from mcu_core.fx.builder import Operand, aten, dtype_of, name_of, nodes_in, rank_of, shape_of
from mcu_core.fx.cleanup import Rules
from mcu_core.fx.control import mcuflow
from mcu_core.model.memory_format import inverse

rules = Rules()


@dataclass(frozen=True)
class _Rows:
    """Indices into `axis` of a tensor under the shape `merged`.

    Taking them gives `shape`, and permuting that by `order` gives what torch returns.
    """

    merged: Shape
    axis: int
    indices: Operand
    order: Shape

    @property
    def shape(self) -> Shape:
        return (*self.merged[: self.axis], *shape_of(self.indices), *self.merged[self.axis + 1 :])

    def read(self, b: Decomposer, x: Operand) -> Any:
        taken = gather_rows(b, b.reshape(x, self.merged), self.axis, self.indices)
        return b.permute(taken, self.order)

    def write(self, b: Decomposer, x: Operand, values: Any) -> Any:
        """`values` broadcast to the shape that `read` gives."""
        values = values if isinstance(values, Node | Tensor) else torch.tensor(values)
        values = b.reshape(values, shape_of(values)[max(rank_of(values) - len(self.order), 0) :])
        values = b.expand(b.cast(values, dtype_of(x)), [self.shape[axis] for axis in self.order])
        rows = b.reshape(
            b.permute(values, inverse(self.order)),
            (*self.merged[: self.axis], -1, *self.merged[self.axis + 1 :]),
        )
        arguments = (b.reshape(x, self.merged), self.axis, b.reshape(self.indices, (-1,)), rows)
        return b.reshape(b.keep(mcuflow.scatter.default, *arguments), shape_of(x))


def _rows(b: Decomposer, x: Operand, indices: list[Any], from_end: bool = True) -> _Rows:
    """As `x[indices]`, where None stands for a whole axis."""
    shape, indices = shape_of(x), _without_masks(indices)
    given = [axis for axis, index in enumerate(indices) if index is not None]
    first, end = given[0], given[-1] + 1
    between = [axis for axis in range(first, end) if axis not in given]
    rank = max(rank_of(indices[axis]) for axis in given)
    computed: list[Operand] = []
    fixed = torch.zeros((), dtype=torch.int64)
    for axis in range(first, end):
        if axis in between:
            later = len(between) - between.index(axis) - 1
            index = torch.arange(shape[axis]).view(-1, *(1,) * later)
        else:
            index = checked_index(b, indices[axis], shape[axis], from_end)
            index = b.reshape(index, shape_of(index) + (1,) * len(between))
        stride = math.prod(shape[axis + 1 : end])
        if isinstance(index, Tensor):
            fixed = fixed + index * stride
        else:
            computed.append(index if stride == 1 else exact(b, "mul", index, stride))
    total, *rest = [*computed, fixed]
    for term in rest:
        if isinstance(term, Node) or term.any() or term.numel() > 1 or term.dim() > rank_of(total):
            total = exact(b, "add", total, term)
    order = list(range(len(shape) - len(given) + rank))
    if between:  # torch puts the axes of the indices first if other axes separate them
        order[: first + rank] = [*range(first, first + rank), *range(first)]
    merged = (*shape[:first], math.prod(shape[first:end]), *shape[end:])
    return _Rows(merged, first, total, tuple(order))


def _without_masks(indices: list[Any]) -> list[Any]:
    result: list[Any] = []
    for index in indices:
        if index is None or dtype_of(index) not in (torch.bool, torch.uint8):
            result.append(index)
        elif isinstance(index, Tensor):
            result += index.nonzero(as_tuple=True)
        else:
            raise UnsupportedError("with a mask that depends on the input")
    return result


def _along(b: Decomposer, x: Operand, axis: int, indices: Operand) -> _Rows:
    whole_axes = [None] * (axis % rank_of(x))
    return _rows(b, x, [*whole_axes, b.reshape(indices, (-1,))], from_end=False)


def _elements(b: Decomposer, x: Operand, axis: int, indices: Operand) -> _Rows:
    """As `torch.gather`. Axes at either end along which the indices only repeat stay whole."""
    shape, wanted, axis = shape_of(x), shape_of(indices), axis % rank_of(x)
    if isinstance(indices, Node) and name_of(indices) == "expand":
        indices = b.arguments(indices)[0]
    own = shape_of(indices)
    varying = [a for a in range(len(shape)) if a == axis or own[a] > 1 or wanted[a] != shape[a]]
    first, end = varying[0], varying[-1] + 1
    indices = b.reshape(indices, own[first:end])
    indices = b.expand(indices, [wanted[a] if a == axis else -1 for a in range(first, end)])
    parts = [
        indices if a == axis else torch.arange(wanted[a]).view(-1, *(1,) * (end - a - 1))
        for a in range(first, end)
    ]
    return _rows(b, x, [*[None] * first, *parts], from_end=False)


@rules.on("index _unsafe_index")
def _index(b: Decomposer, x: Operand, indices: list[Any]) -> Any:
    return _rows(b, x, indices).read(b, x)


@rules.on("take")
def _take(b: Decomposer, x: Operand, indices: Operand) -> Any:
    return _index(b, b.reshape(x, (-1,)), [indices])


@rules.on("gather")
def gather_elements(b: Decomposer, x: Operand, axis: int, indices: Operand, *_: Any) -> Any:
    if rank_of(x) == 0 or rank_of(indices) == 0:
        flat = (b.reshape(each, (-1,)) for each in (x, indices))
        return b.reshape(gather_elements(b, next(flat), 0, next(flat)), shape_of(indices))
    return _elements(b, x, axis, indices).read(b, x)


@rules.on("take_along_dim")
def _take_along(b: Decomposer, x: Operand, indices: Operand, axis: int | None) -> Any:
    if axis is None:
        return _take(b, x, b.reshape(indices, (-1,)))
    sizes = list(map(max, shape_of(x), shape_of(indices)))
    sizes[axis] = -1
    wrapped = checked_index(b, indices, shape_of(x)[axis], from_end=True)
    return gather_elements(b, b.expand(x, sizes), axis, b.expand(wrapped, sizes))


@rules.on("index_put _unsafe_index_put")
def _index_put(b: Decomposer, x: Operand, indices: list[Any], values: Any, accumulate: bool) -> Any:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    axis, mask = given[0]
    is_fill = math.prod(shape_of(values)) == 1 and not accumulate
    if is_fill and len(given) == 1 and dtype_of(mask) == torch.bool:
        mask = b.reshape(mask, shape_of(mask) + (1,) * (rank_of(x) - axis - rank_of(mask)))
        return b.call(aten.where.self, mask, b.reshape(values, ()), x)
    if not nodes_in(indices) and not accumulate:
        return by_places(b, lambda old, new: aten.index_put.default(old, indices, new), x, values)
    rows = _rows(b, x, indices)
    return rows.write(b, x, _accumulated(b, rows, x, values) if accumulate else values)


def _accumulated(b: Decomposer, rows: _Rows, x: Operand, values: Any) -> Any:
    indices = rows.indices
    distinct = len(indices.unique()) if isinstance(indices, Tensor) else 1
    if distinct != math.prod(shape_of(indices)):
        raise UnsupportedError("adding at several indices, which may repeat")
    return b.add(rows.read(b, x), values)


@rules.on("index_copy")
def _index_copy(b: Decomposer, x: Operand, axis: int, indices: Operand, values: Any) -> Any:
    return _along(b, x, axis, indices).write(b, x, values)


@rules.on("index_fill")
def _index_fill(b: Decomposer, x: Operand, axis: int, indices: Operand, value: Any) -> Any:
    return _rows(b, x, [*[None] * (axis % rank_of(x)), indices]).write(b, x, value)


@rules.on("index_add")
def _index_add(
    b: Decomposer, x: Operand, axis: int, indices: Operand, values: Any, alpha: Any
) -> Any:
    rows = _along(b, x, axis, indices)
    return rows.write(
        b, x, _accumulated(b, rows, x, values if alpha == 1 else b.mul(values, alpha))
    )


@rules.on("scatter")
def _scatter(
    b: Decomposer, x: Operand, axis: int, indices: Operand, values: Any, reduce: Any = None
) -> Any:
    if reduce is not None:
        raise UnsupportedError("with reduce")
    for each, size in enumerate(shape_of(indices) if isinstance(values, Node | Tensor) else ()):
        values = b.slice(values, each, 0, size)
    return _elements(b, x, axis, indices).write(b, x, values)
