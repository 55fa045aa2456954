"""Which rows of its input a sliding operator reads, for running it on some rows only."""

from dataclasses import dataclass, replace
from typing import Any

from mcu_core import ir
from mcu_core.ir.ops import wide

_SLIDING = (
    *(ir.Conv2d, ir.DepthwiseConv2d, ir.Pool),
    *(wide.WideConv2d, wide.WideDepthwiseConv2d, wide.WidePool),
)


@dataclass(frozen=True)
class Reach:
    """Output row `y` reads `extent` of an input's `rows`, from `y * stride - padding`."""

    rows: int
    stride: int = 1
    extent: int = 1
    padding: int = 0

    @staticmethod
    def of_window(window: ir.Window, image: ir.Tensor, axis: int) -> "Reach | None":
        """Along axis 1 or 2 of an NHWC image. None if some row would see nothing but padding."""
        side = axis - 1
        extent, (before, after) = window.extent[side], window.padding[2 * side :][:2]
        if max(before, after) >= extent:
            return None
        return Reach(image.shape[axis], window.stride[side], extent, before)

    def _unclipped(self, first: int, end: int) -> tuple[int, int]:
        start = first * self.stride - self.padding
        return start, start + (end - 1 - first) * self.stride + self.extent

    def span(self, first: int, end: int) -> tuple[int, int]:
        """The rows that the output rows from `first` to before `end` read."""
        start, stop = self._unclipped(first, end)
        return max(start, 0), min(stop, self.rows)

    def overhang(self, first: int, end: int) -> tuple[int, int]:
        """The padding that they read before and after those."""
        start, stop = self._unclipped(first, end)
        return max(-start, 0), max(stop - self.rows, 0)


def sliding_window(op: ir.Op) -> ir.Window | None:
    return op.window if isinstance(op, _SLIDING) else None


def frame_reach(op: ir.Op) -> Reach | None:
    """For an operator that cuts its input's last axis into frames."""
    if op.framing is None:
        return None
    length, hop = op.framing
    return Reach(op.input.shape[-1], hop, length)


def with_window(op: Any, axis: int, padding: tuple[int, int], dilation: int | None = None) -> ir.Op:
    """A sliding operator with another padding, and perhaps dilation, along axis 1 or 2."""
    window: ir.Window = op.window
    top, bottom, left, right = window.padding
    down, across = window.dilation
    if axis == 1:
        window = replace(
            window, padding=(*padding, left, right), dilation=(dilation or down, across)
        )
    else:
        window = replace(
            window, padding=(top, bottom, *padding), dilation=(down, dilation or across)
        )
    changed: ir.Op = replace(op, window=window)
    return changed
