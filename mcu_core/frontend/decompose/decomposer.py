"""A builder whose every call is rewritten until only supported operators remain."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from mcu_core.fx import upstream
from mcu_core.fx.builder import (
    Builder,
    Operand,
    aten,
    example_of,
    is_float,
    nodes_in,
    rank_of,
    shape_of,
    zeros_for,
)
from mcu_core.fx.cleanup import Rule, Rules, emit_clean
from mcu_core.fx.structure import INDEX_BOUND, SELECTING, is_elementwise, root_of
from mcu_core.stages.registry import registry

_DEEPEST_DECOMPOSITION = 8
_LONGEST_GATHERED_AXIS = 256


class UnsupportedError(Exception):
    """An operator has no integer form. The message, if any, says for which arguments."""


class Decomposer(Builder):
    """`call` applies the rules, and `keep` emits an operator that needs no more of them."""

    copies_constants = False  # they come from a prepared graph, which nothing changes

    def __init__(self, rules: Mapping[str, Rule], elementwise: Callable[..., Any]) -> None:
        super().__init__()
        self.roots: dict[Node, Node] = {}
        operators = registry().operators_by_name()
        self._rules = [*(Rules(own) for each in operators if (own := each.rules())), Rules(rules)]
        self._elementwise = elementwise
        self._depth = 0

    def emit(self, node: Node, args: Any, kwargs: Any) -> Any:
        """Builds the equivalent of a node of another graph."""
        if node.target is operator.getitem and node.users and args[1] >= len(args[0]):
            raise UnsupportedError(f"its result number {args[1]}")
        return emit_clean(self, node, args, kwargs)

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        if not nodes_in((args, kwargs)):
            return target(*args, **kwargs)
        for rules in self._rules:
            if (result := rules.apply(self, target, args, kwargs)) is not NotImplemented:
                return result
        name = upstream.operator_name(target)
        if is_elementwise(target):
            result = self._elementwise(self, target, args, kwargs)
        elif name not in self._rules[-1] and (lowering := registry().lowerings().get(name)):
            arguments = upstream.all_arguments(target, args, kwargs)
            require_constants([arguments[position] for position in lowering.parameters])
            result = self.keep(target, *args, **kwargs)
        return self._by_definition(target, args, kwargs) if result is NotImplemented else result

    def keep(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        result = super().keep(target, *args, **kwargs)
        if isinstance(result, Node):
            if (root := root_of(result, self.roots)) is not None:
                self.roots[result] = root
            elif upstream.operator_name(target) in SELECTING and not is_float(result):
                self.inherit_bound(result, args[:1])
        return result

    def inherit_bound(self, node: Node, sources: Any) -> None:
        """Passes on what is known about the values of integer tensors that are only moved."""
        bounds = [x.meta.get(INDEX_BOUND) if isinstance(x, Node) else None for x in sources]
        if all(bounds):
            node.meta[INDEX_BOUND] = max(filter(None, bounds))

    def stand_in(self, node: Node) -> Any:
        """Takes the place of an unsupported operator, so that later ones are found too."""
        return upstream.tree_map(lambda example: self.input("stand_in", example), example_of(node))

    def floats(self, x: Operand) -> Any:
        return self.cast(x, torch.float32)

    def add(self, left: Any, right: Any) -> Any:
        return self.call(aten.add.Tensor, left, right)

    def sub(self, left: Any, right: Any) -> Any:
        return self.call(aten.sub.Tensor, left, right)

    def mul(self, left: Any, right: Any) -> Any:
        return self.call(aten.mul.Tensor, left, right)

    def scale_and_shift(self, x: Operand, gain: Any, offset: Any, shape: Any = None) -> Any:
        """Either may be None. Both are reshaped to `shape` if that is given."""
        for operand, apply in ((gain, self.mul), (offset, self.add)):
            if operand is not None:
                x = apply(x, operand if shape is None else self.reshape(operand, shape))
        return x

    def transpose(self, x: Operand, first: int, second: int) -> Any:
        order = list(range(rank_of(x)))
        if order:
            order[first], order[second] = order[second], order[first]
        return self.permute(x, order)

    def take(self, x: Operand, axis: int, indices: Tensor) -> Any:
        """Selects constant indices along an axis, as cheaply as their pattern allows."""
        shape, axis = shape_of(x), axis % rank_of(x)
        indices = indices.flatten().long() % shape[axis]
        count, first = len(indices), int(indices[0])
        step = int(indices[1]) - first if count > 1 else 1
        if step > 0 and torch.equal(indices, first + step * torch.arange(count)):
            return self.slice(x, axis, first, int(indices[-1]) + 1, step)
        times = count // shape[axis]
        if torch.equal(indices, torch.arange(shape[axis]).repeat_interleave(times)):
            before, after = shape[: axis + 1], shape[axis + 1 :]
            repeated = self.expand(self.reshape(x, (*before, 1, *after)), (*before, times, *after))
            return self.reshape(repeated, (*shape[:axis], count, *after))
        # A long axis that is only padded, as a sound is, needs no table of all its indices.
        if _LONGEST_GATHERED_AXIS < shape[axis] < count < 2 * shape[axis]:
            for start in (indices[: count - shape[axis] + 1] == 0).nonzero().flatten().tolist():
                head, middle, tail = indices.tensor_split([start, start + shape[axis]])
                if torch.equal(middle, torch.arange(shape[axis])):
                    ends = [[self.take(x, axis, y)] if len(y) else [] for y in (head, tail)]
                    return self.cat([*ends[0], x, *ends[1]], axis)
        emit = self.keep if isinstance(x, Node) else self.call
        return emit(aten.index_select.default, x, axis, indices)

    def _by_definition(self, target: Any, args: Any, kwargs: Any) -> Any:
        """Falls back to torch's definition of the operator in terms of others."""
        definition = upstream.decomposition(target)
        if definition is None or self._depth >= _DEEPEST_DECOMPOSITION:
            raise UnsupportedError
        nodes = nodes_in((args, kwargs))

        def function(*tensors: Tensor) -> Any:
            given = iter(tensors)
            real_args, real_kwargs = map_arg((args, kwargs), lambda _: next(given))
            return definition(*real_args, **real_kwargs)

        try:
            traced = upstream.trace(function, [zeros_for(node) for node in nodes])
        except Exception as error:
            raise UnsupportedError from error
        self._depth += 1
        try:
            results = self.replay(traced.graph, nodes, self.emit)
        finally:
            self._depth -= 1
        return results[0] if isinstance(self.evaluate(target, args, kwargs), Tensor) else results


def require_constants(*operands: Any) -> None:
    if nodes_in(operands):
        raise UnsupportedError("with weights that depend on the input, or on earlier calls")


def require_float(x: Operand) -> None:
    if not is_float(x):
        raise UnsupportedError("on integer tensors")
