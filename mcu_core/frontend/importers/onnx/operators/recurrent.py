"""LSTM, GRU and RNN. A variant that torch lacks is written out step by step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mcu_core.base import limits
from mcu_core.frontend.importers.onnx.call import (
    Call,
    Converters,
    UnsupportedNodeError,
    constant,
    integers,
    require_small,
)
from mcu_core.frontend.importers.onnx.operators.elementwise import softsign
from mcu_core.frontend.importers.onnx.operators.movement import split
from mcu_core.fx.builder import Operand, aten, shape_of

converters = Converters()

Activation = Callable[[Any], Any]

_USUAL_ACTIVATIONS = {
    "LSTM": ["sigmoid", "tanh", "tanh"],
    "GRU": ["sigmoid", "tanh"],
    "RNN": ["tanh"],
}
# Where each of torch's gates is among ONNX's.
_GATE_ORDER = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2], "RNN": [0]}
_OPERATORS_PER_STEP = 20


@dataclass(frozen=True)
class _Direction:
    """The parameters of one direction, with the gates in ONNX's order."""

    kind: str
    inward: Tensor
    recurrent: Tensor
    inward_bias: Tensor
    recurrent_bias: Tensor
    peepholes: Tensor | None
    names: list[str]
    activations: list[Activation]


def _activation(
    call: Call, name: str, alphas: Iterator[float], betas: Iterator[float]
) -> Activation:
    """Takes from the lists of parameters those that this function has."""
    b = call.b
    if name in ("sigmoid", "tanh", "relu", "softplus"):
        return lambda x: b.call(getattr(aten, name).default, x)
    if name == "softsign":
        return lambda x: softsign(call, x)
    alpha = next(alphas, {"leakyrelu": 0.01, "hardsigmoid": 0.2}.get(name, 1.0))
    if name in ("leakyrelu", "elu"):
        return lambda x: b.call(
            aten.elu.default if name == "elu" else aten.leaky_relu.default, x, alpha
        )
    if name == "thresholdedrelu":
        return lambda x: b.call(aten.threshold.default, x, alpha, 0)
    beta = next(betas, 0.5 if name == "hardsigmoid" else 0.0)
    return {
        "affine": lambda x: b.add(b.mul(x, alpha), beta),
        "hardsigmoid": lambda x: b.call(aten.clamp.default, b.add(b.mul(x, alpha), beta), 0, 1),
        "scaledtanh": lambda x: b.mul(b.call(aten.tanh.default, b.mul(x, beta)), alpha),
    }[name]


def _torch_layer(call: Call, layer: _Direction) -> Any:
    """The torch operator that computes this layer, if there is one."""
    if (
        call["clip"]
        or call["input_forget"]
        or (layer.peepholes is not None and layer.peepholes.any())
    ):
        return None
    if layer.kind == "RNN" and layer.names == ["relu"]:
        return aten.rnn_relu.input
    if layer.names != _USUAL_ACTIVATIONS[layer.kind] or call["linear_before_reset"] == 0:
        return None
    return {"LSTM": aten.lstm.input, "GRU": aten.gru.input, "RNN": aten.rnn_tanh.input}[layer.kind]


def _forwards(call: Call, layer: _Direction, x: Operand, states: list[Any]) -> list[Any]:
    """The sequence [time, batch, hidden], and the last states [1, batch, hidden]."""
    b = call.b
    if (target := _torch_layer(call, layer)) is not None:
        order = _GATE_ORDER[layer.kind]
        parts = (layer.inward, layer.recurrent, layer.inward_bias, layer.recurrent_bias)
        weights = [part.unflatten(0, (len(order), -1))[order].flatten(0, 1) for part in parts]
        initial = states if layer.kind == "LSTM" else states[0]
        return list(b.call(target, x, initial, weights, True, 1, 0.0, False, False, False))
    steps = shape_of(x)[0]
    if steps * _OPERATORS_PER_STEP > limits.MAX_GRAPH_NODES:
        raise UnsupportedNodeError(f"this variant is written out, and {steps} steps are too many")
    projected, sequence = b.call(aten.linear.default, x, layer.inward, layer.inward_bias), []
    for time in range(steps):
        states = _STEPS[layer.kind](call, layer, b.slice(projected, 0, time, time + 1), *states)
        sequence.append(states[0])
    return [b.cat(sequence, 0), *states]


def _gate(call: Call, activation: Activation, x: Operand) -> Any:
    limit = call["clip"]
    return activation(call.b.call(aten.clamp.default, x, -limit, limit) if limit else x)


def _recalled(call: Call, layer: _Direction, hidden: Operand, rows: slice = slice(None)) -> Any:
    return call.b.call(
        aten.linear.default, hidden, layer.recurrent[rows], layer.recurrent_bias[rows]
    )


def _rnn_step(call: Call, layer: _Direction, x: Operand, hidden: Operand) -> list[Any]:
    return [_gate(call, layer.activations[0], call.b.add(x, _recalled(call, layer, hidden)))]


