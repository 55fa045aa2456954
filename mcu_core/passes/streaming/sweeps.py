"""How the rows of an operator's output depend on those of its inputs, along the axis of time.

A row is all that has one index on that axis. An operator with a sweep can compute any range of its
rows apart. One without, such as a recurrent layer, needs its inputs whole.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from mcu_core import ir
from mcu_core.ir.analysis.rows import Reach, frame_reach, sliding_window, with_window
from mcu_core.ir.ops.wide import WideMatmul

_REDUCTIONS = (ir.ReduceSum, ir.ReduceMax, ir.Argmax)
_ELEMENTWISE = (ir.Add, ir.Mul, ir.Minimum, ir.Maximum, ir.Requantize, ir.Prelu, ir.Lookup)


@dataclass(frozen=True)
class Operand:
    """An input's axis of time, and the rows of it that each output row reads."""

    axis: int
    reach: Reach


@dataclass(frozen=True)
class Sweep:
    """`axis` is the output's. Inputs that `operands` lacks, by position, are read whole."""

    op: ir.Op
    axis: int
    operands: Mapping[int, Operand]

    def rate(self, position: int) -> Fraction:
        """The output's rows for each row of an input."""
        return Fraction(1, self.operands[position].reach.stride)

    def rows_within(self, position: int, given: range) -> range:
        """The output rows that read only these rows of an input."""
        reach = self.operands[position].reach
        first = -(-(given.start + reach.padding) // reach.stride)
        end = (given.stop + reach.padding - reach.extent) // reach.stride + 1
        return range(max(first, 0), min(end, self.op.output.shape[self.axis]))

    def reads(self, position: int, rows: range) -> list[range]:
        """The rows of an input that `piece` takes, one range after another."""
        span = range(*self.operands[position].reach.span(rows.start, rows.stop))
        return [span] if span else []

    def piece(self, rows: range, inputs: Sequence[ir.Tensor], output: ir.Tensor) -> list[ir.Op]:
        """The operators that compute these rows."""
        return [self._on(self.op, inputs, output)]

    @staticmethod
    def _on(op: ir.Op, inputs: Sequence[ir.Tensor], output: ir.Tensor) -> ir.Op:
        return replace(op, name=output.name, inputs=tuple(inputs), outputs=(output,))


class _Sliding(Sweep):
    """A convolution or a pool."""

    def _taps(self, rows: range) -> list[range] | None:
        """Where a dilated window skips rows, the ranges that it does read."""
        window, reach = sliding_window(self.op), self.operands[0].reach
        assert window is not None
        step, size = window.dilation[self.axis - 1], window.size[self.axis - 1]
        if reach.stride > 1 or step <= len(rows) or any(reach.overhang(rows.start, rows.stop)):
            return None
        starts = (rows.start - reach.padding + tap * step for tap in range(size))
        return [range(start, start + len(rows)) for start in starts]

    def reads(self, position: int, rows: range) -> list[range]:
        return self._taps(rows) or super().reads(position, rows)

    def piece(self, rows: range, inputs: Sequence[ir.Tensor], output: ir.Tensor) -> list[ir.Op]:
        padding = self.operands[0].reach.overhang(rows.start, rows.stop)
        dilation = len(rows) if self._taps(rows) else None
        return [self._on(with_window(self.op, self.axis, padding, dilation), inputs, output)]


class _Padding(Sweep):
    def piece(self, rows: range, inputs: Sequence[ir.Tensor], output: ir.Tensor) -> list[ir.Op]:
        assert isinstance(self.op, ir.Pad)
        if not inputs:
            filled = np.full(output.shape, self.op.value, output.dtype)
            inputs = (replace(output, name=f"{output.name}.padding", data=filled),)
            return [ir.Reshape(name=output.name, inputs=tuple(inputs), outputs=(output,))]
        before, after = self.operands[0].reach.overhang(rows.start, rows.stop)
        op = replace(
            self.op,
            before=with_entry(self.op.before, self.axis, before),
            after=with_entry(self.op.after, self.axis, after),
        )
        return [self._on(op, inputs, output)]


class _Slicing(Sweep):
    def piece(self, rows: range, inputs: Sequence[ir.Tensor], output: ir.Tensor) -> list[ir.Op]:
        assert isinstance(self.op, ir.Slice)
        op = replace(self.op, starts=with_entry(self.op.starts, self.axis, 0))
        return [self._on(op, inputs, output)]


@dataclass(frozen=True)
class _Picking(Sweep):
    """Output row `y` is the input's row `picks[y]`, as in reflect padding or a flip."""

    picks: tuple[int, ...]

    def rows_within(self, position: int, given: range) -> range:
        """The longest run of rows that follow each other in the input too."""
        best, start = range(0), 0
        for row, pick in enumerate(self.picks):
            if pick not in given:
                start = row + 1
            elif row > start and pick != self.picks[row - 1] + 1:
                start = row
            best = max(best, range(start, row + 1), key=len)
        return best

    def reads(self, position: int, rows: range) -> list[range]:
        picks = self.picks[rows.start : rows.stop]
        return [range(min(picks), max(picks) + 1)]

    def piece(self, rows: range, inputs: Sequence[ir.Tensor], output: ir.Tensor) -> list[ir.Op]:
        picks = np.array(self.picks[rows.start : rows.stop], np.int32)
        picks -= picks.min()
        if isinstance(self.op, ir.Slice):
            op = replace(self.op, starts=with_entry(self.op.starts, self.axis, int(picks[0])))
            return [self._on(op, inputs, output)]
        indices = ir.Tensor(f"{output.name}.rows", picks.shape, "int32", data=picks)
        return [self._on(self.op, (inputs[0], indices), output)]


@dataclass(frozen=True)
class _Merging(Sweep):
    """A reshape that joins time with the axes after it: each input row gives `factor` rows."""

    factor: int

    def rate(self, position: int) -> Fraction:
        return Fraction(self.factor)

    def rows_within(self, position: int, given: range) -> range:
        return range(given.start * self.factor, given.stop * self.factor)

    def reads(self, position: int, rows: range) -> list[range]:
        return [range(rows.start // self.factor, -(-rows.stop // self.factor))]

    def piece(self, rows: range, inputs: Sequence[ir.Tensor], output: ir.Tensor) -> list[ir.Op]:
        count = len(self.reads(0, rows)[0]) * self.factor
        if count == len(rows):
            return super().piece(rows, inputs, output)
        shape = with_entry(output.shape, self.axis, count)
        merged = replace(output, name=f"{output.name}.merged", shape=shape)
        cut = slice_op(merged, output, self.axis, rows.start % self.factor)
        return [self._on(self.op, inputs, merged), cut]


def with_entry(values: Sequence[int], index: int, value: int) -> tuple[int, ...]:
    return (*values[:index], value, *values[index + 1 :])


def slice_op(source: ir.Tensor, output: ir.Tensor, axis: int, start: int) -> ir.Slice:
    rank = len(source.shape)
    return ir.Slice(
        name=output.name,
        inputs=(source,),
        outputs=(output,),
        starts=with_entry((0,) * rank, axis, start),
        steps=(1,) * rank,
    )


def ignores_order(op: ir.Op, axis: int) -> bool:
    """Whether it sums or takes the maximum over all rows, so that it can read a ring as it lies."""
    if isinstance(op, ir.ReduceSum | ir.ReduceMax):
        return axis == 1
    window = sliding_window(op)
    if window is None or hasattr(op, "weights") or axis not in (1, 2):
        return False
    return window.size[axis - 1] == op.input.shape[axis] and not any(window.padding)


def sweep_of(op: ir.Op, position: int, axis: int) -> Sweep | None:
    """Given that the input at `position` has time along `axis`."""
    source, last_axis = op.inputs[position], len(op.inputs[position].shape) - 1

    def reading(stride: int = 1, extent: int = 1, padding: int = 0) -> dict[int, Operand]:
        return {position: Operand(axis, Reach(source.shape[axis], stride, extent, padding))}

    if len(op.outputs) > 1:
        return None
    if (window := sliding_window(op)) and axis < 3:
        if axis == 0:
            return Sweep(op, 0, reading())
        reach = Reach.of_window(window, op.input, axis)
        return _Sliding(op, axis, {0: Operand(axis, reach)}) if reach else None
    if reach := frame_reach(op):
        return Sweep(op, axis, {0: Operand(axis, reach)} if axis == last_axis else reading())
    if isinstance(op, ir.Reshape):
        return _reshaping(op, axis)
    if isinstance(op, ir.Transpose):
        return Sweep(op, op.permutation.index(axis), reading())
    if isinstance(op, ir.Pad):
        return _Padding(op, axis, reading(padding=op.before[axis]))
    if isinstance(op, ir.Slice):
        start, step = op.starts[axis], op.steps[axis]
        if step > 0:
            return _Slicing(op, axis, reading(stride=step, padding=-start))
        picks = tuple(start + step * row for row in range(op.output.shape[axis]))
        return _Picking(op, axis, reading(), picks)
    if isinstance(op, ir.Gather):
        return _gathering(op, position, axis, reading())
    if isinstance(op, ir.Concat) and op.axis == axis:
        starts = np.cumsum([0, *(x.shape[axis] for x in op.inputs)]).tolist()
        reaches = (
            Reach(x.shape[axis], padding=at) for x, at in zip(op.inputs, starts, strict=False)
        )
        return Sweep(op, axis, {index: Operand(axis, each) for index, each in enumerate(reaches)})
    if isinstance(op, _REDUCTIONS):
        same_for_all = not (isinstance(op, ir.ReduceSum) and op.rescale.per_channel)
        return (
            Sweep(op, axis // 2, reading()) if axis == 0 or (axis == 2 and same_for_all) else None
        )
    if isinstance(op, ir.Matmul | WideMatmul) and axis == 1 and not op.rescale.per_channel:
        return Sweep(op, 1 + position, reading())
    is_batch = isinstance(op, ir.Matmul | WideMatmul) and axis == 0
    if is_batch or (op.row_by_row and (axis < last_axis or _is_uniform(op))):
        rows = op.output.shape[axis]
        aligned = (i for i, x in enumerate(op.inputs) if x.shape[axis : axis + 1] == (rows,))
        return Sweep(op, axis, dict.fromkeys(aligned, Operand(axis, Reach(rows))))
    return None


def _is_uniform(op: ir.Op) -> bool:
    """Whether it treats each value alike, whatever its place along the last axis."""
    fields = (*vars(op).values(), *getattr(op, "input_rescales", ()))
    by_channel = any(isinstance(x, ir.Rescale) and x.per_channel for x in fields)
    return isinstance(op, (*_ELEMENTWISE, ir.Concat)) and not by_channel


def _gathering(op: ir.Gather, position: int, axis: int, same: dict[int, Operand]) -> Sweep | None:
    values, indices = op.inputs
    shape = (*values.shape[: op.axis], *indices.shape, *values.shape[op.axis + 1 :])
    if op.output.shape != shape:
        return None
    if position == 1:
        return Sweep(op, op.axis + axis, same)
    if axis != op.axis:
        return Sweep(op, axis + (len(indices.shape) - 1) * (axis > op.axis), same)
    if indices.data is None or len(indices.shape) > 1:
        return None
    return _Picking(op, axis, same, tuple(indices.data.ravel().tolist()))


def _reshaping(op: ir.Reshape, axis: int) -> Sweep | None:
    """Time stays an axis unless it is joined with one before it."""
    shape, rows = op.output.shape, op.input.shape[axis]
    outer = math.prod(op.input.shape[:axis])
    starts_there = [index for index in range(len(shape)) if math.prod(shape[:index]) == outer]
    if not starts_there:
        return None
    new_axis = starts_there[-1]
    count = shape[new_axis]
    if count % rows == 0:
        return _Merging(op, new_axis, {0: Operand(axis, Reach(rows))}, count // rows)
    if rows % count == 0:
        group = rows // count
        return Sweep(op, new_axis, {0: Operand(axis, Reach(rows, group, group))})
    return None
