"""Tensors of the integer graph."""

import math
from dataclasses import dataclass, field

import numpy as np

from mcu_core.base.arrays import Array, Shape


@dataclass(frozen=True, eq=False)
class Tensor:
    """Row-major integers that stand for `scale * (value - zero_point)`. Compared by identity.

    Activations are int8, or int16 with zero point 0. Indices are int32, and camera input uint8.
    `data` is set for a constant. If `source` is set, the tensor holds the value of that node of
    the float graph, with the node's axes in `source_order`.
    """

    name: str
    shape: Shape
    dtype: str = "int8"
    scale: float = 1.0
    zero_point: int = 0
    data: Array | None = field(default=None, repr=False)
    source: str = ""
    source_order: Shape = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def limits(self) -> tuple[int, int]:
        return int(np.iinfo(self.dtype).min), int(np.iinfo(self.dtype).max)

    @property
    def reach(self) -> int:
        """The largest distance of a value from the zero point.

        An int32 tensor holds indices and counts, of which arithmetic takes at most 2**15.
        """
        if self.dtype == "int32":
            return 2**15
        return max(abs(limit - self.zero_point) for limit in self.limits)
