"""One operator with its input values, and what both kinds of graph must offer the operators."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from mcu_core.base.arrays import Array, Shape
from mcu_core.frontend.importers.tflite.model import FileTensor, Node

V = TypeVar("V")
R = TypeVar("R", bound=Callable[..., Any])

MAX_TENSOR_VALUES = 1 << 24
COMPARISONS = {
    "EQUAL": "eq",
    "NOT_EQUAL": "ne",
    "LESS": "lt",
    "LESS_EQUAL": "le",
    "GREATER": "gt",
    "GREATER_EQUAL": "ge",
}

# Takes a `Mover` or `Target`, and a `Call`. Returns a value, or a list with one for each output.
Rule: TypeAlias = Callable[[Any, "Call"], Any]


class UnsupportedError(Exception):
    """Says why an operator cannot be compiled, as in "its weights are not constant"."""


class FloatOperatorError(UnsupportedError):
    """The operator would suit a float graph, but not the integer graph."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


def checked_shape(sizes: Sequence[int]) -> Shape:
    """For a tensor that is about to be made."""
    shape = tuple(map(int, sizes))
    if min(shape, default=0) < 0:
        raise ValueError("a size is negative")
    small = math.prod(max(size, 1) for size in shape) <= MAX_TENSOR_VALUES
    require(small, f"a tensor of shape {list(shape)} has more than {MAX_TENSOR_VALUES:,} values")
    return shape


def axis_of(axis: int, rank: int) -> int:
    """Counts a negative axis from the end."""
    return range(rank)[axis]


class Rules(dict[str, Rule]):
    """The rule for each kind of operator."""

    def on(self, *kinds: str) -> Callable[[R], R]:
        def add(rule: R) -> R:
            self.update(dict.fromkeys(kinds, rule))
            return rule

        return add


@dataclass(frozen=True)
class Call:
    """A value is None if the input is absent, an array if it is constant, or else the target's."""

    node: Node
    values: Sequence[Any]
    # Takes the position of a variable input, and what it holds from now on.
    assign: Callable[[int, Any], None]

    def __getitem__(self, option: str) -> Any:
        """An option that the file leaves out is 0."""
        return self.node.options.get(option, 0)

    @property
    def kind(self) -> str:
        return self.node.kind

    @property
    def output(self) -> FileTensor:
        return self.node.outputs[0]

    def has(self, index: int) -> bool:
        return index < len(self.values) and self.values[index] is not None

    def is_constant(self, index: int) -> bool:
        return isinstance(self.values[index], np.ndarray)

    def tensor(self, index: int) -> FileTensor:
        tensor = self.node.inputs[index]
        if tensor is None:
            raise ValueError("an input is missing")
        return tensor

    def constant(self, index: int) -> Array:
        name = self.tensor(index).name
        require(self.is_constant(index), f"its input '{name}' must be constant")
        return np.asarray(self.values[index])

    def integers(self, index: int) -> list[int]:
        values = self.constant(index)
        if values.dtype.kind not in "iu" or values.size > 1 << 16:
            raise ValueError(f"'{self.tensor(index).name}' is no short list of integers")
        return list(map(int, values.ravel()))


class Mover(ABC, Generic[V]):
    """Moves values about. With these, `movement/` serves both graphs and the constants."""

    @abstractmethod
    def operand(self, call: Call, index: int) -> V:
        """An input as a value of this kind, even if it is constant."""

    @abstractmethod
    def shape(self, x: V) -> Shape: ...

    @abstractmethod
    def reshape(self, x: V, shape: Sequence[int]) -> V: ...

    @abstractmethod
    def transpose(self, x: V, order: Sequence[int]) -> V: ...

    @abstractmethod
    def slice(self, x: V, axes: Sequence[range]) -> V:
        """Takes these indices along each axis. No range is empty."""

    @abstractmethod
    def broadcast(self, x: V, shape: Shape) -> V:
        """To a shape of the same rank."""

    @abstractmethod
    def concat(self, parts: Sequence[V], axis: int) -> V: ...

    @abstractmethod
    def pad(self, x: V, widths: Sequence[tuple[int, int]], fill: Array, like: FileTensor) -> V:
        """`fill` is one value, as the tensor `like` stores it."""

    @abstractmethod
    def take(self, x: V, indices: V | Array, axis: int) -> V:
        """`indices` has one axis."""


class Target(Mover[V]):
    """A graph under construction."""

    rules: Mapping[str, Rule]

    def check_kind(self, node: Node) -> None:
        """Raises UnsupportedError for an operator that no values could make right."""
        require(node.kind in self.rules, "")

    @abstractmethod
    def begin(self, node: Node) -> None:
        """What is built from now on belongs to this operator."""

    @abstractmethod
    def end(self, results: Mapping[FileTensor, V]) -> Mapping[FileTensor, V]:
        """Gives the operator's results the names and types that the file declares."""

    @abstractmethod
    def state(self, tensor: FileTensor, initial: Array | None) -> V:
        """A value that lasts from call to call. Without `initial`, it starts as zero."""
