"""Functions of one value, arithmetic, comparisons and casts."""

import math
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from mcu_core.frontend.importers.onnx.call import (
    Call,
    Converters,
    UnsupportedNodeError,
    broadcast,
)
from mcu_core.frontend.importers.onnx.reading import DTYPES, type_name
from mcu_core.fx.builder import Operand, aten, dtype_of, is_float, rank_of, shape_of

converters = Converters()

_SAME_NAME = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor IsNaN Log Mish Neg"
_SAME_NAME += " Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Sqrt Tan Tanh HardSwish"
_DIRECT = {name: getattr(aten, name.lower()).default for name in _SAME_NAME.split()} | {
    "Not": aten.logical_not.default,
    "And": aten.logical_and.default,
    "Or": aten.logical_or.default,
    "Xor": aten.logical_xor.default,
    "BitwiseAnd": aten.bitwise_and.Tensor,
    "BitwiseOr": aten.bitwise_or.Tensor,
    "BitwiseXor": aten.bitwise_xor.Tensor,
    "Equal": aten.eq.Tensor,
    "Less": aten.lt.Tensor,
    "LessOrEqual": aten.le.Tensor,
    "Greater": aten.gt.Tensor,
    "GreaterOrEqual": aten.ge.Tensor,
}


def _register_direct(name: str, target: Any) -> None:
    converters.on(name)(lambda call, *inputs: call.b.call(target, *inputs))


for _name, _target in _DIRECT.items():
    _register_direct(_name, _target)


def _number(x: Any) -> Any:
    """The value of a constant with one element; else None."""
    return x.item() if isinstance(x, Tensor) and x.numel() == 1 else None


def _is_neutral(operand: Operand, value: int, other: Operand) -> bool:
    """Exporters often add zeros and multiply by ones, which would cost a rounding."""
    if not isinstance(operand, Tensor) or not bool((operand == value).all()):
        return False
    return broadcast(shape_of(operand), shape_of(other)) == shape_of(other)


def _commutative(call: Call, target: Any, neutral: int, left: Operand, right: Operand) -> Any:
    if isinstance(left, Tensor):
        left, right = right, left
    return left if _is_neutral(right, neutral, left) else call.b.call(target, left, right)


@converters.on("Add")
def add(call: Call, left: Operand, right: Operand) -> Any:
    return _commutative(call, aten.add.Tensor, 0, left, right)


@converters.on("Mul")
def multiply(call: Call, left: Operand, right: Operand) -> Any:
    return _commutative(call, aten.mul.Tensor, 1, left, right)


@converters.on("Sub")
def _subtract(call: Call, left: Operand, right: Operand) -> Any:
    return left if _is_neutral(right, 0, left) else call.b.sub(left, right)


@converters.on("Div")
def _divide(call: Call, left: Operand, right: Operand) -> Any:
    if _is_neutral(right, 1, left):
        return left
    if is_float(left) or is_float(right):
        return call.b.call(aten.div.Tensor, left, right)
    return call.b.call(aten.div.Tensor_mode, left, right, rounding_mode="trunc")


@converters.on("Mod")
def _modulo(call: Call, left: Operand, right: Operand) -> Any:
    return call.b.call(aten.fmod.Tensor if call["fmod"] else aten.remainder.Tensor, left, right)


@converters.on("BitShift")
def _shift(call: Call, x: Operand, bits: Operand) -> Any:
    targets = {"LEFT": aten.bitwise_left_shift.Tensor, "RIGHT": aten.bitwise_right_shift.Tensor}
    return call.b.call(targets[call["direction"]], x, bits)


@converters.on("Pow")
def _power(call: Call, base: Operand, exponent: Operand) -> Any:
    b = call.b
    if (number := _number(exponent)) is None:
        result = b.call(aten.pow.Tensor_Tensor, base, exponent)
    else:
        result = b.call(aten.pow.Tensor_Scalar, base, number)
    return b.expand(b.cast(result, dtype_of(base)), broadcast(shape_of(base), shape_of(exponent)))


@converters.on("Sum")
def _sum(call: Call, *terms: Operand) -> Any:
    return reduce(call.b.add, terms)


@converters.on("Mean")
def _mean(call: Call, *terms: Operand) -> Any:
    return multiply(call, _sum(call, *terms), torch.tensor(1 / len(terms)))


def _extreme(call: Call, largest: bool, left: Operand, right: Operand) -> Any:
    """With a single number it is a clamp, which the layer before can take over."""
    if isinstance(left, Tensor):
        left, right = right, left
    if (limit := _number(right)) is not None and rank_of(right) <= rank_of(left):
        return call.b.call(aten.clamp.default, left, *((limit, None) if largest else (None, limit)))
    return call.b.call(aten.maximum.default if largest else aten.minimum.default, left, right)


@converters.on("Max")
def _maximum(call: Call, *terms: Operand) -> Any:
    return reduce(lambda left, right: _extreme(call, True, left, right), terms)


@converters.on("Min")
def _minimum(call: Call, *terms: Operand) -> Any:
    return reduce(lambda left, right: _extreme(call, False, left, right), terms)


