"""Loops over the elements of tensors, as counts and strides."""

import math
from collections.abc import Sequence

from mcu_core.base.arrays import Shape

# A count, and the step of each operand.
LoopAxis = tuple[int, tuple[int, ...]]


def merged_axes(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[LoopAxis]:
    """The fewest loops over `shape`, for operands that each have a stride along every axis."""
    axes: list[LoopAxis] = []
    for size, *steps in zip(shape, *strides, strict=True):
        if axes and axes[-1][1] == tuple(size * step for step in steps):
            size *= axes.pop()[0]
        if size > 1:
            axes.append((size, tuple(steps)))
    return axes


def strides_of(shape: Sequence[int]) -> Shape:
    """In elements, and zero along an axis of one, so that it broadcasts."""
    return tuple(math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape))