def _gru_step(call: Call, layer: _Direction, x: Operand, hidden: Operand) -> list[Any]:
    b, size, (gating, squashing) = call.b, shape_of(hidden)[-1], layer.activations
    gates = b.add(b.slice(x, 2, 0, 2 * size), _recalled(call, layer, hidden, slice(2 * size)))
    update, reset = split(b, _gate(call, gating, gates), 2, [size, size])
    if call["linear_before_reset"]:
        recalled = b.mul(reset, _recalled(call, layer, hidden, slice(2 * size, None)))
    else:
        recalled = _recalled(call, layer, b.mul(reset, hidden), slice(2 * size, None))
    candidate = _gate(call, squashing, b.add(b.slice(x, 2, 2 * size, None), recalled))
    return [b.add(candidate, b.mul(update, b.sub(hidden, candidate)))]


def _lstm_step(call: Call, layer: _Direction, x: Operand, hidden: Operand, cell: Any) -> list[Any]:
    b, size, (gating, inward, outward) = call.b, shape_of(hidden)[-1], layer.activations
    sums = split(b, b.add(x, _recalled(call, layer, hidden)), 2, [size] * 4)

    def gate(index: int, seen: Operand) -> Any:
        if layer.peepholes is None:
            return _gate(call, gating, sums[index])
        return _gate(
            call, gating, b.add(sums[index], b.mul(seen, layer.peepholes.view(3, -1)[index]))
        )

    admit = gate(0, cell)
    keep = b.call(aten.rsub.Scalar, admit, 1) if call["input_forget"] else gate(2, cell)
    cell = b.add(b.mul(keep, cell), b.mul(admit, _gate(call, inward, sums[3])))
    return [b.mul(gate(1, cell), outward(cell)), cell]


_STEPS: dict[str, Callable[..., list[Any]]] = {
    "LSTM": _lstm_step,
    "GRU": _gru_step,
    "RNN": _rnn_step,
}


def _directions(call: Call, kind: str, parameters: Sequence[Any]) -> list[_Direction]:
    inward, recurrent, biases, peepholes = (
        None if part is None else constant(part, "weights") for part in parameters
    )
    assert inward is not None and recurrent is not None
    count = {"forward": 1, "reverse": 1, "bidirectional": 2}[call["direction"]]
    size, usual = call.get("hidden_size", recurrent.shape[-1]), _USUAL_ACTIVATIONS[kind]
    rows = len(_GATE_ORDER[kind]) * size
    if recurrent.shape != (count, rows, size) or inward.shape[:2] != (count, rows):
        raise ValueError("its weights do not fit its hidden size and direction")
    biases = torch.zeros(count, 2, rows) if biases is None else biases.view(count, 2, rows)
    names = [name.lower() for name in call["activations"] or usual * count]
    alphas, betas = iter(call.get("activation_alpha", ())), iter(call.get("activation_beta", ()))
    functions = [_activation(call, name, alphas, betas) for name in names]
    directions = []
    for index in range(count):
        own = slice(index * len(usual), (index + 1) * len(usual))
        weights = (inward[index], recurrent[index], biases[index, 0], biases[index, 1])
        looks = None if peepholes is None else peepholes[index]
        directions.append(_Direction(kind, *weights, looks, names[own], functions[own]))
    return directions


def _layer(call: Call, kind: str, x: Operand, *given: Any) -> tuple[Any, ...]:
    b = call.b
    inward, recurrent, biases, lengths, hidden, cell, peepholes = (*given, *[None] * 5)[:7]
    directions = _directions(call, kind, (inward, recurrent, biases, peepholes))
    initial: list[Any] = [hidden, cell] if kind == "LSTM" else [hidden]
    if call["layout"]:
        x = b.permute(x, (1, 0, 2))
        initial = [None if state is None else b.permute(state, (1, 0, 2)) for state in initial]
    steps, batch, width = shape_of(x)
    shape = (len(directions), batch, directions[0].recurrent.shape[1])
    require_small([steps, batch, len(directions[0].recurrent)])
    initial = [torch.zeros(shape) if state is None else state for state in initial]
    if width != directions[0].inward.shape[1] or any(shape_of(s) != shape for s in initial):
        raise ValueError("its input or initial state does not fit its weights")
    if lengths is not None and set(integers(lengths, "sequence lengths")) != {steps}:
        raise UnsupportedNodeError("its sequences are shorter than its input")

    def reversed_if(backwards: bool, sequence: Operand) -> Any:
        return b.call(aten.flip.default, sequence, [0]) if backwards and steps > 1 else sequence

    sequences, finals = [], []
    for index, layer in enumerate(directions):
        backwards = index == 1 or call["direction"] == "reverse"
        states = [b.slice(state, 0, index, index + 1) for state in initial]
        sequence, *final = _forwards(call, layer, reversed_if(backwards, x), states)
        sequences.append(reversed_if(backwards, sequence))
        finals.append(final)
    # Exporters go on to put the directions side by side, which this order makes free.
    joined = b.reshape(b.cat(sequences, 2), (steps, batch, len(directions), -1))
    last = [b.cat(column, 0) for column in zip(*finals, strict=True)]
    if call["layout"]:
        return b.permute(joined, (1, 0, 2, 3)), *(b.permute(state, (1, 0, 2)) for state in last)
    return b.permute(joined, (0, 2, 1, 3)), *last


converters.on("LSTM")(lambda call, *inputs: _layer(call, "LSTM", *inputs))
converters.on("GRU")(lambda call, *inputs: _layer(call, "GRU", *inputs))
converters.on("RNN")(lambda call, *inputs: _layer(call, "RNN", *inputs))
