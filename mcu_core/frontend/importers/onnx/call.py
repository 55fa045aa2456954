"""One ONNX node as its converter sees it, and the table of converters."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import Node

from mcu_core.fx import upstream
from mcu_core.fx.builder import Builder, Operand, aten, nodes_in, shape_of

LARGEST_TENSOR = 1 << 25
_HIGHEST_RANK = 12


class UnsupportedNodeError(Exception):
    """A valid node that cannot be compiled. The message says what about it."""


class NotConstantError(UnsupportedNodeError):
    """A value that must be known when compiling depends on the model's inputs."""

    def __init__(self, what: str, value: Node, why: str = "") -> None:
        super().__init__(f"its {what} must not depend on the model's inputs{why}")
        self.value = value


def require_small(shape: Iterable[int]) -> None:
    """Called before a tensor is made, so that no size in a file can exhaust the memory."""
    sizes = list(shape)
    if len(sizes) > _HIGHEST_RANK:
        raise UnsupportedNodeError(f"a tensor has {len(sizes)} axes, above {_HIGHEST_RANK}")
    if math.prod(max(size, 1) for size in sizes) > LARGEST_TENSOR:
        raise UnsupportedNodeError(
            f"a tensor of shape {sizes} is above the limit of {LARGEST_TENSOR:,} values"
        )


def constant(value: Any, what: str) -> Tensor:
    if isinstance(value, Node):
        raise NotConstantError(what, value)
    if not isinstance(value, Tensor):
        raise TypeError(f"its {what} is missing or is not a tensor")
    return value


def integers(value: Any, what: str) -> list[int]:
    """The values of an attribute, or of a constant input."""
    if isinstance(value, list):
        return value
    return [int(x) for x in constant(value, what).flatten().tolist()]


def axis_of(axis: int, rank: int) -> int:
    """Counts from the front."""
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for {rank} axes")
    return axis % rank


@dataclass(frozen=True)
class Labels:
    """A tensor of strings. As the names of classes, each stands for its own index."""

    count: int


@dataclass(frozen=True, eq=False)
class Quantized:
    """An integer tensor from a quantizing operator, kept as the real values that it stands for."""

    real: Operand
    scale: float
    zero_point: int
    dtype: torch.dtype

    def steps(self, b: Builder) -> Any:
        """The integers themselves."""
        steps = b.call(aten.round.default, b.call(aten.div.Tensor, self.real, self.scale))
        return b.cast(b.call(aten.add.Tensor, steps, self.zero_point), self.dtype)


class DynamicallyQuantized(Quantized):
    """A device cannot choose a scale on each call. The values stay real, and are calibrated."""

    def steps(self, b: Builder) -> Any:
        raise UnsupportedNodeError("it reads the integers of a DynamicQuantizeLinear")


class BoundedBuilder(Builder):
    """Refuses a broadcast whose result would be too large, before it is computed."""

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        if upstream.has_pointwise_tag(target):
            shapes = [shape_of(x) for x in args if isinstance(x, Node | Tensor)]
            require_small(broadcast(*shapes))
        elif target is aten.expand.default:
            require_small(args[1])
        elif target is aten.cat.default:
            require_small([sum(math.prod(shape_of(part)) for part in args[0])])
        return super().call(target, *args, **kwargs)

    def add(self, left: Any, right: Any) -> Any:
        return self.call(aten.add.Tensor, left, right)

    def sub(self, left: Any, right: Any) -> Any:
        return self.call(aten.sub.Tensor, left, right)

    def mul(self, left: Any, right: Any) -> Any:
        return self.call(aten.mul.Tensor, left, right)

    def move_axis(self, x: Operand, source: int, destination: int) -> Any:
        order = list(range(len(shape_of(x))))
        moved = order.pop(source)
        order.insert(destination % (len(order) + 1), moved)
        return self.permute(x, order)

    def take(self, x: Operand, axis: int, indices: Tensor) -> Any:
        """Selects constant indices along an axis. They must not be negative."""
        shape = list(shape_of(x))
        size, shape[axis] = shape[axis], len(indices)
        require_small(shape)
        if len(indices) and (indices.min() < 0 or indices.max() >= size):
            raise IndexError(f"an index is out of range for an axis of size {size}")
        if len(indices) and bool((indices.diff() == 1).all()):
            return self.slice(x, axis, int(indices[0]), int(indices[-1]) + 1)
        return self.call(aten.index_select.default, x, axis, indices.long())

    def insert_axis(self, x: Operand, axis: int) -> Any:
        shape = list(shape_of(x))
        shape.insert(axis_of(axis, len(shape) + 1), 1)
        return self.reshape(x, shape)

    def select(self, x: Operand, axis: int, index: int) -> Any:
        shape = list(shape_of(x))
        index = axis_of(index, shape.pop(axis))
        return self.reshape(self.slice(x, axis, index, index + 1), shape)

    def stack(self, parts: Sequence[Operand], axis: int) -> Any:
        return self.cat([self.insert_axis(part, axis) for part in parts], axis)


def broadcast(*shapes: Sequence[int]) -> tuple[int, ...]:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    result = []
    for sizes in columns:
        if len(set(sizes) - {1}) > 1:
            raise ValueError(f"the shapes {[list(shape) for shape in shapes]} do not broadcast")
        result.append(max(set(sizes) - {1}, default=1))
    return tuple(result)


@dataclass(frozen=True)
class Call:
    """`call["name"]` is an attribute, with the opset's default, or None if it has neither.

    `stored_types` has the ONNX element type of each input that is stored in the file, since torch
    lacks some, and 0 for the others. `captured` has what the node and its subgraphs read, by name.
    `run(graph, inputs, replaced)` converts a subgraph, with other values for some of those.
    """

    b: BoundedBuilder
    opset: int
    attributes: Mapping[str, Any]
    output_count: int
    stored_types: Sequence[int]
    captured: Mapping[str, Any]
    run: Callable[..., list[Any]]

    def __getitem__(self, name: str) -> Any:
        return self.attributes.get(name)

    def get(self, name: str, default: Any) -> Any:
        return self.attributes.get(name, default)

    def integers(self, name: str, given: Any) -> list[int] | None:
        """A list that older opsets have as an attribute, and newer ones as the input `given`."""
        value = self[name] if given is None else given
        return None if value is None else integers(value, name)


# Takes a Call and the node's inputs, with None for those left out. Returns the result, or a
# tuple of them. A value is a Node, a constant Tensor, or a list of those for an ONNX sequence.
Convert: TypeAlias = Callable[..., Any]


@dataclass(frozen=True)
class Converter:
    """`only_constants`: the operator can be folded, but not computed on the device.

    `moves`: results hold values of the first input, which may thus stay quantized.
    `reads_quantized`: inputs arrive as `Quantized` where they are.
    """

    convert: Convert
    only_constants: bool = False
    moves: bool = False
    reads_quantized: bool = False


class Converters(dict[str, Converter]):
    """By operator, with a prefix for any domain but the standard one, as in "ai.onnx.ml.Scaler"."""

    def on(self, names: str, domain: str = "", **traits: bool) -> Callable[[Convert], Convert]:
        def register(convert: Convert) -> Convert:
            for name in names.split():
                self[f"{domain}.{name}" if domain else name] = Converter(convert, **traits)
            return convert

        return register


def is_constant(*values: Any) -> bool:
    return not nodes_in(values)
