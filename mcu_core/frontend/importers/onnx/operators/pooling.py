"""Pools. Torch pads both ends alike, and ONNX need not."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mcu_core.frontend.importers.onnx.call import BoundedBuilder, Call, Converters
from mcu_core.frontend.importers.onnx.operators.layers import convolve
from mcu_core.frontend.importers.onnx.operators.movement import pad_constant
from mcu_core.frontend.importers.onnx.operators.windows import Window, sliding_windows
from mcu_core.fx.builder import Operand, aten, dtype_of, rank_of, shape_of

converters = Converters()

_MAX_POOLS = (aten.max_pool1d.default, aten.max_pool2d.default, aten.max_pool3d.default)
_AVERAGE_POOLS = (aten.avg_pool1d.default, aten.avg_pool2d.default, aten.avg_pool3d.default)


def _evenly_padded(window: Window, ceil_mode: bool) -> Window | None:
    """A window that torch accepts, and whose results include all of this one's."""
    for skipped in (0, 1):
        padding = window.before + skipped * window.stride
        even = replace(window, before=padding, after=padding, ceil_mode=ceil_mode)
        if padding <= window.size // 2 and even.count >= window.count + skipped:
            return even
    return None


def _torch_pool(b: BoundedBuilder, x: Operand, windows: Sequence[Window], largest: bool) -> Any:
    """A pool that ignores its padding, or None if no arguments of torch's give these windows."""
    options = [[_evenly_padded(w, ceil_mode) for w in windows] for ceil_mode in (False, True)]
    possible: list[Any] = [option for option in options if None not in option]
    if not possible:
        return None
    even = min(possible, key=lambda option: math.prod(w.count for w in option))
    geometry = [[w.size for w in even], [w.stride for w in even], [w.before for w in even]]
    if largest:
        dilations = [w.dilation for w in even]
        x = b.call(_MAX_POOLS[len(even) - 1], x, *geometry, dilations, even[0].ceil_mode)
    else:
        x = b.call(_AVERAGE_POOLS[len(even) - 1], x, *geometry, even[0].ceil_mode, False)
    for axis, (wanted, got) in enumerate(zip(windows, even, strict=True), 2):
        skipped = (got.before - wanted.before) // wanted.stride
        x = b.slice(x, axis, skipped, skipped + wanted.count)
    return x


def _is_inside(window: Window) -> Tensor:
    places = window.places()
    inside = (places >= 0) & (places < window.length)
    if not inside.any(1).all():
        raise ValueError("one of its windows holds only padding")
    return inside


@converters.on("MaxPool", moves=True)
def _max_pool(call: Call, x: Operand) -> Any:
    b, dtype = call.b, dtype_of(x)
    windows = sliding_windows(call, shape_of(x), call["kernel_shape"])
    x = b.cast(x, torch.float32)
    if (result := _torch_pool(b, x, windows, largest=True)) is None:
        # Lays the windows side by side, each with one of its own values in place of padding.
        for axis, window in enumerate(windows, 2):
            places, inside = window.places(), _is_inside(window)
            own = places.gather(1, inside.int().argmax(1, keepdim=True))
            x = b.take(x, axis, torch.where(inside, places, own).flatten())
        sizes = [window.size for window in windows]
        result = b.call(_MAX_POOLS[len(sizes) - 1], x, sizes, sizes)
    return b.cast(result, dtype)


def _window_sums(b: BoundedBuilder, x: Operand, windows: Sequence[Window]) -> Any:
    channels = shape_of(x)[1]
    covering = []
    for w in windows:
        after = max((w.count - 1) * w.stride + w.extent - w.length - w.before, 0)
        covering.append(replace(w, after=after, ceil_mode=False))
    ones = torch.ones(channels, 1, *(w.size for w in windows))
    return convolve(b, x, ones, None, covering, channels)


@converters.on("AveragePool")
def average_pool(call: Call, x: Operand) -> Any:
    b, windows = call.b, sliding_windows(call, shape_of(x), call["kernel_shape"])
    counts = [w.count for w in windows]
    if call["count_include_pad"]:
        x = pad_constant(b, x, [(w.before, w.after) for w in windows])
        windows = [
            replace(w, length=w.length + w.before + w.after, before=0, after=0) for w in windows
        ]
    is_dense = all(w.dilation == 1 for w in windows)
    if not is_dense or (result := _torch_pool(b, x, windows, largest=False)) is None:
        divisors = torch.ones(())
        for window in windows:
            divisors = divisors[..., None] * _is_inside(window).sum(1)
        result = b.mul(_window_sums(b, x, windows), 1 / divisors)
    for axis, count in enumerate(counts, 2):
        result = b.slice(result, axis, 0, count)
    return result


def _powers(call: Call, x: Operand) -> Any:
    return call.b.call(aten.pow.Tensor_Scalar, call.b.call(aten.abs.default, x), call["p"])


@converters.on("LpPool")
def _lp_pool(call: Call, x: Operand) -> Any:
    windows = sliding_windows(call, shape_of(x), call["kernel_shape"])
    sums = _window_sums(call.b, _powers(call, x), windows)
    return call.b.call(aten.pow.Tensor_Scalar, sums, 1 / call["p"])


def _spatial_axes(x: Operand) -> list[int]:
    if rank_of(x) < 3:
        raise ValueError("its input has no spatial axis")
    return list(range(2, rank_of(x)))


@converters.on("GlobalAveragePool")
def global_average_pool(call: Call, x: Operand) -> Any:
    return call.b.call(aten.mean.dim, x, _spatial_axes(x), True)


@converters.on("GlobalMaxPool", moves=True)
def _global_max_pool(call: Call, x: Operand) -> Any:
    return call.b.call(aten.amax.default, x, _spatial_axes(x), True)


@converters.on("GlobalLpPool")
def _global_lp_pool(call: Call, x: Operand) -> Any:
    sums = call.b.call(aten.sum.dim_IntList, _powers(call, x), _spatial_axes(x), True)
    return call.b.call(aten.pow.Tensor_Scalar, sums, 1 / call["p"])
