"""Operators that can run a band of rows at a time.

A tensor's rows lie along its first axis of more than one element, so a band is one run of bytes:
rows of an image, steps of a sequence, or samples of a batch.
"""

from dataclasses import dataclass, replace

from mcu_core import ir
from mcu_core.ir import Op, Tensor, Window
from mcu_core.ir.analysis.rows import Reach, sliding_window, with_window


@dataclass(frozen=True, eq=False)
class RowDependence:
    """How an operator's rows depend on those of each input."""

    op: Op
    axis: int
    reaches: tuple[Reach, ...]

    @classmethod
    def of(cls, op: Op) -> "RowDependence | None":
        shape = op.output.shape
        axis = next((axis for axis, size in enumerate(shape[:-1]) if size > 1), None)
        if axis is None or not (_window_of(op) or _keeps_rows(op, axis)):
            return None
        reaches = [_reach(op, index, axis) for index in range(len(op.inputs))]
        return cls(op, axis, tuple(filter(None, reaches))) if all(reaches) else None

    @property
    def count(self) -> int:
        return self.op.output.shape[self.axis]

    @property
    def row_bytes(self) -> int:
        return self.op.output.nbytes // self.count

    def input_row_bytes(self, index: int) -> int:
        return self.op.inputs[index].nbytes // self.reaches[index].rows

    def padding(self, first: int, end: int) -> tuple[int, int]:
        """Before and after the first input's rows for this band."""
        return self.reaches[0].overhang(first, end)

    def fits(self, first: int, end: int) -> bool:
        """Whether the band reads some of its input, and not only padding."""
        start, stop = self.reaches[0].span(first, end)
        return start < stop

    def band(self, first: int, end: int) -> Op:
        """The operator that gives these rows, from the rows that they read."""
        spans = (reach.span(first, end) for reach in self.reaches)
        pairs = zip(self.op.inputs, spans, strict=True)
        inputs = tuple(self._cut(tensor, stop - start) for tensor, (start, stop) in pairs)
        return self._rebuild(self.op, inputs, end - first, self.padding(first, end))

    def _cut(self, tensor: Tensor, rows: int) -> Tensor:
        shape = self._on_axis(tensor.shape, rows)
        return tensor if shape == tensor.shape else replace(tensor, shape=shape, data=None)

    def _on_axis(self, values: tuple[int, ...], value: int) -> tuple[int, ...]:
        return (*values[: self.axis], value, *values[self.axis + 1 :])

    def _rebuild(
        self, op: Op, inputs: tuple[Tensor, ...], rows: int, padding: tuple[int, int]
    ) -> Op:
        op = replace(op, inputs=inputs, outputs=(self._cut(op.output, rows),))
        if isinstance(op, ir.ConvAdd):
            conv = self._rebuild(op.conv, inputs[:1], rows, padding)
            assert isinstance(conv, ir.Conv2d)
            add = replace(op.add, inputs=(conv.output, inputs[1]), outputs=op.outputs)
            return replace(op, conv=conv, add=add)
        if isinstance(op, ir.Pad):
            before, after = map(self._on_axis, (op.before, op.after), padding)
            return replace(op, before=before, after=after)
        return with_window(op, self.axis, padding) if sliding_window(op) and self.axis else op


def _window_of(op: Op) -> Window | None:
    return sliding_window(op.conv if isinstance(op, ir.ConvAdd) else op)


def _keeps_rows(op: Op, axis: int) -> bool:
    """Whether each output row comes from one row of each input, in order."""
    if isinstance(op, ir.Concat):
        return op.axis > axis
    if isinstance(op, ir.Transpose):
        return op.permutation[axis] == axis
    if isinstance(op, ir.Slice):
        return op.starts[axis] == 0 and op.steps[axis] == 1
    return isinstance(op, ir.Pad) or op.row_by_row


def _reach(op: Op, index: int, axis: int) -> Reach | None:
    tensor, shape = op.inputs[index], op.output.shape
    if len(tensor.shape) != len(shape) or any(size > 1 for size in tensor.shape[:axis]):
        return None
    rows = tensor.shape[axis]
    if (window := _window_of(op)) and index == 0 and axis > 0:
        return Reach.of_window(window, tensor, axis)
    if isinstance(op, ir.Pad):
        return Reach(rows, padding=op.before[axis])
    if rows == 1:
        return Reach(rows, stride=0)  # broadcast
    return Reach(rows) if rows == shape[axis] else None
