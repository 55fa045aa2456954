"""Writing at computed indices."""

from dataclasses import dataclass
from types import MappingProxyType

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.base.errors import DataError
from mcu_core.ir.ops.base import Op


@dataclass(frozen=True, eq=False, kw_only=True)
class Scatter(Op):
    """The first input, with the rows at the second's int32 indices replaced by the third's rows.

    Rows lie along `axis`. Of equal indices the last one wins, and an index out of range fails the
    inference. On a state, only those rows are written: see `codegen.plan.updates`.
    """

    axis: int

    updates = MappingProxyType({0: 0})

    @property
    def may_fail(self) -> bool:
        return True

    def check(self) -> None:
        self.require_tensors(3)
        values, indices, rows = self.inputs
        self.require_type([values, rows], self.output.dtype)
        self.require_type([indices], "int32")
        self.require(0 <= self.axis < len(values.shape), "its axis must be one of the input's")
        self.require_output_shape(values.shape)
        shape = (*values.shape[: self.axis], indices.size, *values.shape[self.axis + 1 :])
        self.require(rows.shape == shape, f"its new rows must have the shape {list(shape)}")

    def compute(self, *inputs: Array) -> Array:
        values, indices, rows = inputs
        count = values.shape[self.axis]
        if indices.min() < 0 or indices.max() >= count:
            raise DataError(f"Layer '{self.name}' got an index outside 0..{count - 1}.")
        result = values.copy()
        places, last = np.unique(indices.ravel()[::-1], return_index=True)
        result.swapaxes(0, self.axis)[places] = rows.swapaxes(0, self.axis)[::-1][last]
        return result
