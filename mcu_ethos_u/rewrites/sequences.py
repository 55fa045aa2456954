"""Softmax, normalization, matrix products and attention."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mcu_core.fx.builder import Operand, aten, name_of, rank_of, shape_of
from mcu_core.ir.grids import MASKED
from mcu_ethos_u.marks import NORMALIZED, SCORES
from mcu_ethos_u.rewrites.builder import NpuBuilder, rules
from mcu_ethos_u.rewrites.convolution import linear
from mcu_ethos_u.rewrites.elementwise import add, clamp, multiply, power, subtract
from mcu_ethos_u.rewrites.pooling import reduce


def _unmasked(b: NpuBuilder, x: Operand) -> tuple[Operand, Tensor | None]:
    """Splits off an added constant that masks, since no scale can hold its range."""
    if isinstance(x, Node) and name_of(x) == "add":
        scores, mask = sorted(b.arguments(x)[:2], key=lambda value: isinstance(value, Tensor))
        if isinstance(mask, Tensor) and mask.min() <= MASKED and shape_of(scores) == shape_of(x):
            keep = mask > MASKED
            bias = torch.where(keep, mask, 0.0)
            return add(b, scores, bias if bias.any() else 0), keep
    return x, None


def _exponentials(b: NpuBuilder, x: Operand, axis: int, keep: Tensor | None) -> Any:
    if isinstance(x, Node):
        x.meta[SCORES] = True
    if keep is not None:  # the masked scores sink to the row's minimum
        x = multiply(b, subtract(b, x, reduce(b, x, [axis], "amin")), keep)
    powers = b.call(aten.exp.default, subtract(b, x, reduce(b, x, [axis], "amax")))
    powers.meta[NORMALIZED] = True
    return powers if keep is None else multiply(b, powers, keep)


@rules.on("softmax _softmax _safe_softmax")
def softmax(b: NpuBuilder, x: Operand, axis: int, *_: Any) -> Any:
    if not rank_of(x) or shape_of(x)[axis] == 1:
        return add(b, multiply(b, x, 0.0), 1.0)
    axis %= rank_of(x)
    x, keep = _unmasked(b, x)
    powers = _exponentials(b, x, axis, keep)
    return multiply(b, powers, b.call(aten.reciprocal.default, reduce(b, powers, [axis], "sum")))


@rules.on("log_softmax _log_softmax")
def _log_softmax(b: NpuBuilder, x: Operand, axis: int, *_: Any) -> Any:
    """Subtracts the logarithm of the sum, because small probabilities round to zero."""
    if not rank_of(x) or shape_of(x)[axis] == 1:
        return multiply(b, x, 0.0)
    axis %= rank_of(x)
    total = reduce(b, _exponentials(b, x, axis, None), [axis], "sum")
    return subtract(b, x, add(b, reduce(b, x, [axis], "amax"), b.call(aten.log.default, total)))


@rules.on("logsumexp")
def _log_sum_exp(b: NpuBuilder, x: Operand, axes: Sequence[int], keep: bool) -> Any:
    peak = rules["amax"](b, x, axes, True)
    powers = b.call(aten.exp.default, subtract(b, x, peak))
    powers.meta[NORMALIZED] = True
    logarithm = b.call(aten.log.default, rules["sum"](b, powers, axes, keep))
    return add(b, b.view(peak, shape_of(logarithm)), logarithm)


@rules.on("cosine_similarity")
def _cosine_similarity(b: NpuBuilder, left: Operand, right: Operand, axis: int, eps: float) -> Any:
    shape = torch.broadcast_shapes(shape_of(left), shape_of(right))
    units = []
    for x in (b.expand(left, shape), b.expand(right, shape)):
        squares = clamp(b, rules["sum"](b, power(b, x, 2), [axis], True), eps**2)
        units.append(multiply(b, x, b.call(aten.rsqrt.default, squares)))
    return rules["sum"](b, multiply(b, *units), [axis], False)


def _normalize(b: NpuBuilder, x: Operand, axes: Sequence[int], epsilon: float, centre: bool) -> Any:
    if centre:
        x = subtract(b, x, reduce(b, x, axes, "mean"))
    variance = reduce(b, power(b, x, 2), axes, "mean")
    return multiply(b, x, b.call(aten.rsqrt.default, add(b, variance, epsilon)))


def _affine(b: NpuBuilder, x: Operand, weight: Any, bias: Any, shape: Sequence[int]) -> Any:
    if weight is not None and (isinstance(weight, Node) or bool((weight != 1).any())):
        x = multiply(b, x, b.reshape(weight, shape))
    if bias is not None and (isinstance(bias, Node) or bool(bias.any())):
        x = add(b, x, b.reshape(bias, shape))
    return x


@rules.on("layer_norm")
def _layer_norm(b: NpuBuilder, x: Operand, shape: Sequence[int], *arguments: Any) -> Any:
    weight, bias, epsilon = arguments[:3]
    axes = range(rank_of(x) - len(shape), rank_of(x))
    return _affine(b, _normalize(b, x, axes, epsilon, centre=True), weight, bias, shape)


@rules.on("rms_norm")
def _rms_norm(b: NpuBuilder, x: Operand, shape: Sequence[int], weight: Any, epsilon: Any) -> Any:
    axes = range(rank_of(x) - len(shape), rank_of(x))
    epsilon = torch.finfo().eps if epsilon is None else epsilon
    return _affine(b, _normalize(b, x, axes, epsilon, centre=False), weight, None, shape)


@rules.on("group_norm")
def _group_norm(b: NpuBuilder, x: Operand, groups: int, *arguments: Any) -> Any:
    weight, bias, epsilon = arguments[:3]
    batch, channels, *sizes = shape_of(x)
    grouped = b.view(x, [batch, groups, channels // groups, math.prod(sizes)])
    result = b.view(_normalize(b, grouped, [2, 3], epsilon, centre=True), shape_of(x))
    return _affine(b, result, weight, bias, [channels] + [1] * len(sizes))


@rules.on("instance_norm")
def _instance_norm(b: NpuBuilder, x: Operand, weight: Any, bias: Any, *arguments: Any) -> Any:
    mean, variance, from_input, _, epsilon = arguments[:5]
    channels = shape_of(x)[1]
    if from_input:
        return _group_norm(b, x, channels, weight, bias, epsilon)
    shape, gain = [channels] + [1] * (rank_of(x) - 2), (variance + epsilon).rsqrt()
    return _affine(b, _affine(b, x, gain, -mean * gain, shape), weight, bias, shape)


@rules.on("matmul mm bmm mv dot")
def matmul(b: NpuBuilder, left: Operand, right: Operand) -> Any:
    if rank_of(left) == 1 or rank_of(right) == 1:
        rows = b.reshape(left, [1, -1]) if rank_of(left) == 1 else left
        columns = b.reshape(right, [-1, 1]) if rank_of(right) == 1 else right
        *batch, height, width = shape_of(product := matmul(b, rows, columns))
        return b.reshape(
            product, batch + [height][: rank_of(left) - 1] + [width][: rank_of(right) - 1]
        )
    if isinstance(right, Tensor) and right.dim() == 2:
        return linear(b, left, right.T)
    if isinstance(left, Tensor) and left.dim() == 2:
        return _swapped(b, linear(b, _swapped(b, right), left))
    leading = tuple(torch.broadcast_shapes(shape_of(left)[:-2], shape_of(right)[:-2]))
    stacks = [
        b.reshape(b.expand(x, leading + shape_of(x)[-2:]), (-1, *shape_of(x)[-2:]))
        for x in (left, right)
    ]
    product = b.call(aten.bmm.default, *stacks)
    return b.reshape(product, leading + shape_of(product)[1:])


@rules.on("bilinear")
def _bilinear(b: NpuBuilder, left: Operand, right: Operand, weight: Operand, bias: Any) -> Any:
    if isinstance(weight, Node):
        return NotImplemented
    batch = shape_of(left)[:-1]
    mixed = b.reshape(linear(b, right, weight.flatten(0, 1)), [*batch, len(weight), -1])
    product = b.reshape(matmul(b, mixed, b.reshape(left, [*batch, -1, 1])), [*batch, -1])
    return product if bias is None else add(b, product, bias)


def _swapped(b: NpuBuilder, x: Operand) -> Any:
    return b.permute(x, [*range(rank_of(x) - 2), -1, -2])


@rules.on("scaled_dot_product_attention")
def _attention(b: NpuBuilder, query: Operand, key: Operand, value: Operand, *options: Any) -> Any:
    mask, _, causal, scale, shared_heads = options
    if shared_heads or (isinstance(mask, Node) and mask.meta["val"].dtype == torch.bool):
        return NotImplemented
    gain = shape_of(query)[-1] ** -0.5 if scale is None else scale
    scores = multiply(b, matmul(b, query, _swapped(b, key)), gain)
    if causal:
        mask = torch.ones(shape_of(scores)[-2:], dtype=torch.bool).tril()
    if isinstance(mask, Tensor) and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf)
    return matmul(b, softmax(b, scores if mask is None else add(b, scores, mask), -1), value)


@rules.on("var")
def _variance(b: NpuBuilder, x: Operand, *arguments: Any) -> Any:
    axes, correction, keep = arguments if len(arguments) == 3 else (None, *arguments, False)
    centred = subtract(b, x, rules["mean"](b, x, axes, True))
    variance = rules["mean"](b, power(b, centred, 2), axes, keep)
    count = math.prod(shape_of(x)) // math.prod(shape_of(variance))
    freedom = count - (1 if correction is None else correction)
    return multiply(b, variance, count / freedom) if freedom > 0 else NotImplemented


@rules.on("std")
def _deviation(b: NpuBuilder, x: Operand, *arguments: Any) -> Any:
    variance = _variance(b, x, *arguments)
    return variance if variance is NotImplemented else power(b, variance, 0.5)


@rules.on("var_mean")
def _variance_and_mean(b: NpuBuilder, x: Operand, *arguments: Any) -> Any:
    if len(arguments) != 3 or (variance := _variance(b, x, *arguments)) is NotImplemented:
        return NotImplemented
    return [variance, rules["mean"](b, x, arguments[0], arguments[2])]
