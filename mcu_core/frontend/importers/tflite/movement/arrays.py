"""Moves the values of constants."""

from collections.abc import Sequence

import numpy as np

from mcu_core.base.arrays import Array, Shape
from mcu_core.frontend.importers.tflite.call import Call, Mover
from mcu_core.frontend.importers.tflite.model import FileTensor


class Constants(Mover[Array]):
    def operand(self, call: Call, index: int) -> Array:
        return call.constant(index)

    def shape(self, x: Array) -> Shape:
        return tuple(x.shape)

    def reshape(self, x: Array, shape: Sequence[int]) -> Array:
        return x.reshape(shape)

    def transpose(self, x: Array, order: Sequence[int]) -> Array:
        return x.transpose(order)

    def slice(self, x: Array, axes: Sequence[range]) -> Array:
        return np.asarray(
            x[tuple(slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in axes)]
        )

    def broadcast(self, x: Array, shape: Shape) -> Array:
        return np.broadcast_to(x, shape)

    def concat(self, parts: Sequence[Array], axis: int) -> Array:
        return np.concatenate(parts, axis)

    def pad(
        self, x: Array, widths: Sequence[tuple[int, int]], fill: Array, like: FileTensor
    ) -> Array:
        return np.pad(x, widths, constant_values=fill.item())

    def take(self, x: Array, indices: Array, axis: int) -> Array:
        return np.take(x, indices, axis)
