"""Exact operators on counters, indices and masks. They work on stored values, with no rescaling."""

import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.base.errors import DataError
from mcu_core.ir.ops.base import Op
from mcu_core.ir.tensor import Tensor

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
DIVISIONS = ("floor_divide", "trunc_divide", "remainder", "fmod")

FUNCTIONS: dict[str, Callable[[Array, Array], Array]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", *COMPARISONS)},
    "floor_divide": np.floor_divide,
    "trunc_divide": lambda left, right: (left - np.fmod(left, right)) // right,
    "remainder": np.remainder,
    "fmod": np.fmod,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or,
    "bitwise_xor": np.bitwise_xor,
}


def _require_broadcast(op: Op, tensors: tuple[Tensor, ...]) -> None:
    shape = op.output.shape
    for tensor in tensors:
        sizes = zip(tensor.shape, shape, strict=False)
        fits = len(tensor.shape) == len(shape) and all(own in (1, full) for own, full in sizes)
        op.require(fits, f"'{tensor.name}' must broadcast to the output's shape")
    op.require_output_shape(np.broadcast_shapes(*(tensor.shape for tensor in tensors)))


@dataclass(frozen=True, eq=False, kw_only=True)
class IntegerArithmetic(Op):
    """One of `FUNCTIONS` on two tensors of any integer types, which have one rank and broadcast.

    A comparison gives 0 or 1. A result that does not fit the output's type wraps around if
    `wraps` is set, and otherwise fails the inference. So does a division by zero.
    """

    function: str
    wraps: bool = False

    @property
    def may_fail(self) -> bool:
        return self.function in DIVISIONS or not self.wraps

    def check(self) -> None:
        self.require_tensors(2)
        self.require(self.function in FUNCTIONS, f"it has no function '{self.function}'")
        _require_broadcast(self, self.inputs)

    def compute(self, *inputs: Array) -> Array:
        left, right = inputs
        if self.function in DIVISIONS and not right.all():
            raise DataError(f"Layer '{self.name}' divided an integer by zero.")
        result = np.asarray(FUNCTIONS[self.function](left, right), np.int64)
        low, high = self.output.limits
        if not self.wraps and (result.min() < low or result.max() > high):
            raise DataError(
                f"Layer '{self.name}' got an integer that does not fit {self.output.dtype}. "
                "Let a counter wrap around with %."
            )
        return result


@dataclass(frozen=True, eq=False, kw_only=True)
class CheckedIndex(Op):
    """Integers as int32 indices in `0..count - 1`. Any other value fails the inference.

    With `from_end`, the values `-count..-1` are valid too, and count from the end.
    """

    count: int
    from_end: bool = False

    @property
    def may_fail(self) -> bool:
        return True

    def check(self) -> None:
        self.require_tensors(1)
        self.require_type(self.outputs, "int32")
        self.require(0 < self.count < 2**31, "its count must be a positive int32")
        self.require_output_shape(self.input.shape)

    @property
    def lowest(self) -> int:
        return -self.count if self.from_end else 0

    def compute(self, *inputs: Array) -> Array:
        if inputs[0].min() < self.lowest or inputs[0].max() >= self.count:
            valid = f"{self.lowest}..{self.count - 1}"
            raise DataError(f"Layer '{self.name}' got an index outside {valid}.")
        return inputs[0] % self.count


@dataclass(frozen=True, eq=False, kw_only=True)
class Select(Op):
    """The second input where the first is not zero, and the third elsewhere. All broadcast.

    A condition of one value may have any rank, and makes this the end of a branch: what only the
    other side needs is not computed. See `ir.analysis.branches`.
    """

    def check(self) -> None:
        self.require_tensors(3)
        self.require_type(self.inputs[:1], "int8")
        self.require_type(self.inputs[1:], self.output.dtype)
        _require_broadcast(self, self.inputs[1:] if self.input.size == 1 else self.inputs)

    def compute(self, *inputs: Array) -> Array:
        return np.where(inputs[0], inputs[1], inputs[2])
