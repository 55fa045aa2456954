"""Elementwise operators: chains of one input, gains and offsets, and arithmetic on two tensors."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from mcu_core.base.arrays import Shape
from mcu_core.frontend.decompose.decomposer import Decomposer, UnsupportedError, require_constants
from mcu_core.frontend.decompose.integers import WIDE_INTEGERS, emit_exact
from mcu_core.fx import upstream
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
from mcu_core.fx.folding import affine_parts, as_affine
from mcu_core.fx.structure import DEQUANTIZE, INDEX_BOUND, QUANTIZE
from mcu_core.ir.grids import MASKED

rules = Rules()
# For operands that are not all one chain. They arrive as float tensors of one rank, or numbers.
_on_tensors = Rules()

_LONGEST_TABLE = 4096
_LARGEST_EXACT = 127
_AS_GOOD_AS_INFINITE = -1e8


def emit_elementwise(b: Decomposer, target: Any, args: Any, kwargs: Any) -> Any:
    result = b.evaluate(target, args, kwargs)
    if not isinstance(result, Tensor) or result.is_complex():
        raise UnsupportedError
    shape, name = tuple(result.shape), upstream.operator_name(target)
    if name == "to" and result.dtype in WIDE_INTEGERS[1:] and dtype_of(args[0]) in WIDE_INTEGERS:
        widened = b.keep(target, *args, **kwargs)
        b.inherit_bound(widened, args[:1])
        return widened
    if (exact := emit_exact(b, target, args, kwargs, result)) is not NotImplemented:
        return exact
    args, kwargs = map_aggregate((args, kwargs), lambda x: _operand(b, x, result))
    if (
        name in ("eq", "ne")
        and any(_is_measured(b, x) for x in args)
        and any(abs(_number(x) or 0) > _LARGEST_EXACT for x in args)
    ):
        raise UnsupportedError(f"with an integer above {_LARGEST_EXACT}")
    constants = [x for x in upstream.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    roots = {b.roots.get(node, node) for node in nodes_in((args, kwargs))}

    if result.is_floating_point() and (merged := _as_one_affine(b, target, args, kwargs)):
        return b.expand(merged, shape)
    if len(roots) == 1 and all(constant.numel() == 1 for constant in constants):
        unchanged = name == "to" and dtype_of(args[0]) == result.dtype
        return b.expand(args[0] if unchanged else b.keep(target, *args, **kwargs), shape)
    if not result.is_floating_point() and result.dtype != torch.bool:
        raise UnsupportedError("between integer tensors")
    if name not in _on_tensors:
        return NotImplemented
    args, kwargs = map_aggregate(
        (args, kwargs), lambda x: b.floats(x) if isinstance(x, Node | Tensor) else x
    )
    computed = _on_tensors.apply(b, target, args, kwargs)
    return (
        computed if computed is NotImplemented else b.expand(b.cast(computed, result.dtype), shape)
    )


def _is_measured(b: Decomposer, x: Any) -> bool:
    return isinstance(x, Node) and name_of(b.roots.get(x, x)) == "_to_copy"


def _operand(b: Decomposer, x: Any, result: Tensor) -> Any:
    """An operand with the result's rank, and no larger than broadcasting needs."""
    if not isinstance(x, Node | Tensor):
        return x
    if isinstance(x, Node):
        if name_of(x) == "expand":
            x = b.arguments(x)[0]
        x = _as_number(b, x, result)
    elif x.dim() == 0:
        return x
    else:
        for axis in range(x.dim()):
            first = x.narrow(axis, 0, 1)
            x = first if torch.equal(first.expand_as(x), x) else x
    return b.reshape(x, (1,) * (result.dim() - rank_of(x)) + shape_of(x))


def _as_number(b: Decomposer, x: Node, result: Tensor) -> Any:
    """An integer with too many values for a table is measured and quantized like a float."""
    root = b.roots.get(x, x)
    if dtype_of(root) not in WIDE_INTEGERS or 0 < root.meta.get(INDEX_BOUND, 0) <= _LONGEST_TABLE:
        return x
    number = b.keep(aten._to_copy.default, root, dtype=torch.float32)
    if result.is_floating_point() or result.dtype == torch.bool:
        return number
    return b.keep(aten.to.dtype, b.keep(aten.round.default, number), dtype_of(x))


