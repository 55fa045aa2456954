"""Normalisations, and softmax with its kin."""

from typing import Any

import torch
from torch import Tensor

from mcu_core.frontend.importers.onnx.call import (
    BoundedBuilder,
    Call,
    Converters,
    UnsupportedNodeError,
    axis_of,
    is_constant,
    require_small,
)
from mcu_core.frontend.importers.onnx.operators.indexing import gather
from mcu_core.frontend.importers.onnx.operators.movement import flatten, pad_constant
from mcu_core.frontend.importers.onnx.operators.reductions import REDUCTIONS
from mcu_core.fx.builder import Operand, aten, rank_of, shape_of

converters = Converters()

_TINY_NORM = 1e-12


def _hardmax(b: BoundedBuilder, x: Operand, axis: int) -> Any:
    count = shape_of(x)[axis]
    require_small([count, count])
    return b.move_axis(
        gather(b, torch.eye(count), 0, b.call(aten.argmax.default, x, axis)), -1, axis
    )


def along_rows(call: Call, x: Operand, opset: int, function: Any) -> Any:
    """Before opset 13, a row is all the axes from `axis` on."""
    axis = axis_of(call["axis"], rank_of(x))
    if opset >= 13 or set(shape_of(x)[axis + 1 :]) <= {1}:
        return function(call.b, x, axis)
    return call.b.reshape(function(call.b, flatten(call, x), 1), shape_of(x))


def softmax(b: BoundedBuilder, x: Operand, axis: int) -> Any:
    return b.call(aten.softmax.int, x, axis)


def _log_softmax(b: BoundedBuilder, x: Operand, axis: int) -> Any:
    return b.call(aten.log_softmax.int, x, axis)


converters.on("Softmax")(lambda call, x: along_rows(call, x, call.opset, softmax))
converters.on("LogSoftmax")(lambda call, x: along_rows(call, x, call.opset, _log_softmax))
converters.on("Hardmax")(lambda call, x: along_rows(call, x, call.opset, _hardmax))


@converters.on("BatchNormalization")
def _batch_norm(call: Call, x: Operand, *parameters: Operand) -> Any:
    if call["training_mode"]:
        raise UnsupportedNodeError("it is in training mode")
    b = call.b
    trailing = (1,) * (rank_of(x) - 1 - rank_of(parameters[0]))
    weight, bias, mean, variance = (b.reshape(p, shape_of(p) + trailing) for p in parameters)
    gain = b.mul(weight, b.call(aten.rsqrt.default, b.add(variance, call["epsilon"])))
    return b.add(b.mul(x, gain), b.sub(bias, b.mul(mean, gain)))


def _group_norm(call: Call, x: Operand, groups: int, weight: Any, bias: Any) -> Any:
    if is_constant(weight, bias) and bool((weight == 1).all()) and not bias.any():
        weight = bias = None
    return call.b.call(aten.group_norm.default, x, groups, weight, bias, call["epsilon"])


@converters.on("InstanceNormalization")
def _instance_norm(call: Call, x: Operand, weight: Operand, bias: Operand) -> Any:
    return _group_norm(call, x, shape_of(x)[1], weight, bias)


@converters.on("GroupNormalization")
def _grouped_norm(call: Call, x: Operand, *parameters: Operand) -> Any:
    """Opset 18 has a gain and an offset for each group, and later ones for each channel."""
    channels = torch.arange(shape_of(x)[1])
    weight, bias = (
        call.b.take(p, 0, channels * shape_of(p)[0] // len(channels)) for p in parameters
    )
    return _group_norm(call, x, call["num_groups"], weight, bias)


@converters.on("LayerNormalization")
def _layer_norm(call: Call, x: Operand, weight: Operand, bias: Any = None) -> Any:
    b, row = call.b, shape_of(x)[axis_of(call["axis"], rank_of(x)) :]
    if all(p is None or (isinstance(p, Tensor) and p.dim() <= len(row)) for p in (weight, bias)):
        parameters = (None if p is None else b.expand(p, row) for p in (weight, bias))
        result = b.call(aten.layer_norm.default, x, row, *parameters, call["epsilon"])
    else:
        result = b.mul(b.call(aten.layer_norm.default, x, row, None, None, call["epsilon"]), weight)
        result = result if bias is None else b.add(result, bias)
    if call.output_count == 1:
        return result
    axes = list(range(-len(row), 0))
    variance = b.call(aten.var.dim, x, axes, False, True)
    inverse_deviation = b.call(aten.rsqrt.default, b.add(variance, call["epsilon"]))
    return result, b.call(aten.mean.dim, x, axes, True), inverse_deviation


@converters.on("RMSNormalization")
def _rms_norm(call: Call, x: Operand, weight: Operand) -> Any:
    b, row = call.b, shape_of(x)[axis_of(call["axis"], rank_of(x)) :]
    if shape_of(weight) == row:
        return b.call(aten.rms_norm.default, x, row, weight, call["epsilon"])
    return b.mul(b.call(aten.rms_norm.default, x, row, None, call["epsilon"]), weight)


def normalize(b: BoundedBuilder, x: Operand, axis: int, norm: str) -> Any:
    """Divides by the "L1" or "L2" norm. A row of zeros stays as it is."""
    length = REDUCTIONS[norm](b, x, [axis_of(axis, rank_of(x))])
    return b.call(aten.div.Tensor, x, b.call(aten.clamp_min.default, length, _TINY_NORM))


@converters.on("LpNormalization")
def _lp_norm(call: Call, x: Operand) -> Any:
    return normalize(call.b, x, call["axis"], f"L{call['p']}")


@converters.on("LRN")
def _local_response_norm(call: Call, x: Operand) -> Any:
    """The mean of neighbouring channels' squares is a pool, with the channels as its height."""
    b, size, shape = call.b, call["size"], shape_of(x)
    squares = b.reshape(b.call(aten.pow.Tensor_Scalar, x, 2), (shape[0], 1, shape[1], -1))
    padded = pad_constant(b, squares, [((size - 1) // 2, size // 2), (0, 0)])
    means = b.reshape(b.call(aten.avg_pool2d.default, padded, [size, 1], [1, 1]), shape)
    base = b.add(b.mul(means, call["alpha"]), call["bias"])
    return b.mul(x, b.call(aten.pow.Tensor_Scalar, base, -call["beta"]))
