"""Ring buffers, which keep the latest rows of a stream without moving them.

A ring is a tensor whose rows along `axis` wrap around. Its cursor, one int32, is the index of the
oldest row. A cursor that is out of range counts as 0.
"""

from dataclasses import dataclass
from types import MappingProxyType

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir.ops.base import Op
from mcu_core.ir.tensor import Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class RingOp(Op):
    """The first two inputs are the ring and its cursor."""

    axis: int

    @property
    def depth(self) -> int:
        return self.input.shape[self.axis]

    def require_rows(self, rows: Tensor, first: int = 0) -> None:
        cursor, shape = self.inputs[1], list(rows.shape)
        self.require(cursor.dtype == "int32" and cursor.size == 1, "its cursor must be one int32")
        self.require_type([rows], self.input.dtype)
        self.require(0 <= self.axis < len(shape), "its axis must be one of the ring's")
        count, shape[self.axis] = shape[self.axis], self.depth
        self.require(tuple(shape) == self.input.shape, "its rows must have the ring's shape")
        self.require(0 <= first <= self.depth - count, "its rows must lie within the ring")

    def places(self, cursor: Array, first: int, count: int) -> Array:
        oldest = cursor.item() if 0 <= cursor.item() < self.depth else 0
        return np.asarray((oldest + first + np.arange(count)) % self.depth)


@dataclass(frozen=True, eq=False, kw_only=True)
class RingRead(RingOp):
    """Rows of a ring in order of age, from row `first` on. Row 0 is the oldest."""

    first: int

    def check(self) -> None:
        self.require_tensors(2)
        self.require_rows(self.output, self.first)

    def compute(self, *inputs: Array) -> Array:
        places = self.places(inputs[1], self.first, self.output.shape[self.axis])
        return np.asarray(np.take(inputs[0], places, self.axis))


@dataclass(frozen=True, eq=False, kw_only=True)
class RingPush(RingOp):
    """Writes the third input over a ring's oldest rows. Gives the new ring and cursor."""

    updates = MappingProxyType({0: 0, 1: 1})

    def check(self) -> None:
        self.require_tensors(3, 2)
        self.require_rows(self.inputs[2])
        for new, old in zip(self.outputs, self.inputs, strict=False):
            self.require((new.dtype, new.shape) == (old.dtype, old.shape), "it must keep the ring")

    def compute(self, *inputs: Array) -> tuple[Array, ...]:
        ring, cursor, rows = inputs[0].copy(), inputs[1], inputs[2]
        places = self.places(cursor, 0, rows.shape[self.axis] + 1)
        np.moveaxis(ring, self.axis, 0)[places[:-1]] = np.moveaxis(rows, self.axis, 0)
        return ring, places[-1:]
