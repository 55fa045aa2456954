"""The operators that skl2onnx writes for scalers, linear models and MLPs."""

import math
from typing import Any

import torch
from torch import Tensor

from mcu_core.frontend.importers.onnx.call import Call, Converters, Labels, UnsupportedNodeError
from mcu_core.frontend.importers.onnx.operators.elementwise import add, multiply
from mcu_core.frontend.importers.onnx.operators.indexing import gather
from mcu_core.frontend.importers.onnx.operators.normalization import normalize, softmax
from mcu_core.fx.builder import Operand, aten, name_of, rank_of, shape_of

converters = Converters()

_DOMAIN = "ai.onnx.ml"


def _floats(call: Call, x: Operand) -> Any:
    return call.b.cast(x, torch.float32)


@converters.on("Scaler", _DOMAIN)
def _scaler(call: Call, x: Operand) -> Any:
    centred = add(call, _floats(call, x), -torch.tensor(call["offset"] or [0.0]))
    return multiply(call, centred, torch.tensor(call["scale"] or [1.0]))


@converters.on("Binarizer", _DOMAIN)
def _binarizer(call: Call, x: Operand) -> Any:
    return _floats(call, call.b.call(aten.gt.Scalar, x, call["threshold"]))


@converters.on("Imputer", _DOMAIN)
def _imputer(call: Call, x: Operand) -> Any:
    """No input of a compiled model is NaN, so there is nothing to replace."""
    if not math.isnan(call["replaced_value_float"]):
        raise UnsupportedNodeError("it replaces a number, which rounding would hide")
    return x


@converters.on("Normalizer", _DOMAIN)
def _normalizer(call: Call, x: Operand) -> Any:
    b, x = call.b, _floats(call, x)
    if call["norm"] == "MAX":
        return b.call(aten.div.Tensor, x, b.call(aten.amax.default, x, [-1], True))
    if call["norm"] == "L1" and name_of(x) == "softmax" and x.args[1] == rank_of(x) - 1:
        return x
    if call["norm"] == "L1" and name_of(x) == "sigmoid":
        # The same shares, without dividing by a sum that may be tiny.
        return softmax(b, b.call(aten.log_sigmoid.default, x.args[0]), -1)
    return normalize(b, x, -1, call["norm"])


@converters.on("FeatureVectorizer", _DOMAIN)
def _join_features(call: Call, *parts: Operand) -> Any:
    if [shape_of(part)[1:] for part in parts] != [(size,) for size in call["inputdimensions"]]:
        raise UnsupportedNodeError("it pads or cuts its inputs")
    return call.b.cat([_floats(call, part) for part in parts], 1)


@converters.on("ArrayFeatureExtractor", _DOMAIN)
def _extract(call: Call, x: Operand | Labels, indices: Operand) -> Any:
    b, x = call.b, torch.arange(x.count) if isinstance(x, Labels) else x
    if rank_of(x) == 1:
        return b.reshape(_look_up(call, x, indices), (1, -1))
    return gather(b, x, -1, b.reshape(indices, (-1,)))


def _look_up(call: Call, table: Operand, indices: Operand) -> Any:
    """Classes are most often numbered from 0, and then need no table."""
    if isinstance(table, Tensor) and torch.equal(table, torch.arange(len(table))):
        return call.b.cast(indices, table.dtype)
    return gather(call.b, table, 0, indices)


@converters.on("ZipMap", _DOMAIN)
def _zip_map(call: Call, scores: Operand) -> Operand:
    """A device has no dictionaries. The scores stay a tensor, in the order of the classes."""
    return scores


def _linear(call: Call, x: Operand, count: int) -> Any:
    rows = call.b.reshape(_floats(call, x), (-1, shape_of(x)[-1]))
    weight = torch.tensor(call["coefficients"]).view(count, -1)
    bias = torch.tensor(call["intercepts"]) if call["intercepts"] else None
    return call.b.call(aten.linear.default, rows, weight, bias)


def _transformed(call: Call, scores: Operand) -> Any:
    match call["post_transform"]:
        case "NONE":
            return scores
        case "LOGISTIC":
            return call.b.call(aten.sigmoid.default, scores)
        case "SOFTMAX":
            return softmax(call.b, scores, 1)
    raise UnsupportedNodeError(f"its post_transform is {call['post_transform']}")


@converters.on("LinearRegressor", _DOMAIN)
def _regressor(call: Call, x: Operand) -> Any:
    return _transformed(call, _linear(call, x, call["targets"]))


@converters.on("LinearClassifier", _DOMAIN)
def _classifier(call: Call, x: Operand) -> Any:
    labels = torch.tensor(call["classlabels_ints"] or range(len(call["classlabels_strings"])))
    if len(call["coefficients"]) != len(labels) * shape_of(x)[-1]:
        raise UnsupportedNodeError("it lacks a row of coefficients for each class")
    scores = _linear(call, x, len(labels))
    best = call.b.call(aten.argmax.default, scores, 1)
    return _look_up(call, labels, best), _transformed(call, scores)
