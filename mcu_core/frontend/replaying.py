"""Copies an exported graph into a builder, with branches written out and only tensors left.

Export gives a computed position, as in `cache[:, position]`, as a symbolic Python number. Here
such a number is an integer tensor without axes.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from mcu_core.frontend import exporting
from mcu_core.frontend.branches import emit_cond
from mcu_core.fx import upstream
from mcu_core.fx.builder import Builder, aten, name_of
from mcu_core.fx.cleanup import emit_clean

_NUMBERS = (torch.SymInt, torch.SymBool, torch.SymFloat)
_ON_NUMBERS = {
    **{getattr(operator, name): getattr(aten, name).Tensor for name in ("add", "sub", "mul")},
    **{getattr(operator, x): getattr(aten, x).Tensor for x in ("eq", "ne", "lt", "le", "gt", "ge")},
    operator.floordiv: aten.floor_divide.default,
    operator.mod: aten.remainder.Tensor,
    operator.neg: aten.neg.default,
    operator.and_: aten.bitwise_and.Tensor,
    operator.or_: aten.bitwise_or.Tensor,
    torch.sym_not: aten.logical_not.default,
    torch.sym_min: aten.minimum.default,
    torch.sym_max: aten.maximum.default,
}
# Their overload for two tensors takes the place of the one for a tensor and a number.
_WITH_A_NUMBER = ("add", "sub", "mul", "div", "remainder", "eq", "ne", "lt", "le", "gt", "ge")


def replay_exported(
    b: Builder,
    graph: Graph,
    inputs: Sequence[Any],
    modules: dict[int, str],
    in_branch: bool = False,
) -> list[Any]:
    """`modules` has the path of the module that holds each weight, by the weight's id."""
    needed = {graph.output_node()}
    for node in reversed(graph.nodes):
        needed.update(node.all_input_nodes if node in needed else ())

    def emit(node: Node, args: Any, kwargs: Any) -> Any:
        if node not in needed:  # such as the assertions on symbolic numbers
            return None
        b.origin = origin = exporting.origin_of(node)
        if in_branch and not origin.modules:  # export does not name the modules inside a branch
            paths = [path for x in args if (path := modules.get(id(x)))]
            b.origin = replace(origin, modules=tuple(paths[:1]))
        if node.target is torch.ops.higher_order.cond:
            sides = (partial(replay_side, side) for side in args[1:3])
            return emit_cond(b, args[0], next(sides), next(sides), args[3])
        return _emit(b, node, args, kwargs)

    def replay_side(side: GraphModule, *operands: Any) -> list[Any]:
        outer = b.origin
        results = replay_exported(b, side.graph, operands, modules, in_branch=True)
        b.origin = outer
        return results

    return b.replay(graph, inputs, emit)


def _is_number(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), _NUMBERS)


def _emit(b: Builder, node: Node, args: Any, kwargs: Any) -> Any:
    name, values = name_of(node), upstream.tree_leaves(node.meta.get("val"))
    sizes = [size for value in values if isinstance(value, Tensor) for size in value.shape]
    if upstream.is_higher_order(node.target) or any(isinstance(x, _NUMBERS) for x in sizes):
        raise exporting.data_dependent_at(node)
    if not any(map(_is_number, (node, *node.all_input_nodes))):
        return emit_clean(b, node, args, kwargs)
    if name in ("item", "_local_scalar_dense") and not isinstance(values[0], torch.SymFloat):
        return b.cast(b.reshape(args[0], ()), torch.int64)
    if node.target in _ON_NUMBERS:
        operands = (x if isinstance(x, Node) else torch.as_tensor(x) for x in args)
        return b.call(_ON_NUMBERS[node.target], *operands)
    if name in ("select", "select_copy"):
        x, axis, position = args
        return b.call(aten.index.Tensor, x, _at(node, axis, position))
    if name == "select_scatter":
        x, part, axis, position = args
        return b.call(aten.index_put.default, x, _at(node, axis, position), part)
    if name in _WITH_A_NUMBER and not kwargs and not _is_number(node):
        return b.call(getattr(aten, name).Tensor, *args)
    raise exporting.data_dependent_at(node)


def _at(node: Node, axis: int, position: Any) -> list[Any]:
    return [*[None] * (axis % node.all_input_nodes[0].meta["val"].dim()), position]
