"""Where the values of a torch tensor lie in an integer tensor, so that no byte moves early."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from mcu_core.base.arrays import Shape
from mcu_core.ir import Tensor
from mcu_core.model.memory_format import inverse


class Run(NamedTuple):
    """One level of a nested loop over the bytes."""

    size: int
    stride: int


def permuted(shape: Sequence[int], order: Sequence[int]) -> Shape:
    return tuple(shape[axis] for axis in order)


def row_major(shape: Sequence[int]) -> list[Run]:
    return [Run(size, math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape)]


def merged(runs: Sequence[Run]) -> tuple[Run, ...]:
    """The same walk with the fewest levels."""
    result: list[Run] = []
    for run in runs:
        if result and result[-1].stride == run.size * run.stride:
            result[-1] = Run(result[-1].size * run.size, run.stride)
        elif run.size > 1:
            result.append(run)
    return tuple(result)


def by_stride(runs: Sequence[Run]) -> list[int]:
    """The places of the runs, outermost in memory first."""
    return sorted(range(len(runs)), key=lambda index: -runs[index].stride)


@dataclass(frozen=True)
class View:
    """Walking `runs` through `tensor` gives the values of `shape` in row-major order.

    Strides say nothing of axes of size 1, so `hint` keeps the order that the producer had.
    """

    tensor: Tensor
    shape: Shape
    runs: tuple[Run, ...]
    hint: Shape | None = None

    @classmethod
    def of(cls, tensor: Tensor, shape: Sequence[int], order: Shape | None = None) -> "View":
        """A tensor that holds `shape` with its axes in `order`."""
        axes = tuple(range(len(shape))) if order is None else order
        physical = row_major(permuted(shape, axes))
        return cls(tensor, tuple(shape), merged([physical[i] for i in inverse(axes)]), axes)

    def on(self, tensor: Tensor) -> "View":
        return replace(self, tensor=tensor)

    def reshaped(self, shape: Sequence[int]) -> "View":
        return View(self.tensor, tuple(shape), self.runs)

    def axis_runs(self) -> list[list[Run]] | None:
        """The runs of each axis, or None if a reshape has cut across them."""
        pending, result = list(self.runs), []
        for size in self.shape:
            runs = []
            while size > 1:
                run = pending.pop(0)
                if max(size, run.size) % min(size, run.size):
                    return None
                if run.size > size:
                    pending.insert(0, Run(run.size // size, run.stride))
                    run = Run(size, run.stride * run.size // size)
                runs.append(run)
                size //= run.size
            result.append(runs)
        return result

    def transposed(self, order: Sequence[int]) -> "View | None":
        """None if the bytes must first be put in order."""
        if list(order) == sorted(order):
            return self
        if (axes := self.axis_runs()) is None:
            return None
        runs = merged([run for axis in order for run in axes[axis]])
        hint = None if self.hint is None else permuted(inverse(order), self.hint)
        return View(self.tensor, permuted(self.shape, order), runs, hint)

    def holds(self, order: Sequence[int]) -> bool:
        """Whether the bytes already have the axes in this order."""
        moved = self.transposed(order)
        return moved is not None and len(moved.runs) <= 1

    def order(self) -> Shape:
        """The order of axes that is closest to that of the bytes."""
        if self.hint is not None and self.holds(self.hint):
            return self.hint
        strides, stride = [], math.inf
        for runs in self.axis_runs() or [[] for _ in self.shape]:
            stride = max((run.stride for run in runs), default=stride)
            strides.append(stride)
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -strides[axis]))
