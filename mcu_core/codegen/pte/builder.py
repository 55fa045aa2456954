"""The instructions of a program, before its tensors have addresses."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mcu_core.base.arrays import Shape
from mcu_core.codegen.plan.schedule import Block, BlockPart


@dataclass(frozen=True)
class Value:
    """A tensor of the program. Several may lie in one block, which makes reshaping free."""

    block: Block
    shape: Shape
    dtype: str
    offset: int = 0
    channels_last: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    @property
    def view(self) -> BlockPart:
        return BlockPart(self.block, self.offset, self.nbytes)

    def reshape(self, shape: Sequence[int], dtype: str | None = None) -> "Value":
        return Value(self.block, tuple(shape), dtype or self.dtype, self.offset)

    def flatten(self) -> "Value":
        return self.reshape((self.size,))

    def rows(self, start: int, count: int = 1) -> "Value":
        """A range of the first axis."""
        offset = self.offset + start * self.nbytes // self.shape[0]
        return Value(self.block, (count, *self.shape[1:]), self.dtype, offset)


@dataclass(frozen=True)
class Dtype:
    """An argument of type ScalarType."""

    name: str


@dataclass(frozen=True)
class OptionalTensors:
    """An argument of type `Tensor?[]`."""

    items: tuple[Value | None, ...]


@dataclass(frozen=True)
class KernelCall:
    """`arguments` are the schema's, then its result. A tuple is a list."""

    operator: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class DelegateCall:
    """Hands `blob` to the runtime's `backend`. `arguments` are the inputs, then the outputs."""

    backend: str
    blob: bytes
    compile_specs: Mapping[str, bytes]
    arguments: tuple[Value, ...]


@dataclass(frozen=True)
class JumpUnless:
    """The end of a loop, each round of which writes a part of `filled`."""

    condition: Value
    destination: int
    filled: Value


Instruction = KernelCall | DelegateCall | JumpUnless


class Builder:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []

    def temporary(self, shape: Sequence[int], dtype: str = "float32") -> Value:
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        return Value(Block("temporary", nbytes), tuple(shape), dtype)

    def scratch(self, nbytes: int) -> Value:
        return self.temporary((nbytes,), "uint8")

    def constant(self, values: ArrayLike, dtype: str | None = None) -> Value:
        data = np.array(values, dtype, order="C")
        block = Block("constant", data.nbytes, "constant", data=data)
        return Value(block, data.shape, data.dtype.name)

    def call(self, operator: str, *arguments: Any, out: Value) -> Value:
        """Calls an out variant with one result."""
        self.instructions.append(KernelCall(operator, (*arguments, out, out)))
        return out

    def copy(self, source: Value, destination: Value) -> Value:
        reshaped = destination.reshape(source.shape, source.dtype)
        self.call("aten::alias_copy.out", source, out=reshaped)
        return destination

    def cast(self, source: Value, out: Value) -> Value:
        return self.call("aten::_to_copy.out", source, False, None, out=out)

    def take(self, source: Value, axis: int, indices: Value, out: Value | None = None) -> Value:
        shape = (*source.shape[:axis], indices.size, *source.shape[axis + 1 :])
        out = out.reshape(shape) if out else self.temporary(shape, source.dtype)
        return self.call("aten::index_select.out", source, axis, indices.flatten(), out=out)

    def binary(self, name: str, left: Value, right: Any, out: Value | None = None) -> Value:
        """An elementwise ATen operator. `right` may be a number or an array."""
        if not isinstance(right, Value):
            right = self.constant(np.atleast_1d(right), left.dtype)
        out = out or self.temporary(np.broadcast_shapes(left.shape, right.shape), left.dtype)
        overload = "Tensor_out" if name.startswith(("bitwise", "eq")) else "out"
        alpha = [1] if name in ("add", "sub") else []
        return self.call(f"aten::{name}.{overload}", left, right, *alpha, out=out)

    @contextmanager
    def loop(self, indices: range, filled: Value) -> Iterator[Value]:
        """Repeats what is emitted inside, and yields the index as a tensor of one element."""
        index = self.copy(self.constant([indices.start], "int32"), self.temporary((1,), "int32"))
        start = len(self.instructions)
        yield index
        self.binary("add", index, indices.step, out=index)
        done = self.binary("eq", index, indices.stop, out=self.temporary((1,), "bool"))
        self.instructions.append(JumpUnless(done, start, filled))
