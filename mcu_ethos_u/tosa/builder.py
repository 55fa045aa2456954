"""Collects TOSA operators, and steers them around patterns that Vela 5.2 compiles wrongly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mcu_core import ir
from mcu_core.base.arrays import Array, Shape
from mcu_ethos_u.errors import RefusalError

# Stands for TOSA's NaN mode, which integer operators must state too.
PROPAGATE = ("NanPropagationMode", "PROPAGATE")
# Vela folds these into their neighbours, so a pattern continues through them.
_TRANSPARENT = ("RESHAPE", "RESCALE", "CLAMP")


@dataclass(frozen=True, eq=False)
class Value:
    """A TOSA tensor, with the operator that makes it. `layer` is its layer in the integer graph.

    An attribute that is a pair of strings names a member of one of TOSA's enumerations.
    """

    operator: str
    shape: Shape
    dtype: str
    inputs: tuple["Value", ...] = ()
    attributes: tuple[Any, ...] = ()
    data: Array | None = field(default=None, repr=False)
    layer: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def comes_from(self, *operators: str) -> bool:
        value = self
        while value.operator not in operators and value.operator in _TRANSPARENT:
            value = value.inputs[0]
        return value.operator in operators


def stored_type(dtype: str) -> str:
    """TOSA has no unsigned type, so such bytes travel as int8."""
    return "int8" if dtype == "uint8" else dtype


def as_image(shape: Sequence[int]) -> Shape:
    """With at least four axes, which is how the NPU sees every tensor."""
    return (*[1] * (4 - len(shape)), *shape)


def refuse_unless(condition: object, reason: str) -> None:
    if not condition:
        raise RefusalError(reason)


class Builder:
    """`is_u85` tells the later family from U55 and U65. New values belong to `layer`."""

    def __init__(self, is_u85: bool) -> None:
        self.is_u85 = is_u85
        self.layer = ""
        self.values: list[Value] = []
        self._reshaped: dict[tuple[Value, Shape], Value] = {}

    def op(
        self,
        operator: str,
        inputs: Sequence[Value],
        *attributes: Any,
        shape: Sequence[int] | None = None,
        dtype: str | None = None,
        data: Array | None = None,
    ) -> Value:
        """By default the result has the first input's type, and the inputs' common shape."""
        if shape is None:
            shape = np.broadcast_shapes(*(x.shape for x in inputs))
        sizes, dtype = tuple(map(int, shape)), dtype or inputs[0].dtype
        value = Value(operator, sizes, dtype, tuple(inputs), attributes, data, self.layer)
        self.values.append(value)
        return value

    def constant(self, values: ArrayLike, dtype: str) -> Value:
        data = np.atleast_1d(values).astype("int64" if dtype in ("int48", "shape") else dtype)
        return self.op("CONST", [], shape=data.shape, dtype=dtype, data=data)

    def like(self, x: Value, values: ArrayLike) -> Value:
        """A constant of the same type, which broadcasts along the last axes."""
        return self.constant(np.array(values, ndmin=len(x.shape)), x.dtype)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        """Vela copies a reshaped tensor that has other readers, so shapes change only at need."""
        shape = tuple(map(int, shape))
        if x.operator == "RESHAPE":
            x = x.inputs[0]
        if x.shape == shape:
            return x
        if x.data is not None:
            return self.constant(x.data.reshape(shape), x.dtype)
        if (x, shape) not in self._reshaped:
            sizes = self.constant(shape, "shape")
            self._reshaped[x, shape] = self.op("RESHAPE", [x, sizes], shape=shape)
        return self._reshaped[x, shape]

    def rows(self, x: Value, length: int) -> Value:
        """One image whose channels are the runs of `length` values."""
        if len(x.shape) == 4 and (x.shape[0], x.shape[3]) == (1, length):
            return x
        count = x.size // length
        height = max(n for n in range(1, math.isqrt(count) + 1) if count % n == 0)
        return self.reshape(x, (1, height, count // height, length))

    def slice(self, x: Value, starts: Sequence[int], shape: Sequence[int]) -> Value:
        if x.shape == tuple(shape):
            return x
        bounds = [self.constant(starts, "shape"), self.constant(shape, "shape")]
        return self.op("SLICE", [x, *bounds], shape=shape)

    def pad(self, x: Value, before: Sequence[int], after: Sequence[int], value: int) -> Value:
        if not any((*before, *after)):
            return x
        widths = self.constant(np.ravel([before, after], "F"), "shape")
        inputs = [self._joinable(x), widths, self.constant(value, x.dtype)]
        return self.op("PAD", inputs, shape=np.sum([before, x.shape, after], axis=0))

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.op("CONCAT", list(map(self._joinable, parts)), axis, shape=shape)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        return self.op("TRANSPOSE", [x], list(order), shape=[x.shape[axis] for axis in order])

    def multiply(self, left: Value, right: Value, shift: int = 0) -> Value:
        """An int32 product. A shift rounds halves up."""
        shape = np.broadcast_shapes(left.shape, right.shape)
        inputs = [left, right, self.constant(shift, "int8")]
        return self.op("MUL", inputs, shape=shape, dtype="int32")

    def rescale(
        self,
        x: Value,
        multiplier: ArrayLike,
        shift: ArrayLike,
        dtype: str,
        zero_points: tuple[int, int] = (0, 0),
        *,
        rounds_twice: bool = False,
        multiplier_type: str = "int32",
    ) -> Value:
        """`(x - zero_points[0]) * multiplier >> shift`, plus `zero_points[1]`, saturated."""
        refuse_unless(2 <= np.min(shift) <= np.max(shift) <= 62, "TOSA cannot express its rescale")
        for side, zero_point in zip((x.dtype, dtype), zero_points, strict=True):
            refuse_unless(side == "int8" or not zero_point, f"its {side} tensor has a zero point")
        inputs = [
            x,
            self.constant(multiplier, multiplier_type),
            self.constant(shift, "int8"),
            self.constant(zero_points[0], x.dtype),
            self.constant(zero_points[1], dtype),
        ]
        rounding = ("RoundingMode", "DOUBLE_ROUND" if rounds_twice else "SINGLE_ROUND")
        flags = (multiplier_type == "int32", rounding, np.size(multiplier) > 1, False, False)
        return self.op("RESCALE", inputs, *flags, shape=x.shape, dtype=dtype)

    def convert(self, x: Value, dtype: str, zero_points: tuple[int, int] = (0, 0)) -> Value:
        """Another type or zero point, with the same scale."""
        if x.dtype == "int48":
            return self.rescale(x, 1 << 14, 14, dtype, zero_points, multiplier_type="int16")
        return self.rescale(x, 1 << 30, 30, dtype, zero_points)

    def apply(self, x: Value, rescale: ir.Rescale, dtype: str, zero_point: int = 0) -> Value:
        """The reference's rescale of an int32, which is TOSA's with double rounding."""
        shift = 31 - rescale.shift.astype(np.int64)
        return self.rescale(x, rescale.multiplier, shift, dtype, (0, zero_point), rounds_twice=True)

    def finish(self, total: Value, op: ir.Rescaling) -> Value:
        """`Rescaling.finish`."""
        refuse_unless(op.output.dtype != "uint8", "its result is unsigned")
        scaled = self.apply(total, op.rescale, op.output.dtype, op.output.zero_point)
        return self.clamp(scaled, op.clamp)

    def clamp(self, x: Value, limits: tuple[int, int]) -> Value:
        if tuple(limits) == (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max):
            return x
        refuse_unless(x.dtype != "int32", "the NPU cannot clamp int32")
        low, high = (list(np.array(limit, x.dtype).tobytes()) for limit in limits)
        return self.op("CLAMP", [x], low, high, PROPAGATE)

    def copy(self, x: Value) -> Value:
        """Ends a pattern. It is a max pool of one pixel, since Vela removes an identity."""
        if x.dtype not in ("int8", "int16") or x.data is not None:
            return x
        image = self.rows(x, x.shape[-1])
        pooled = self.op("MAX_POOL2D", [image], [1, 1], [1, 1], [0] * 4, PROPAGATE)
        return self.reshape(pooled, x.shape)

    def whole(self, x: Value, *also: str) -> Value:
        """For an operator that Vela reshapes or splits, which loses the offset of a slice."""
        return self.copy(x) if x.comes_from("SLICE", *also) else x

    def _joinable(self, x: Value) -> Value:
        """Vela lets a part's operator write into the whole, and some then lose their offset."""
        return self.copy(x) if x.comes_from("REDUCE_MAX", "MATMUL") or _is_split(x) else x


def _is_split(x: Value) -> bool:
    """Whether this is a rescale of int32 that no operator before it can absorb."""
    while x.operator in ("RESHAPE", "CLAMP"):
        x = x.inputs[0]
    if x.operator != "RESCALE" or x.inputs[0].dtype != "int32":
        return False
    return x.inputs[0].operator not in (
        "CONV2D",
        "DEPTHWISE_CONV2D",
        "ADD",
        "SUB",
        "MUL",
        "MAXIMUM",
        "MINIMUM",
    )
