"""Recurrent layers, unrolled: a command stream has no loops."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from torch import Tensor
from torch.fx import Node

from mcu_core.fx.builder import Operand, aten, shape_of
from mcu_ethos_u.marks import ACCUMULATES
from mcu_ethos_u.rewrites.builder import NpuBuilder, rules
from mcu_ethos_u.rewrites.convolution import linear
from mcu_ethos_u.rewrites.elementwise import add, multiply, relu, subtract
from mcu_ethos_u.rewrites.movement import select, split, stack

# From the projected input, the projected hidden state and the states, to the next states.
_Cell: TypeAlias = Callable[[NpuBuilder, Operand, Operand, Sequence[Operand]], list[Operand]]


def _lstm(b: NpuBuilder, given: Operand, held: Operand, states: Sequence[Operand]) -> list[Operand]:
    size, gates = shape_of(states[1])[-1], add(b, given, held)
    admit, keep, _, show = split(b, b.call(aten.sigmoid.default, gates), size, 1)
    candidate = b.call(aten.tanh.default, split(b, gates, size, 1)[2])
    kept = _gated(b, keep, states[1])
    memory = add(b, multiply(b, admit, candidate), kept)
    if isinstance(kept, Node):
        kept.meta[ACCUMULATES] = memory.meta[ACCUMULATES] = True
    return [multiply(b, show, b.call(aten.tanh.default, memory)), memory]


def _gru(b: NpuBuilder, given: Operand, held: Operand, states: Sequence[Operand]) -> list[Operand]:
    size = shape_of(states[0])[-1]
    given_gates, given_new = split(b, given, 2 * size, 1)
    held_gates, held_new = split(b, held, 2 * size, 1)
    reset, keep = split(b, b.call(aten.sigmoid.default, add(b, given_gates, held_gates)), size, 1)
    candidate = b.call(aten.tanh.default, add(b, given_new, _gated(b, reset, held_new)))
    return [add(b, candidate, multiply(b, keep, subtract(b, states[0], candidate)))]


def _tanh(b: NpuBuilder, given: Operand, held: Operand, _: Sequence[Operand]) -> list[Operand]:
    return [b.call(aten.tanh.default, add(b, given, held))]


def _relu(b: NpuBuilder, given: Operand, held: Operand, _: Sequence[Operand]) -> list[Operand]:
    return [relu(b, add(b, given, held))]


def _gated(b: NpuBuilder, gate: Operand, value: Operand) -> Any:
    return 0 if isinstance(value, Tensor) and not value.any() else multiply(b, gate, value)


def _run_cell(cell: _Cell, b: NpuBuilder, x: Operand, state: Any, *weights: Any) -> Any:
    if any(isinstance(weight, Node) for weight in weights):
        return NotImplemented
    states = list(state) if cell is _lstm else [state]
    given, held = linear(b, x, *weights[0::2]), linear(b, states[0], *weights[1::2])
    results = cell(b, given, held, states)
    return results if cell is _lstm else results[0]


def _run_layers(cell: _Cell, b: NpuBuilder, x: Operand, state: Any, *arguments: Any) -> Any:
    weights, has_bias, layers, _, _, bidirectional, batch_first = arguments
    if not isinstance(weights, Sequence) or any(isinstance(weight, Node) for weight in weights):
        return NotImplemented
    initial = list(state) if cell is _lstm else [state]
    directions, time = 1 + bidirectional, int(batch_first)
    each = len(weights) // (layers * directions)
    finals = []
    for layer in range(layers):
        sequences = []
        for backwards in range(directions):
            index = layer * directions + backwards
            input_weight, hidden_weight, *rest = weights[index * each : (index + 1) * each]
            input_bias, hidden_bias, *projection = rest if has_bias else [None, None, *rest]
            given = linear(b, x, input_weight, input_bias)
            states = [select(b, value, 0, index) for value in initial]
            outputs = {}
            for step in sorted(range(shape_of(x)[time]), reverse=bool(backwards)):
                held = linear(b, states[0], hidden_weight, hidden_bias)
                states = cell(b, select(b, given, time, step), held, states)
                if projection:
                    states[0] = linear(b, states[0], *projection)
                outputs[step] = states[0]
            sequences.append(stack(b, [outputs[step] for step in sorted(outputs)], time))
            finals.append(states)
        x = b.cat(sequences, 2)
    return [x, *(stack(b, column, 0) for column in zip(*finals, strict=True))]


for _name, _cell in {"lstm": _lstm, "gru": _gru, "rnn_tanh": _tanh, "rnn_relu": _relu}.items():
    rules[_name] = partial(_run_layers, _cell)
    rules[f"{_name}_cell"] = partial(_run_cell, _cell)
