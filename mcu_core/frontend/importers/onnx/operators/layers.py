"""Convolutions, matrix products and attention."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mcu_core.frontend.importers.onnx.call import (
    BoundedBuilder,
    Call,
    Converters,
    UnsupportedNodeError,
    broadcast,
    constant,
    require_small,
)
from mcu_core.frontend.importers.onnx.operators.elementwise import add, multiply
from mcu_core.frontend.importers.onnx.operators.movement import pad_constant
from mcu_core.frontend.importers.onnx.operators.windows import (
    Window,
    declared_windows,
    sliding_windows,
    split_padding,
)
from mcu_core.fx.builder import Operand, aten, dtype_of, rank_of, shape_of

converters = Converters()


def convolve(
    b: BoundedBuilder, x: Operand, weight: Tensor, bias: Any, windows: Sequence[Window], groups: int
) -> Any:
    require_small([shape_of(x)[0], len(weight), *(w.count for w in windows)])
    if len(windows) > 2:
        return _convolve_volume(b, x, weight, bias, windows, groups)
    padding = [w.before for w in windows]
    if any(w.before != w.after for w in windows):
        x, padding = pad_constant(b, x, [(w.before, w.after) for w in windows]), [0] * len(windows)
    target = aten.conv1d.default if len(windows) == 1 else aten.conv2d.default
    strides, dilations = [w.stride for w in windows], [w.dilation for w in windows]
    return b.call(target, x, weight, bias, strides, padding, dilations, groups)


def _convolve_volume(
    b: BoundedBuilder, x: Operand, weight: Tensor, bias: Any, windows: Sequence[Window], groups: int
) -> Any:
    """Each position in depth becomes an image of a batch, with its window's planes as channels."""
    depth, (batch, channels, _, *plane) = windows[0], shape_of(x)
    padded = pad_constant(b, x, [(depth.before, depth.after)] + [(0, 0)] * len(plane))
    planes = b.take(padded, 2, depth.places().flatten() + depth.before)
    planes = b.move_axis(
        b.reshape(planes, (batch, channels, depth.count, depth.size, *plane)), 2, 1
    )
    images = b.reshape(planes, (batch * depth.count, channels * depth.size, *plane))
    result = convolve(b, images, weight.flatten(1, 2), bias, windows[1:], groups)
    return b.move_axis(b.reshape(result, (batch, depth.count, *shape_of(result)[1:])), 1, 2)


def _with_bias(b: BoundedBuilder, x: Operand, bias: Any) -> Any:
    return x if bias is None else b.add(x, b.reshape(bias, (-1,) + (1,) * (rank_of(x) - 2)))


def _kernel(call: Call, weight: Operand) -> Tensor:
    kernel = constant(weight, "weights")
    if call["kernel_shape"] and tuple(call["kernel_shape"]) != kernel.shape[2:]:
        raise ValueError("kernel_shape is not the shape of its weights")
    return kernel


@converters.on("Conv")
def convolution(call: Call, x: Operand, weight: Operand, bias: Any = None) -> Any:
    kernel = _kernel(call, weight)
    windows = sliding_windows(call, shape_of(x), kernel.shape[2:])
    own, later = (bias, None) if isinstance(bias, Tensor) else (None, bias)
    return _with_bias(call.b, convolve(call.b, x, kernel, own, windows, call["group"]), later)


@converters.on("ConvTranspose")
def _transposed_convolution(call: Call, x: Operand, weight: Operand, bias: Any = None) -> Any:
    b, kernel = call.b, _kernel(call, weight)
    windows = declared_windows(call, shape_of(x)[2:], kernel.shape[2:])
    if len(windows) > 2:
        raise UnsupportedNodeError("it has more than two spatial axes")
    full = [(w.length - 1) * w.stride + w.extent for w in windows]
    cuts = _cuts(call, windows, full)
    channels = kernel.shape[1] * call["group"]
    require_small(
        [shape_of(x)[0], channels, *(n + abs(cut[1]) for n, cut in zip(full, cuts, strict=True))]
    )
    # Torch cuts both ends alike, and can then add less than one stride at the far end.
    padding = [max(min(before, after), 0) if after >= 0 else before for before, after in cuts]
    extra = [max(pad - after, 0) for pad, (_, after) in zip(padding, cuts, strict=True)]
    if any(more >= w.stride for more, w in zip(extra, windows, strict=True)):
        padding = extra = [0] * len(windows)
    edges = [
        (pad - before, pad - more - after)
        for pad, more, (before, after) in zip(padding, extra, cuts, strict=True)
    ]
    grows = any(width > 0 for pair in edges for width in pair)
    own, later = (bias, None) if isinstance(bias, Tensor) and not grows else (None, bias)
    target = aten.conv_transpose1d.default if len(windows) == 1 else aten.conv_transpose2d.input
    strides, dilations = [w.stride for w in windows], [w.dilation for w in windows]
    result = b.call(target, x, kernel, own, strides, padding, extra, call["group"], dilations)
    return _with_bias(b, pad_constant(b, result, edges), later)


