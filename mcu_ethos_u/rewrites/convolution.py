"""Convolutions and linear layers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from mcu_core.fx.builder import Operand, aten, name_of, rank_of, shape_of
from mcu_core.model.memory_format import channels_last, keeps_byte_order
from mcu_ethos_u.rewrites.builder import NpuBuilder, as_image, from_image, per_axis, rules

MAX_STRIDE = 3
MAX_KERNEL = 64
# Up to here, one convolution with blocks of zeros is cheaper than one for each group.
_MAX_DENSE_CHANNELS = 64
_NHWC = channels_last(4)


@dataclass(frozen=True)
class Sweep:
    """How a window moves along one axis: `count` steps, starting `before` the tensor."""

    count: int = 1
    stride: int = 1
    before: int = 0
    dilation: int = 1

    def extent(self, kernel: int) -> int:
        return (self.count - 1) * self.stride + (kernel - 1) * self.dilation + 1


def convolve(
    b: NpuBuilder, x: Operand, weight: Tensor, bias: Any, sweeps: Sequence[Sweep], groups: int = 1
) -> Any:
    """Convolves [N, C, H, W], which counts as zero wherever the window leaves it."""
    sweeps = [replace(sweep, stride=1) if sweep.count == 1 else sweep for sweep in sweeps]
    channels = shape_of(x)[1]
    depthwise = groups == channels == weight.shape[0] > 1
    wide_steps = any(sweep.stride > MAX_STRIDE for sweep in sweeps)
    if groups > 1 and not depthwise and (channels <= _MAX_DENSE_CHANNELS or wide_steps):
        weight, groups = _block_diagonal(weight, groups), 1
    for axis, sweep in enumerate(sweeps, 2):
        if sweep.stride > MAX_STRIDE and not depthwise:
            x, weight, sweeps[axis - 2] = _fold_stride(b, x, weight, axis, sweep)
    for axis, sweep in enumerate(sweeps, 2):
        if sweep.stride > MAX_STRIDE:
            step, sweeps[axis - 2] = finer(sweep)
            return b.subsample(convolve(b, x, weight, bias, sweeps, groups), axis, step)
        taps = (MAX_KERNEL - 1) // sweep.dilation + 1
        if weight.shape[axis] > taps:
            first, rest = weight.split([taps, weight.shape[axis] - taps], axis)
            head = convolve(b, x, first, bias, sweeps, groups)
            sweeps[axis - 2] = replace(sweep, before=sweep.before - taps * sweep.dilation)
            return b.call(aten.add.Tensor, head, convolve(b, x, rest, None, sweeps, groups))
    return _plain(b, x, weight, bias, sweeps, groups)


def finer(sweep: Sweep) -> tuple[int, Sweep]:
    """A sweep within the NPU's strides, and which of its results to keep."""
    stride = next(stride for stride in range(MAX_STRIDE, 0, -1) if sweep.stride % stride == 0)
    step = sweep.stride // stride
    return step, replace(sweep, stride=stride, count=(sweep.count - 1) * step + 1)


def _plain(
    b: NpuBuilder, x: Operand, weight: Tensor, bias: Any, sweeps: Sequence[Sweep], groups: int
) -> Any:
    """Padding that ATen cannot express is a `pad`, which the TOSA convolution absorbs."""
    sides, symmetric = [], True
    for sweep, size, kernel in zip(sweeps, shape_of(x)[2:], weight.shape[2:], strict=True):
        after = sweep.extent(kernel) - sweep.before - size
        sides.append((sweep.before, after))
        symmetric &= sweep.before >= 0 and 0 <= sweep.before - after < sweep.stride
    padding = [sweep.before if symmetric else 0 for sweep in sweeps]
    strides, dilations = [s.stride for s in sweeps], [s.dilation for s in sweeps]
    x = x if symmetric else b.pad(x, sides)
    return b.weighted(aten.conv2d.default, x, weight, bias, strides, padding, dilations, groups)


def _block_diagonal(weight: Tensor, groups: int) -> Tensor:
    blocks: Tensor = torch.block_diag(*weight.flatten(1).chunk(groups))
    return blocks.reshape(weight.shape[0], -1, *weight.shape[2:])


