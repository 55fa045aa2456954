"""Finds the layer norms that opsets before 17 have to spell out.

As one operator, a layer norm is faster, and its variance is never rounded.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mcu_core.base.origin import read_origin
from mcu_core.fx.builder import Builder, aten, merged_origin, name_of, rank_of, shape_of
from mcu_core.fx.folding import as_affine


def fuse_layer_norms(b: Builder) -> None:
    """Needs a graph without dead code, and leaves some."""
    for node in list(b.graph.nodes):
        if (found := _normalisation(b, node)) is None:
            continue
        x, row, epsilon = found
        last, weight, bias = node, torch.ones(row), torch.zeros(row)
        while len(last.users) == 1 and (affine := as_affine(b, user := next(iter(last.users)))):
            gain, offset = (_for_row(part, row) for part in affine[1:])
            if gain is None or offset is None:
                break
            last, weight, bias = user, weight * gain, bias * gain + offset
        b.origin = merged_origin(read_origin(node.meta), read_origin(last.meta))
        with b.graph.inserting_before(last):
            fused = b.call(aten.layer_norm.default, x, list(row), weight, bias, epsilon)
        last.replace_all_uses_with(fused)


def _for_row(values: Tensor, row: tuple[int, ...]) -> Tensor | None:
    """None if the values vary from row to row."""
    within = values.shape[-len(row) :]
    return values.reshape(within).float() if within.numel() == values.numel() else None


def _operands(b: Builder, node: Any, name: str) -> list[Any]:
    """The node's arguments if it is that operator, and else values that match nothing."""
    return b.arguments(node) if name_of(node) == name else [None] * 4


def _normalisation(b: Builder, node: Node) -> tuple[Node, tuple[int, ...], float] | None:
    """`(x, row, epsilon)` for `(x - mean) / sqrt(variance + epsilon)` over the last axes."""
    centred, deviation = _operands(b, node, "div")[:2]
    x, mean = _operands(b, centred, "sub")[:2]
    variance, epsilon = _operands(b, _operands(b, deviation, "sqrt")[0], "add")[:2]
    squares, axes = _operands(b, variance, "mean")[:2]
    if not isinstance(x, Node) or not isinstance(epsilon, Tensor) or not axes:
        return None
    base, power = _operands(b, squares, "pow")[:2]
    left, right = _operands(b, squares, "mul")[:2]
    factors = [base, base] if isinstance(power, int | float) and power == 2 else [left, right]

    def is_own_mean(value: Any) -> bool:
        source, its_axes = _operands(b, value, "mean")[:2]
        return source is x and its_axes == axes

    def is_centred(value: Any) -> bool:  # some exporters subtract the mean twice
        source, subtracted = _operands(b, value, "sub")[:2]
        return source is x and is_own_mean(subtracted)

    is_last = list(axes) == list(range(rank_of(x) - len(axes), rank_of(x)))
    if not (is_last and is_own_mean(mean) and all(map(is_centred, factors))):
        return None
    if epsilon.numel() != 1 or shape_of(node) != shape_of(x):
        return None
    return x, shape_of(x)[-len(axes) :], float(epsilon)
