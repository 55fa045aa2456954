"""What all integer operators share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from mcu_core.base.arrays import Array
from mcu_core.base.origin import Origin
from mcu_core.ir.fixed_point import Rescale
from mcu_core.ir.tensor import Tensor

ACTIVATIONS = ("int8", "int16")
INT32_MAX = 2**31 - 1


class GraphError(ValueError):
    """An integer graph is ill-formed. From a compile, that is a fault in mcuflow or a plugin."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Op(ABC):
    """An operator. `kind` is its class name in snake case."""

    kind: ClassVar[str]
    # Whether each row along the output's last axis depends only on the same row of the inputs.
    # The planner can then run the operator in bands, and a stream on its new rows alone.
    row_by_row: ClassVar[bool] = False
    # From an output's index to an input's, where it is that input with some values changed. For a
    # state, both may get one address. Where they do not, the kernel copies the input first.
    updates: ClassVar[Mapping[int, int]] = MappingProxyType({})

    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    origin: Origin = field(default_factory=Origin)

    def __init_subclass__(cls) -> None:
        cls.kind = re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__).lower()

    @property
    def input(self) -> Tensor:
        return self.inputs[0]

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def macs(self) -> int:
        return 0

    @property
    def framing(self) -> tuple[int, int] | None:
        """The length and hop of its frames, if it takes [..., samples] to [..., frames, ...]."""
        return None

    @property
    def may_fail(self) -> bool:
        """Whether some inputs fail the inference."""
        return False

    def check(self) -> None:  # noqa: B027
        """Raises GraphError unless the types, shapes and limits suit, and no sum can overflow."""

    def expand(self) -> Sequence["Op"] | None:
        """Simpler operators with the same bytes, for a backend that lacks this one."""
        return None

    def require(self, condition: object, rule: str) -> None:
        """For `check`. `rule` says what must hold, as in "the input must be int8"."""
        if not condition:
            raise GraphError(f"Layer '{self.name}' ({self.kind}) is ill-formed: {rule}.")

    def require_tensors(self, inputs: int, outputs: int = 1, *, rank: int | None = None) -> None:
        self.require(
            (len(self.inputs), len(self.outputs)) == (inputs, outputs),
            f"it must have {inputs} input(s) and {outputs} output(s)",
        )
        for tensor in (self.input, self.output) if rank else ():
            self.require(len(tensor.shape) == rank, f"'{tensor.name}' must have {rank} axes")

    def require_type(self, tensors: Sequence[Tensor], *dtypes: str) -> None:
        for tensor in tensors:
            self.require(
                tensor.dtype in dtypes,
                f"'{tensor.name}' must be {' or '.join(dtypes)}, not {tensor.dtype}",
            )

    def require_output_shape(self, shape: Sequence[int]) -> None:
        self.require(
            self.output.shape == tuple(shape),
            f"its output must have the shape {list(shape)}, not {list(self.output.shape)}",
        )

    def require_array(self, name: str, array: Array, dtype: str, shape: Sequence[int]) -> None:
        self.require(
            array.dtype == dtype and array.shape == tuple(shape),
            f"its {name} must be {dtype}{list(shape)}, not {array.dtype}{list(array.shape)}",
        )

    def require_clamp(self, clamp: tuple[int, int]) -> None:
        low, high = self.output.limits
        self.require(low <= clamp[0] <= clamp[1] <= high, "its clamp must fit the output's type")

    def require_rescale(
        self, rescale: Rescale, largest: ArrayLike, channels: int = 1, *, signed: bool = False
    ) -> None:
        """Proves that values up to `largest` in size fit int32, also after the left shift."""
        multiplier, shift = rescale.multiplier, rescale.shift
        self.require(
            multiplier.shape == shift.shape and multiplier.shape in ((1,), (channels,)),
            f"a rescale must have 1 or {channels} entries",
        )
        self.require(((shift >= -31) & (shift <= 30)).all(), "shifts must be within -31..30")
        self.require(signed or (multiplier >= 0).all(), "its multipliers must not be negative")
        shifted = np.asarray(largest, np.float64) * 2.0 ** np.maximum(shift, 0)
        self.require((shifted <= INT32_MAX).all(), "its sums can overflow 32 bits")

    @abstractmethod
    def compute(self, *inputs: Array) -> Array | tuple[Array, ...]:
        """The reference arithmetic, on int64 arrays."""

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """The outputs that every kernel must reproduce."""
        computed = self.compute(*(np.asarray(x, np.int64) for x in inputs))
        results = computed if isinstance(computed, tuple) else (computed,)
        return [
            np.asarray(result).astype(tensor.dtype, order="C").reshape(tensor.shape)
            for result, tensor in zip(results, self.outputs, strict=True)
        ]


@dataclass(frozen=True, eq=False, kw_only=True)
class Rescaling(Op):
    """An operator that ends by rescaling an int32, adding the output zero point and clamping."""

    rescale: Rescale
    clamp: tuple[int, int] = (-128, 127)

    def require_finish(self, largest: ArrayLike) -> None:
        """For `check`, given the largest size of the accumulator for any input."""
        self.require_rescale(self.rescale, largest, self.output.shape[-1])
        self.require_clamp(self.clamp)

    def finish(self, accumulator: Array) -> Array:
        rescaled = self.rescale.apply(accumulator) + self.output.zero_point
        return np.asarray(np.clip(rescaled, *self.clamp))


def exact_matmul(left: Array, right: Array) -> Array:
    """An integer product through BLAS. Sums stay far below 2**53, so float64 is exact."""
    return np.asarray(left.astype(np.float64) @ right.astype(np.float64)).astype(np.int64)
