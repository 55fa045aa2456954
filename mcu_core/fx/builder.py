"""Builds ATen graphs one call at a time, folding whatever is constant."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from mcu_core.base.arrays import Shape
from mcu_core.base.origin import Origin, read_origin, write_origin
from mcu_core.fx import upstream

aten: Any = torch.ops.aten

# A value that is computed at run time, or a constant.
Operand: TypeAlias = Node | Tensor


def example_of(value: Operand) -> Tensor:
    example: Tensor = value.meta["val"] if isinstance(value, Node) else value
    return example


def shape_of(value: Operand) -> Shape:
    return tuple(example_of(value).shape)


def rank_of(value: Operand) -> int:
    return len(shape_of(value))


def dtype_of(value: Operand) -> torch.dtype:
    return example_of(value).dtype


def is_float(value: Operand) -> bool:
    example = example_of(value)
    return isinstance(example, Tensor) and example.is_floating_point()


def is_integer(value: Operand) -> bool:
    """Whether it is one tensor, of integers or booleans."""
    return isinstance(example_of(value), Tensor) and not is_float(value)


def name_of(value: object) -> str:
    """The operator that computes a node, without its overload; else ""."""
    is_call = isinstance(value, Node) and value.op == "call_function"
    return upstream.operator_name(value.target) if isinstance(value, Node) and is_call else ""


def arguments_of(node: Node) -> list[Any]:
    return upstream.all_arguments(node.target, node.args, dict(node.kwargs))


def constant_of(node: Node) -> Tensor:
    value: Tensor = operator.attrgetter(str(node.target))(node.graph.owning_module)
    return value


def nodes_in(arguments: Any) -> list[Node]:
    found: list[Node] = []
    map_arg(arguments, found.append)
    return found


def merged_origin(first: Origin, last: Origin) -> Origin:
    """The origin of one operator that does the work of two."""
    modules = tuple(dict.fromkeys(first.modules + last.modules))
    module_type = first.module_type if first.modules else last.module_type
    return Origin(last.node, modules, first.line or last.line, module_type)


def zeros_for(value: Any) -> Any:
    """A real tensor in place of a node."""
    if not isinstance(value, Node):
        return value
    return upstream.tree_map(lambda x: torch.zeros(x.shape, dtype=x.dtype), value.meta["val"])


def _in_float32(value: Any) -> Any:
    """Another precision, as of a constant from NumPy, makes no difference to int8."""
    if isinstance(value, torch.dtype):
        return torch.float32 if value.is_floating_point else value
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


def _fills_its_storage(tensor: Tensor) -> bool:
    strides = torch.empty(tensor.shape, device="meta").stride()
    return tensor.stride() == strides and tensor.nbytes == tensor.untyped_storage().nbytes()


class Builder:
    """A graph under construction. Constants are plain tensors until a call uses them."""

    # Constants may belong to the user, who can change them later.
    copies_constants = True

    def __init__(self) -> None:
        self.graph = Graph()
        self.origin = Origin()  # of the nodes made next
        self._mode = upstream.FakeTensorMode(allow_non_fake_inputs=True)
        self._constants: dict[Node, Tensor] = {}
        self._names: dict[int, str] = {}

    def input(self, name: str, example: Tensor) -> Node:
        node = self.graph.placeholder(name)
        node.target = node.name
        node.meta["val"] = self._fake(example)
        return node

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        """A new node, a list of them for several results, or a tensor if all is constant."""
        if not nodes_in((args, kwargs)):
            return target(*args, **kwargs)
        return self.keep(target, *args, **kwargs)

    def keep(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        """The call exactly as given, even on constants."""
        if nodes_in((args, kwargs)):
            args, kwargs = map_aggregate((args, kwargs), _in_float32)
        result = self.evaluate(target, args, kwargs)
        if not isinstance(result, Tensor | tuple | list) or getattr(result, "nbytes", 1) == 0:
            return result
        node = self._add(target, self.lift(args), self.lift(kwargs), result)
        if isinstance(result, tuple | list):
            return [self._add(operator.getitem, (node, i), {}, x) for i, x in enumerate(result)]
        return node

    def lift(self, arguments: Any) -> Any:
        """Replaces each tensor with a `get_attr` node."""
        return map_aggregate(arguments, lambda x: self._node(x) if isinstance(x, Tensor) else x)

    def arguments(self, node: Node) -> list[Any]:
        """All arguments of a call made here, with constants as tensors."""
        return list(map_arg(arguments_of(node), lambda x: self._constants.get(x, x)))

    def reshape(self, x: Operand, shape: Sequence[int]) -> Any:
        if isinstance(x, Node) and name_of(x) == "reshape" and not read_origin(x.meta).node:
            x = self.arguments(x)[0]
        rest = math.prod(shape_of(x)) // max(abs(math.prod(shape)), 1)
        sizes = [rest if size == -1 else size for size in shape]
        return x if tuple(sizes) == shape_of(x) else self.call(aten.reshape.default, x, sizes)

    def permute(self, x: Operand, order: Sequence[int]) -> Any:
        axes = [axis % len(order) for axis in order]
        return x if axes == sorted(axes) else self.call(aten.permute.default, x, axes)

    def expand(self, x: Operand, shape: Sequence[int]) -> Any:
        x = self.reshape(x, (1,) * (len(shape) - rank_of(x)) + shape_of(x))
        sizes = [old if new == -1 else new for old, new in zip(shape_of(x), shape, strict=True)]
        return x if tuple(sizes) == shape_of(x) else self.call(aten.expand.default, x, sizes)

    def slice(
        self, x: Operand, axis: int, start: int | None, end: int | None, step: int = 1
    ) -> Any:
        size = shape_of(x)[axis]
        taken = range(size)[start:end:step]
        if len(taken) == size:
            return x
        if isinstance(x, Node) and name_of(x) == "cat" and taken:
            # One part is read as it was, before it had to share a scale with the others.
            parts, joined = self.arguments(x)
            first = taken.start
            for part in parts if joined == axis % rank_of(x) else ():
                last, length = first + taken[-1] - taken.start, shape_of(part)[axis]
                if first >= 0 and last < length and dtype_of(part) == dtype_of(x):
                    return self.slice(part, axis, first, last + 1, step)
                first -= length
        return self.call(aten.slice.Tensor, x, axis % rank_of(x), taken.start, taken.stop, step)

    def cat(self, parts: Sequence[Operand], axis: int) -> Any:
        filled = [part for part in parts if 0 not in shape_of(part)] or parts[:1]
        if len(filled) == 1:
            return filled[0]
        return self.call(aten.cat.default, filled, axis % rank_of(filled[0]))

    def cast(self, x: Operand, dtype: torch.dtype) -> Any:
        dtype = _in_float32(dtype)
        return x if dtype_of(x) == dtype else self.call(aten.to.dtype, x, dtype)

    def replay(
        self,
        graph: Graph,
        inputs: Sequence[Any],
        emit: Callable[[Node, Any, Any], Any],
    ) -> list[Any]:
        """Walks another graph, and lets `emit(node, args, kwargs)` build each call."""
        placeholders = [node for node in graph.nodes if node.op == "placeholder"]
        values = dict(zip(placeholders, inputs, strict=True))
        for node in graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "get_attr":
                values[node] = constant_of(node)
            elif node.op == "output":
                return upstream.tree_leaves(args[0])
            elif node.op != "placeholder":
                values[node] = emit(node, args, kwargs)
        raise ValueError("the graph has no output")

    def set_outputs(self, outputs: Sequence[Operand]) -> None:
        self.graph.output(self.lift(tuple(outputs)))
        self.remove_dead_code()

    def finish(self) -> GraphModule:
        self.remove_dead_code()
        root = nn.Module()
        for node in self.graph.find_nodes(op="get_attr"):
            constant = self._constants[node].detach()
            if self.copies_constants or not _fills_its_storage(constant):
                constant = constant.clone(memory_format=torch.contiguous_format)
            root.register_buffer(node.target, constant)
        return GraphModule(root, self.graph)

    def remove_dead_code(self) -> None:
        for node in reversed(self.graph.nodes):
            if not node.users and node.op in ("call_function", "get_attr"):
                self.graph.erase_node(node)

    def evaluate(self, target: Any, args: Any, kwargs: Any) -> Any:
        """The result of a call on zeros, for its shape and dtype."""
        real_args, real_kwargs = map_arg((args, kwargs), zeros_for)
        try:
            return target(*real_args, **real_kwargs)
        except (RuntimeError, ZeroDivisionError):  # a division by those zeros
            real_args, real_kwargs = map_arg((args, kwargs), lambda x: zeros_for(x) + 1)
            return target(*real_args, **real_kwargs)

    def _fake(self, result: Any) -> Any:
        if isinstance(result, tuple | list):
            return tuple(map(self._fake, result))
        return upstream.fake_tensor(self._mode, result.shape, result.dtype)

    def _add(self, target: Any, args: Any, kwargs: Any, result: Any) -> Node:
        name = upstream.operator_name(target).replace("::", "_").strip("_")
        node = self.graph.create_node("call_function", target, tuple(args), dict(kwargs), name)
        node.meta["val"] = self._fake(result)
        write_origin(node.meta, self.origin)
        return node

    def _node(self, constant: Tensor) -> Node:
        """A node for each use, since each may be quantized in its own way."""
        name = self._names.setdefault(id(constant), f"constant_{len(self._names)}")
        node = self.graph.create_node("get_attr", name, name=f"constant_{len(self._constants)}")
        node.meta["val"] = self._fake(constant)
        self._constants[node] = constant
        return node


def set_source(node: Node, source: str) -> None:
    """Records that a node holds the value of that node of the float graph."""
    write_origin(node.meta, replace(read_origin(node.meta), node=source))
