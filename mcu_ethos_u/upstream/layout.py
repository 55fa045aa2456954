"""Removes the transposes that ExecuTorch puts around each convolution and pool.

This replaces its own propagation passes, which permute one operand of a residual sum and not the
other. Here a permute only ever moves later, until it meets its inverse or an operator that cares.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from mcu_core.base.arrays import Shape
from mcu_core.fx.builder import shape_of
from mcu_core.model.memory_format import inverse, keeps_byte_order
from mcu_ethos_u.rewrites.builder import order_after_reshape
from mcu_ethos_u.upstream.exporting import edge
from mcu_ethos_u.upstream.partitioning import operator_name

_PERMUTE, _VIEW = edge.permute_copy.default, edge.view_copy.default
_UNARY = ("RESCALE", "TABLE", "abs", "clamp")
_BINARY = ("add", "maximum", "minimum", "mul", "sub")
_ALONG_AXES = ("amax", "amin", "cat", "constant_pad_nd", "repeat", "slice_copy")


def settle_layout(module: GraphModule) -> PassResult:
    editor = _Editor(module.graph)
    for node in list(module.graph.nodes):
        with module.graph.inserting_before(node):
            editor.visit(node)
    for node in list(module.graph.nodes):
        with module.graph.inserting_before(node):
            editor.tidy(node)
    module.graph.eliminate_dead_code(lambda node: node.op != "call_function")
    return PassResult(module, True)


def _order(node: Node) -> Shape | None:
    """The argument of a permute."""
    if node.target != _PERMUTE:
        return None
    axes: Any = node.args[1]
    return tuple(axis % len(axes) for axis in axes)


def _source(node: Node) -> Node:
    return node.all_input_nodes[0]


def _operands(node: Node) -> list[Node]:
    """The tensors that an operator treats alike in any layout. Empty if it has none."""
    name, arguments = operator_name(node), list[Any](node.args)
    if name == "cat":
        return list(arguments[0])
    if name == "RESCALE" and len(arguments[2]) > 1:  # per channel
        return []
    if name in ("amax", "amin") and arguments[2:] != [True]:
        return []
    if name in _UNARY + _ALONG_AXES:
        operands = arguments[:1]
    else:
        operands = arguments[:2] if name in _BINARY else []
    ranks = {len(shape_of(x)) if isinstance(x, Node) else -1 for x in operands}
    return operands if ranks and ranks == {len(shape_of(node))} else []


def _stored_arguments(node: Node, order: Shape) -> tuple[Any, ...]:
    """The arguments after the first, for operands from before a permute by `order`."""
    name, rest, rank = operator_name(node), list[Any](node.args[1:]), len(order)
    if name in ("cat", "slice_copy"):
        return (order[rest[0] if rest else 0], *rest[1:])
    if name in ("amax", "amin"):
        return (
            [order[axis] for axis in rest[0]] if isinstance(rest[0], Sequence) else order[rest[0]],
            True,
        )
    if name == "repeat":
        return ([rest[0][axis] for axis in inverse(order)],)
    if name == "constant_pad_nd":
        amounts = [*rest[0], *[0] * (2 * rank - len(rest[0]))]
        starts = [2 * (rank - 1 - axis) for axis in reversed(inverse(order))]
        return ([n for start in starts for n in amounts[start : start + 2]], *rest[1:])
    return tuple(rest)


class _Editor:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._made: dict[tuple[Any, Node, Shape], Node] = {}

    def visit(self, node: Node) -> None:
        if (order := _order(node)) is not None:
            self._replace(node, self.permute(_source(node), order))
        elif node.target == _VIEW:
            self._replace(node, self.view(_source(node), shape_of(node)))
        elif operands := _operands(node):
            self._sink(node, operands)

    def tidy(self, node: Node) -> None:
        """A permute that moves no byte is a view."""
        order = _order(node)
        if node.target == _VIEW or (
            order is not None and keeps_byte_order(shape_of(_source(node)), order)
        ):
            self._replace(node, self._plain_view(_source(node), shape_of(node)))

    def permute(self, x: Node, order: Shape) -> Node:
        if (earlier := _order(x)) is not None:
            return self.permute(_source(x), tuple(earlier[axis] for axis in order))
        if list(order) == sorted(order):
            return x
        return self._make(_PERMUTE, x, order, [shape_of(x)[axis] for axis in order])

    def view(self, x: Node, shape: Shape) -> Node:
        if x.target == _VIEW:
            x = _source(x)
        if (order := _order(x)) is not None and shape != shape_of(x):
            after = order_after_reshape(shape_of(x), inverse(order), shape)
            if after is not None:
                stored = self._plain_view(_source(x), tuple(shape[axis] for axis in after))
                return self.permute(stored, inverse(after))
        return self._plain_view(x, shape)

    def _plain_view(self, x: Node, shape: Shape) -> Node:
        x = _source(x) if x.target == _VIEW else x
        return x if shape == shape_of(x) else self._make(_VIEW, x, shape, shape)

    def _sink(self, node: Node, operands: list[Node]) -> None:
        """Moves an operator before the permute that most of its data came through."""
        shape = shape_of(node)
        votes = Counter[Shape | None]()
        for operand in operands:
            if operand.op != "placeholder" or len(operands) == 1 or shape_of(operand) == shape:
                votes[_order(operand)] += math.prod(shape_of(operand))
        order = max(votes, key=lambda x: (votes[x], x is not None), default=None)
        if order is not None:
            operands = [self._operand(x, inverse(order)) for x in operands]
            self._set_operands(node, operands, _stored_arguments(node, order))
            _set_shape(node, [shape[axis] for axis in inverse(order)])
        # Likewise for a view, which would keep Vela from fusing an activation.
        stored = shape_of(node)
        earlier = {
            shape_of(_source(x)) if x.target == _VIEW and shape_of(x) == stored else None
            for x in operands
        }
        if (
            operator_name(node) in _UNARY + _BINARY
            and len(earlier) == 1
            and (original := earlier.pop())
        ):
            self._set_operands(node, list(map(_source, operands)), node.args[1:])
            _set_shape(node, original)
        users = list(node.users)
        with self.graph.inserting_before(node.next):
            result = self._plain_view(node, stored)
            result = result if order is None else self.permute(result, order)
        for user in users:
            user.replace_input_with(node, result)

    def _operand(self, x: Node, order: Shape) -> Node:
        """Transposes an operand before it is widened to 32 bits, rather than after."""
        if operator_name(x) == "RESCALE" and _operands(x):
            narrow = _source(x)
            if narrow.meta["val"].element_size() < x.meta["val"].element_size():
                permuted, wide = self.permute(narrow, order), self.graph.node_copy(x)
                wide.update_arg(0, permuted)
                _set_shape(wide, shape_of(permuted))
                return wide
        return self.permute(x, order)

    def _set_operands(self, node: Node, operands: list[Node], rest: Sequence[Any]) -> None:
        if operator_name(node) == "cat":
            node.args = (operands, *rest)
        else:
            node.args = (*operands, *rest[len(operands) - 1 :])

    def _make(self, target: Any, x: Node, argument: Shape, shape: Sequence[int]) -> Node:
        key = (target, x, argument)
        if key not in self._made:
            # Straight after its source, so that any later reader can share it.
            position = x.next
            while position.op == "placeholder":
                position = position.next
            with self.graph.inserting_before(position):
                node = self._made[key] = self.graph.call_function(target, (x, list(argument)))
            node.meta = {"val": x.meta["val"], "custom": x.meta.get("custom", {})}
            _set_shape(node, shape)
        return self._made[key]

    def _replace(self, node: Node, replacement: Node) -> None:
        if replacement is not node:
            node.replace_all_uses_with(replacement)


def _set_shape(node: Node, shape: Sequence[int]) -> None:
    node.meta["val"] = node.meta["val"].new_empty(tuple(shape))
