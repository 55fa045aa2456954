"""How the channels of an operator's output come from those of its inputs.

A tensor's channels lie along its last axis.
"""

from dataclasses import dataclass
from typing import TypeGuard

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.ir.ops import wide

Filters = ir.Weighted | wide.WideWeighted

ELEMENTWISE = (ir.Add, ir.Mul, ir.Minimum, ir.Maximum, ir.Requantize, ir.Prelu, ir.Lookup)
POOLS = (ir.Pool, wide.WidePool)
DEPTHWISE = (ir.DepthwiseConv2d, wide.WideDepthwiseConv2d)
_DENSE = (
    *(ir.Conv2d, ir.TransposeConv2d, ir.Linear),
    *(wide.WideConv2d, wide.WideTransposeConv2d, wide.WideLinear),
)
_CHANNEL_BY_CHANNEL = (*ELEMENTWISE, *POOLS, *DEPTHWISE, ir.Resample, ir.ReduceSum, ir.ReduceMax)


@dataclass(frozen=True)
class Link:
    """The output's channel `outputs[i]` is computed from the channel `inputs[i]` of `source`."""

    source: ir.Tensor
    inputs: Array
    outputs: Array


def channels_of(tensor: ir.Tensor) -> int:
    return tensor.shape[-1]


def is_dense(op: ir.Op) -> TypeGuard[Filters]:
    """Whether it has weights [outputs, ..., inputs], from every channel to every channel."""
    return isinstance(op, _DENSE) and getattr(op, "groups", 1) == 1


def links_of(op: ir.Op) -> list[Link] | None:
    """None if the operator mixes channels. An input without a link is needed whole."""
    count, last_axis = channels_of(op.output), len(op.output.shape) - 1
    if isinstance(op, ir.Concat) and op.axis == last_axis:
        starts = np.cumsum([0, *map(channels_of, op.inputs)])
        return [
            _run(x, 0, start, channels_of(x)) for x, start in zip(op.inputs, starts, strict=False)
        ]
    if isinstance(op, ir.Pad):
        return [_run(op.input, 0, op.before[-1], channels_of(op.input))]
    if isinstance(op, ir.Slice) and op.steps[-1] == 1:
        return [_run(op.input, op.starts[-1], 0, count)]
    if isinstance(op, ir.Reshape):
        # A flatten repeats the channels along its one axis.
        fewer, more = sorted((channels_of(op.input), count))
        every = np.arange(more)
        link = Link(op.input, every % channels_of(op.input), every % count)
        return None if more % fewer else [link]
    keeps_channels = isinstance(op, ir.Transpose) and op.permutation[-1] == last_axis
    if keeps_channels or isinstance(op, (*_CHANNEL_BY_CHANNEL, ir.Concat)):
        return [_run(x, 0, 0, count) for x in op.inputs if channels_of(x) == count] or None
    return None


def _run(source: ir.Tensor, first_input: int, first_output: int, count: int) -> Link:
    return Link(source, first_input + np.arange(count), first_output + np.arange(count))
