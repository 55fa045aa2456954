"""Slices, concats, pads and transposes as strided copies, for any instruction set."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mcu_core.ir import Concat, Gather, Pad, Slice, Tensor, Transpose
from mcu_core.ir.analysis import overlap
from mcu_core.ir.analysis.strides import LoopAxis, merged_axes, strides_of


@dataclass(frozen=True)
class StridedCopy:
    """Moves `run` bytes at each place of `axes`, whose steps are the source's and the target's.

    Everything is in bytes. With a `fill`, there is no source: that is the value to repeat.
    """

    axes: tuple[LoopAxis, ...]
    run: int
    source_start: int = 0
    target_start: int = 0
    itemsize: int = 1
    fill: int | None = None

    @staticmethod
    def of(
        axes: Sequence[LoopAxis], itemsize: int, source: int = 0, target: int = 0
    ) -> "StridedCopy":
        """From axes and starts in elements."""
        scaled = [(count, (a * itemsize, b * itemsize)) for count, (a, b) in axes]
        run = itemsize
        if scaled and scaled[-1][1] == (itemsize, itemsize):
            run *= scaled.pop()[0]
        return StridedCopy(tuple(scaled), run, source * itemsize, target * itemsize, itemsize)

    @property
    def fill_word(self) -> int:
        """The fill, repeated over 32 bits."""
        assert self.fill is not None
        value = self.fill.to_bytes(8, "little", signed=True)[: self.itemsize]
        return int.from_bytes((value * 4)[:4], "little")

    def alignment(self, side: int) -> int:
        """Of the source (0) or the target (1). Tensors start on a word."""
        start = (self.source_start, self.target_start)[side]
        return math.gcd(4, start, *(steps[side] for _, steps in self.axes))

    def lead(self) -> int:
        """How far below the source the target must start, where they overlap."""
        reads, writes = np.array(self.source_start), np.array(self.target_start)
        for count, (read_step, write_step) in self.axes:
            reads = np.add.outer(reads, np.arange(count) * read_step)
            writes = np.add.outer(writes, np.arange(count) * write_step)
        within_runs = int((writes - reads).max()) if self.run > 1 else 0
        return max(overlap.lead(reads, writes + self.run, buffered=True), within_runs)


def transposition(op: Transpose) -> StridedCopy:
    reads = [strides_of(op.input.shape)[axis] for axis in op.permutation]
    axes = merged_axes(op.output.shape, [reads, strides_of(op.output.shape)])
    return StridedCopy.of(axes, op.input.itemsize)


def copies_of(op: Slice | Concat | Pad) -> list[tuple[int, StridedCopy]]:
    """Each with the index of its input. The output may overlap the input of the first."""
    if isinstance(op, Pad):
        return _pad(op)
    if isinstance(op, Slice):
        strides = zip(strides_of(op.input.shape), op.steps, strict=True)
        reads = [stride * step for stride, step in strides]
        axes = merged_axes(op.output.shape, [reads, strides_of(op.output.shape)])
        return [
            (0, StridedCopy.of(axes, op.input.itemsize, source=_offset(op.starts, op.input.shape)))
        ]
    corner, copies = [0] * len(op.output.shape), []
    for index, part in enumerate(op.inputs):
        copies += [(index, _into(part.shape, op.output, corner))] * bool(part.size)
        corner[op.axis] += part.shape[op.axis]
    return sorted(copies, key=lambda each: -op.inputs[each[0]].size)


def constant_picks(op: Gather) -> tuple[int, int, int] | None:
    """For constant indices within range: the rows, the choices in each, and a choice's bytes."""
    values, indices = op.inputs
    axis = op.axis % len(values.shape)
    count = values.shape[axis]
    if indices.data is None or not 0 <= indices.data.min() <= indices.data.max() < count:
        return None
    run = math.prod(values.shape[axis + 1 :]) * values.itemsize
    return math.prod(values.shape[:axis]), count, run


def _pad(op: Pad) -> list[tuple[int, StridedCopy]]:
    """The borders are filled last, when the input is no longer needed."""
    copies = [(0, _into(op.input.shape, op.output, op.before))]
    strides = strides_of(op.output.shape)
    for axis, inside in enumerate(op.input.shape):
        for start, count in ((0, op.before[axis]), (op.before[axis] + inside, op.after[axis])):
            if count:
                shape = (*op.input.shape[:axis], count, *op.output.shape[axis + 1 :])
                corner = (*op.before[:axis], start, *(0,) * (len(shape) - axis - 1))
                target = _offset(corner, op.output.shape)
                border = StridedCopy.of(
                    merged_axes(shape, [strides] * 2), op.output.itemsize, 0, target
                )
                copies.append((0, replace(border, fill=op.value)))
    return copies


def _offset(index: Sequence[int], shape: Sequence[int]) -> int:
    return sum(i * stride for i, stride in zip(index, strides_of(shape), strict=True))


def _into(part: Sequence[int], whole: Tensor, corner: Sequence[int]) -> StridedCopy:
    axes = merged_axes(part, [strides_of(part), strides_of(whole.shape)])
    return StridedCopy.of(axes, whole.itemsize, target=_offset(corner, whole.shape))