def _cuts(call: Call, windows: Sequence[Window], full: Sequence[int]) -> list[tuple[int, int]]:
    """What a transposed convolution drops from each end of its full result. Negative adds."""
    added = call["output_padding"] or [0] * len(windows)
    if call["output_shape"]:
        wanted = call["output_shape"][-len(windows) :]
    elif call["auto_pad"].startswith("SAME"):
        wanted = [
            min(w.length * w.stride, n + more)
            for w, n, more in zip(windows, full, added, strict=True)
        ]
    else:
        return [(w.before, w.after - more) for w, more in zip(windows, added, strict=True)]
    cuts = []
    for length, more, size in zip(full, added, wanted, strict=True):
        before, _ = split_padding(max(length + more - size, 0), call["auto_pad"])
        cuts.append((before, length - before - size))
    return cuts


@converters.on("MatMul")
def matmul(call: Call, left: Operand, right: Operand) -> Any:
    first, second = shape_of(left), shape_of(right)
    columns = second[-1:] if len(second) > 1 else ()
    require_small([*broadcast(first[:-2], second[:-2]), *first[-2:-1], *columns])
    if isinstance(right, Tensor) and right.dim() == 2 and right.is_floating_point():
        return call.b.call(aten.linear.default, left, right.T)
    return call.b.call(aten.matmul.default, left, right)


@converters.on("Gemm")
def gemm(call: Call, left: Operand, right: Operand, bias: Any = None) -> Any:
    b, alpha = call.b, torch.tensor(call.get("alpha", 1.0))
    left = b.permute(left, (1, 0)) if call["transA"] else left
    right = b.permute(right, (1, 0)) if call["transB"] else right
    if isinstance(right, Tensor):
        product = matmul(call, left, multiply(call, right, alpha))
    else:
        product = multiply(call, matmul(call, left, right), alpha)
    if bias is None:
        return product
    return add(call, product, multiply(call, bias, torch.tensor(call.get("beta", 1.0))))


@converters.on("Einsum")
def _einsum(call: Call, *operands: Operand) -> Any:
    equation = call["equation"].replace(" ", "")
    terms, arrow, result = equation.partition("->")
    sizes: dict[str, int] = {}
    batch: tuple[int, ...] = ()
    for term, operand in zip(terms.split(","), operands, strict=True):
        (front, _, back), shape = term.partition("..."), shape_of(operand)
        middle = slice(len(front), len(shape) - len(back))
        batch = broadcast(batch, shape[middle])
        for letter, size in zip(
            front + back, shape[: middle.start] + shape[middle.stop :], strict=True
        ):
            sizes[letter] = max(sizes.get(letter, 1), size)
    kept = [x for x in sizes if (x in result if arrow else terms.count(x) == 1)]
    # With more than two operands, a partial product may hold every axis.
    require_small([*batch, *(sizes[letter] for letter in (kept if len(operands) < 3 else sizes))])
    return call.b.call(aten.einsum.default, equation, list(operands))


@converters.on("Attention")
def _attention(call: Call, query: Operand, key: Operand, value: Operand, *rest: Any) -> Any:
    b, (mask, past_key, past_value, key_counts) = call.b, (*rest, None, None, None, None)[:4]
    if key_counts is not None:
        raise UnsupportedNodeError("it has nonpad_kv_seqlen")
    is_packed = rank_of(query) == 3

    def by_head(x: Operand, heads: int, past: Any = None) -> Any:
        if is_packed:
            x = b.permute(b.reshape(x, (*shape_of(x)[:2], heads, -1)), (0, 2, 1, 3))
        return x if past is None else b.cat([past, x], 2)

    query = by_head(query, call["q_num_heads"])
    key = by_head(key, call["kv_num_heads"], past_key)
    value = by_head(value, call["kv_num_heads"], past_value)
    batch, heads, queries, width = shape_of(query)
    shared = torch.arange(heads) * shape_of(key)[1] // heads
    scores = matmul(call, query, b.permute(b.take(key, 1, shared), (0, 1, 3, 2)))
    scores = b.mul(scores, call.get("scale", 1 / math.sqrt(width)))
    if cap := call["softcap"]:
        scores = b.mul(b.call(aten.tanh.default, b.mul(scores, 1 / cap)), cap)
    keys, masks = shape_of(key)[2], [] if mask is None else [mask]
    if call["is_causal"]:
        earlier = 0 if past_key is None else shape_of(past_key)[2]
        masks.append(torch.ones(queries, keys, dtype=torch.bool).tril(earlier))
    for each in masks:
        if dtype_of(each) == torch.bool:
            each = b.call(aten.where.self, each, torch.tensor(0.0), torch.tensor(-math.inf))
        scores = b.add(scores, pad_constant(b, each, [(0, keys - shape_of(each)[-1])], -math.inf))
    result = matmul(call, b.call(aten.softmax.int, scores, -1), b.take(value, 1, shared))
    if is_packed:
        result = b.reshape(b.permute(result, (0, 2, 1, 3)), (batch, queries, -1))
    return result, key, value
