"""Finds the probabilities of skl2onnx's SGDClassifier: sigmoids, each divided by their sum.

All the sigmoids are often far below one step of any grid. A softmax of their logarithms gives the
same shares without that division.
"""

from typing import Any

from torch import Tensor
from torch.fx import Node

from mcu_core.base.origin import read_origin
from mcu_core.fx.builder import Builder, aten, name_of, rank_of, shape_of


def fuse_shares(b: Builder) -> None:
    for node in list(b.graph.nodes):
        if (scores := _scores(b, node)) is not None:
            b.origin = read_origin(node.meta)
            with b.graph.inserting_before(node):
                logarithms = b.call(aten.log_sigmoid.default, scores)
                node.replace_all_uses_with(b.call(aten.softmax.int, logarithms, -1))


def _scores(b: Builder, node: Node) -> Any:
    """`z`, for `(p + none) / (sum + none * classes)` with `p = 1 / (exp(z * -1) + 1)`.

    `none` says that the sum is zero, which takes every score below -88.
    """

    def operands(value: Any, *names: str) -> list[Any]:
        """Goes down the first operands of these operators, and gives all those of the last."""
        found = [value]
        for name in names:
            found = b.arguments(found[0]) if name_of(found[0]) == name else [None, None]
        return found

    def equals(value: Any, number: float) -> bool:
        return isinstance(value, Tensor) and bool((value == number).all())

    above, below = operands(node, "div")[:2]
    (shares, none), (total, guard) = operands(above, "add")[:2], operands(below, "add")[:2]
    summed, axes = operands(total, "sum")[:2]
    power, one = operands(shares, "reciprocal", "add")[:2]
    scores, sign = operands(power, "exp", "mul")[:2]
    if not (equals(one, 1) and equals(sign, -1) and summed is shares):
        return None
    flag, classes = operands(guard, "mul")[:2]
    is_guard = flag is none and operands(none, "to", "logical_not", "to")[0] is total
    is_last = list(axes) == [rank_of(shares) - 1] and shape_of(scores) == shape_of(node)
    return scores if is_guard and is_last and equals(classes, shape_of(node)[-1]) else None
