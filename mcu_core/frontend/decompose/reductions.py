"""Reductions and normalisations."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from mcu_core.frontend.decompose.decomposer import Decomposer, UnsupportedError
from mcu_core.frontend.decompose.indices import best_indices
from mcu_core.frontend.decompose.integers import WIDE_INTEGERS, exact, reduce_exactly
from mcu_core.fx.builder import (
    Operand,
    aten,
    dtype_of,
    is_float,
    name_of,
    nodes_in,
    rank_of,
    shape_of,
)
from mcu_core.fx.cleanup import Rules
from mcu_core.fx.structure import INDEX_BOUND

rules = Rules()

_LONGEST_LAYER_NORM = 4096
_LONGEST_SOFTMAX = 65535


def _axes(x: Operand, axes: Any) -> list[int]:
    given = [axes] if isinstance(axes, int) else axes
    if not isinstance(given, list | tuple) or not given or rank_of(x) == 0:
        return list(range(rank_of(x)))
    return sorted(axis % rank_of(x) for axis in given)


def _count(x: Operand, axes: Any) -> int:
    return math.prod(shape_of(x)[axis] for axis in _axes(x, axes))


def _drop(b: Decomposer, reduced: Operand, axes: Sequence[int], keep: bool) -> Any:
    shape = [size for axis, size in enumerate(shape_of(reduced)) if keep or axis not in axes]
    return b.reshape(reduced, shape)


def _reduce(b: Decomposer, target: Any, x: Operand, axes: Any, keep: bool) -> Any:
    axes = _axes(x, axes)
    return _drop(b, x if _count(x, axes) == 1 else b.keep(target, x, axes, True), axes, keep)


def _on_integers(
    b: Decomposer, function: str, x: Operand, axes: Any, keep: bool, dtype: torch.dtype
) -> Any:
    """Counts and indices must not be rounded, or clipped to the range seen in calibration."""
    axes = _axes(x, axes)
    for axis in axes:
        x = reduce_exactly(b, function, x, axis, dtype)
    return _drop(b, b.cast(x, dtype), axes, keep)


@rules.on("mean")
def _mean(b: Decomposer, x: Operand, axes: Any = None, keep: bool = False, *_: Any) -> Any:
    return _reduce(b, aten.mean.dim, b.floats(x), axes, keep)


@rules.on("sum")
def _sum(b: Decomposer, x: Operand, axes: Any = None, keep: bool = False, dtype: Any = None) -> Any:
    dtype = axes if isinstance(axes, torch.dtype) else dtype
    dtype = dtype or (dtype_of(x) if is_float(x) else torch.int64)
    if dtype in WIDE_INTEGERS and dtype_of(x) in (torch.bool, *WIDE_INTEGERS):
        return _on_integers(b, "add", x, axes, keep, dtype)
    total = _reduce(b, aten.sum.dim_IntList, b.floats(x), axes, keep)
    return b.cast(total if dtype.is_floating_point else b.call(aten.round.default, total), dtype)


@rules.on("amax")
def _amax(b: Decomposer, x: Operand, axes: Any = None, keep: bool = False) -> Any:
    if dtype_of(x) in WIDE_INTEGERS:
        return _on_integers(b, "maximum", x, axes, keep, dtype_of(x))
    return b.cast(_reduce(b, aten.amax.default, b.floats(x), axes, keep), dtype_of(x))


def _negated(b: Decomposer, x: Operand) -> Any:
    return b.call(aten.neg.default, b.floats(x))


@rules.on("amin")
def _amin(b: Decomposer, x: Operand, axes: Any = None, keep: bool = False) -> Any:
    if dtype_of(x) in WIDE_INTEGERS:
        return _on_integers(b, "minimum", x, axes, keep, dtype_of(x))
    return b.cast(_negated(b, _amax(b, _negated(b, x), axes, keep)), dtype_of(x))


@rules.on("aminmax")
def _aminmax(b: Decomposer, x: Operand, axis: Any, keep: bool) -> Any:
    return [_amin(b, x, axis, keep), _amax(b, x, axis, keep)]


@rules.on("any")
def _any(b: Decomposer, x: Operand, axes: Any = None, keep: bool = False) -> Any:
    return _amax(b, b.cast(x, torch.bool), axes, keep)


@rules.on("all")
def _all(b: Decomposer, x: Operand, axes: Any = None, keep: bool = False) -> Any:
    return _amin(b, b.cast(x, torch.bool), axes, keep)


def without_rising_functions(x: Any, axis: int) -> Any:
    """Skips what keeps the order of values along an axis, but brings more of them onto one step."""
    while name_of(x) in ("sigmoid", "log_sigmoid", "tanh") or (
        name_of(x) in ("softmax", "log_softmax") and x.args[1] == axis
    ):
        x = x.args[0]
    return x


@rules.on("argmax")
def _argmax(b: Decomposer, x: Any, axis: int | None, keep: bool) -> Any:
    if axis is None or rank_of(x) == 0:
        return b.reshape(_argmax(b, b.reshape(x, (-1,)), 0, False), (1,) * rank_of(x) * keep)
    axis %= rank_of(x)
    if dtype_of(x) in WIDE_INTEGERS:
        return _drop(b, best_indices(b, x, axis, 1, largest=True), [axis], keep)
    indices = b.keep(aten.argmax.default, b.floats(without_rising_functions(x, axis)), axis, True)
    indices.meta[INDEX_BOUND] = shape_of(x)[axis]
    return _drop(b, indices, [axis], keep)


@rules.on("argmin")
def _argmin(b: Decomposer, x: Operand, axis: int | None, keep: bool) -> Any:
    flipped = exact(b, "sub", -1, x) if dtype_of(x) in WIDE_INTEGERS else _negated(b, x)
    return _argmax(b, flipped, axis, keep)


@rules.on("max")
def _max(b: Decomposer, x: Operand, other: Any = None, keep: bool = False) -> Any:
    if isinstance(other, int):
        return [_amax(b, x, other, keep), _argmax(b, x, other, keep)]
    return _amax(b, x) if other is None else b.call(aten.maximum.default, x, other)


@rules.on("min")
def _min(b: Decomposer, x: Operand, other: Any = None, keep: bool = False) -> Any:
    if isinstance(other, int):
        return [_amin(b, x, other, keep), _argmin(b, x, other, keep)]
    return _amin(b, x) if other is None else b.call(aten.minimum.default, x, other)


@rules.on("cumsum")
def _cumsum(b: Decomposer, x: Operand, axis: int, dtype: Any = None) -> Any:
    if not is_float(x):
        return _running_total(b, b.cast(x, torch.int64), axis, dtype or torch.int64)
    weight = torch.ones(shape_of(x)[axis], shape_of(x)[axis]).tril()
    return b.transpose(b.call(aten.linear.default, b.transpose(x, axis, -1), weight), axis, -1)


def _running_total(b: Decomposer, x: Operand, axis: int, dtype: torch.dtype) -> Any:
    """Each step adds the totals from twice as far back."""
    length = shape_of(x)[axis]
    for distance in (2**power for power in range((length - 1).bit_length())):
        later = exact(b, "add", b.slice(x, axis, distance, None), b.slice(x, axis, 0, -distance))
        x = b.cat([b.slice(x, axis, 0, distance), later], axis)
    return b.cast(x, dtype)


@rules.on("logsumexp")
def _logsumexp(b: Decomposer, x: Operand, axes: Any, keep: bool) -> Any:
    peak = _amax(b, x, axes, True)
    total = _sum(b, b.call(aten.exp.default, b.sub(x, peak)), axes, True)
    return _drop(b, b.add(b.call(aten.log.default, total), peak), _axes(x, axes), keep)


@rules.on("var")
def _var(
    b: Decomposer, x: Operand, axes: Any = None, correction: Any = 1, keep: Any = False
) -> Any:
    if isinstance(axes, bool):  # the overload that takes only `unbiased`
        axes, correction = None, axes
    count, centred = _count(x, axes), b.sub(x, _mean(b, x, axes, True))
    variance = _mean(b, b.mul(centred, centred), axes, keep)
    freedom = count - (1 if correction is None else correction)
    return variance if freedom == count else b.mul(variance, count / max(freedom, 1e-9))


@rules.on("std")
def _std(b: Decomposer, *arguments: Any) -> Any:
    return b.call(aten.sqrt.default, _var(b, *arguments))


@rules.on("var_mean")
def _var_mean(b: Decomposer, x: Operand, *rest: Any) -> Any:
    variance = _var(b, x, *rest)
    return [variance, b.reshape(_mean(b, x, rest[0]), shape_of(variance))]


@rules.on("std_mean")
def _std_mean(b: Decomposer, *arguments: Any) -> Any:
    variance, mean = _var_mean(b, *arguments)
    return [b.call(aten.sqrt.default, variance), mean]


@rules.on("linalg_vector_norm norm")
def _norm(
    b: Decomposer, x: Operand, order: Any, axes: Any = None, keep: Any = False, *_: Any
) -> Any:
    order, magnitudes = 2 if order is None else order, b.call(aten.abs.default, x)
    if order == math.inf:
        return _amax(b, magnitudes, axes, keep)
    if order <= 0:
        raise UnsupportedError(f"of order {order}")
    total = _sum(b, b.call(aten.pow.Tensor_Scalar, magnitudes, order), axes, keep)
    return total if order == 1 else b.call(aten.pow.Tensor_Scalar, total, 1 / order)


@rules.on("cdist _cdist_forward")
def _distances(b: Decomposer, left: Operand, right: Operand, order: float, *_: Any) -> Any:
    rows = b.reshape(left, (*shape_of(left)[:-1], 1, -1))
    columns = b.reshape(right, (*shape_of(right)[:-2], 1, *shape_of(right)[-2:]))
    return _norm(b, b.sub(rows, columns), order, -1)


@rules.on("cosine_similarity")
def _cosine(b: Decomposer, left: Operand, right: Operand, axis: int, epsilon: float) -> Any:
    shape = torch.broadcast_shapes(shape_of(left), shape_of(right))
    units = []
    for x in (left, right):
        x = b.expand(x, shape)
        length = b.call(aten.linalg_vector_norm.default, x, 2, [axis], True)
        units.append(b.call(aten.div.Tensor, x, b.call(aten.clamp_min.default, length, epsilon)))
    return _sum(b, b.mul(*units), axis)


def _register_softmax(names: str, target: Any) -> None:
    @rules.on(names)
    def softmax(b: Decomposer, x: Operand, axis: int, *_: Any) -> Any:
        if rank_of(x) == 0 or shape_of(x)[axis] == 1:
            return target(torch.zeros(shape_of(x)), axis)
        if shape_of(x)[axis] > _LONGEST_SOFTMAX:
            raise UnsupportedError(f"over more than {_LONGEST_SOFTMAX} values")
        return b.keep(target, b.floats(x), axis % rank_of(x))


_register_softmax("softmax _softmax _safe_softmax special_softmax", aten.softmax.int)
_register_softmax("log_softmax _log_softmax special_log_softmax", aten.log_softmax.int)


@rules.on("layer_norm")
def _layer_norm(b: Decomposer, x: Operand, normalized: Any, *parameters: Any) -> Any:
    weight, bias, epsilon = parameters[:3]
    shape, count = shape_of(x), math.prod(normalized)
    if count > _LONGEST_LAYER_NORM:
        axes = list(range(-len(normalized), 0))
        centred = b.sub(x, _mean(b, x, axes, True))
        return b.scale_and_shift(_rms_norm(b, centred, normalized, None, epsilon), weight, bias)
    if nodes_in((weight, bias)):
        return b.scale_and_shift(_layer_norm(b, x, normalized, None, None, epsilon), weight, bias)
    gain = torch.ones(count) if weight is None else weight.flatten()
    offset = torch.zeros(count) if bias is None else bias.flatten()
    rows = b.reshape(x, (*shape[: -len(normalized)], count))
    return b.reshape(b.keep(aten.layer_norm.default, rows, [count], gain, offset, epsilon), shape)


@rules.on("native_layer_norm")
def _native_layer_norm(b: Decomposer, *arguments: Any) -> Any:
    return [_layer_norm(b, *arguments)]


@rules.on("rms_norm")
def _rms_norm(b: Decomposer, x: Operand, normalized: Any, weight: Any, epsilon: Any) -> Any:
    power = _mean(b, b.mul(x, x), list(range(-len(normalized), 0)), True)
    floor = torch.finfo(torch.float32).eps if epsilon is None else epsilon
    scaled = b.mul(x, b.call(aten.rsqrt.default, b.add(power, floor)))
    return b.scale_and_shift(scaled, weight, None)


@rules.on("group_norm")
def _group_norm(b: Decomposer, x: Operand, groups: int, *parameters: Any) -> Any:
    weight, bias, epsilon = parameters[:3]
    rows = b.reshape(x, (shape_of(x)[0], groups, -1))
    normal = b.reshape(_layer_norm(b, rows, shape_of(rows)[2:], None, None, epsilon), shape_of(x))
    return b.scale_and_shift(normal, weight, bias, (1, -1) + (1,) * (rank_of(x) - 2))


@rules.on("native_group_norm")
def _native_group_norm(b: Decomposer, x: Operand, weight: Any, bias: Any, *rest: Any) -> Any:
    return [_group_norm(b, x, rest[3], weight, bias, rest[4])]


@rules.on("instance_norm")
def _instance_norm(b: Decomposer, x: Operand, weight: Any, bias: Any, *rest: Any) -> Any:
    mean, variance, from_input, momentum, epsilon = rest[:5]
    if from_input:
        return _group_norm(b, x, shape_of(x)[1], weight, bias, epsilon)
    return _batch_norm(b, x, weight, bias, mean, variance, False, momentum, epsilon)


@rules.on("batch_norm")
def _batch_norm(b: Decomposer, x: Operand, weight: Any, bias: Any, *rest: Any) -> Any:
    """Only what preparation left: statistics of the batch itself, or computed parameters."""
    mean, variance, from_input, _, epsilon = rest[:5]
    shape = (1, -1) + (1,) * (rank_of(x) - 2)
    if from_input:
        rows = b.transpose(x, 0, 1)
        normal = b.transpose(_layer_norm(b, rows, shape_of(rows)[1:], None, None, epsilon), 0, 1)
    else:
        gain = b.call(aten.rsqrt.default, b.add(variance, epsilon))
        normal = b.scale_and_shift(b.sub(x, b.reshape(mean, shape)), gain, None, shape)
    return b.scale_and_shift(normal, weight, bias, shape)


@rules.on("_native_batch_norm_legit")
def _batch_statistics_norm(b: Decomposer, x: Node, weight: Any, bias: Any, *rest: Any) -> Any:
    statistics = rest if len(rest) == 5 else (None, None, *rest)
    return [_batch_norm(b, x, weight, bias, *statistics)]
