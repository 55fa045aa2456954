"""Sorting, non-maximum suppression, and the ends of branches."""

from typing import Any

import torch
from torch.fx import Node

from mcu_core.frontend.decompose.decomposer import Decomposer, require_float
from mcu_core.frontend.decompose.indexing import gather_elements
from mcu_core.frontend.decompose.indices import best_indices
from mcu_core.frontend.decompose.reductions import without_rising_functions
from mcu_core.fx.builder import Operand, aten, dtype_of, rank_of, shape_of
from mcu_core.fx.cleanup import Rules
from mcu_core.fx.control import mcuflow

rules = Rules()

# The key in `meta` that marks a result of sorting: (which result, input, axis, largest first).
_SORTED = "mcuflow_sorted"


def _best(b: Decomposer, x: Operand, axis: int, count: int, largest: bool) -> list[Any]:
    """Values and indices."""
    if rank_of(x) == 0 or shape_of(x)[axis] == 1:
        return [x, torch.zeros(shape_of(x), dtype=torch.int64)]
    axis %= rank_of(x)
    keys = b.cast(x, torch.uint8) if dtype_of(x) == torch.bool else x
    indices = best_indices(b, without_rising_functions(keys, axis), axis, count, largest)
    results = [gather_elements(b, x, axis, indices), indices]
    for number, result in enumerate(results):
        result.meta[_SORTED] = (number, x, axis, largest)
    return results


@rules.on("sort")
def _sort(b: Decomposer, x: Operand, _: bool, axis: int, descending: bool) -> Any:
    """Preparation leaves only the stable overload."""
    return _best(b, x, axis, (shape_of(x) or (1,))[axis], descending)


rules["msort"] = lambda b, x: _sort(b, x, True, 0, False)[0]


@rules.on("slice")
def _slice(b: Decomposer, x: Node, axis: int, start: int, end: int, step: int) -> Any:
    """The start of a sorted tensor needs only a top-k. The builder has normalised the bounds."""
    if _SORTED in x.meta and end < shape_of(x)[axis]:
        number, source, sorted_axis, largest = x.meta[_SORTED]
        if axis == sorted_axis:
            return b.slice(_best(b, source, axis, end, largest)[number], axis, start, end, step)
    return b.keep(aten.slice.Tensor, x, axis, start, end, step)


@rules.on("kthvalue")
def _kth(b: Decomposer, x: Operand, rank: int, axis: int, keep: bool) -> Any:
    """Only the value: torch leaves open which index it gives for equal ones."""
    value = b.slice(_best(b, x, axis, rank, largest=False)[0], axis, rank - 1, rank)
    return [value if keep else b.call(aten.select.int, value, axis, 0)]


@rules.on("median")
def _median(b: Decomposer, x: Operand, axis: int | None = None, keep: bool = False) -> Any:
    if axis is None:
        return _median(b, b.reshape(x, (-1,)), 0)[0]
    return _kth(b, x, (shape_of(x)[axis] + 1) // 2, axis, keep)


@rules.on("mcuflow::nms")
def _nms(b: Decomposer, boxes: Operand, scores: Operand, *settings: Any) -> Any:
    require_float(boxes)
    require_float(scores)
    return b.keep(mcuflow.nms.default, boxes, scores, *settings)


@rules.on("mcuflow::select")
def _select(b: Decomposer, condition: Operand, *values: Operand) -> Any:
    chosen = b.keep(mcuflow.select.default, condition, *values)
    b.inherit_bound(chosen, values)
    return chosen
