"""LSTM and GRU in float, as a loop, so that the program does not grow with the sequence.

States count steps of their int16 tensors. Gates are real numbers.
"""

from collections.abc import Sequence

import numpy as np

from mcu_core import ir
from mcu_core.codegen.pte.builder import Builder, KernelCall, OptionalTensors, Value
from mcu_cortex_m.cmsis_nn.pte.conversion import clamp, dequantize, store

_INT16 = (-32768, 32767)


def emit_recurrent(
    builder: Builder, op: ir.Recurrent, inputs: Sequence[Value], outputs: Sequence[Value]
) -> None:
    sequence, results = inputs[0], outputs[0]
    states = [dequantize(builder, state, 1.0, 0) for state in inputs[1:]]
    hidden = states[0]
    with builder.loop(range(sequence.shape[0])[:: -1 if op.reverse else 1], results) as time:
        stored = builder.take(sequence, 0, time).reshape(sequence.shape[1:])
        x = dequantize(builder, stored, 1.0, op.input.zero_point)
        gates = _project(builder, op.from_input, x, hidden.shape[1])
        recalled = _project(builder, op.from_hidden, hidden, hidden.shape[1])
        if isinstance(op, ir.Lstm):
            _lstm_step(builder, op, builder.binary("add", gates, recalled, out=gates), *states)
        else:
            _gru_step(builder, op, gates, recalled, hidden)
        row = builder.temporary((1, *hidden.shape), "int8")
        steps = builder.binary("mul", hidden, op.rescale.factor)
        store(builder, steps, op.output.zero_point, op.clamp, row)
        arguments = (results, OptionalTensors((time,)), row, False, results)
        builder.instructions.append(KernelCall("aten::index_put_", arguments))
    for state, out in zip(states, outputs[1:], strict=True):
        store(builder, state, 0, _INT16, out)


def _project(builder: Builder, projection: ir.Projection, x: Value, size: int) -> Value:
    """Gives [gates, N, H], in which each gate is contiguous."""
    factor = np.broadcast_to(projection.rescale.factor / 2**12, projection.bias.shape)
    weights = builder.constant(projection.weights.T * factor, "float32")
    bias = builder.constant(projection.bias * factor, "float32")
    batch, gates = x.shape[0], bias.size // size
    total = builder.temporary((batch, bias.size))
    builder.call("aten::addmm.out", bias, x, weights, 1, 1, out=total)
    if batch == 1:
        return total.reshape((gates, 1, size))
    by_gate = builder.temporary((gates, batch, size))
    source = total.reshape((batch, gates, size))
    return builder.call("aten::permute_copy.out", source, (1, 0, 2), out=by_gate)


def _gate(gates: Value, index: int) -> Value:
    return gates.rows(index).reshape(gates.shape[1:])


def _apply(builder: Builder, function: str, value: Value) -> Value:
    """In place."""
    return builder.call(f"aten::{function}.out", value, out=value)


def _lstm_step(builder: Builder, op: ir.Lstm, gates: Value, hidden: Value, cell: Value) -> None:
    admit, forget, candidate, emit = (
        _apply(builder, "tanh" if index == 2 else "sigmoid", _gate(gates, index))
        for index in range(4)
    )
    builder.binary("mul", admit, candidate, out=admit)
    builder.binary("mul", admit, op.to_cell.factor * 2**30, out=admit)
    builder.binary("mul", cell, forget, out=cell)
    clamp(builder, builder.binary("add", cell, admit, out=cell), *_INT16)
    _apply(builder, "tanh", builder.binary("mul", cell, op.from_cell.factor / 2**12, out=hidden))
    builder.binary("mul", hidden, emit, out=hidden)
    clamp(builder, builder.binary("mul", hidden, op.to_hidden.factor * 2**30, out=hidden), *_INT16)


def _gru_step(
    builder: Builder, op: ir.Recurrent, gates: Value, recalled: Value, hidden: Value
) -> None:
    both = gates.rows(0, 2)
    _apply(builder, "sigmoid", builder.binary("add", both, recalled.rows(0, 2), out=both))
    reset, update, fresh = (_gate(gates, index) for index in range(3))
    builder.binary("mul", reset, _gate(recalled, 2), out=reset)
    _apply(builder, "tanh", builder.binary("add", fresh, reset, out=fresh))
    clamp(builder, builder.binary("mul", fresh, op.to_hidden.factor * 2**15, out=fresh), *_INT16)
    builder.binary("sub", hidden, fresh, out=hidden)
    builder.binary("mul", hidden, update, out=hidden)
    builder.binary("add", hidden, fresh, out=hidden)
