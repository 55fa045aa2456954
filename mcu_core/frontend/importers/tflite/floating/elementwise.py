"""Elementwise operators, reductions, and functions along the last axis."""

from functools import reduce
from typing import Any

from mcu_core.frontend.importers.tflite.call import COMPARISONS, Call, Rules, axis_of, require
from mcu_core.frontend.importers.tflite.floating.builder import FloatBuilder, dtype_in_graph
from mcu_core.frontend.importers.tflite.movement.shapes import choice_shape
from mcu_core.frontend.importers.tflite.windows import RELU_LIMITS, reduced_axes
from mcu_core.fx.builder import Operand, aten, is_float, rank_of, shape_of

rules = Rules()

_SAME_NAME = "ABS CEIL COS ELU EXP FLOOR LOG LOGICAL_NOT NEG ROUND RSQRT SIGN SIN SQRT SQUARE TANH"
_UNARY = {
    **{kind: getattr(aten, kind.lower()).default for kind in _SAME_NAME.split()},
    "LOGISTIC": aten.sigmoid.default,
    "HARD_SWISH": aten.hardswish.default,
}
_BINARY = {
    **{kind: getattr(aten, name).Tensor for kind, name in COMPARISONS.items()},
    "ADD": aten.add.Tensor,
    "SUB": aten.sub.Tensor,
    "MUL": aten.mul.Tensor,
    "MINIMUM": aten.minimum.default,
    "MAXIMUM": aten.maximum.default,
    "FLOOR_DIV": aten.floor_divide.default,
    "FLOOR_MOD": aten.remainder.Tensor,
    "LOGICAL_AND": aten.logical_and.default,
    "LOGICAL_OR": aten.logical_or.default,
}
_REDUCTIONS = {
    "MEAN": aten.mean.dim,
    "SUM": aten.sum.dim_IntList,
    "REDUCE_MAX": aten.amax.default,
    "REDUCE_MIN": aten.amin.default,
    "REDUCE_ANY": aten.any.dims,
    "REDUCE_ALL": aten.all.dims,
}
# The length below which L2_NORMALIZATION stops dividing by less.
_SHORTEST = 1e-6


def _operands(b: FloatBuilder, call: Call) -> list[Operand]:
    return [b.operand(call, index) for index in range(len(call.values))]


@rules.on(*_UNARY)
def _unary(b: FloatBuilder, call: Call) -> Any:
    return b.call(_UNARY[call.kind], b.operand(call, 0))


rules.on(*RELU_LIMITS)(lambda b, call: b.clamped(b.operand(call, 0), *RELU_LIMITS[call.kind]))
rules["DEQUANTIZE"] = lambda b, call: b.operand(call, 0)
rules["QUANTIZE"] = lambda b, call: b.activated(call, b.operand(call, 0))
rules["LEAKY_RELU"] = lambda b, call: b.call(
    aten.leaky_relu.default, b.operand(call, 0), call["alpha"]
)
rules["LOG_SOFTMAX"] = lambda b, call: b.call(aten.log_softmax.int, b.operand(call, 0), -1)


@rules.on("CAST")
def _cast(b: FloatBuilder, call: Call) -> Any:
    """It takes a quantized tensor's stored integers, where the graph has what they stand for."""
    x, declared = b.operand(call, 0), call.tensor(0)
    require(not call.output.is_quantized, "its output is quantized")
    if declared.is_quantized:
        steps = b.call(aten.round.default, b.call(aten.div.Tensor, x, declared.scale))
        x = b.call(aten.add.Tensor, steps, declared.zero_point)
    return b.fx.cast(x, dtype_in_graph(call.output))


@rules.on("GELU")
def _gelu(b: FloatBuilder, call: Call) -> Any:
    method = "tanh" if call["approximate"] else "none"
    return b.fx.call(aten.gelu.default, b.operand(call, 0), approximate=method)


@rules.on(*_BINARY)
def _binary(b: FloatBuilder, call: Call) -> Any:
    return b.activated(call, b.binary(_BINARY[call.kind], *_operands(b, call)))