def _varying_axes(*constants: Tensor) -> list[int]:
    shape = torch.broadcast_shapes(*(constant.shape for constant in constants))
    return [axis for axis, size in enumerate(shape) if size > 1]


def _earlier_affine(b: Decomposer, x: Node) -> tuple[Node, Tensor, Tensor] | None:
    if name_of(x) == "addcmul" and x not in b.roots:
        offset, source, gain = b.arguments(x)[:3]
        return source, gain.double(), offset.double()
    return as_affine(b, x)


def _as_one_affine(b: Decomposer, target: Any, args: Any, kwargs: Any) -> Node | None:
    """Merges a run of gains and offsets that vary along one axis, such as a normalisation."""
    arguments = upstream.all_arguments(target, args, kwargs)
    if (affine := affine_parts(upstream.operator_name(target), arguments)) is None:
        return None
    x, gain, offset = affine
    if _is_mask(offset):
        return None
    while (earlier := _earlier_affine(b, x)) is not None:
        merged = (earlier[1] * gain, earlier[2] * gain + offset)
        if len(_varying_axes(*merged)) > 1:
            break
        x, (gain, offset) = earlier[0], merged
    axes = _varying_axes(gain, offset)
    if len(axes) != 1 or shape_of(x)[axes[0]] == 1:
        return None
    gain, offset = (part.float().clone() for part in torch.broadcast_tensors(gain, offset))
    node: Node = b.keep(aten.addcmul.default, offset, b.floats(x), gain)
    return node


def _tensor(value: Any, like: Shape) -> Any:
    return value if isinstance(value, Node | Tensor) else torch.full((1,) * len(like), float(value))


def _binary(b: Decomposer, target: Any, left: Any, right: Any) -> Any:
    return b.keep(target, *(x.clamp(min=MASKED) if _is_mask(x) else x for x in (left, right)))


def _is_mask(x: Any) -> bool:
    return isinstance(x, Tensor) and bool(x.min() <= _AS_GOOD_AS_INFINITE < x.max())


@_on_tensors.on("add")
def _add(b: Decomposer, left: Any, right: Any, alpha: Any = 1) -> Any:
    if alpha != 1:
        return b.add(left, b.mul(right, alpha))
    return _binary(b, aten.add.Tensor, left, right)


@_on_tensors.on("sub")
def _sub(b: Decomposer, left: Any, right: Any, alpha: Any = 1) -> Any:
    if isinstance(right, Tensor):
        return b.add(left, -alpha * right)
    if alpha != 1:
        return b.sub(left, b.mul(right, alpha))
    return b.keep(aten.sub.Tensor, left, right)


@_on_tensors.on("rsub")
def _rsub(b: Decomposer, left: Any, right: Any, alpha: Any = 1) -> Any:
    return _sub(b, right, left, alpha)


@_on_tensors.on("mul logical_and bitwise_and __and__")
def _mul(b: Decomposer, left: Any, right: Any) -> Any:
    return b.keep(aten.mul.Tensor, left, right)


@_on_tensors.on("div true_divide")
def _div(b: Decomposer, left: Any, right: Any, rounding: str | None = None) -> Any:
    quotient = b.mul(left, b.call(aten.reciprocal.default, right))
    return b.call(getattr(aten, rounding).default, quotient) if rounding else quotient


@_on_tensors.on("floor_divide")
def _floor_divide(b: Decomposer, left: Any, right: Any) -> Any:
    return _div(b, left, right, "floor")


@_on_tensors.on("minimum fmin clamp_max")
def _minimum(b: Decomposer, left: Any, right: Any) -> Any:
    return b.keep(aten.minimum.default, left, right)


@_on_tensors.on("maximum fmax clamp_min")
def _maximum(b: Decomposer, left: Any, right: Any) -> Any:
    return b.keep(aten.maximum.default, left, right)


@_on_tensors.on("clamp clip")
def _clamp(b: Decomposer, x: Any, low: Any, high: Any) -> Any:
    for target, limit in ((aten.maximum.default, low), (aten.minimum.default, high)):
        if limit is not None:
            x = b.call(target, x, _tensor(limit, shape_of(x)))
    return x


def _truth(b: Decomposer, x: Any) -> Any:
    return b.floats(b.call(aten.ne.Scalar, x, 0))


