"""Attention, and recurrent layers as single layers that run forwards over [time, batch, input]."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mcu_core.frontend.decompose.decomposer import Decomposer, UnsupportedError, require_constants
from mcu_core.fx.builder import Operand, aten, dtype_of, shape_of
from mcu_core.fx.cleanup import Rules

rules = Rules()

# From a sequence, states [1, batch, hidden] and four parameters, to a sequence and states.
Layer = Callable[[Decomposer, Operand, Sequence[Operand], list[Tensor]], list[Any]]

_ONE_LAYER = (True, 1, 0.0, False, False, False)
_GATE_BIAS = 16.0  # holds a gate fully open or shut


@rules.on("scaled_dot_product_attention")
def _attention(b: Decomposer, query: Operand, key: Operand, value: Operand, *rest: Any) -> Any:
    mask, _, causal, scale, grouped = rest
    if grouped:
        times = shape_of(query)[-3] // shape_of(key)[-3]
        key, value = (b.call(aten.repeat_interleave.self_int, x, times, -3) for x in (key, value))
    scores = b.call(aten.matmul.default, query, b.transpose(key, -1, -2))
    scores = b.mul(scores, 1 / math.sqrt(shape_of(query)[-1]) if scale is None else scale)
    if causal:
        mask = torch.ones(shape_of(scores)[-2:], dtype=torch.bool).tril()
    if mask is not None and dtype_of(mask) == torch.bool:
        scores = b.call(aten.where.ScalarOther, mask, scores, -math.inf)
    elif mask is not None:
        scores = b.add(scores, mask)
    return b.call(aten.matmul.default, b.call(aten.softmax.int, scores, -1), value)


def _lstm(b: Decomposer, x: Operand, states: Sequence[Operand], weights: list[Tensor]) -> list[Any]:
    return list(b.keep(aten.lstm.input, x, list(states), weights, *_ONE_LAYER))


def _gru(b: Decomposer, x: Operand, states: Sequence[Operand], weights: list[Tensor]) -> list[Any]:
    return list(b.keep(aten.gru.input, x, states[0], weights, *_ONE_LAYER))


def _tanh(b: Decomposer, x: Operand, states: Sequence[Operand], weights: list[Tensor]) -> list[Any]:
    """A GRU whose reset gate is open and whose update gate is shut."""
    gated = [torch.cat([torch.zeros_like(part)] * 2 + [part]) for part in weights]
    size = len(weights[0])
    gated[2][:size], gated[2][size : 2 * size] = _GATE_BIAS, -_GATE_BIAS
    return _gru(b, x, states, gated)


def _relu(b: Decomposer, x: Operand, states: Sequence[Operand], weights: list[Tensor]) -> list[Any]:
    """The integer graph has no such layer, so its steps are written out."""
    projected = b.call(aten.linear.default, x, weights[0], weights[2])
    hidden = list(states)
    for time in range(shape_of(x)[0]):
        recalled = b.call(aten.linear.default, hidden[-1], weights[1], weights[3])
        total = b.add(b.slice(projected, 0, time, time + 1), recalled)
        hidden.append(b.call(aten.relu.default, total))
    return [b.cat(hidden[1:], 0), hidden[-1]]


def _projected_lstm(
    b: Decomposer, x: Operand, states: Sequence[Operand], weights: list[Tensor]
) -> list[Any]:
    """A plain LSTM whose recurrent weights include the projection, and then the projection."""
    (hidden, cell), (inward, recurrent, *biases, projection) = states, weights
    folded, steps = recurrent @ projection, shape_of(x)[0]
    inner = [torch.zeros(shape_of(cell)), cell]
    parts = []
    if not isinstance(hidden, Tensor) or hidden.any():
        # The given state is already projected, so the first step takes it as more input.
        joined = b.cat([b.slice(x, 0, 0, 1), hidden], 2)
        widened = torch.cat([inward, recurrent], 1)
        first, *inner = _lstm(b, joined, inner, [widened, folded, *biases])
        parts.append(first)
    if len(parts) < steps:
        rest, *inner = _lstm(b, b.slice(x, 0, len(parts), steps), inner, [inward, folded, *biases])
        parts.append(rest)
    sequence = b.call(aten.linear.default, b.cat(parts, 0), projection)
    return [sequence, b.slice(sequence, 0, steps - 1, steps), inner[1]]


def _with_biases(parameters: Sequence[Any]) -> list[Tensor]:
    """Two weights, two biases, and the projection if there is one."""
    require_constants(parameters)
    rest = list(parameters[2:])
    projection = [rest.pop()] if len(rest) % 2 else []
    zeros = torch.zeros(len(parameters[0]))
    biases = [zeros if part is None else part for part in rest or [None, None]]
    return [*parameters[:2], *biases, *projection]


def _stacked(b: Decomposer, layer: Layer, x: Operand, states: Any, *settings: Any) -> list[Any]:
    parameters, has_biases, depth, _, _, bidirectional, batch_first = settings
    if not isinstance(has_biases, bool):
        raise UnsupportedError("on a packed sequence")
    states = list(states) if isinstance(states, list | tuple) else [states]
    directions = 1 + bidirectional
    each = len(parameters) // (depth * directions)
    layer = _projected_lstm if each % 2 else layer
    x = b.transpose(x, 0, 1) if batch_first else x
    finals = []
    for first in range(0, depth * directions, directions):
        sequences = []
        for index in range(first, first + directions):
            backwards = [0] if index > first else []
            initial = [b.slice(state, 0, index, index + 1) for state in states]
            weights = _with_biases(parameters[index * each : (index + 1) * each])
            sequence, *final = layer(b, b.call(aten.flip.default, x, backwards), initial, weights)
            sequences.append(b.call(aten.flip.default, sequence, backwards))
            finals.append(final)
        x = b.cat(sequences, 2)
    last = [b.cat(column, 0) for column in zip(*finals, strict=True)]
    return [b.transpose(x, 0, 1) if batch_first else x, *last]


def _cell(b: Decomposer, layer: Layer, x: Operand, states: Any, *parameters: Any) -> Any:
    several = isinstance(states, list | tuple)
    initial = [b.reshape(s, (1, *shape_of(s))) for s in (states if several else [states])]
    _, *final = layer(b, b.reshape(x, (1, *shape_of(x))), initial, _with_biases(parameters))
    results = [b.reshape(state, shape_of(state)[1:]) for state in final]
    return results if several else results[0]


def _register(name: str, layer: Layer) -> None:
    rules[name] = lambda b, *arguments: _stacked(b, layer, *arguments)
    rules[f"{name}_cell"] = lambda b, *arguments: _cell(b, layer, *arguments)


_register("lstm", _lstm)
_register("gru", _gru)
_register("rnn_tanh", _tanh)
_register("rnn_relu", _relu)
