"""Slices, concats, pads and transposes as strided copies, for any instruction set."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mcu_core.ir import Concat, Pad, Slice, Tensor, Transpose
from mcu_core.ir.analysis import overlap
from mcu_core.ir.analysis.strides import LoopAxis, merged_axes, strides_of


@dataclass(frozen=True)
class Copy:
    """Moves `run` bytes at each place of `axes`, whose steps are the source's and the target's.

    Everything is in bytes. With a `fill`, there is no source: that is a halfword to repeat.
    """

    axes: tuple[LoopAxis, ...]
    run: int
    source_start: int = 0
    target_start: int = 0
    fill: int | None = None

    @staticmethod
    def of(axes: Sequence[LoopAxis], itemsize: int, source: int = 0, target: int = 0) -> "Copy":
        """From axes and starts in elements."""
        scaled = [(count, (a * itemsize, b * itemsize)) for count, (a, b) in axes]
        run = itemsize
        if scaled and scaled[-1][1] == (itemsize, itemsize):
            run *= scaled.pop()[0]
        return Copy(tuple(scaled), run, source * itemsize, target * itemsize)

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


def transposition(op: Transpose) -> Copy:
    reads = [strides_of(op.input.shape)[axis] for axis in op.permutation]
    axes = merged_axes(op.output.shape, [reads, strides_of(op.output.shape)])
    return Copy.of(axes, _itemsize(op.input))


def copies_of(op: Slice | Concat | Pad) -> list[tuple[int, Copy]]:
    """Each with the index of its input. The output may overlap the input of the first.

    There are none for a pad that no fill can do.
    """
    if isinstance(op, Pad):
        return _pad(op) if _itemsize(op.output) <= 2 and op.input.size else []
    if isinstance(op, Slice):
        strides = zip(strides_of(op.input.shape), op.steps, strict=True)
        reads = [stride * step for stride, step in strides]
        axes = merged_axes(op.output.shape, [reads, strides_of(op.output.shape)])
        return [(0, Copy.of(axes, _itemsize(op.input), source=_offset(op.starts, op.input.shape)))]
    corner, copies = [0] * len(op.output.shape), []
    for index, part in enumerate(op.inputs):
        copies += [(index, _into(part.shape, op.output, corner))] * bool(part.size)
        corner[op.axis] += part.shape[op.axis]
    return sorted(copies, key=lambda each: -op.inputs[each[0]].size)


def _pad(op: Pad) -> list[tuple[int, Copy]]:
    """The borders are filled last, when the input is no longer needed."""
    size = _itemsize(op.output)
    fill = op.value & 0xFFFF if size == 2 else (op.value & 0xFF) * 0x101
    copies, strides = (
        [(0, _into(op.input.shape, op.output, op.before))],
        strides_of(op.output.shape),
    )
    for axis, inside in enumerate(op.input.shape):
        for start, count in ((0, op.before[axis]), (op.before[axis] + inside, op.after[axis])):
            if count:
                shape = (*op.input.shape[:axis], count, *op.output.shape[axis + 1 :])
                corner = (*op.before[:axis], start, *(0,) * (len(shape) - axis - 1))
                target = _offset(corner, op.output.shape)
                border = Copy.of(merged_axes(shape, [strides] * 2), size, 0, target)
                copies.append((0, replace(border, fill=fill)))
    return copies


def _itemsize(tensor: Tensor) -> int:
    return np.dtype(tensor.dtype).itemsize


def _offset(index: Sequence[int], shape: Sequence[int]) -> int:
    return sum(i * stride for i, stride in zip(index, strides_of(shape), strict=True))


def _into(part: Sequence[int], whole: Tensor, corner: Sequence[int]) -> Copy:
    axes = merged_axes(part, [strides_of(part), strides_of(whole.shape)])
    return Copy.of(axes, _itemsize(whole), target=_offset(corner, whole.shape))
