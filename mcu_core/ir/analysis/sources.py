"""Where each value of a tensor comes from, through operators that only move values.

Every value that is computed, given or stored gets a number. A tensor's *sources* are those numbers,
in its own shape. Two tensors with equal sources hold the same bytes, however they were made.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array

_MOVES = (ir.Reshape, ir.Transpose, ir.Slice, ir.Concat, ir.Pad)


def only_moves(op: ir.Op) -> bool:
    return isinstance(op, _MOVES) or (isinstance(op, ir.Gather) and op.inputs[1].data is not None)


@dataclass(frozen=True)
class Cut:
    """`count` rows from `start` on along `axis` of a tensor, when it is seen with `shape`."""

    tensor: ir.Tensor
    shape: tuple[int, ...]
    axis: int
    start: int
    count: int


class Sources:
    def __init__(self, ops: Iterable[ir.Op]) -> None:
        """`ops` only move values, and are in order."""
        self._known: dict[ir.Tensor, Array] = {}
        self._next = 0
        for op in ops:
            given = [self.of(x) for x in op.inputs]
            if isinstance(op, ir.Gather):
                given[1] = np.asarray(op.inputs[1].data)
            if isinstance(op, ir.Pad):  # A padded value is numbered below zero.
                op = replace(op, value=op.value - 2**31)
            self._known[op.output] = np.reshape(op.compute(*given), op.output.shape)

    def of(self, tensor: ir.Tensor) -> Array:
        if tensor not in self._known:
            self._known[tensor] = self._next + np.arange(tensor.size).reshape(tensor.shape)
            self._next += tensor.size
        return self._known[tensor]

    def find(self, wanted: Array, candidates: Iterable[ir.Tensor]) -> Cut | None:
        """A part of one of the candidates that has these sources, and is simple to cut out."""
        along_an_axis = None
        for tensor in candidates:
            held = self.of(tensor)
            for start in np.flatnonzero(held == wanted.flat[0])[:4].tolist():
                if np.array_equal(held.ravel()[start : start + wanted.size], wanted.ravel()):
                    return Cut(tensor, (tensor.size,), 0, start, wanted.size)
                along_an_axis = along_an_axis or _rows_at(tensor, held, start, wanted)
        return along_an_axis


def _rows_at(tensor: ir.Tensor, held: Array, start: int, wanted: Array) -> Cut | None:
    for axis, first in enumerate(map(int, np.unravel_index(start, held.shape))):
        count, rest = divmod(wanted.size * held.shape[axis], held.size)
        rows = np.moveaxis(np.moveaxis(held, axis, 0)[first : first + count], 0, axis)
        if not rest and np.array_equal(rows.ravel(), wanted.ravel()):
            return Cut(tensor, held.shape, axis, first, count)
    return None