@rules.on("DIV")
def _div(b: FloatBuilder, call: Call) -> Any:
    left, right = _operands(b, call)
    if is_float(left):
        return b.activated(call, b.binary(aten.div.Tensor, left, right))
    return b.activated(call, b.fx.call(aten.div.Tensor_mode, left, right, rounding_mode="trunc"))


@rules.on("POW")
def _pow(b: FloatBuilder, call: Call) -> Any:
    if call.is_constant(1) and call.constant(1).size == 1:
        return b.call(aten.pow.Tensor_Scalar, b.operand(call, 0), b.weights(call, 1).item())
    return b.binary(aten.pow.Tensor_Tensor, *_operands(b, call))


@rules.on("SQUARED_DIFFERENCE")
def _squared_difference(b: FloatBuilder, call: Call) -> Any:
    return b.call(aten.square.default, b.binary(aten.sub.Tensor, *_operands(b, call)))


@rules.on("ADD_N")
def _add_n(b: FloatBuilder, call: Call) -> Any:
    return reduce(lambda left, right: b.binary(aten.add.Tensor, left, right), _operands(b, call))


@rules.on("PRELU")
def _prelu(b: FloatBuilder, call: Call) -> Any:
    x, slopes = _operands(b, call)
    shape, count = shape_of(x), shape_of(slopes)[-1:] or (1,)
    if call.is_constant(1) and call.constant(1).size == count[0] and len(shape) > 1:
        # In torch, the axis with a slope for each index is the second.
        order = (0, len(shape) - 1, *range(1, len(shape) - 1))
        y = b.call(aten.prelu.default, b.transpose(x, order), b.reshape(slopes, count))
        return b.transpose(y, (0, *range(2, len(shape)), 1))
    below = b.binary(aten.mul.Tensor, b.call(aten.clamp_max.default, x, 0), slopes)
    return b.binary(aten.add.Tensor, b.call(aten.relu.default, x), below)


@rules.on("SELECT", "SELECT_V2")
def _select(b: FloatBuilder, call: Call) -> Any:
    condition, left, right = _operands(b, call)
    condition = b.reshape(condition, choice_shape(call, shape_of(condition), shape_of(left)))
    return b.call(aten.where.self, condition, left, right)


@rules.on(*_REDUCTIONS)
def _reduction(b: FloatBuilder, call: Call) -> Any:
    x = b.operand(call, 0)
    axes, _ = reduced_axes(call, shape_of(x))
    return b.call(_REDUCTIONS[call.kind], x, axes, bool(call["keep_dims"])) if axes else x


@rules.on("ARG_MAX", "ARG_MIN")
def _position_of_extreme(b: FloatBuilder, call: Call) -> Any:
    target = aten.argmax.default if call.kind == "ARG_MAX" else aten.argmin.default
    return b.call(target, b.operand(call, 0), *call.integers(1))


@rules.on("TOPK_V2")
def _top_k(b: FloatBuilder, call: Call) -> Any:
    (count,) = call.integers(1)
    results = b.fx.call(aten.sort.stable, b.operand(call, 0), stable=True, descending=True)
    return [b.fx.slice(x, -1, 0, count) for x in results]


@rules.on("CUMSUM")
def _cumsum(b: FloatBuilder, call: Call) -> Any:
    x = b.operand(call, 0)
    axis = axis_of(call.integers(1)[0], rank_of(x))

    def in_order(values: Operand) -> Any:
        return b.call(aten.flip.default, values, [axis]) if call["reverse"] else values

    sums = in_order(b.call(aten.cumsum.default, in_order(x), axis))
    return b.binary(aten.sub.Tensor, sums, x) if call["exclusive"] else sums


@rules.on("SOFTMAX")
def _softmax(b: FloatBuilder, call: Call) -> Any:
    x, beta = b.operand(call, 0), call["beta"]
    return b.call(aten.softmax.int, x if beta == 1 else b.call(aten.mul.Tensor, x, beta), -1)


@rules.on("L2_NORMALIZATION")
def _l2_normalization(b: FloatBuilder, call: Call) -> Any:
    x = b.operand(call, 0)
    length = b.call(aten.linalg_vector_norm.default, x, 2, [-1], True)
    return b.binary(aten.div.Tensor, x, b.call(aten.clamp_min.default, length, _SHORTEST))
