"""What a model takes and returns: its tensors, and the tuples and dicts around them."""

from __future__ import annotations

import collections
import dataclasses
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.base.errors import DataError, ModelError
from mcu_core.model.memory_format import TensorSpec

Scalar = bool | int | float | str | None


def is_tensor(value: object) -> bool:
    """Whether this is a NumPy array or a torch tensor, without importing torch."""
    return isinstance(value, np.ndarray) or is_torch_tensor(value)


def is_torch_tensor(value: object) -> bool:
    return any(
        base.__module__ == "torch" and base.__name__ == "Tensor" for base in type(value).__mro__
    )


def as_array(value: Any) -> Array:
    if not is_torch_tensor(value):
        return np.asarray(value)
    try:
        return np.asarray(value.detach().cpu().numpy())
    except TypeError:
        raise DataError(f"A {value.dtype} tensor cannot be used. Convert it to float32.") from None


@dataclass(frozen=True)
class Structure:
    """A nest of containers as plain data. Its tensors are numbered depth first."""

    kind: Literal["tensor", "constant", "tuple", "list", "dict", "namedtuple", "object"]
    children: tuple[Structure, ...] = ()
    keys: tuple[str | int, ...] = ()
    value: Scalar = None  # a constant's value, or a named tuple's type name

    @classmethod
    def of(cls, value: Any) -> Structure:
        if is_tensor(value):
            return cls("tensor")
        if isinstance(value, Scalar):
            return cls("constant", value=value)
        if isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
            return cls("dict", tuple(map(cls.of, value.values())), tuple(value))
        if isinstance(value, tuple | list):
            children = tuple(map(cls.of, value))
            if fields := getattr(value, "_fields", getattr(value, "__match_args__", None)):
                return cls("namedtuple", children, tuple(fields), type(value).__name__)
            return cls("tuple" if isinstance(value, tuple) else "list", children)
        if dataclasses.is_dataclass(value):
            names = tuple(field.name for field in dataclasses.fields(value))
            return cls("object", tuple(cls.of(getattr(value, name)) for name in names), names)
        raise ModelError(
            f"A {type(value).__name__} cannot be an input or output of a compiled model. "
            "Use tensors, or tuples, lists and dicts of them."
        )

    def paths(self) -> list[tuple[str | int, ...]]:
        """The keys that lead to each tensor."""
        if self.kind == "tensor":
            return [()]
        keyed = zip(self.keys or range(len(self.children)), self.children, strict=True)
        return [(key, *path) for key, child in keyed for path in child.paths()]

    def without(self, positions: set[int], keep_container: bool = False) -> Structure:
        """Less the tensors at these positions. A tuple that is left with one becomes that one."""
        kept, first = [], 0
        for key, child in zip(self.keys or range(len(self.children)), self.children, strict=True):
            own = set(range(first, first := first + len(child.paths())))
            if own.isdisjoint(positions):
                kept.append((key, child))
            elif not own <= positions:
                kept.append((key, child.without({at - min(own) for at in positions & own})))
        if len(kept) == 1 and self.kind in ("tuple", "list") and not keep_container:
            return kept[0][1]
        keys = tuple(key for key, _ in kept) if self.keys else ()
        return dataclasses.replace(self, children=tuple(child for _, child in kept), keys=keys)

    def flatten(self, value: Any) -> list[Any]:
        """The tensors of a value, which must have this structure."""
        if self.kind == "tensor":
            if not is_tensor(value):
                raise DataError(f"Expected a tensor or NumPy array, got {type(value).__name__}.")
            return [value]
        if self.kind == "constant":
            if is_tensor(value) or value != self.value:
                raise DataError(
                    f"The model was compiled with the constant argument {self.value!r}. "
                    "Pass that value, or compile again."
                )
            return []
        pairs = zip(self.children, self._items(value), strict=True)
        return [leaf for child, item in pairs for leaf in child.flatten(item)]

    def _items(self, value: Any) -> Sequence[Any]:
        if self.kind == "object":
            return [getattr(value, str(key), None) for key in self.keys]
        if self.kind == "dict":
            if not isinstance(value, Mapping) or set(value) != set(self.keys):
                raise DataError(f"Expected a dict with the keys {list(self.keys)}.")
            return [value[key] for key in self.keys]
        if not isinstance(value, tuple | list) or len(value) != len(self.children):
            raise DataError(f"Expected a tuple of {len(self.children)} values.")
        return value

    def rebuild(self, tensors: Iterable[Any]) -> Any:
        """The inverse of `flatten`."""
        return self._rebuild(iter(tensors))

    def _rebuild(self, tensors: Iterator[Any]) -> Any:
        if self.kind == "tensor":
            return next(tensors)
        if self.kind == "constant":
            return self.value
        items = [child._rebuild(tensors) for child in self.children]
        if self.kind == "dict":
            return dict(zip(self.keys, items, strict=True))
        if self.kind == "object":
            return types.SimpleNamespace(**dict(zip(map(str, self.keys), items, strict=True)))
        if self.kind == "namedtuple":
            return collections.namedtuple(str(self.value), map(str, self.keys))(*items)
        return tuple(items) if self.kind == "tuple" else items


@dataclass(frozen=True)
class Signature:
    """`arguments` is the structure of the tuple of positional arguments."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    arguments: Structure
    result: Structure

    @classmethod
    def of_tensors(
        cls, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], always_tuple: bool = False
    ) -> Signature:
        """A file's signature: positional tensors in, and one tensor or a tuple of several out."""
        tensor = Structure("tensor")
        single = len(outputs) == 1 and not always_tuple
        result = tensor if single else Structure("tuple", (tensor,) * len(outputs))
        return cls(
            tuple(inputs), tuple(outputs), Structure("tuple", (tensor,) * len(inputs)), result
        )

    def logical_inputs(self, arguments: Sequence[Any]) -> list[Array]:
        """The arrays in one call's arguments."""
        expected = len(self.arguments.children)
        if len(arguments) != expected:
            names = ", ".join(spec.name for spec in self.inputs)
            raise DataError(f"The model takes {expected} input(s) ({names}), got {len(arguments)}.")
        return [as_array(value) for value in self.arguments.flatten(tuple(arguments))]

    def physical_inputs(self, logical: Sequence[Array]) -> tuple[Array, ...]:
        return tuple(spec.to_physical(x) for spec, x in zip(self.inputs, logical, strict=True))
