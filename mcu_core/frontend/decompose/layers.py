"""Convolutions, matrix products, pools and resizing, all as two-dimensional operators."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mcu_core.frontend.decompose.decomposer import (
    Decomposer,
    UnsupportedError,
    require_constants,
    require_float,
)
from mcu_core.fx.builder import Operand, aten, dtype_of, name_of, rank_of, shape_of
from mcu_core.fx.cleanup import Rules

rules = Rules()


def _pair(value: int | Sequence[int], spatial: int, neutral: int) -> list[int]:
    """Height and width. A one-dimensional operator runs along the width."""
    values = [value] if isinstance(value, int) else list(value)
    return [neutral, values[0]] if spatial == 1 else [values[0], values[-1]]


def _as_image(b: Decomposer, x: Operand, spatial: int) -> Any:
    shape = shape_of(x)
    batch = shape[0] if len(shape) == spatial + 2 else 1
    return b.reshape(x, (batch, shape[-spatial - 1], *(1,) * (2 - spatial), *shape[-spatial:]))


def _as_given(b: Decomposer, image: Operand, given: Operand, spatial: int) -> Any:
    batch, channels, *size = shape_of(image)
    return b.reshape(image, (batch, channels, *size[-spatial:])[-rank_of(given) :])


def _bias(bias: Any, count: int) -> Tensor:
    return torch.zeros(count) if bias is None else bias.expand(count)


def _without_zero_padding(b: Decomposer, x: Any, spatial: int) -> tuple[Any, list[int]]:
    """The tensor before any zeros were added around it, and (left, right, top, bottom)."""
    edges = [0, 0, 0, 0]
    while name_of(x) == "constant_pad_nd":
        source, widths, value = b.arguments(x)
        if value != 0 or any(widths[2 * spatial :]):
            break
        x, edges = source, [old + new for old, new in zip(edges, [*widths, 0, 0], strict=False)]
    return x, edges


@rules.on("conv1d conv2d")
def _convolution(b: Decomposer, x: Operand, weight: Tensor, bias: Any, *geometry: Any) -> Any:
    require_constants(weight, bias)
    require_float(x)
    stride, padding, dilation, groups = geometry
    spatial = weight.dim() - 2
    weight, dilation = _as_image(b, weight, spatial), _pair(dilation, spatial, 1)
    if isinstance(padding, str):
        reach = zip(weight.shape[2:], dilation, strict=True)
        height, width = ((size - 1) * gap if padding == "same" else 0 for size, gap in reach)
    else:
        height, width = (2 * edge for edge in _pair(padding, spatial, 0))
    own = (width // 2, width - width // 2, height // 2, height - height // 2)
    source, edges = _without_zero_padding(b, x, spatial)
    left, right, top, bottom = edges = [a + c for a, c in zip(own, edges, strict=True)]
    image = _as_image(b, source, spatial)
    if left != right or top != bottom:
        image, top, left = b.keep(aten.pad.default, image, edges), 0, 0
    parameters = (weight, _bias(bias, len(weight)), _pair(stride, spatial, 1), [top, left])
    return _as_given(
        b, b.keep(aten.conv2d.default, image, *parameters, dilation, groups), x, spatial
    )


@rules.on("conv_transpose1d conv_transpose2d")
def _transposed(b: Decomposer, x: Operand, weight: Tensor, bias: Any, *geometry: Any) -> Any:
    require_constants(weight, bias)
    stride, padding, extra, groups, dilation = geometry
    spatial = weight.dim() - 2
    result = b.keep(
        aten.conv_transpose2d.input,
        _as_image(b, x, spatial),
        _as_image(b, weight, spatial),
        _bias(bias, weight.shape[1] * groups),
        _pair(stride, spatial, 1),
        _pair(padding, spatial, 0),
        _pair(extra, spatial, 0),
        groups,
        _pair(dilation, spatial, 1),
    )
    return _as_given(b, result, x, spatial)


@rules.on("conv3d conv_transpose3d upsample_trilinear3d")
def _three_dimensional(b: Decomposer, *_: Any) -> Any:
    raise UnsupportedError


@rules.on("linear")
def _linear(b: Decomposer, x: Operand, weight: Operand, bias: Any) -> Any:
    require_float(x)
    if isinstance(weight, Node):
        return b.scale_and_shift(_matmul(b, x, b.transpose(weight, 0, -1)), None, bias)
    if isinstance(bias, Node) or (bias is not None and bias.dim() > 1):
        return b.add(b.call(aten.linear.default, x, weight), bias)
    if weight.dim() == 1:
        return b.reshape(_linear(b, x, weight[None], bias), shape_of(x)[:-1])
    return b.keep(aten.linear.default, x, weight, _bias(bias, len(weight)))


@rules.on("matmul mm bmm mv dot linalg_matmul")
def _matmul(b: Decomposer, left: Operand, right: Operand) -> Any:
    require_float(left)
    shape = b.evaluate(aten.matmul.default, (left, right), {}).shape
    left = b.reshape(left, (1, -1)) if rank_of(left) == 1 else left
    right = b.reshape(right, (-1, 1)) if rank_of(right) == 1 else right
    batches = [math.prod(shape_of(x)[:-2]) for x in (left, right)]
    if isinstance(right, Tensor) and batches[1] == 1:
        return b.reshape(_linear(b, left, right.reshape(right.shape[-2:]).T, None), shape)
    if isinstance(left, Tensor) and batches[0] == 1:
        flipped = _linear(b, b.transpose(right, -1, -2), left.reshape(left.shape[-2:]), None)
        return b.reshape(b.transpose(flipped, -1, -2), shape)
    batch = torch.broadcast_shapes(shape_of(left)[:-2], shape_of(right)[:-2])
    operands = [
        b.reshape(x if count == 1 else b.expand(x, (*batch, -1, -1)), (-1, *shape_of(x)[-2:]))
        for x, count in zip((left, right), batches, strict=True)
    ]
    return b.reshape(b.keep(aten.matmul.default, *operands), shape)


@rules.on("addmm baddbmm addmv")
def _product_and_sum(b: Decomposer, x: Any, left: Any, right: Any, beta: Any, alpha: Any) -> Any:
    product = b.scale_and_shift(_matmul(b, left, right), None if alpha == 1 else alpha, None)
    return product if beta == 0 else b.call(aten.add.Tensor, product, x, alpha=beta)


@rules.on("bilinear")
def _bilinear(b: Decomposer, left: Operand, right: Operand, weight: Tensor, bias: Any) -> Any:
    require_constants(weight)
    outputs, batch = len(weight), shape_of(left)[:-1]
    mixed = b.call(aten.linear.default, right, weight.flatten(0, 1))
    product = b.call(
        aten.matmul.default,
        b.reshape(mixed, (*batch, outputs, -1)),
        b.reshape(left, (*batch, -1, 1)),
    )
    return b.scale_and_shift(b.reshape(product, (*batch, outputs)), None, bias)


def _max_pool(b: Decomposer, spatial: int, x: Operand, size: Any, *geometry: Any) -> Any:
    stride, padding, dilation, ceil_mode = geometry
    window = [_pair(value, spatial, 1) for value in (size, stride or size)]
    window += [_pair(padding, spatial, 0), _pair(dilation, spatial, 1)]
    if window[0] == window[1] == [1, 1]:
        return x
    pooled = b.keep(aten.max_pool2d.default, _as_image(b, b.floats(x), spatial), *window, ceil_mode)
    return b.cast(_as_given(b, pooled, x, spatial), dtype_of(x))


def _average_pool(b: Decomposer, spatial: int, x: Operand, size: Any, *geometry: Any) -> Any:
    require_float(x)
    stride, padding, ceil_mode, count_padding, *divisor = geometry
    size, stride = (_pair(value, spatial, 1) for value in (size, stride or size))
    image, padding = _as_image(b, x, spatial), _pair(padding, spatial, 0)
    arguments = (image, size, stride, padding, ceil_mode)
    height, width = b.evaluate(aten.avg_pool2d.default, arguments, {}).shape[2:]
    if count_padding or any(divisor):
        edges = [padding[1], padding[1], padding[0], padding[0]]
        if any(divisor):  # windows that overhang in ceil mode are divided by it too
            rows, columns = shape_of(image)[2:]
            edges[1] = max(edges[1], (width - 1) * stride[1] + size[1] - columns - edges[0])
            edges[3] = max(edges[3], (height - 1) * stride[0] + size[0] - rows - edges[2])
            ceil_mode = False
        if any(edges):
            image, padding = b.call(aten.constant_pad_nd.default, image, edges), [0, 0]
    if size == stride == [1, 1]:
        pooled = image
    elif tuple(size) == shape_of(image)[2:] and not any(padding):
        pooled = b.call(aten.mean.dim, image, [2, 3], True)
    else:
        pooled = b.keep(aten.avg_pool2d.default, image, size, stride, padding, ceil_mode, False)
    # In ceil mode, a window that starts in the padding does not count.
    pooled = b.slice(b.slice(pooled, 2, 0, height), 3, 0, width)
    if any(divisor):
        pooled = b.mul(pooled, math.prod(size) / divisor[0])
    return _as_given(b, pooled, x, spatial)


def _pool_volume(b: Decomposer, pool: Any, x: Operand, geometry: Any, settings: Any) -> Any:
    """Pools each plane, and then along the depth."""
    *batch, depth, height, width = shape_of(x)
    geometry = [
        list(v) * 3 if len(v) == 1 else list(v) for v in (g or geometry[0] for g in geometry)
    ]
    planes = b.reshape(x, (1, -1, height, width))
    planes = b.call(pool, planes, *(values[1:] for values in geometry), *settings)
    size = shape_of(planes)[2:]
    columns = b.reshape(planes, (1, -1, depth, math.prod(size)))
    along = ([values[0], neutral] for values, neutral in zip(geometry, (1, 1, 0, 1), strict=False))
    return b.reshape(b.call(pool, columns, *along, *settings), (*batch, -1, *size))


@rules.on("max_pool3d")
def _max_pool_3d(b: Decomposer, x: Operand, *arguments: Any) -> Any:
    return _pool_volume(b, aten.max_pool2d.default, x, arguments[:4], arguments[4:])


@rules.on("avg_pool3d")
def _average_pool_3d(b: Decomposer, x: Operand, *arguments: Any) -> Any:
    if arguments[5] is not None:
        raise UnsupportedError("with divisor_override")
    return _pool_volume(b, aten.avg_pool2d.default, x, arguments[:3], arguments[3:5])


def adaptive_windows(size: int, count: int) -> list[range]:
    return [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]


def _even_window(size: int, count: int) -> tuple[int, int] | None:
    """The length and stride of adaptive windows, if they are those of an ordinary pool."""
    windows = adaptive_windows(size, count)
    length, stride = len(windows[0]), windows[1].start if count > 1 else size
    regular = all(w == range(i * stride, i * stride + length) for i, w in enumerate(windows))
    return (length, stride) if regular and stride else None


def _adaptive_pool(b: Decomposer, spatial: int, x: Operand, wanted: Any, largest: bool) -> Any:
    image, wanted = _as_image(b, x, spatial), _pair(wanted, spatial, 1)
    size = shape_of(image)[2:]
    rows, columns = map(_even_window, size, wanted)
    if tuple(wanted) == size:
        return x
    if rows and columns:
        pool = aten.max_pool2d.default if largest else aten.avg_pool2d.default
        image = b.call(pool, image, [rows[0], columns[0]], [rows[1], columns[1]])
    elif not largest:
        image = b.keep(aten.adaptive_avg_pool2d.default, image, wanted)
    else:
        for axis in (2, 3):
            image = _adaptive_maximum(b, image, axis, wanted[axis - 2])
    return _as_given(b, image, x, spatial)


def _adaptive_maximum(b: Decomposer, image: Operand, axis: int, count: int) -> Any:
    """Lays the windows side by side, each filled to one length by repeating its last value."""
    windows = adaptive_windows(shape_of(image)[axis], count)
    length = max(map(len, windows))
    indices = torch.tensor([[min(w.start + i, w[-1]) for i in range(length)] for w in windows])
    size = [length, 1] if axis == 2 else [1, length]
    spread = b.take(image, axis, indices)
    return spread if length == 1 else b.call(aten.max_pool2d.default, spread, size)


def _register_pools(spatial: int) -> None:
    suffix = f"pool{spatial}d"
    rules[f"max_{suffix}"] = lambda b, *args: _max_pool(b, spatial, *args)
    rules[f"max_{suffix}_with_indices"] = lambda b, *args: [_max_pool(b, spatial, *args)]
    rules[f"avg_{suffix}"] = lambda b, *args: _average_pool(b, spatial, *args)
    rules[f"adaptive_max_{suffix}"] = lambda b, x, size: [_adaptive_pool(b, spatial, x, size, True)]
    for name in (f"adaptive_avg_{suffix}", f"_adaptive_avg_{suffix}"):
        rules[name] = lambda b, x, size: _adaptive_pool(b, spatial, x, size, False)


_register_pools(1)
_register_pools(2)


def _size_and_factors(size: Any, factors: Sequence[Any]) -> tuple[Any, Any]:
    """Both overloads of a resize, in the form of the "vec" one."""
    if isinstance(factors[0], list | tuple):
        return None, list(factors[0])
    return (list(size), None) if None in factors else (None, list(factors))


def _register_nearest(name: str) -> None:
    def resize(b: Decomposer, x: Operand, size: Any, *factors: Any) -> Any:
        shape, arguments = shape_of(x), _size_and_factors(size, factors)
        places = torch.arange(math.prod(shape[2:]), dtype=torch.float32).view(1, 1, *shape[2:])
        chosen = getattr(aten, name).vec(places, *arguments).long()[0, 0]
        rows, columns = chosen.reshape(-1, chosen.shape[-1]) // shape[-1], chosen % shape[-1]
        indices = [rows[:, 0], columns.reshape(rows.shape)[0]][-chosen.dim() :]
        times = [new // old for new, old in zip(chosen.shape, shape[2:], strict=True)]
        repeats = [
            torch.arange(n).repeat_interleave(k) for n, k in zip(shape[2:], times, strict=True)
        ]
        if len(times) == 2 and all(map(torch.equal, indices, repeats)):
            spread = b.reshape(x, (*shape[:3], 1, shape[3], 1))
            repeated = b.expand(spread, (*shape[:3], times[0], shape[3], times[1]))
            return b.reshape(repeated, (*shape[:2], *chosen.shape))
        for axis, taken in enumerate(indices, 2):
            x = b.take(x, axis, taken)
        return x

    rules[name] = resize


for _name in ("upsample_nearest", "_upsample_nearest_exact"):
    _register_nearest(f"{_name}1d")
    _register_nearest(f"{_name}2d")


@rules.on("upsample_linear1d upsample_bilinear2d")
def _interpolate(b: Decomposer, x: Operand, size: Any, align_corners: bool, *factors: Any) -> Any:
    require_float(x)
    spatial = rank_of(x) - 2
    size, scales = (v and _pair(v, spatial, 1) for v in _size_and_factors(size, factors))
    image = _as_image(b, x, spatial)
    resized = b.keep(aten.upsample_bilinear2d.vec, image, size, align_corners, scales)
    return _as_given(b, resized, x, spatial)


def _register_by_matrices(name: str) -> None:
    """Any other separable resize is a matrix product along each axis."""

    def resize(b: Decomposer, x: Operand, size: Any, align_corners: bool, *factors: Any) -> Any:
        require_float(x)
        size, scales = _size_and_factors(size, factors)
        for axis in (2, 3):
            unit = torch.eye(shape_of(x)[axis])[None, :, None, :]
            along = [value and [1, value[axis - 2]] for value in (size, scales)]
            weight = getattr(aten, name).vec(unit, along[0], align_corners, along[1])[0, :, 0].T
            x = b.transpose(_linear(b, b.transpose(x, axis, 3), weight, None), axis, 3)
        return x

    rules[name] = resize


for _name in ("upsample_bicubic2d", "_upsample_bicubic2d_aa", "_upsample_bilinear2d_aa"):
    _register_by_matrices(_name)