def _dilated(weight: Tensor, axis: int, dilation: int) -> Tensor:
    taps = weight.movedim(axis, 0)
    spread = taps.new_zeros((len(taps) - 1) * dilation + 1, *taps.shape[1:])
    spread[::dilation] = taps
    return spread.movedim(0, axis)


def _fold_stride(
    b: NpuBuilder, x: Operand, weight: Tensor, axis: int, sweep: Sweep
) -> tuple[Operand, Tensor, Sweep]:
    """Moves each run of `stride` pixels into the channels, which leaves a stride of 1."""
    stride, weight = sweep.stride, _dilated(weight, axis, sweep.dilation)
    # Zero taps in front align the window with the runs, so that padding can stay implicit.
    lead = -sweep.before % stride
    taps = -(-(lead + weight.shape[axis]) // stride)
    weight = F.pad(weight, [0, 0] * (3 - axis) + [lead, taps * stride - lead - weight.shape[axis]])

    def fold(value: Operand) -> Any:
        n, c, h, w = shape_of(value)
        pixels = b.permute(value, _NHWC)
        if axis == 3:
            return b.restore(pixels, [n, stride * c, h, w // stride], _NHWC)
        runs = b.permute(b.reshape(pixels, [n * h // stride, stride, w, c]), [0, 2, 1, 3])
        return b.restore(runs, [n, stride * c, h // stride, w], _NHWC)

    before = (sweep.before + lead) // stride
    runs = min(-(-shape_of(x)[axis] // stride), max(sweep.count - 1 + taps - before, 1))
    return fold(b.fit(x, axis, 0, runs * stride)), fold(weight), Sweep(sweep.count, 1, before)


def without_zero_pad(b: NpuBuilder, x: Operand, spatial: int) -> tuple[Operand, list[int]]:
    """What a zero padding of the last axes was applied to, and its leading amounts."""
    if isinstance(x, Node) and name_of(x) == "constant_pad_nd":
        inner, amounts, value = b.arguments(x)
        if value == 0 and not any(amounts[2 * spatial :]):
            inner, earlier = without_zero_pad(b, inner, spatial)
            leading = [*amounts[::2], *[0] * spatial][:spatial][::-1]
            return inner, [sum(pair) for pair in zip(earlier, leading, strict=True)]
    return x, [0] * spatial


@rules.on("conv1d conv2d")
def _convolution(b: NpuBuilder, x: Operand, weight: Operand, bias: Any, *geometry: Any) -> Any:
    if isinstance(weight, Node) or isinstance(bias, Node):
        return NotImplemented
    stride, padding, dilation, groups = geometry
    spatial = weight.dim() - 2
    inner, absorbed = without_zero_pad(b, x, spatial)
    sweeps = [Sweep()] * (2 - spatial)
    for axis in range(-spatial, 0):
        step, gap = per_axis(stride, spatial)[axis], per_axis(dilation, spatial)[axis]
        reach = (weight.shape[axis] - 1) * gap
        if isinstance(padding, str):
            total = reach if padding == "same" else 0
        else:
            total = 2 * per_axis(padding, spatial)[axis]
        count = (shape_of(x)[axis] + total - reach - 1) // step + 1
        sweeps.append(Sweep(count, step, total // 2 + absorbed[axis], gap))
    image, kernel = as_image(b, inner, spatial), as_image(b, weight, spatial)
    return from_image(b, convolve(b, image, kernel, bias, sweeps, groups), x, spatial)


@rules.on("conv_transpose1d conv_transpose2d")
def _transposed(b: NpuBuilder, x: Operand, weight: Operand, bias: Any, *geometry: Any) -> Any:
    if isinstance(weight, Node) or isinstance(bias, Node):
        return NotImplemented
    spatial, groups = weight.dim() - 2, geometry[3]
    strides, paddings, extras, dilations = (
        [unit] * (2 - spatial) + per_axis(geometry[index], spatial)
        for index, unit in ((0, 1), (1, 0), (2, 0), (4, 1))
    )
    image = as_image(b, x, spatial)
    kernel = _block_diagonal(as_image(b, weight, spatial), groups).transpose(0, 1)
    sizes = []
    for index, axis in enumerate((2, 3)):
        kernel = _dilated(kernel, axis, dilations[index])
        reach = (shape_of(image)[axis] - 1) * strides[index] + kernel.shape[axis]
        sizes.append(reach - 2 * paddings[index] + extras[index])
    return from_image(b, _by_phase(b, image, kernel, bias, strides, paddings, sizes), x, spatial)


def _by_phase(
    b: NpuBuilder,
    x: Operand,
    kernel: Tensor,
    bias: Any,
    strides: Sequence[int],
    paddings: Sequence[int],
    sizes: Sequence[int],
) -> Any:
    """A transposed convolution as ordinary ones, for any stride and with no work on zeros.

    Output pixels at the same position modulo the stride use the same taps. The phases along a
    row become channels, and the phases of the rows are concatenated, which interleaves them.
    """
    sweeps = []
    for stride, padding, size in zip(strides, paddings, sizes, strict=True):
        length = kernel.shape[2]
        first, last = -((length - 1 - padding) // stride), (stride - 1 + padding) // stride
        taps = torch.arange(stride)[:, None] + padding - torch.arange(first, last + 1) * stride
        taps[(taps < 0) | (taps >= length)] = length  # a tap of zero
        kernel = torch.cat([kernel, torch.zeros_like(kernel[:, :, :1])], 2)[:, :, taps]
        kernel = kernel.movedim((2, 3), (-2, -1))
        sweeps.append(Sweep(-(-size // stride), before=-first))
    # The kernel is now [out, in, row phase, row tap, column phase, column tap].
    batch, channels = shape_of(x)[0], kernel.shape[0]
    biases = None if bias is None else bias.repeat(strides[1])
    rows = []
    for phase in kernel.permute(2, 4, 0, 1, 3, 5):
        pixels = b.permute(convolve(b, x, phase.flatten(0, 1), biases, sweeps), _NHWC)
        rows.append(b.reshape(pixels, [batch, sweeps[0].count, -1, channels]))
    height, width = (s.count * stride for s, stride in zip(sweeps, strides, strict=True))
    whole = b.restore(b.cat(rows, 2), [batch, channels, height, width], _NHWC)
    return b.slice(b.slice(whole, 2, 0, sizes[0]), 3, 0, sizes[1])


@rules.on("linear")
def linear(b: NpuBuilder, x: Operand, weight: Operand, bias: Any = None) -> Any:
    """After a flatten, the weights are reordered, so that the feature map need not be."""
    if isinstance(weight, Node) or isinstance(bias, Node) or weight.dim() != 2:
        product = rules["matmul"](b, x, b.permute(weight, range(rank_of(weight))[::-1]))
        return product if bias is None else rules["add"](b, product, bias)
    shape = shape_of(x)
    if isinstance(x, Node) and name_of(x) == "reshape":
        source = b.arguments(x)[0]
        sizes, order = shape_of(source), b.order(source)
        first = next((i for i in range(len(sizes)) if math.prod(sizes[i:]) == shape[-1]), None)
        if first is not None and not keeps_byte_order(sizes, order):
            features = [axis - first for axis in order if axis >= first]
            moved = b.permute(source, [*range(first), *(first + axis for axis in features)])
            x = b.reshape(moved, shape)
            blocks = weight.reshape(-1, *sizes[first:])
            weight = blocks.permute(0, *(1 + axis for axis in features)).flatten(1)
    rows = x if rank_of(x) > 1 else b.reshape(x, [1, -1])
    return b.reshape(b.weighted(aten.linear.default, rows, weight, bias), [*shape[:-1], -1])


def mix(b: NpuBuilder, x: Operand, axis: int, matrix: Tensor) -> Any:
    """Multiplies one axis by a constant [new, old] matrix."""
    if matrix.shape[0] == matrix.shape[1] and torch.equal(matrix, torch.eye(len(matrix))):
        return x
    lines = b.permute(b.around(x, axis), [0, 2, 1])
    return b.like(
        b.permute(b.weighted(aten.linear.default, lines, matrix, None), [0, 2, 1]), x, axis
    )