@_on_tensors.on("logical_or bitwise_or __or__")
def _or(b: Decomposer, left: Any, right: Any) -> Any:
    return b.call(aten.maximum.default, _truth(b, left), _truth(b, right))


@_on_tensors.on("logical_xor bitwise_xor __xor__")
def _xor(b: Decomposer, left: Any, right: Any) -> Any:
    return b.sub(_truth(b, left), _truth(b, right))


def _comparison(name: str) -> None:
    @_on_tensors.on(name)
    def compare(b: Decomposer, left: Any, right: Any) -> Any:
        return b.call(getattr(aten, name).Scalar, b.sub(left, right), 0)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _comparison(_name)


def _number(x: Any) -> float | None:
    if isinstance(x, Node) or (isinstance(x, Tensor) and x.numel() > 1):
        return None
    return float(x)


@_on_tensors.on("where")
def _where(b: Decomposer, chosen: Any, first: Any, second: Any) -> Any:
    other = b.call(aten.rsub.Scalar, chosen, 1)
    for mask, value, rest in ((chosen, first, second), (other, second, first)):
        number = _number(value)
        if number is not None and number <= MASKED:
            return b.add(b.mul(mask, MASKED), rest)
    terms = []
    for mask, value in ((chosen, first), (other, second)):
        if (number := _number(value)) is not None and not math.isfinite(number):
            raise UnsupportedError(f"with the value {number}")
        if number != 0:
            terms.append(b.mul(mask, value))
    return b.add(*terms) if len(terms) == 2 else terms[0] if terms else b.mul(chosen, 0)


@_on_tensors.on("masked_fill")
def _masked_fill(b: Decomposer, x: Any, mask: Any, value: Any) -> Any:
    return _where(b, mask, value, x)


@_on_tensors.on("addcmul")
def _addcmul(b: Decomposer, x: Any, left: Any, right: Any, value: Any) -> Any:
    return b.call(aten.add.Tensor, x, b.mul(left, right), alpha=value)


@_on_tensors.on("addcdiv")
def _addcdiv(b: Decomposer, x: Any, left: Any, right: Any, value: Any) -> Any:
    return b.call(aten.add.Tensor, x, b.call(aten.div.Tensor, left, right), alpha=value)


@_on_tensors.on("lerp")
def _lerp(b: Decomposer, start: Any, end: Any, weight: Any) -> Any:
    return b.add(start, b.mul(b.sub(end, start), weight))


@_on_tensors.on("hypot")
def _hypot(b: Decomposer, left: Any, right: Any) -> Any:
    return b.call(aten.sqrt.default, b.add(b.mul(left, left), b.mul(right, right)))


@rules.on("prelu _prelu_kernel")
def _prelu(b: Decomposer, x: Operand, slopes: Tensor) -> Any:
    require_constants(slopes)
    if slopes.numel() == 1:
        return b.call(aten.leaky_relu.default, x, float(slopes))
    return b.keep(aten.prelu.default, x, slopes.flatten())


@rules.on(f"{QUANTIZE} {DEQUANTIZE}")
def _quantized(b: Decomposer, *_: Any) -> Any:
    raise UnsupportedError("the model is already quantized: pass the float one")


@rules.on("rrelu")
def _rrelu(b: Decomposer, x: Operand, lower: float, upper: float, *_: Any) -> Any:
    return b.call(aten.leaky_relu.default, x, (lower + upper) / 2)


@rules.on("glu")
def _glu(b: Decomposer, x: Operand, axis: int) -> Any:
    half = shape_of(x)[axis] // 2
    gate = b.call(aten.sigmoid.default, b.slice(x, axis, half, None))
    return b.mul(b.slice(x, axis, 0, half), gate)


@rules.on("tril")
def _tril(b: Decomposer, x: Operand, diagonal: int) -> Any:
    return _keep_where(b, x, torch.ones(shape_of(x)[-2:], dtype=torch.bool).tril(diagonal))


@rules.on("triu")
def _triu(b: Decomposer, x: Operand, diagonal: int) -> Any:
    return _keep_where(b, x, torch.ones(shape_of(x)[-2:], dtype=torch.bool).triu(diagonal))


def _keep_where(b: Decomposer, x: Operand, mask: Tensor) -> Any:
    return b.mul(x, mask.float() if is_float(x) else mask)
