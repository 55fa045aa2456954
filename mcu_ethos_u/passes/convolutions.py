"""Exact passes that recast convolutions as those that the NPU runs well."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.ir.grids import Grid
from mcu_core.ir.ops import wide
from mcu_ethos_u.passes.layers import Layers, with_size
from mcu_ethos_u.passes.rewrite import Rewrite

MAX_STRIDE = 3
# Up to here, one convolution with blocks of zeros is cheaper than one for each group.
_MAX_DENSE_CHANNELS = 64

Convolution = ir.Conv2d | wide.WideConv2d
Depthwise = ir.DepthwiseConv2d | wide.WideDepthwiseConv2d
Transposed = ir.TransposeConv2d | wide.WideTransposeConv2d


def _plain_kind(op: ir.Op) -> type[ir.Op]:
    return wide.WideConv2d if isinstance(op, wide.WideWeighted) else ir.Conv2d


def _dense(weights: Array, groups: int) -> Array:
    """[O, H, W, I / groups] as [O, H, W, I], with zeros between the groups."""
    outputs, height, width, depth = weights.shape
    dense = np.zeros((outputs, height, width, groups, depth), np.int8)
    dense[np.arange(outputs), :, :, np.arange(outputs) // (outputs // groups)] = weights
    return dense.reshape(outputs, height, width, -1)


def _without_dilation(weights: Array, axis: int, dilation: int) -> Array:
    spread = np.zeros(
        with_size(weights.shape, axis, (weights.shape[axis] - 1) * dilation + 1), np.int8
    )
    np.moveaxis(spread, axis, 0)[::dilation] = np.moveaxis(weights, axis, 0)
    return spread


def _for_channels(op: Any, channels: Array) -> dict[str, Any]:
    """The bias and rescale of a convolution whose outputs are these channels of `op`."""
    rescale = op.rescale
    if rescale.per_channel:
        rescale = ir.Rescale(rescale.multiplier[channels], rescale.shift[channels])
    return {"bias": op.bias[channels], "rescale": rescale}


def along(
    window: ir.Window, axis: int, size: int, stride: int, before: int, after: int
) -> ir.Window:
    """The window with another geometry, and no dilation, along axis 0 or 1."""
    fields: list[Any] = [
        with_size(window.size, axis, size),
        with_size(window.stride, axis, stride),
        (*window.padding[: 2 * axis], before, after, *window.padding[2 * axis + 2 :]),
        with_size(window.dilation, axis, 1),
    ]
    return ir.Window(*fields)


@dataclass(frozen=True)
class UngroupConvolutions(Rewrite):
    """Makes a grouped convolution dense if it is small, and otherwise one for each group."""

    name = "ungroup-convolutions"

    def replacement(self, op: ir.Op, new: Layers) -> ir.Tensor | None:
        is_small = op.input.shape[-1] <= _MAX_DENSE_CHANNELS
        if isinstance(op, Depthwise) and op.depth_multiplier > 1 and is_small:
            weights = _dense(op.weights.transpose(2, 0, 1)[..., None], op.input.shape[-1])
            return new.variant(op.input, op.output.shape, _plain_kind(op), weights=weights)
        if not isinstance(op, Convolution) or op.groups == 1:
            return None
        if is_small:
            weights = _dense(op.weights, op.groups)
            return new.variant(op.input, op.output.shape, weights=weights, groups=1)
        parts, depth = [], op.weights.shape[-1]
        for group, channels in enumerate(np.split(np.arange(len(op.weights)), op.groups)):
            x = new.slice(op.input, 3, group * depth, depth)
            fields = {"weights": op.weights[channels], "groups": 1, **_for_channels(op, channels)}
            parts.append(new.variant(x, with_size(op.output.shape, 3, len(channels)), **fields))
        return new.concat(parts, 3)


@dataclass(frozen=True)
class FoldStrides(Rewrite):
    """Moves each run of pixels within a stride above 3 into the channels, which leaves stride 1."""

    name = "fold-strides"

    def replacement(self, op: ir.Op, new: Layers) -> ir.Tensor | None:
        if not isinstance(op, Convolution) or op.groups > 1:
            return None
        axis = long_stride(op.window, op.output)
        if axis is None:
            return None
        stride, before = op.window.stride[axis], op.window.padding[2 * axis]
        weights = _without_dilation(op.weights, 1 + axis, op.window.dilation[axis])
        # Zero taps in front align the window with the runs, so that the padding stays implicit.
        lead = -before % stride
        taps = -(-(lead + weights.shape[1 + axis]) // stride)
        widths = [(0, 0)] * 4
        widths[1 + axis] = (lead, taps * stride - lead - weights.shape[1 + axis])
        runs_before = (before + lead) // stride
        reach = op.output.shape[1 + axis] - 1 + taps - runs_before
        if reach < 1:
            return None
        runs = min(-(-op.input.shape[1 + axis] // stride), reach)
        x = new.fit(op.input, 1 + axis, 0, runs * stride, op.input.zero_point)
        folded = _fold(new, new.constant(np.pad(weights, widths), Grid(1.0)), axis, stride).data
        window = along(op.window, axis, taps, 1, runs_before, reach - runs)
        return new.variant(
            _fold(new, x, axis, stride), op.output.shape, weights=folded, window=window
        )


def long_stride(window: ir.Window, output: ir.Tensor) -> int | None:
    """An axis, 0 or 1, along which the window takes larger steps than the NPU can."""
    axes = (axis for axis in (1, 0) if output.shape[1 + axis] > 1)
    return next((axis for axis in axes if window.stride[axis] > MAX_STRIDE), None)


def _fold(new: Layers, image: ir.Tensor, axis: int, stride: int) -> ir.Tensor:
    batch, height, width, channels = image.shape
    if axis == 1:
        return new.reshape(image, batch, height, width // stride, -1)
    runs = new.transpose(new.reshape(image, 1, -1, stride, width, channels), 0, 1, 3, 2, 4)
    return new.reshape(runs, batch, height // stride, width, -1)


@dataclass(frozen=True)
class SplitTransposedConvolutions(Rewrite):
    """Output pixels at the same place within the stride use the same taps: they are a convolution.

    The phases along a row become channels. Those of the rows are concatenated, which interleaves
    them.
    """

    name = "split-transposed-convolutions"

    def replacement(self, op: ir.Op, new: Layers) -> ir.Tensor | None:
        if not isinstance(op, Transposed):
            return None
        weights, window, counts = _dense(op.weights, op.groups), ir.Window((1, 1)), []
        x, picks = op.input, []
        for axis in (0, 1):
            weights = _without_dilation(weights, 1 + axis, op.window.dilation[axis])
            stride, cropped = op.window.stride[axis], op.window.padding[2 * axis]
            length, size = weights.shape[1 + axis], op.input.shape[1 + axis]
            # Output q * stride + phase reads the inputs q + first to q + last.
            first = min(-((length - 1 - cropped) // stride), 0)
            last = (stride - 1 + cropped) // stride
            taps = np.arange(stride)[:, None] + cropped - np.arange(first, last + 1) * stride
            picks.append(np.where((taps >= 0) & (taps < length), taps, length))
            counts.append(-(-op.output.shape[1 + axis] // stride))
            x = new.slice(x, 1 + axis, 0, min(size, counts[-1] + last))
            window = along(
                window, axis, last - first + 1, 1, -first, max(counts[-1] + last - size, 0)
            )
        with_zero_tap = np.pad(weights, [(0, 0), (0, 1), (0, 1), (0, 0)])
        batch, height, width, channels = op.output.shape
        phases = np.tile(np.arange(channels), op.window.stride[1])
        rows = []
        for row_taps in picks[0]:
            filters = np.concatenate([with_zero_tap[:, row_taps][:, :, taps] for taps in picks[1]])
            fields = {
                "weights": filters,
                "window": window,
                "groups": 1,
                **_for_channels(op, phases),
            }
            rows.append(new.variant(x, (batch, *counts, len(phases)), _plain_kind(op), **fields))
        whole = new.reshape(new.concat(rows, 2), batch, counts[0] * len(rows), -1, channels)
        return new.slice(new.slice(whole, 1, 0, height), 2, 0, width)
