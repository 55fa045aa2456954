"""Tensors in memory: the NHWC and NHCWB16 formats, split into up to four tiles."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mcu_core.base.arrays import Array
from mcu_simulators.npu.memory import Memory, StridedRegion

Shape = tuple[int, int, int]  # height, width, depth

_BRICK = 16


class _Piece(NamedTuple):
    """A box of the tensor whose addresses follow one set of strides."""

    box: tuple[slice, slice, slice]
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class FeatureMap:
    """Tiles 0 and 2 hold the left columns, 1 and 3 the rest. A rolling buffer wraps at a tile."""

    region: int
    dtype: str
    shape: Shape
    bricks: bool  # NHCWB16
    bases: tuple[int, ...]
    strides: Shape
    left_width: int
    top_heights: tuple[int, int]  # of the left and the right tile

    def read(self, memory: Memory) -> Array:
        tensor = np.empty(self.shape, np.int64)
        for piece in self._pieces:
            box = tensor[piece.box]
            box[...] = self._view(memory, piece).read().reshape(box.shape)
        return tensor

    def write(self, memory: Memory, tensor: Array) -> None:
        for piece in self._pieces:
            self._view(memory, piece).write(tensor[piece.box].reshape(piece.shape))

    def _view(self, memory: Memory, piece: _Piece) -> StridedRegion:
        return memory.view(self.region, piece.address, piece.shape, piece.strides, self.dtype)

    @cached_property
    def _pieces(self) -> list[_Piece]:
        height, width, _ = self.shape
        pieces: list[_Piece] = []
        for side, columns in _split(width, self.left_width):
            for level, rows in _split(height, self.top_heights[side]):
                pieces += self._tile(rows, columns, self.bases[2 * level + side])
        return pieces

    def _tile(self, rows: slice, columns: slice, base: int) -> Iterator[_Piece]:
        area = (rows.stop - rows.start, columns.stop - columns.start)
        depth, element = self.shape[2], np.dtype(self.dtype).itemsize
        stride_y, stride_x, stride_c = self.strides
        if not self.bricks:
            box = (rows, columns, slice(depth))
            yield _Piece(box, base, (*area, depth), (stride_y, stride_x, element))
            return
        strides = (stride_y, _BRICK * element, stride_c, element)
        whole, rest = divmod(depth, _BRICK)
        if whole:
            box = (rows, columns, slice(depth - rest))
            yield _Piece(box, base, (*area, whole, _BRICK), strides)
        if rest:
            box = (rows, columns, slice(depth - rest, depth))
            yield _Piece(box, base + whole * stride_c, (*area, 1, rest), strides)


def _split(size: int, first: int) -> Iterator[tuple[int, slice]]:
    if size:
        yield 0, slice(0, min(size, first))
    if size > first:
        yield 1, slice(first, size)
