"""One spelling for each operator, and none for those that do nothing at inference."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from mcu_core.fx import upstream
from mcu_core.fx.builder import (
    Builder,
    Operand,
    aten,
    dtype_of,
    example_of,
    name_of,
    rank_of,
    shape_of,
    zeros_for,
)

# Takes the builder and all of an operator's arguments. NotImplemented declines.
Rule: TypeAlias = Callable[..., Any]


class Rules(dict[str, Rule]):
    """Rewrites by operator name, for all overloads."""

    def on(self, names: str) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self.update(dict.fromkeys(names.split(), rule))
            return rule

        return register

    def apply(self, b: Builder, target: Any, args: Any, kwargs: Any) -> Any:
        rule = self.get(upstream.operator_name(target))
        return rule(b, *upstream.all_arguments(target, args, kwargs)) if rule else NotImplemented


_rules = Rules()

_COPIES = {"alias", "alias_copy", "clone", "contiguous", "detach", "detach_copy", "lift_fresh_copy"}
_COPIES |= {"resolve_conj", "resolve_neg", "positive", "_clone_dim_order"}
_CASTS = {"to", "_to_copy", "type_as"}
_RESHAPES = {"view", "view_copy", "_unsafe_view", "view_as", "reshape", "reshape_as", "flatten"}
_RESHAPES |= {"unflatten", "squeeze", "squeeze_copy", "unsqueeze", "unsqueeze_copy", "ravel"}
_EXPANDS = {"expand", "expand_copy", "expand_as", "broadcast_to"}
_SHAPE_ONLY = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_UNINITIALISED = {"empty", "empty_like", "new_empty", "empty_strided", "empty_permuted"}


def emit_clean(b: Builder, node: Node, args: Any, kwargs: Any) -> Any:
    """Builds the equivalent of an exported call."""
    name = name_of(node)
    if node.target is operator.getitem:
        return args[0][args[1]] if node.users else None
    if name.startswith(("_assert", "sym_constrain")):
        return None
    if name in _COPIES:
        return args[0]
    if name in _CASTS and isinstance(args[0], Tensor):
        return args[0].to(dtype_of(node))
    if name in _CASTS:
        return b.cast(args[0], dtype_of(node))
    if name in _RESHAPES and dtype_of(node) == dtype_of(node.all_input_nodes[0]):
        return b.reshape(args[0], shape_of(node))
    if name in _EXPANDS:
        return b.expand(args[0], shape_of(node))
    if name in _UNINITIALISED:
        return torch.zeros(shape_of(node), dtype=dtype_of(node))
    if name in _SHAPE_ONLY:
        args = map_arg(args, zeros_for)
    result = _rules.apply(b, node.target, args, kwargs)
    return b.call(node.target, *args, **kwargs) if result is NotImplemented else result


@_rules.on("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def _dropout(b: Builder, x: Operand, probability: float, training: bool) -> Any:
    return NotImplemented if training and probability > 0 else x


@_rules.on("copy")
def _copy(b: Builder, destination: Operand, source: Operand, *_: Any) -> Any:
    source = b.reshape(source, shape_of(source)[max(rank_of(source) - rank_of(destination), 0) :])
    return b.expand(b.cast(source, dtype_of(destination)), shape_of(destination))


@_rules.on("fill")
def _fill(b: Builder, x: Operand, value: Any) -> Any:
    return _copy(b, x, value if isinstance(value, Node) else torch.as_tensor(value))


@_rules.on("zero")
def _zero(b: Builder, x: Operand) -> Any:
    return _fill(b, x, 0)


@_rules.on("slice slice_copy")
def _slice(b: Builder, x: Operand, axis: int, start: Any, end: Any, step: int) -> Any:
    return b.slice(x, axis, start, end, step)


@_rules.on("cat concat concatenate")
def _cat(b: Builder, parts: list[Operand], axis: int) -> Any:
    return b.cat(parts, axis)


@_rules.on("slice_scatter")
def _slice_scatter(
    b: Builder, x: Operand, part: Operand, axis: int, start: Any, end: Any, step: int
) -> Any:
    written = range(shape_of(x)[axis])[start:end:step]
    if not written:
        return x
    if step != 1:
        return NotImplemented
    before, after = b.slice(x, axis, 0, written.start), b.slice(x, axis, written.stop, None)
    return b.cat([before, b.cast(part, dtype_of(x)), after], axis)


@_rules.on("select_scatter")
def _select_scatter(b: Builder, x: Operand, part: Operand, axis: int, index: int) -> Any:
    shape = list(shape_of(x))
    index, shape[axis] = index % shape[axis], 1
    return _slice_scatter(b, x, b.reshape(part, shape), axis, index, index + 1, 1)


@_rules.on("topk")
def _topk(b: Builder, x: Operand, count: int, axis: int, largest: bool, *_: Any) -> Any:
    """Torch leaves the order of equal values open. These spellings put the lowest index first."""
    if count == 1:
        return b.call(aten.max.dim if largest else aten.min.dim, x, axis, True)
    return [b.slice(part, axis, 0, count) for part in _sort(b, x, axis, largest)]


@_rules.on("sort")
def _sort(b: Builder, x: Operand, *arguments: Any) -> Any:
    axis, descending = arguments[-2:]  # one overload has `stable` before them
    return b.call(aten.sort.stable, x, stable=True, dim=axis, descending=descending)


_rules["argsort"] = lambda b, *arguments: _sort(b, *arguments)[1]


@_rules.on("matmul mm")
def _matmul(b: Builder, x: Operand, weight: Operand) -> Any:
    if isinstance(weight, Tensor) and weight.dim() == 2 and weight.is_floating_point():
        return b.call(aten.linear.default, x, weight.T)
    return NotImplemented


@_rules.on("addmm")
def _addmm(b: Builder, bias: Operand, x: Operand, weight: Operand, beta: Any, alpha: Any) -> Any:
    if isinstance(weight, Tensor) and shape_of(bias) == weight.shape[1:] and beta == alpha == 1:
        return b.call(aten.linear.default, x, weight.T, bias)
    return NotImplemented


@_rules.on("convolution")
def _convolution(b: Builder, x: Operand, weight: Operand, bias: Any, *geometry: Any) -> Any:
    stride, padding, dilation, transposed, extra, groups = geometry
    index = rank_of(weight) - 3
    if transposed:
        target = (
            aten.conv_transpose1d.default,
            aten.conv_transpose2d.input,
            aten.conv_transpose3d.input,
        )
        return b.call(target[index], x, weight, bias, stride, padding, extra, groups, dilation)
    plain = (aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)[index]
    return b.call(plain, x, weight, bias, stride, padding, dilation, groups)


@_rules.on("batch_norm")
def _batch_norm(b: Builder, x: Operand, *arguments: Any) -> Any:
    """A gain and an offset for each channel, which may then fold into the layer before."""
    weight, bias, mean, variance, training, _, epsilon = arguments[:7]
    if training or any(isinstance(argument, Node) for argument in arguments):
        return NotImplemented
    gain = (variance.double() + epsilon).rsqrt() * (1 if weight is None else weight)
    offset = (0 if bias is None else bias) - mean * gain
    shape = (1, -1) + (1,) * (rank_of(x) - 2)
    scaled = b.call(aten.mul.Tensor, x, gain.to(example_of(x).dtype).view(shape))
    return b.call(aten.add.Tensor, scaled, offset.to(example_of(x).dtype).view(shape))


@_rules.on("_native_batch_norm_legit_no_training")
def _functional_batch_norm(b: Builder, x: Operand, *arguments: Any) -> Any:
    result = _batch_norm(b, x, *arguments[:4], False, *arguments[4:])
    return result if result is NotImplemented else [result]
