"""Operators that move values of any type without changing them."""

from dataclasses import dataclass

import numpy as np

from mcu_core.base.arrays import Array, Shape
from mcu_core.base.errors import DataError
from mcu_core.ir.ops.base import Op


@dataclass(frozen=True, eq=False, kw_only=True)
class Reshape(Op):
    """The same bytes, under another shape or quantization."""

    def compute(self, *inputs: Array) -> Array:
        return inputs[0]


@dataclass(frozen=True, eq=False, kw_only=True)
class Transpose(Op):
    """Output axis `i` is input axis `permutation[i]`."""

    permutation: Shape

    def compute(self, *inputs: Array) -> Array:
        return inputs[0].transpose(self.permutation)


@dataclass(frozen=True, eq=False, kw_only=True)
class Pad(Op):
    """Adds `value` before and after each axis."""

    before: Shape
    after: Shape
    value: int

    def compute(self, *inputs: Array) -> Array:
        widths = list(zip(self.before, self.after, strict=True))
        return np.pad(inputs[0], widths, constant_values=self.value)


@dataclass(frozen=True, eq=False, kw_only=True)
class Slice(Op):
    """Output index `i` on an axis reads `start + i * step`. Step 0 expands, and -1 flips."""

    starts: Shape
    steps: Shape

    def compute(self, *inputs: Array) -> Array:
        axes = zip(self.starts, self.steps, self.output.shape, strict=True)
        indices = [start + step * np.arange(size) for start, step, size in axes]
        return np.asarray(inputs[0][np.ix_(*indices)])


@dataclass(frozen=True, eq=False, kw_only=True)
class Concat(Op):
    axis: int

    def compute(self, *inputs: Array) -> Array:
        return np.concatenate(inputs, self.axis)


@dataclass(frozen=True, eq=False, kw_only=True)
class Gather(Op):
    """Takes from the first input along `axis`, at the second input's int32 indices.

    An index out of range fails the inference.
    """

    axis: int

    def compute(self, *inputs: Array) -> Array:
        values, indices = inputs
        count = values.shape[self.axis]
        if indices.min() < 0 or indices.max() >= count:
            raise DataError(f"Layer '{self.name}' got an index outside 0..{count - 1}.")
        return np.asarray(np.take(values, indices, self.axis))
