"""Where a window's values lie in memory, and how to pack them end to end."""

import math
from dataclasses import dataclass

import numpy as np

from mcu_core.base.arrays import Array
from mcu_cortex_m.kernels.helium.sweep import Tiling
from mcu_cortex_m.kernels.helium.vectors import VECTOR_BYTES, Pointer, copy, strided_loop


@dataclass(frozen=True)
class Patch:
    """One group's share of a window: contiguous pieces, at the (count, step) of each axis."""

    axes: tuple[tuple[int, int], ...]
    piece: int

    @staticmethod
    def of(tiling: Tiling, groups: int) -> "Patch":
        geometry = tiling.geometry
        piece, columns = geometry.channels // groups, geometry.columns.size
        if tiling.tap_step == piece:
            piece, columns = piece * columns, 1
        axes = ((geometry.rows.size, tiling.pitch), (columns, tiling.tap_step))
        return Patch(tuple(axis for axis in axes if axis[0] > 1), piece)

    @property
    def pieces(self) -> int:
        return math.prod(count for count, _ in self.axes)

    def offsets(self) -> tuple[int, ...]:
        """Of the vectors that cover it."""
        offsets = tuple(range(0, self.piece, VECTOR_BYTES))
        for count, step in reversed(self.axes):
            offsets = tuple(index * step + offset for index in range(count) for offset in offsets)
        return offsets

    def packed(self) -> "Patch":
        return Patch((), self.pieces * self.piece)

    def arrange(self, filters: Array, lanes: int) -> Array:
        """[filter, vector, lane], with zeros where a vector passes the end of its piece."""
        pieces = filters.reshape(len(filters), self.pieces, -1)
        padded = np.pad(pieces, ((0, 0), (0, 0), (0, -pieces.shape[2] % lanes)))
        return padded.reshape(len(filters), -1, lanes)

    def pack(self, source: Pointer, read: int, target: Pointer, write: int, unroll: int) -> None:
        """Copies the pieces end to end."""
        if not self.axes:
            copy((source, read), target, write, self.piece, unroll)
            return
        (count, step), inner = self.axes[0], Patch(self.axes[1:], self.piece)
        nbytes = inner.packed().piece
        if len(self.offsets()) <= unroll:
            for index in range(count):
                inner.pack(source, read + index * step, target, write + index * nbytes, unroll)
            return
        with strided_loop(source.asm, count, [(source, read, step), (target, write, nbytes)]):
            inner.pack(source, 0, target, 0, unroll)
