"""Works out operators whose inputs are all constant, such as the arithmetic on shapes."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from mcu_core.base.arrays import Array, Shape
from mcu_core.frontend.importers.tflite.call import COMPARISONS, Call, Rules, checked_shape
from mcu_core.frontend.importers.tflite.movement.arrays import Constants
from mcu_core.frontend.importers.tflite.movement.shapes import choice_shape
from mcu_core.frontend.importers.tflite.windows import activation_limits, reduced_axes

# For inputs that are not quantized, and for dequantizing.
rules = Rules()

_BINARY: dict[str, Callable[[Array, Array], Any]] = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "DIV": np.divide,  # the cast to the output's type truncates, as C does
    "FLOOR_DIV": np.floor_divide,
    "FLOOR_MOD": np.mod,
    "MINIMUM": np.minimum,
    "MAXIMUM": np.maximum,
    **{kind: getattr(operator, name) for kind, name in COMPARISONS.items()},
    "LOGICAL_AND": np.logical_and,
    "LOGICAL_OR": np.logical_or,
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "SUM": np.sum,
    "REDUCE_PROD": np.prod,
    "REDUCE_MAX": np.max,
    "REDUCE_MIN": np.min,
    "REDUCE_ALL": np.all,
    "REDUCE_ANY": np.any,
}


@rules.on(*_BINARY)
def _binary(b: Constants, call: Call) -> Array:
    left, right = call.values
    checked_shape(np.broadcast_shapes(left.shape, right.shape))
    result = np.asarray(_BINARY[call.kind](left, right))
    return (
        np.clip(result, *activation_limits(call)) if call["fused_activation_function"] else result
    )


@rules.on(*_REDUCTIONS)
def _reduction(b: Constants, call: Call) -> Array:
    axes, shape = reduced_axes(call, call.constant(0).shape)
    return np.reshape(_REDUCTIONS[call.kind](call.constant(0), tuple(axes)), shape)


@rules.on("SELECT", "SELECT_V2")
def _select(b: Constants, call: Call) -> Array:
    checked_shape(np.broadcast_shapes(*(x.shape for x in call.values)))
    condition, left, right = call.values
    return np.where(condition.reshape(choice_shape(call, condition.shape, left.shape)), left, right)


@rules.on("RANGE")
def _range(b: Constants, call: Call) -> Array:
    start, limit, step = (x.item() for x in call.values)
    checked_shape([max((limit - start) / step, 0)])
    return np.asarray(np.arange(start, limit, step))


@rules.on("BROADCAST_ARGS")
def _broadcast_args(b: Constants, call: Call) -> Array:
    return np.array(np.broadcast_shapes(call.integers(0), call.integers(1)))


rules["CAST"] = lambda b, call: call.constant(0)
rules["NEG"] = lambda b, call: np.negative(call.constant(0))
rules["LOGICAL_NOT"] = lambda b, call: np.logical_not(call.constant(0))
rules["DEQUANTIZE"] = lambda b, call: call.tensor(0).dequantized(call.constant(0))

# These need only the shape of their input.
SHAPE_RULES: dict[str, Callable[[Shape], Array]] = {
    "SHAPE": np.array,
    "RANK": lambda shape: np.array(len(shape)),
    "ZEROS_LIKE": np.zeros,
}
