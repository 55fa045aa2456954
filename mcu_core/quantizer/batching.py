"""Runs a decomposed graph on many samples at once.

The graph has the shapes of one call. Here each computed value has one more axis in front, with an
entry for each sample. Constants keep their own shapes.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from mcu_core.fx import upstream
from mcu_core.fx.builder import arguments_of, constant_of, name_of, rank_of, shape_of
from mcu_core.fx.structure import RECURRENT, is_elementwise

Inputs = Mapping[Node, Any]
Batched = Callable[[Node, Inputs], Any]

# These treat the first axis of their first input as a batch.
_ON_IMAGES = frozenset(
    {"conv2d", "conv_transpose2d", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"}
    | {"upsample_bilinear2d"}
)
# These count axes from the last.
_ON_LAST_AXES = frozenset(
    {"linear", "layer_norm", "pad", "constant_pad_nd", "matmul"}
    | {f"mcuflow::{name}" for name in ("stft", "istft", "spectrogram")}
)
# The second argument of these is an axis, or a list of axes.
_ALONG_AXES = frozenset({"slice", "softmax", "log_softmax", "amax", "sum", "mean", "index_select"})


class BatchedGraph:
    """A graph's nodes, each with the function that runs it on a batch."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.placeholders = graph.find_nodes(op="placeholder")
        self.results: list[Node] = list(arguments_of(graph.output_node())[0])
        self.varying = set(self.placeholders)
        self.functions: dict[Node, Batched] = {}
        self.constants = {node: constant_of(node) for node in graph.find_nodes(op="get_attr")}
        last_user: dict[Node, Node] = {}
        for node in graph.nodes:
            last_user.update(dict.fromkeys(node.all_input_nodes, node))
            if node.op == "call_function":
                if not self.varying.isdisjoint(node.all_input_nodes):
                    self.varying.add(node)
                self.functions[node] = self._function(node)
        self.freed_after: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
        for node, user in last_user.items():
            self.freed_after[user].append(node)

    def _function(self, node: Node) -> Batched:
        """`_mapped` is right for all. The others are quicker."""
        name = name_of(node)
        varying = [x for x in node.all_input_nodes if x in self.varying]
        if not varying or node.target is operator.getitem or name in _ON_LAST_AXES:
            return _plain
        if is_elementwise(node.target) and all(0 < rank_of(x) == rank_of(node) for x in varying):
            return _plain
        if name in RECURRENT:
            return self._recurrent
        if name == "cat":
            return self._cat
        if varying == [node.args[0]] and rank_of(varying[0]) > 0:
            if name in _ON_IMAGES:
                return _as_more_images
            if name == "reshape":
                return _reshape
            if name == "permute" or (
                name in _ALONG_AXES and arguments_of(node)[1] not in ([], None)
            ):
                return _along_later_axes
        return self._mapped

    def for_each(self, node: Node, value: Tensor, count: int) -> Tensor:
        """The value with a batch axis, even if it is a constant."""
        return value if node in self.varying else value.expand(count, *value.shape)

    def _count(self, inputs: Inputs) -> int:
        return next(len(value) for node, value in inputs.items() if node in self.varying)

    def _cat(self, node: Node, inputs: Inputs) -> Tensor:
        parts, axis = arguments_of(node)
        count = self._count(inputs)
        return torch.cat([self.for_each(x, inputs[x], count) for x in parts], _later(axis))

    def _recurrent(self, node: Node, inputs: Inputs) -> tuple[Tensor, ...]:
        """Sequences and states have their own batch on the second axis, which takes ours too."""
        count = self._count(inputs)
        carried = map_arg(
            node.args[:2],
            lambda x: self.for_each(x, inputs[x], count).transpose(0, 1).flatten(1, 2).contiguous(),
        )
        assert callable(node.target)
        results = node.target(*carried, *map_arg(node.args[2:], inputs.__getitem__))
        return tuple(x.unflatten(1, (count, -1)).transpose(0, 1) for x in results)

    def _mapped(self, node: Node, inputs: Inputs) -> Any:
        varying = [x for x in inputs if x in self.varying]

        # vmap has no rule for a custom operator, and would print a warning on each call. It can
        # go through our own by their definitions.
        name, function = name_of(node), node.target
        definition = upstream.decomposition(function) if name.startswith("mcuflow::") else None

        def one_sample(*values: Tensor) -> Any:
            given = {**inputs, **dict(zip(varying, values, strict=True))}
            return _call(definition or function, node, given)

        columns = [inputs[x] for x in varying]
        if definition or "::" not in name:
            return torch.vmap(one_sample)(*columns)
        return upstream.tree_map(lambda *each: torch.stack(each), *map(one_sample, *columns))


def _call(function: Any, node: Node, inputs: Inputs) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), inputs.__getitem__)
    return function(*args, **kwargs)


def _plain(node: Node, inputs: Inputs) -> Any:
    return _call(node.target, node, inputs)


def _as_more_images(node: Node, inputs: Inputs) -> Any:
    source = node.all_input_nodes[0]
    result = _plain(node, {**inputs, source: inputs[source].flatten(0, 1)})
    return result.unflatten(0, (len(inputs[source]), -1))


def _reshape(node: Node, inputs: Inputs) -> Any:
    return inputs[node.all_input_nodes[0]].reshape(-1, *shape_of(node))


def _later(axis: int) -> int:
    return axis + 1 if axis >= 0 else axis


def _along_later_axes(node: Node, inputs: Inputs) -> Any:
    arguments: Any = map_arg(node.args, inputs.__getitem__)
    x, axes, *rest = arguments
    later = _later(axes) if isinstance(axes, int) else [_later(axis) for axis in axes]
    if name_of(node) == "permute":
        later = [0, *map(_later, axes)]
    assert callable(node.target)
    return node.target(x, later, *rest, **node.kwargs)


class Run:
    """One pass over a batch. Subclasses watch or change the values as they go by."""

    def __init__(self, graph: BatchedGraph, constants: Mapping[Node, Tensor] | None = None) -> None:
        self.graph = graph
        self.constants = {**graph.constants, **(constants or {})}

    def __call__(self, inputs: Sequence[Tensor], wanted: Sequence[Node] = ()) -> list[Tensor]:
        """The graph's results, and then the values of the `wanted` nodes."""
        graph, count = self.graph, len(inputs[0])
        given = {**self.constants, **dict(zip(graph.placeholders, inputs, strict=True))}
        values: dict[Node, Any] = {}
        for node in graph.graph.nodes:
            operands = {x: self.read(node, x, values[x]) for x in node.all_input_nodes}
            if node.op == "output":
                break
            value = given[node] if node in given else self.compute(node, operands)
            values[node] = self.write(node, value)
            for finished in graph.freed_after[node]:
                if finished not in wanted:
                    del values[finished]
        found = [*((x, operands[x]) for x in graph.results), *((x, values[x]) for x in wanted)]
        return [graph.for_each(node, value, count) for node, value in found]

    def read(self, reader: Node, source: Node, value: Any) -> Any:
        return value

    def compute(self, node: Node, inputs: Inputs) -> Any:
        return self.graph.functions[node](node, inputs)

    def write(self, node: Node, value: Any) -> Any:
        return value
