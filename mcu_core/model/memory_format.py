"""Dim orders and boundary tensors: the one place where memory format is decided.

A *logical* array has the shape that the user's model sees. A *physical* array is the same data
with its axes in dim order, so that its row-major bytes are the bytes in the target's memory.
Stages and simulators see only physical arrays.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from mcu_core.base.arrays import Array, Shape
from mcu_core.base.errors import DataError


def keeps_byte_order(shape: Sequence[int], permutation: Sequence[int]) -> bool:
    """Whether permuting the axes moves no byte, because only axes of size 1 change place."""
    moved = [axis for axis in permutation if shape[axis] != 1]
    return moved == sorted(moved)


def dim_order_of(shape: Sequence[int], strides: Sequence[int]) -> Shape:
    """Axes from slowest to fastest. Contiguous wherever the strides cannot tell."""
    contiguous = tuple(range(len(shape)))
    if any(stride == 0 and size > 1 for size, stride in zip(shape, strides, strict=True)):
        return contiguous
    by_stride = tuple(sorted(contiguous, key=lambda axis: -abs(strides[axis])))
    real_axes = [axis for axis in by_stride if shape[axis] != 1]
    for usual in (contiguous, channels_last(len(shape))):
        if [axis for axis in usual if shape[axis] != 1] == real_axes:
            return usual
    return by_stride


def channels_last(rank: int) -> Shape:
    return (0, *range(2, rank), 1) if rank > 2 else tuple(range(rank))


def inverse(permutation: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def quantize(
    values: Array, scale: float, zero_point: int, dtype: str, halves_away: bool = False
) -> Array:
    """Rounds in float32, as torch's `quantize_per_tensor` does or else as TFLite does."""
    limits = np.iinfo(dtype)
    with np.errstate(over="ignore"):
        if halves_away:
            exact = (np.asarray(values, np.float32) / np.float32(scale)).astype(np.float64)
            steps = np.trunc(exact + np.copysign(0.5, exact))
        else:
            steps = np.rint(np.asarray(values, np.float32) * np.float32(1.0 / scale))
    shifted = steps.astype(np.float64) + zero_point
    return np.asarray(np.clip(shifted, limits.min, limits.max)).astype(dtype)


def dequantize(values: Array, scale: float, zero_point: int) -> Array:
    return np.asarray((values.astype(np.float32) - np.float32(zero_point)) * np.float32(scale))


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. `dtype` is the model's; `storage` is what the artifact holds.

    `scale` is set whenever the values lie on a quantization grid, even if they are stored as
    floats. Without it, integers such as tokens and pixels are stored as they are.
    """

    name: str
    shape: Shape
    dtype: str
    dim_order: Shape
    storage: str
    scale: float | None = None
    zero_point: int = 0
    grid: str | None = None  # the integer type that `scale` belongs to, if storage is float
    # The model's own values are the stored integers, as in a .tflite file with int8 inputs.
    as_stored: bool = False
    # A float input is rounded as TFLite does it: divided by the scale, with halves away from zero.
    halves_away: bool = False
    # For an output: whether its lowest and its highest step may stand for values beyond them.
    clips: tuple[bool, bool] = (False, False)
    # For an input: how its calibration files were read, which later data files follow.
    preprocess: str | None = field(default=None, compare=False)
    sample_rate: int | None = field(default=None, compare=False)

    @property
    def physical_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.dim_order)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.storage).itemsize

    @property
    def value_range(self) -> tuple[float, float] | None:
        """The lowest and highest value on the quantization grid."""
        grid = self.storage if np.dtype(self.storage).kind != "f" else self.grid
        if self.scale is None or grid is None or self.as_stored:
            return None
        limits = np.iinfo(grid)
        return (limits.min - self.zero_point) * self.scale, (
            limits.max - self.zero_point
        ) * self.scale

    def to_physical(self, logical: Array) -> Array:
        """Converts an array of any strides. Refuses a wrong shape or dtype, and NaN."""
        if logical.shape != self.shape:
            raise DataError(
                f"'{self.name}' has shape {logical.shape}, but the model was compiled for "
                f"{self.shape}. Reshape it, or compile with an example of that shape."
            )
        if logical.dtype.name != self.dtype:
            raise DataError(
                f"'{self.name}' has dtype {logical.dtype.name}, but the model takes "
                f"{self.dtype}. Convert it first."
            )
        if logical.dtype.kind == "f" and not np.isfinite(logical).all():
            raise DataError(f"'{self.name}' holds NaN or infinity. Remove or replace those values.")
        return np.array(logical.transpose(self.dim_order), dtype=self.dtype, order="C")

    def to_logical(self, physical: Array) -> Array:
        """A view with the model's shape, and the strides of the dim order."""
        return physical.reshape(self.physical_shape).transpose(inverse(self.dim_order))

    def encode(self, values: Array) -> Array:
        """The model's values in the storage type."""
        if np.dtype(self.storage).kind == "f":
            return values.astype(self.storage)
        if self.scale is not None and not self.as_stored:
            return quantize(values, self.scale, self.zero_point, self.storage, self.halves_away)
        stored = values.astype(self.storage)
        if not np.array_equal(stored, values):
            raise DataError(f"'{self.name}' has values that do not fit {self.storage}.")
        return stored

    def decode(self, stored: Array) -> Array:
        """Stored values in the model's dtype."""
        if self.scale is not None and np.dtype(self.storage).kind != "f" and not self.as_stored:
            stored = dequantize(stored, self.scale, self.zero_point)
            if np.dtype(self.dtype).kind != "f":
                stored = np.asarray(np.rint(stored))
        return stored.astype(self.dtype)

    def from_bytes(self, data: bytes) -> Array:
        """The physical array in these bytes of target memory."""
        if len(data) != self.nbytes:
            raise DataError(
                f"'{self.name}' takes {self.nbytes} bytes ({self.storage}, shape {self.shape}), "
                f"but got {len(data)}."
            )
        little_endian = np.dtype(self.storage).newbyteorder("<")
        return np.frombuffer(data, little_endian).astype(self.storage).reshape(self.physical_shape)
