"""Arithmetic and activations."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mcu_core.frontend.decompose.elementwise import rules as core_rules
from mcu_core.fx.builder import Operand, aten, name_of, rank_of, shape_of
from mcu_core.fx.folding import along_axis, as_affine
from mcu_core.ir.grids import MASKED
from mcu_core.model.memory_format import channels_last
from mcu_ethos_u.rewrites.builder import NpuBuilder, rules
from mcu_ethos_u.rewrites.convolution import Sweep, convolve

# ExecuTorch turns each of these into a lookup table.
TABLES = frozenset(
    """acos acosh asin asinh atan atanh ceil cos cosh elu erf erfinv exp expm1 floor gelu
    hardsigmoid hardswish leaky_relu log log10 log1p reciprocal round rsqrt sigmoid silu sin sinh
    tan tanh""".split()  # noqa: SIM905
)
COMPARISONS = ("eq", "ge", "gt", "le", "lt", "ne")
# Each channel of a layer costs a scale and a bias, which one gain for all does not deserve.
_MAX_UNIFORM_CHANNELS = 64
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _unexpanded(b: NpuBuilder, value: Any) -> Operand:
    if not isinstance(value, Node):
        constant = torch.as_tensor(value).float()
        for axis in range(constant.dim()):
            first = constant.narrow(axis, 0, 1)
            constant = first if bool((constant == first).all()) else constant
        return constant.clone()
    source: Operand = b.arguments(value)[0] if name_of(value) == "expand" else value
    return source


def combine(b: NpuBuilder, target: Any, left: Any, right: Any) -> Any:
    """A binary operator on operands of one rank, broadcast by the NPU rather than expanded."""
    shapes = [shape_of(x) if isinstance(x, Operand) else () for x in (left, right)]
    shape = tuple(torch.broadcast_shapes(*shapes))
    rank = max(len(shape), 1)
    operands = [_unexpanded(b, x) for x in (left, right)]
    ranked = [b.view(x, (1,) * (rank - rank_of(x)) + shape_of(x)) for x in operands]
    result = b.call(target, *ranked)
    result = _merge_affine(b, result) if isinstance(result, Node) else result
    return b.expand(result, shape) if shape else b.reshape(result, ())


def _merge_affine(b: NpuBuilder, node: Node) -> Any:
    """Several constant gains and offsets in a row, by channel, become one depthwise layer."""
    if (last := as_affine(b, node)) is None:
        return node
    if (first := b.affine_maps.get(last[0]) or as_affine(b, last[0])) is None:
        return node
    x, gain, offset = first[0], first[1] * last[1], first[2] * last[1] + last[2]
    shape, order = shape_of(x), b.order(x)
    axis = next((axis for axis in reversed(order) if shape[axis] > 1), order[-1])
    gains, offsets = (along_axis(constant, shape, axis) for constant in (gain, offset))
    if gains is None or offsets is None or min(first[2].min(), last[2].min()) <= MASKED:
        return node
    if shape[axis] > _MAX_UNIFORM_CHANNELS and gain.numel() == offset.numel() == 1:
        return node
    pixels = [1, shape[axis], *([1, 1] + [shape[a] for a in order if a != axis])[-2:]]
    pixels[2] = math.prod(shape) // (pixels[1] * pixels[3])
    image = b.restore(b.stored(x), pixels, channels_last(4))
    weight, sweeps = gains.reshape(-1, 1, 1, 1), [Sweep(size) for size in pixels[2:]]
    mapped = convolve(b, image, weight, offsets, sweeps, len(weight))
    result = b.restore(b.permute(mapped, channels_last(4)), shape, order)
    b.affine_maps[result] = (x, gain, offset)
    return result


def _is(value: Any, number: float) -> bool:
    return isinstance(value, int | float) and value == number


@rules.on("mul multiply")
def multiply(b: NpuBuilder, left: Any, right: Any) -> Any:
    if left is right and isinstance(left, Node):
        return power(b, left, 2)
    return left if _is(right, 1) else combine(b, aten.mul.Tensor, left, right)


@rules.on("add")
def add(b: NpuBuilder, left: Any, right: Any, alpha: float = 1) -> Any:
    if left is right and isinstance(left, Node):
        return multiply(b, left, 1 + alpha)
    if _is(right, 0):
        return left
    scaled = multiply(b, right, alpha) if isinstance(right, Node) else right * alpha
    return combine(b, aten.add.Tensor, left, scaled)


@rules.on("sub subtract")
def subtract(b: NpuBuilder, left: Any, right: Any, alpha: float = 1) -> Any:
    if alpha != 1 or left is right or not isinstance(right, Node):
        return add(b, left, right, -alpha)
    return combine(b, aten.sub.Tensor, left, right)


@rules.on("rsub")
def _reverse_subtract(b: NpuBuilder, left: Any, right: Any, alpha: float) -> Any:
    return subtract(b, right, left, alpha)


@rules.on("neg negative")
def _negate(b: NpuBuilder, x: Operand) -> Any:
    return multiply(b, x, -1.0)


@rules.on("div divide true_divide")
def _divide(b: NpuBuilder, left: Any, right: Any, rounding: str | None = None) -> Any:
    if rounding is not None:
        return NotImplemented
    if not isinstance(right, Node):
        return multiply(b, left, 1 / torch.as_tensor(right).float())
    inverse = b.call(aten.reciprocal.default, _unexpanded(b, right))
    inverse = b.expand(inverse, shape_of(right))
    return inverse if _is(left, 1) else multiply(b, inverse, left)


@rules.on("maximum")
def _maximum(b: NpuBuilder, left: Operand, right: Operand) -> Any:
    return combine(b, aten.maximum.default, left, right)


@rules.on("minimum")
def _minimum(b: NpuBuilder, left: Operand, right: Operand) -> Any:
    return combine(b, aten.minimum.default, left, right)


@rules.on("clamp clip hardtanh clamp_min")
def clamp(b: NpuBuilder, x: Operand, low: Any, high: Any = None) -> Any:
    if isinstance(low, Operand) or isinstance(high, Operand):
        x = x if low is None else _maximum(b, x, low)
        return x if high is None else _minimum(b, x, high)
    bounds = [None if bound is None or math.isinf(bound) else float(bound) for bound in (low, high)]
    return x if bounds == [None, None] else b.call(aten.clamp.default, x, *bounds)


@rules.on("clamp_max")
def _clamp_max(b: NpuBuilder, x: Operand, high: Any) -> Any:
    return clamp(b, x, None, high)


@rules.on("relu")
def relu(b: NpuBuilder, x: Operand) -> Any:
    return clamp(b, x, 0.0)


@rules.on("relu6")
def _relu6(b: NpuBuilder, x: Operand) -> Any:
    return clamp(b, x, 0.0, 6.0)


@rules.on("prelu")
def _prelu(b: NpuBuilder, x: Operand, slopes: Operand) -> Any:
    if isinstance(slopes, Node):
        return NotImplemented
    if slopes.numel() == 1:
        return b.call(aten.leaky_relu.default, x, slopes.item())
    slopes = slopes.reshape(-1, *[1] * (rank_of(x) - 2))
    if slopes.max() <= 1:
        return _maximum(b, x, multiply(b, x, slopes))
    return add(b, relu(b, x), multiply(b, clamp(b, x, None, 0.0), slopes))


rules["rrelu"] = core_rules["rrelu"]


@rules.on("diff")
def _difference(b: NpuBuilder, x: Operand, times: int, axis: int, before: Any, after: Any) -> Any:
    x = b.cat([part for part in (before, x, after) if part is not None], axis)
    for _ in range(times):
        x = subtract(b, b.slice(x, axis, 1, None), b.slice(x, axis, 0, -1))
    return x


@rules.on("pow")
def power(b: NpuBuilder, x: Any, exponent: Any) -> Any:
    if isinstance(exponent, Tensor) and exponent.dim() == 0:
        exponent = exponent.item()
    if isinstance(x, int | float) and x > 0:
        return b.call(aten.exp.default, multiply(b, exponent, math.log(x)))
    if isinstance(exponent, Operand):
        return NotImplemented
    return x if exponent == 1 else b.call(aten.pow.Tensor_Scalar, x, float(exponent))


@rules.on("square")
def _square(b: NpuBuilder, x: Operand) -> Any:
    return power(b, x, 2)


@rules.on("sqrt")
def _square_root(b: NpuBuilder, x: Operand) -> Any:
    return power(b, x, 0.5)


@rules.on("exp2")
def _exp2(b: NpuBuilder, x: Operand) -> Any:
    return power(b, 2, x)


@rules.on("log2")
def _log2(b: NpuBuilder, x: Operand) -> Any:
    return multiply(b, b.call(aten.log.default, x), 1 / math.log(2))


@rules.on("selu")
def _selu(b: NpuBuilder, x: Operand) -> Any:
    return b.call(aten.elu.default, x, _SELU_ALPHA, _SELU_SCALE, 1.0)


@rules.on("celu")
def _celu(b: NpuBuilder, x: Operand, alpha: float) -> Any:
    return b.call(aten.elu.default, x, float(alpha), 1.0, 1 / alpha)


@rules.on("softplus")
def _softplus(b: NpuBuilder, x: Operand, beta: float = 1, threshold: float = 20) -> Any:
    """relu(x) - log(sigmoid(|x|)), in which no step has a wide range."""
    if threshold < 10:
        return NotImplemented
    scaled = multiply(b, x, beta)
    bend = b.call(aten.log.default, b.call(aten.sigmoid.default, b.call(aten.abs.default, scaled)))
    return multiply(b, subtract(b, relu(b, scaled), bend), 1 / beta)


@rules.on("log_sigmoid")
def _log_sigmoid(b: NpuBuilder, x: Operand) -> Any:
    return _softplus(b, x, -1.0)


@rules.on("mish")
def _mish(b: NpuBuilder, x: Operand) -> Any:
    return multiply(b, x, b.call(aten.tanh.default, _softplus(b, x)))


@rules.on("sign sgn")
def _sign(b: NpuBuilder, x: Operand) -> Any:
    above, below = b.call(aten.ceil.default, x), b.call(aten.floor.default, x)
    return add(b, clamp(b, above, 0, 1), clamp(b, below, -1, 0))


@rules.on("softshrink")
def _softshrink(b: NpuBuilder, x: Operand, margin: float) -> Any:
    return subtract(b, x, clamp(b, x, -margin, margin))


@rules.on("where")
def _where(b: NpuBuilder, mask: Operand, chosen: Any, other: Any) -> Any:
    """A constant mask is arithmetic, which U55 has and a select is not."""
    if isinstance(mask, Node):
        operands = [
            x if isinstance(x, Node) else torch.as_tensor(x).float() for x in (mask, chosen, other)
        ]
        for side, (fill, x) in enumerate((operands[1:], operands[:0:-1])):
            if isinstance(fill, Tensor) and fill.numel() == 1 and fill <= MASKED:
                # As an argument, the fill stays out of the tensors' ranges.
                hidden = b.call(aten.logical_not.default, mask) if side else mask
                return b.call(aten.masked_fill.Scalar, x, hidden, fill.item())
        rank = max(map(rank_of, operands))
        ranked = [b.view(x, (1,) * (rank - rank_of(x)) + shape_of(x)) for x in operands]
        return b.call(aten.where.self, *ranked)
    if not isinstance(chosen, Node):
        mask, chosen, other = ~mask, other, chosen
    if isinstance(other, Node):
        return add(b, multiply(b, chosen, mask), multiply(b, other, ~mask))
    fill = torch.where(mask, 0.0, other)
    if bool(torch.as_tensor(other).isneginf().all()):
        return add(b, chosen, fill)
    return add(b, multiply(b, chosen, mask), fill if fill.any() else 0)


@rules.on("masked_fill")
def _masked_fill(b: NpuBuilder, x: Operand, mask: Operand, value: Any) -> Any:
    return _where(b, mask, value, x)


def _compare(name: str, b: NpuBuilder, left: Any, right: Any) -> Any:
    return combine(b, getattr(aten, name).Tensor, left, right)


rules.update({name: partial(_compare, name) for name in COMPARISONS})


@rules.on("tril")
def _lower_triangle(b: NpuBuilder, x: Operand, diagonal: int) -> Any:
    return multiply(b, x, torch.ones(shape_of(x)[-2:]).tril(diagonal))


@rules.on("triu")
def _upper_triangle(b: NpuBuilder, x: Operand, diagonal: int) -> Any:
    return multiply(b, x, torch.ones(shape_of(x)[-2:]).triu(diagonal))