@converters.on("Clip")
def _clip(call: Call, x: Operand, low: Any = None, high: Any = None) -> Any:
    limits = [call["min"], call["max"]]
    for index, given in enumerate((low, high)):
        limits[index] = limits[index] if given is None else _number(given)
    if (low is not None and limits[0] is None) or (high is not None and limits[1] is None):
        x = x if low is None else _extreme(call, True, x, low)
        return x if high is None else _extreme(call, False, x, high)
    # The largest float stands for no limit.
    limits = [None if limit is None or abs(limit) > 3e38 else limit for limit in limits]
    return x if limits == [None, None] else call.b.call(aten.clamp.default, x, *limits)


@converters.on("Where")
def _where(call: Call, condition: Operand, first: Operand, second: Operand) -> Any:
    if isinstance(condition, Tensor) and (condition.all() or not condition.any()):
        shape = broadcast(*map(shape_of, (condition, first, second)))
        return call.b.expand(first if condition.all() else second, shape)
    return call.b.call(aten.where.self, condition, first, second)


@converters.on("IsInf")
def _is_infinite(call: Call, x: Operand) -> Any:
    signs = ((math.inf, call["detect_positive"]), (-math.inf, call["detect_negative"]))
    found = [call.b.call(aten.eq.Scalar, x, value) for value, wanted in signs if wanted]
    if len(found) == 2:
        return call.b.call(aten.logical_or.default, *found)
    return found[0] if found else torch.zeros(shape_of(x), dtype=torch.bool)


@converters.on("Cast")
def _cast(call: Call, x: Operand) -> Any:
    if call["to"] not in DTYPES:
        raise UnsupportedNodeError(f"it casts to {type_name(call['to'])}")
    return call.b.cast(x, DTYPES[call["to"]])


@converters.on("CastLike")
def _cast_like(call: Call, x: Operand, like: Operand) -> Any:
    return call.b.cast(x, dtype_of(like))


@converters.on("LeakyRelu")
def leaky_relu(call: Call, x: Operand) -> Any:
    return call.b.call(aten.leaky_relu.default, x, call.get("alpha", 0.01))


@converters.on("PRelu")
def _prelu(call: Call, x: Operand, slopes: Operand) -> Any:
    b = call.b
    if (slope := _number(slopes)) is not None:
        return b.call(aten.leaky_relu.default, x, slope)
    sizes = (1,) * (rank_of(x) - rank_of(slopes)) + shape_of(slopes)
    axes = [axis for axis, size in enumerate(sizes) if size > 1]
    if isinstance(slopes, Tensor) and len(axes) == 1 and rank_of(x) > 1:
        result = b.call(aten.prelu.default, b.move_axis(x, axes[0], 1), slopes.flatten())
        return b.move_axis(result, 1, axes[0])
    negative = b.call(aten.clamp.default, x, None, 0)
    return b.add(b.call(aten.relu.default, x), b.mul(negative, slopes))


@converters.on("Elu")
def _elu(call: Call, x: Operand) -> Any:
    return call.b.call(aten.elu.default, x, call["alpha"])


@converters.on("Selu")
def _selu(call: Call, x: Operand) -> Any:
    return call.b.call(aten.elu.default, x, call["alpha"], call["gamma"])


@converters.on("Celu")
def _celu(call: Call, x: Operand) -> Any:
    return call.b.call(aten.celu.default, x, call["alpha"])


@converters.on("Gelu")
@converters.on("Gelu", "com.microsoft")
def _gelu(call: Call, x: Operand) -> Any:
    return call.b.call(aten.gelu.default, x, approximate=call.get("approximate", "none"))


@converters.on("Swish")
def _swish(call: Call, x: Operand) -> Any:
    return call.b.mul(x, call.b.call(aten.sigmoid.default, call.b.mul(x, call["alpha"])))


@converters.on("HardSigmoid")
def _hard_sigmoid(call: Call, x: Operand) -> Any:
    b = call.b
    if math.isclose(call["alpha"], 1 / 6, rel_tol=1e-6) and call["beta"] == 0.5:
        return b.call(aten.hardsigmoid.default, x)
    return b.call(aten.clamp.default, b.add(b.mul(x, call["alpha"]), call["beta"]), 0, 1)


@converters.on("Softsign")
def softsign(call: Call, x: Operand) -> Any:
    return call.b.call(aten.div.Tensor, x, call.b.add(call.b.call(aten.abs.default, x), 1))


@converters.on("ThresholdedRelu")
def _thresholded_relu(call: Call, x: Operand) -> Any:
    return call.b.call(aten.threshold.default, x, call["alpha"], 0)


@converters.on("Shrink")
def _shrink(call: Call, x: Operand) -> Any:
    b = call.b
    outside = b.call(aten.gt.Scalar, b.call(aten.abs.default, x), call["lambd"])
    shrunk = b.sub(x, b.mul(b.call(aten.sign.default, x), call["bias"]))
    return b.mul(shrunk, b.cast(outside, dtype_of(x)))


@converters.on("Identity", reads_quantized=True)
def _identity(call: Call, x: Any) -> Any:
    return x


@converters.on("Dropout")
def _dropout(call: Call, x: Operand, ratio: Any = None, training: Any = None) -> Any:
    if training is not None and _number(training) is not False and _number(ratio) != 0:
        raise UnsupportedNodeError("it is in training mode")
    return x, torch.ones(shape_of(x), dtype=torch.bool)
