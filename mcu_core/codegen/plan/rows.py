"""Operators that can run a band of rows at a time.

A tensor's rows lie along its first axis of more than one element, so a band is one run of bytes:
rows of an image, steps of a sequence, or samples of a batch.
"""

from dataclasses import dataclass, replace

from mcu_core import ir
from mcu_core.ir import Op, Tensor, Window

_WINDOWED = (ir.Conv2d, ir.DepthwiseConv2d, ir.Pool)


@dataclass(frozen=True)
class Reach:
    """Output row `y` reads `extent` rows of an input, from `y * stride - padding`."""

    rows: int
    row_bytes: int
    stride: int = 1
    extent: int = 1
    padding: int = 0

    def unclipped(self, first: int, end: int) -> tuple[int, int]:
        start = first * self.stride - self.padding
        return start, start + (end - 1 - first) * self.stride + self.extent

    def span(self, first: int, end: int) -> tuple[int, int]:
        """The rows that the output rows from `first` to before `end` read."""
        start, stop = self.unclipped(first, end)
        return max(start, 0), min(stop, self.rows)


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
        window = _window_of(op)
        if axis is None or (window is None and not op.row_by_row):
            return None
        if isinstance(op, ir.Concat) and op.axis % len(shape) <= axis:
            return None
        reaches = []
        for index, tensor in enumerate(op.inputs):
            if len(tensor.shape) != len(shape) or any(size > 1 for size in tensor.shape[:axis]):
                return None
            rows = tensor.shape[axis]
            reach = Reach(rows, tensor.nbytes // rows)
            if window is not None and index == 0 and axis > 0:
                side = axis - 1
                extent, (before, after) = window.extent[side], window.padding[2 * side :][:2]
                if max(before, after) >= extent:
                    return None  # a band could see nothing but padding
                reach = replace(reach, stride=window.stride[side], extent=extent, padding=before)
            elif rows == 1:
                reach = replace(reach, stride=0)  # broadcast
            elif rows != shape[axis]:
                return None
            reaches.append(reach)
        return cls(op, axis, tuple(reaches))

    @property
    def count(self) -> int:
        return self.op.output.shape[self.axis]

    @property
    def row_bytes(self) -> int:
        return self.op.output.nbytes // self.count

    def padding(self, first: int, end: int) -> tuple[int, int]:
        """Before and after the first input's rows for this band."""
        start, stop = self.reaches[0].unclipped(first, end)
        return max(-start, 0), max(stop - self.reaches[0].rows, 0)

    def band(self, first: int, end: int) -> Op:
        """The operator that gives these rows, from the rows that they read."""
        spans = (reach.span(first, end) for reach in self.reaches)
        pairs = zip(self.op.inputs, spans, strict=True)
        inputs = tuple(self._cut(tensor, stop - start) for tensor, (start, stop) in pairs)
        return self._rebuild(self.op, inputs, end - first, self.padding(first, end))

    def _cut(self, tensor: Tensor, rows: int) -> Tensor:
        shape = (*tensor.shape[: self.axis], rows, *tensor.shape[self.axis + 1 :])
        return tensor if shape == tensor.shape else replace(tensor, shape=shape, data=None)

    def _rebuild(
        self, op: Op, inputs: tuple[Tensor, ...], rows: int, padding: tuple[int, int]
    ) -> Op:
        op = replace(op, inputs=inputs, outputs=(self._cut(op.output, rows),))
        if isinstance(op, ir.ConvAdd):
            conv = self._rebuild(op.conv, inputs[:1], rows, padding)
            assert isinstance(conv, ir.Conv2d)
            add = replace(op.add, inputs=(conv.output, inputs[1]), outputs=op.outputs)
            return replace(op, conv=conv, add=add)
        if isinstance(op, _WINDOWED) and self.axis > 0:
            top, bottom, left, right = op.window.padding
            sides = (*padding, left, right) if self.axis == 1 else (top, bottom, *padding)
            return replace(op, window=replace(op.window, padding=sides))
        return op


def _window_of(op: Op) -> Window | None:
    inner = op.conv if isinstance(op, ir.ConvAdd) else op
    return inner.window if isinstance(inner, _WINDOWED) else None
