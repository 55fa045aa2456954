"""Operators that move values of any type without changing them."""

from dataclasses import dataclass

import numpy as np

from mcu_core.base.arrays import Array, Shape
from mcu_core.base.errors import DataError
from mcu_core.ir.ops.base import Op


def _require_one_input(op: Op, *for_each_axis: Shape) -> None:
    op.require_tensors(1)
    op.require_type(op.inputs, op.output.dtype)
    rank = len(op.input.shape)
    op.require(all(len(x) == rank for x in for_each_axis), f"it must describe all {rank} axes")


@dataclass(frozen=True, eq=False, kw_only=True)
class Reshape(Op):
    """The same bytes, under another shape or quantization."""

    def check(self) -> None:
        _require_one_input(self)
        self.require(self.input.size == self.output.size, "it must keep the number of values")

    def compute(self, *inputs: Array) -> Array:
        return inputs[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class Transpose(Op):
    """Output axis `i` is input axis `permutation[i]`."""

    permutation: Shape

    def check(self) -> None:
        _require_one_input(self)
        axes = list(range(len(self.input.shape)))
        self.require(sorted(self.permutation) == axes, "it must name each axis once")
        self.require_output_shape([self.input.shape[axis] for axis in self.permutation])

    def compute(self, *inputs: Array) -> Array:
        return inputs[0].transpose(self.permutation)


@dataclass(frozen=True, eq=False, kw_only=True)
class Pad(Op):
    """Adds `value` before and after each axis."""

    before: Shape
    after: Shape
    value: int

    def check(self) -> None:
        _require_one_input(self, self.before, self.after)
        self.require(min(*self.before, *self.after) >= 0, "its widths must not be negative")
        low, high = self.output.limits
        self.require(low <= self.value <= high, "its value must fit the tensor's type")
        sizes = zip(self.before, self.input.shape, self.after, strict=True)
        self.require_output_shape([sum(parts) for parts in sizes])

    def compute(self, *inputs: Array) -> Array:
        widths = list(zip(self.before, self.after, strict=True))
        return np.pad(inputs[0], widths, constant_values=self.value)


@dataclass(frozen=True, eq=False, kw_only=True)
class Slice(Op):
    """Output index `i` on an axis reads `start + i * step`. Step 0 expands, and -1 flips."""

    starts: Shape
    steps: Shape

    def check(self) -> None:
        _require_one_input(self, self.starts, self.steps, self.output.shape)
        axes = zip(self.starts, self.steps, self.output.shape, self.input.shape, strict=True)
        for start, step, count, size in axes:
            last = start + step * (count - 1)
            self.require(0 <= start < size and 0 <= last < size, "it must read within its input")

    def compute(self, *inputs: Array) -> Array:
        axes = zip(self.starts, self.steps, self.output.shape, strict=True)
        indices = [start + step * np.arange(size) for start, step, size in axes]
        return np.asarray(inputs[0][np.ix_(*indices)])


@dataclass(frozen=True, eq=False, kw_only=True)
class Concat(Op):
    axis: int

    row_by_row = True

    def check(self) -> None:
        self.require_tensors(max(len(self.inputs), 1))
        self.require_type(self.inputs, self.output.dtype)
        shape = list(self.output.shape)
        self.require(0 <= self.axis < len(shape), "its axis must be one of the output's")
        for tensor in self.inputs:
            shape[self.axis : self.axis + 1] = tensor.shape[self.axis : self.axis + 1]
            self.require(list(tensor.shape) == shape, f"'{tensor.name}' must fit on the other axes")
        shape[self.axis] = sum(tensor.shape[self.axis] for tensor in self.inputs)
        self.require_output_shape(shape)

    def compute(self, *inputs: Array) -> Array:
        return np.concatenate(inputs, self.axis)


@dataclass(frozen=True, eq=False, kw_only=True)
class Gather(Op):
    """Takes from the first input along `axis`, at the second input's int32 indices.

    An index out of range fails the inference.
    """

    axis: int

    @property
    def may_fail(self) -> bool:
        return self.inputs[1].data is None

    def check(self) -> None:
        self.require_tensors(2)
        values, indices = self.inputs
        self.require_type([values], self.output.dtype)
        self.require_type([indices], "int32")
        self.require(0 <= self.axis < len(values.shape), "its axis must be one of the input's")
        size = values.size // values.shape[self.axis] * indices.size
        self.require(self.output.size == size, f"its output must have {size} values")

    def compute(self, *inputs: Array) -> Array:
        values, indices = inputs
        count = values.shape[self.axis]
        if indices.min() < 0 or indices.max() >= count:
            raise DataError(f"Layer '{self.name}' got an index outside 0..{count - 1}.")
        return np.asarray(np.take(values, indices, self.axis))
