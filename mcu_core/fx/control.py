"""The torch operators behind counters, caches, detectors and branches.

Each becomes one integer operator. Importing this module defines them as `torch.ops.mcuflow.*`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mcu_core.ir.ops.ranking import suppress

mcuflow: Any = torch.ops.mcuflow
_library = torch.library.Library("mcuflow", "FRAGMENT")

Function = Callable[..., Tensor]


def _define(schema: str, fake: Function | None = None) -> Callable[[Function], Function]:
    """`fake` gives the result's shape, for an operator that must look at values to run."""
    name = schema.partition("(")[0]

    def register(function: Function) -> Function:
        _library.define(schema)
        if fake is None:
            _library.impl(name, function, "CompositeImplicitAutograd")
            _library.impl(name, function, "FuncTorchBatchedDecomposition")
        else:
            _library.impl(name, function, "CPU")
            torch.library.register_fake(f"mcuflow::{name}", fake, lib=_library)
            torch.library.register_vmap(f"mcuflow::{name}", partial(_each, name), lib=_library)
        return function

    return register


def _each(name: str, batch: Any, axes: Sequence[int | None], *args: Any) -> tuple[Tensor, int]:
    """`torch.vmap` as a loop. Torch's own loop prints a warning on every call."""
    pairs = list(zip(args, axes, strict=True))
    samples = (
        [x if axis is None else x.select(axis, index) for x, axis in pairs]
        for index in range(batch.batch_size)
    )
    return torch.stack([getattr(mcuflow, name)(*sample) for sample in samples]), 0


@_define("exact(Tensor left, Tensor right, str function, ScalarType dtype) -> Tensor")
def _exact(left: Tensor, right: Tensor, function: str, dtype: torch.dtype) -> Tensor:
    """Arithmetic on integers, or a comparison of floats that share a grid."""
    if not left.is_floating_point():
        left, right = left.long(), right.long()
    if function == "trunc_divide":
        return torch.div(left, right, rounding_mode="trunc").to(dtype)
    result: Tensor = getattr(torch, function)(left, right)
    return result.to(dtype)


@_define(
    "checked_index(Tensor indices, int count, bool from_end) -> Tensor",
    lambda indices, *_: indices.new_empty(indices.shape, dtype=torch.int64),
)
def _checked_index(indices: Tensor, count: int, from_end: bool) -> Tensor:
    if indices.min().item() < -count * from_end or indices.max().item() >= count:
        raise IndexError(f"an index is out of range for {count} values")
    return indices.long() % count


@_define("to_fixed_point(Tensor x, int bits) -> Tensor")
def _to_fixed_point(x: Tensor, bits: int) -> Tensor:
    """An input as it is stored: in int32, with so many bits below the point."""
    return (x.double() * 2.0**bits).round().clamp(-(2**31), 2**31 - 1).long()


@_define("from_fixed_point(Tensor steps, int bits) -> Tensor")
def _from_fixed_point(steps: Tensor, bits: int) -> Tensor:
    return steps.float() / 2.0**bits


@_define("scatter(Tensor x, int axis, Tensor indices, Tensor rows) -> Tensor")
def _scatter(x: Tensor, axis: int, indices: Tensor, rows: Tensor) -> Tensor:
    """As `index_copy`, and of equal indices the last one wins."""
    count, written = x.shape[axis], len(indices)
    numbers = torch.arange(count, count + written)
    sources = torch.arange(count).scatter_reduce(0, indices.long(), numbers, "amax")
    return torch.cat([x, rows], axis).index_select(axis, sources)


@_define("select(Tensor condition, Tensor if_true, Tensor if_false) -> Tensor")
def _select(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """As `torch.where`. A condition of one value ends a branch."""
    return torch.where(condition, if_true, if_false)


@_define("branch_input(Tensor x, Tensor condition, bool side, Tensor? stand_in) -> Tensor")
def _branch_input(x: Tensor, condition: Tensor, side: bool, stand_in: Tensor | None) -> Tensor:
    """`x` as one side of a branch sees it. It costs nothing in the integer graph.

    A torch graph computes both sides. The side that is not taken gets `stand_in`, so that it
    neither fails on an index that was not meant for it, nor is calibrated on such values.
    """
    if stand_in is None:
        stand_in = x if x.is_floating_point() else torch.ones_like(x)
    return torch.where(condition == side, x, stand_in)


@_define("top_k(Tensor x, int axis, int count, bool largest) -> Tensor")
def _top_k(x: Tensor, axis: int, count: int, largest: bool) -> Tensor:
    """Only the indices."""
    return x.argsort(dim=axis, descending=largest, stable=True).narrow(axis, 0, count)


@_define(
    "nms(Tensor boxes, Tensor scores, int max_boxes, float iou_threshold, float score_threshold)"
    " -> Tensor",
    lambda _, scores, count, *__: scores.new_empty((*scores.shape[:2], count), dtype=torch.int64),
)
def _nms(
    boxes: Tensor, scores: Tensor, max_boxes: int, iou_threshold: float, score_threshold: float
) -> Tensor:
    """See `ir.ops.ranking.NonMaxSuppression`. A score must be above the threshold to count."""
    boxes_array, scores_array = boxes.detach().numpy(), scores.detach().numpy()
    eligible = (scores > score_threshold).numpy()
    return torch.from_numpy(suppress(boxes_array, scores_array, eligible, max_boxes, iou_threshold))
