"""An exact pass for pools and depthwise convolutions whose windows the NPU does not have."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.ir.ops import wide
from mcu_ethos_u.passes.convolutions import MAX_STRIDE, Depthwise, along, long_stride
from mcu_ethos_u.passes.layers import Layers, with_size
from mcu_ethos_u.passes.rewrite import Rewrite

Pool = ir.Pool | wide.WidePool
MaxPool = ir.MaxPool | wide.WideMaxPool


@dataclass(frozen=True)
class ShortenPoolStrides(Rewrite):
    """Gives each window a row of its own, or else takes a finer stride and thins the result."""

    name = "shorten-pool-strides"

    def replacement(self, op: ir.Op, new: Layers) -> ir.Tensor | None:
        if not isinstance(op, Pool | Depthwise):
            return None
        if isinstance(op, MaxPool) and op.window.extent != op.window.size:
            return _dilated_maximum(op, new)
        axis = long_stride(op.window, op.output)
        if axis is None:
            return None
        are_apart = all(np.less_equal(op.window.extent, op.window.stride))
        # An average leaves its padding out, so that cannot be filled in.
        if are_apart and (not any(op.window.padding) or isinstance(op, MaxPool | Depthwise)):
            return _in_blocks(op, new)
        stride = op.window.stride[axis]
        fine = next(n for n in range(MAX_STRIDE, 0, -1) if stride % n == 0)
        strides: Any = with_size(op.window.stride, axis, fine)
        window = replace(op.window, stride=strides)
        if isinstance(op, Pool) and not window.always_meets(*op.input.shape[1:3]):
            return None
        batch, height, width, _ = op.input.shape
        shape = (batch, *window.output_size(height, width), op.output.shape[3])
        every = new.variant(op.input, shape, window=window)
        return new.slice(every, 1 + axis, 0, op.output.shape[1 + axis], stride // fine)


def _fill(op: Pool | Depthwise) -> int:
    return op.input.limits[0] if isinstance(op, MaxPool) else op.input.zero_point


def _in_blocks(op: Pool | Depthwise, new: Layers) -> ir.Tensor:
    """As one image with a row for each block of pixels."""
    window, x = op.window, op.input
    _, rows, columns, channels = op.output.shape
    pitch = [
        window.stride[i] if count > 1 else window.extent[i]
        for i, count in enumerate((rows, columns))
    ]
    for axis, count in enumerate((rows, columns)):
        x = new.fit(x, 1 + axis, -window.padding[2 * axis], count * pitch[axis], _fill(op))
    depth = x.shape[3]
    x = new.slice(new.reshape(x, -1, pitch[0], columns, pitch[1] * depth), 1, 0, window.extent[0])
    x = new.transpose(new.slice(x, 3, 0, window.extent[1] * depth), 0, 2, 1, 3)
    taps = window.extent[0] * window.extent[1]
    changes: dict[str, Any] = {"window": ir.Window((1, taps))}
    if isinstance(op, Depthwise):
        weights = np.zeros((*window.extent, channels), np.int8)
        weights[:: window.dilation[0], :: window.dilation[1]] = op.weights
        changes["weights"] = weights.reshape(1, taps, channels)
    elif window.extent != window.size:
        x = new.reshape(x, -1, *window.extent, depth)
        for axis in (0, 1):
            x = new.slice(x, 1 + axis, 0, window.size[axis], window.dilation[axis])
        taps = window.size[0] * window.size[1]
        changes["window"] = ir.Window((1, taps))
    blocks = new.reshape(x, 1, -1, taps, depth)
    return new.variant(blocks, (1, blocks.shape[1], 1, channels), **changes)


def _dilated_maximum(op: MaxPool, new: Layers) -> ir.Tensor:
    """The maximum of a shifted copy for each tap of a dilated axis."""
    window = op.window
    axis = int(window.extent[0] == window.size[0])
    span = (op.output.shape[1 + axis] - 1) * window.stride[axis] + 1
    x = new.fit(
        op.input, 1 + axis, -window.padding[2 * axis], span + window.extent[axis] - 1, _fill(op)
    )
    taps = [
        new.slice(x, 1 + axis, i * window.dilation[axis], span) for i in range(window.size[axis])
    ]
    largest = reduce(lambda a, b: new.emit(ir.Maximum, [a, b], a.shape), taps)
    rest = along(window, axis, 1, window.stride[axis], 0, 0)
    return new.variant(largest, op.output.shape, window=rest)
