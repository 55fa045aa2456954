"""Awkward sizes and extreme values, for building integer operators."""

from collections.abc import Sequence
from random import Random
from typing import TypeVar

import numpy as np

from mcu_core.base.arrays import Array, Shape
from mcu_core.ir import Rescale, Tensor, Window

T = TypeVar("T")

# Around every vector and tile width.
_CHANNELS = (1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 15, 16, 16, 17, 20, 24, 31, 32, 33, 48, 64, 67)


class Draw:
    """Choices come from `random`, which Hypothesis may drive. The simplest choice comes first."""

    def __init__(self, random: Random | int = 0) -> None:
        self.random = Random(random) if isinstance(random, int) else random
        self.arrays = np.random.default_rng(self.between(0, 2**32))
        self._tensors = 0

    def between(self, low: int, high: int) -> int:
        return self.random.randint(low, high)

    def pick(self, choices: Sequence[T]) -> T:
        return choices[self.between(0, len(choices) - 1)]

    def one_in(self, count: int) -> bool:
        return self.between(1, count) == count

    def channels(self, most: int = max(_CHANNELS)) -> int:
        return self.pick([count for count in _CHANNELS if count <= most])

    def batch(self) -> int:
        return self.pick((1, 1, 1, 1, 2, 3))

    def shape(self) -> Shape:
        return (*(self.between(1, 5) for _ in range(self.between(0, 3))), self.channels())

    def zero_point(self) -> int:
        return self.pick((0, -128, -128, 127, self.between(-128, 127), self.between(-30, 30)))

    def tensor(
        self, shape: Sequence[int], dtype: str = "int8", zero_point: int | None = None
    ) -> Tensor:
        if zero_point is None:
            zero_point = self.zero_point() if dtype == "int8" else 0
        self._tensors += 1
        return Tensor(f"t{self._tensors}", tuple(shape), dtype, 1.0, zero_point)

    def like(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """A tensor of the same type and quantization."""
        return self.tensor(shape, tensor.dtype, tensor.zero_point)

    def integers(self, shape: Sequence[int], dtype: str) -> Array:
        limits = np.iinfo(dtype)
        return self.arrays.integers(limits.min, limits.max + 1, tuple(shape)).astype(dtype)

    def weights(self, shape: Sequence[int]) -> Array:
        style = self.pick(("even",) * 5 + ("small", "extreme", "one sign", "sparse"))
        weights = self.arrays.integers(-127, 128, tuple(shape))
        if style == "small":
            weights //= 32
        elif style == "extreme":
            weights = np.where(weights < 0, -127, 127)
        elif style == "one sign":
            weights = self.pick((1, -1)) * np.maximum(np.abs(weights), 100)
        elif style == "sparse":
            weights *= self.arrays.random(weights.shape) < 0.4
        return weights.astype(np.int8)

    def clamp(self, output: Tensor) -> tuple[int, int]:
        """None, a ReLU, or any range."""
        limits = np.iinfo(output.dtype)
        low, high = int(limits.min), int(limits.max)
        relu = min(output.zero_point, high - 64), high
        narrow = self.between(low, -10), self.between(10, high)
        return self.pick(((low, high), (low, high), (low, high), relu, relu, narrow))

    def rescale(self, spread: float, channels: int = 1, dtype: str = "int8") -> Rescale:
        """Brings values of about `spread` into the type's range, mostly."""
        factor = (
            np.iinfo(dtype).max / 4 / max(spread, 1.0) * 2 ** self.arrays.normal(0, 0.7, channels)
        )
        style = self.pick(("usual",) * 6 + ("ties", "ties", "edges", "wide"))
        if style == "wide":
            factor *= 2.0 ** self.arrays.integers(-24 if channels > 1 else -2, 9, channels)
        rescale = Rescale.of(factor)
        # A power of two meets exact halves in both roundings.
        multipliers = {"ties": [2**30, 3 * 2**29], "edges": [2**31 - 1, 2**30, 2**30 + 1]}
        if style in multipliers:
            chosen = self.arrays.choice(multipliers[style], channels)
            return Rescale(chosen.astype(np.int32), rescale.shift)
        return rescale

    def window(self) -> tuple[Window, int, int]:
        """A window, and an image height and width that it fits."""
        sizes = ((1, 1), (1, 1), (3, 3), (3, 3), (3, 3), (2, 2), (5, 5), (1, 3), (1, 7), (4, 1))
        size = self.pick((*sizes, (10, 4), (self.between(1, 5), self.between(1, 5))))
        stride = self.pick(((1, 1),) * 4 + ((2, 2),) * 2 + ((1, 2), (2, 1), (3, 3), (3, 2)))
        dilation = self.pick(((1, 1),) * 9 + ((2, 2), (1, 3), (2, 1)))
        high, wide = Window(size, dilation=dilation).extent
        same = (high - 1) // 2, high // 2, (wide - 1) // 2, wide // 2
        top, bottom, left, right = (self.between(0, n - 1) for n in (high, high, wide, wide))
        beyond = (high, 0, 1, wide)  # some windows see only padding
        none = (0, 0, 0, 0)
        padding = self.pick(
            (none,) * 4 + (same,) * 5 + ((top, bottom, left, right),) * 2 + (beyond,)
        )
        height = max(high - padding[0] - padding[1], 1) + self.pick((0, 1, 2, 3, 4, 5, 8))
        width = max(wide - padding[2] - padding[3], 1) + self.pick((0, 1, 2, 3, 4, 6, 7, 8, 12))
        return Window(size, stride, padding, dilation), height, width
