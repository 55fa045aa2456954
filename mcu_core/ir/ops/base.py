"""What all integer operators share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.base.origin import Origin
from mcu_core.ir.fixed_point import Rescale
from mcu_core.ir.tensor import Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class Op(ABC):
    """An operator. `kind` is its class name in snake case, and its name in saved graphs."""

    kind: ClassVar[str]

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

    def finish(self, accumulator: Array) -> Array:
        rescaled = self.rescale.apply(accumulator) + self.output.zero_point
        return np.asarray(np.clip(rescaled, *self.clamp))


def exact_matmul(left: Array, right: Array) -> Array:
    """An integer product through BLAS. Sums stay far below 2**53, so float64 is exact."""
    return np.asarray(left.astype(np.float64) @ right.astype(np.float64)).astype(np.int64)
