"""Pools and reductions.

Sums and averages become convolutions. TOSA's average pool keeps its input's scale, which is too
coarse for the mean of many values.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from mcu_core.frontend.decompose.layers import adaptive_windows
from mcu_core.fx.builder import Operand, aten, name_of, rank_of, shape_of
from mcu_core.model.memory_format import channels_last
from mcu_ethos_u.rewrites.builder import (
    NpuBuilder,
    as_image,
    from_image,
    per_axis,
    rules,
    with_size,
)
from mcu_ethos_u.rewrites.convolution import MAX_KERNEL, MAX_STRIDE, Sweep, convolve, finer, mix
from mcu_ethos_u.rewrites.elementwise import multiply
from mcu_ethos_u.rewrites.movement import extend

_MAX_POOL_KERNEL = 256
_MAX_DOT_PRODUCT = 16384
_SMALL_WINDOW = 16
_NHWC = channels_last(4)


def _box(
    b: NpuBuilder, x: Operand, kernel: Sequence[int], sweeps: Sequence[Sweep], gain: float
) -> Any:
    channels = shape_of(x)[1]
    return convolve(b, x, torch.full((channels, 1, *kernel), gain), None, sweeps, channels)


def _sum_rows(b: NpuBuilder, rows: Operand, gain: float) -> Any:
    """From [outer, length, inner] to [outer, 1, inner]."""
    outer, length, inner = shape_of(rows)
    if inner == 1 and length <= _MAX_DOT_PRODUCT:
        lines = b.reshape(rows, [outer, length])
        total = b.weighted(aten.linear.default, lines, torch.full((1, length), gain), None)
        return b.reshape(total, [outer, 1, 1])
    # The NPU is slow on one large window, as most of its lanes would have no pixel to work on.
    widths = [width for width in range(1, MAX_KERNEL + 1) if length % width == 0]
    if widths[-1] < min(length, 4):
        return _sum_rows(b, b.fit(rows, 1, 0, length + -length % 16), gain)
    few = outer == 1 and length > _SMALL_WINDOW
    width = next((w for w in widths if few and w * w >= length), widths[-1])
    height = length // width
    image = b.restore(rows, [1, inner, outer * height, width], _NHWC)
    partial = _box(b, image, (1, width), [Sweep(outer * height), Sweep()], gain)
    rows = b.reshape(b.permute(partial, _NHWC), [outer, height, inner])
    return rows if height == 1 else _sum_rows(b, rows, 1.0)


def reduce(b: NpuBuilder, x: Operand, axes: Sequence[int], how: str) -> Any:
    """The "sum", "mean", "amax" or "amin" over some axes, which stay with size 1."""
    shape = shape_of(x)
    pending = [axis for axis in b.order(x) if axis in axes and shape[axis] > 1]
    if not pending:
        return x
    if how in ("amax", "amin"):
        return b.call(getattr(aten, how).default, x, sorted(pending), True)
    if len(shape) == 4 and min(pending) > 1 and b.order(x) == _NHWC:
        kernel = [shape[axis] if axis in pending else 1 for axis in (2, 3)]
        if max(kernel) <= MAX_KERNEL:
            if len(pending) == 2 and math.prod(kernel) > _SMALL_WINDOW:
                kernel[1] = 1  # the columns first
            sweeps = [Sweep(size // k) for size, k in zip(shape[2:], kernel, strict=True)]
            gain = 1 / math.prod(kernel) if how == "mean" else 1.0
            return reduce(b, _box(b, x, kernel, sweeps, gain), axes, how)
    # The fastest run of axes that are neighbours in memory goes first.
    order = [axis for axis in b.order(x) if shape[axis] > 1]
    start = end = order.index(pending[-1]) + 1
    while start and order[start - 1] in pending:
        start -= 1
    outer, length = (
        math.prod(shape[a] for a in part) for part in (order[:start], order[start:end])
    )
    rows = b.reshape(b.stored(x), [outer, length, -1])
    total = _sum_rows(b, rows, 1 / length if how == "mean" else 1.0)
    left = [1 if axis in order[start:end] else size for axis, size in enumerate(shape)]
    return reduce(b, b.restore(total, left, b.order(x)), axes, how)


def _reduction(how: str) -> Any:
    def rule(b: NpuBuilder, x: Operand, axes: Any = None, keep: bool = False, *_: Any) -> Any:
        rank = max(rank_of(x), 1)
        chosen = [axis % rank for axis in axes] if isinstance(axes, list | tuple) else []
        chosen = chosen or list(range(rank))
        result = reduce(b, x, chosen, how)
        kept = [size for axis, size in enumerate(shape_of(x)) if axis not in chosen]
        return result if keep else b.view(result, kept)

    return rule


rules.update({how: _reduction(how) for how in ("sum", "mean", "amax", "amin")})


@rules.on("argmax")
def _argmax(b: NpuBuilder, x: Operand, axis: int | None, keep: bool) -> Any:
    """Along the last axis, which is the only one that U55 can search."""
    shape = list(shape_of(x))
    if axis is None or not shape:
        lines = b.reshape(x, [1] * (len(shape) if keep else 0) + [-1])
    else:
        axis %= len(shape)
        lines = b.permute(x, [*range(axis), *range(axis + 1, len(shape)), axis])
        lines = b.reshape(lines, [*with_size(shape, axis, 1), -1]) if keep else lines
    *leading, length = shape_of(lines)
    if math.prod(leading[:-2]) > 1 or len(leading) > 3:  # and only in a batch of one
        return b.reshape(b.call(aten.argmax.default, b.reshape(lines, [-1, length]), 1), leading)
    return b.call(aten.argmax.default, lines, len(leading))


@rules.on("argmin")
def _argmin(b: NpuBuilder, x: Operand, axis: int | None, keep: bool) -> Any:
    return _argmax(b, multiply(b, x, -1.0), axis, keep)


def _windows(
    x: Operand, spatial: int, kernel: Any, stride: Any, padding: Any, ceil_mode: bool
) -> tuple[list[int], list[Sweep]]:
    """The kernel and sweeps of a pool over `as_image(x)`."""
    kernels, sweeps = [1] * (2 - spatial) + per_axis(kernel, spatial), [Sweep()] * (2 - spatial)
    strides, pads = per_axis(stride or kernel, spatial), per_axis(padding, spatial)
    for axis in range(-spatial, 0):
        line = torch.zeros(1, shape_of(x)[axis])
        pooled = F.max_pool1d(line, kernels[axis], strides[axis], pads[axis], 1, ceil_mode)
        count = pooled.shape[1]
        sweeps.append(Sweep(count, strides[axis] if count > 1 else 1, pads[axis]))
    return kernels, sweeps


def _pool(b: NpuBuilder, x: Operand, kernel: list[int], sweeps: list[Sweep], how: str) -> Any:
    """The "mean" or "amax" of each window. Padding counts towards a mean, as zeros."""
    if how == "mean" and kernel == list(shape_of(x)[2:]) and sweeps == [Sweep(), Sweep()]:
        return reduce(b, x, [2, 3], how)
    limit = MAX_KERNEL if how == "mean" else _MAX_POOL_KERNEL
    for index, (size, sweep) in enumerate(zip(kernel, sweeps, strict=True)):
        apart = size <= sweep.stride or sweep.count == 1
        if apart and (sweep.stride > MAX_STRIDE or size > limit):
            x = _pool_blocks(b, x, index + 2, size, sweep, how)
            sweeps = [Sweep(s.count) if i == index else s for i, s in enumerate(sweeps)]
            return _pool(b, x, with_size(kernel, index, 1), sweeps, how)
    if kernel == [1, 1] and all(sweep.stride == 1 for sweep in sweeps):
        return b.slice(b.slice(x, 2, 0, sweeps[0].count), 3, 0, sweeps[1].count)
    if how == "mean":
        return _box(b, x, kernel, sweeps, 1 / math.prod(kernel))
    return _max_pool(b, x, kernel, sweeps)


def _pool_blocks(b: NpuBuilder, x: Operand, axis: int, size: int, sweep: Sweep, how: str) -> Any:
    """Pools windows that do not overlap, as a reduction over an axis of their own."""
    pitch = max(sweep.stride, size)
    window = (x, axis, -sweep.before, sweep.count * pitch)
    fitted = b.fit(*window) if how == "mean" else extend(b, *window)
    outer, _, inner = shape_of(rows := b.around(fitted, axis))
    blocks = b.slice(b.reshape(rows, [outer * sweep.count, pitch, inner]), 1, 0, size)
    return b.like(reduce(b, blocks, [1], how), fitted, axis)


def _max_pool(b: NpuBuilder, x: Operand, kernel: list[int], sweeps: list[Sweep]) -> Any:
    for axis, sweep in enumerate(sweeps, 2):
        if sweep.stride > MAX_STRIDE:
            step, fine = finer(sweep)
            sweeps = [fine if index == axis else other for index, other in enumerate(sweeps, 2)]
            return b.subsample(_max_pool(b, x, kernel, sweeps), axis, step)
    strides, paddings = [s.stride for s in sweeps], [s.before for s in sweeps]
    room = [n + 2 * p - k for n, p, k in zip(shape_of(x)[2:], paddings, kernel, strict=True)]
    # ExecuTorch's ceil mode only rounds up. Torch's also drops a window that starts in the padding.
    for ceil_mode, rounding in ((False, math.floor), (True, math.ceil)):
        counts = [rounding(free / stride) + 1 for free, stride in zip(room, strides, strict=True)]
        if min(room) >= 0 and counts == [sweep.count for sweep in sweeps]:
            return b.call(aten.max_pool2d.default, x, kernel, strides, paddings, [1, 1], ceil_mode)
    for axis, (size, sweep) in enumerate(zip(kernel, sweeps, strict=True), 2):
        x = extend(b, x, axis, -sweep.before, sweep.extent(size))
    return _max_pool(b, x, kernel, [replace(sweep, before=0) for sweep in sweeps])


def _without_infinity(b: NpuBuilder, x: Operand, kernel: Sequence[int]) -> Any:
    """Before a max pool, repeating the edge does what a padding of minus infinity does."""
    if not isinstance(x, Node) or name_of(x) != "constant_pad_nd":
        return x
    inner, amounts, value = b.arguments(x)
    limits = [size for size in reversed(kernel) for _ in range(2)] + [1] * len(amounts)
    if value != -math.inf or any(n >= limit for n, limit in zip(amounts, limits, strict=False)):
        return x
    return rules["pad"](b, inner, amounts, "replicate")


def _max_rule(spatial: int) -> Any:
    def rule(b: NpuBuilder, x: Operand, *geometry: Any) -> Any:
        kernel, stride, padding, dilation, ceil_mode = geometry
        image = as_image(b, x, spatial)
        if max(per_axis(dilation, spatial)) == 1:
            image = as_image(b, _without_infinity(b, x, per_axis(kernel, spatial)), spatial)
            result = _pool(
                b, image, *_windows(x, spatial, kernel, stride, padding, ceil_mode), "amax"
            )
        else:
            sizes = zip((kernel, stride or kernel, padding, dilation), (1, 1, 0, 1), strict=True)
            full = [[unit] * (2 - spatial) + per_axis(value, spatial) for value, unit in sizes]
            result = b.call(aten.max_pool2d.default, image, *full, ceil_mode)
        return from_image(b, result, x, spatial)

    return rule


def _average_rule(spatial: int) -> Any:
    def rule(b: NpuBuilder, x: Operand, *geometry: Any) -> Any:
        kernel, sweeps = _windows(x, spatial, *geometry[:4])
        image = as_image(b, x, spatial)
        result = _pool(b, image, kernel, sweeps, "mean")
        # A window at the edge may have another divisor. Torch's result for ones tells which.
        ones = torch.ones(1, 1, *shape_of(x)[-spatial:])
        wanted = (F.avg_pool1d, F.avg_pool2d)[spatial - 1](
            ones, geometry[0], geometry[1] or geometry[0], *geometry[2:]
        )
        got = _pool(b, as_image(b, ones, spatial), kernel, sweeps, "mean")
        gains = as_image(b, wanted, spatial) / got
        if not torch.allclose(gains, torch.ones(()), rtol=1e-4):
            result = multiply(b, result, gains)
        return from_image(b, result, x, spatial)

    return rule


def _adaptive(b: NpuBuilder, x: Operand, spatial: int, sizes: Sequence[int], how: str) -> Any:
    image = as_image(b, x, spatial)
    kernel, sweeps = [], []
    for axis, count in enumerate([1] * (2 - spatial) + per_axis(sizes, spatial), 2):
        length = shape_of(image)[axis]
        bins = [(window.start, window.stop) for window in adaptive_windows(length, count)]
        size, stride = bins[0][1], max(length // count, 1)
        if bins != [(i * stride, i * stride + size) for i in range(count)]:
            image, size, stride = _uneven(b, image, axis, bins, how), 1, 1
        kernel.append(size)
        sweeps.append(Sweep(count, stride if count > 1 else 1))
    return from_image(b, _pool(b, image, kernel, sweeps, how), x, spatial)


def _uneven(b: NpuBuilder, x: Operand, axis: int, bins: list[tuple[int, int]], how: str) -> Any:
    if how == "amax":
        return b.cat([reduce(b, b.slice(x, axis, *bounds), [axis], how) for bounds in bins], axis)
    return mix(b, x, axis, F.adaptive_avg_pool1d(torch.eye(shape_of(x)[axis]), len(bins)).T)


def _adaptive_rule(spatial: int, how: str) -> Any:
    return lambda b, x, sizes: _adaptive(b, x, spatial, sizes, how)


for _spatial in (1, 2):
    rules[f"max_pool{_spatial}d"] = _max_rule(_spatial)
    rules[f"avg_pool{_spatial}d"] = _average_rule(_spatial)
    rules[f"adaptive_avg_pool{_spatial}d"] = _adaptive_rule(_spatial, "mean")
    rules[f"adaptive_max_pool{_spatial}d"] = _adaptive_rule(_spatial, "amax")
rules["_adaptive_avg_pool2d"] = rules["adaptive_avg_pool2d"]
