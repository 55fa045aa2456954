"""LSTM and GRU as a loop of ExecuTorch's portable int64 kernels, with the reference's bytes."""

from collections.abc import Sequence

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.codegen.pte.builder import Builder, Value
from mcu_core.codegen.pte.control import write_rows
from mcu_core.codegen.pte.integers import finish, rescaled, shifted_half_up
from mcu_core.codegen.pte.portable import interpolate
from mcu_core.ir.ops.recurrent import SIGMOID_TABLE, TANH_TABLE


def emit_recurrent(
    builder: Builder, op: ir.Recurrent, inputs: Sequence[Value], outputs: Sequence[Value]
) -> None:
    sequence, results = inputs[0], outputs[0]
    states = [_widened(builder, state) for state in inputs[1:]]
    with builder.loop(range(sequence.shape[0])[:: -1 if op.reverse else 1], results) as time:
        x = _widened(builder, builder.take(sequence, 0, time).reshape(sequence.shape[1:]))
        builder.binary("sub", x, op.input.zero_point, out=x)
        given = _gates(builder, op.from_input, x, op.gates)
        recalled = _gates(builder, op.from_hidden, states[0], op.gates)
        if isinstance(op, ir.Lstm):
            _lstm_step(builder, op, given, recalled, *states)
        else:
            _gru_step(builder, op, given, recalled, states[0])
        row = builder.temporary((1, *states[0].shape), "int8")
        finish(builder, op, builder.copy(states[0], builder.temporary(row.shape, "int64")), row)
        write_rows(builder, results, [time], row)
    for state, out in zip(states, outputs[1:], strict=True):
        builder.cast(state, out)


def _widened(builder: Builder, x: Value) -> Value:
    return builder.cast(x, builder.temporary(x.shape, "int64"))


def _gates(builder: Builder, projection: ir.Projection, x: Value, count: int) -> list[Value]:
    sums = builder.temporary((x.shape[0], len(projection.weights)), "int64")
    builder.call("aten::mm.out", x, builder.constant(projection.weights.T, "int64"), out=sums)
    rescaled(builder, builder.binary("add", sums, projection.bias, out=sums), projection.rescale)
    columns = np.split(np.arange(sums.shape[1]), count)
    return [builder.take(sums, 1, builder.constant(each, "int32")) for each in columns]


def _saturated(builder: Builder, x: Value, out: Value | None = None) -> Value:
    return builder.call("aten::clamp.out", x, -(2**15), 2**15 - 1, out=out or x)


def _looked_up(builder: Builder, table: Array, x: Value) -> Value:
    result = builder.temporary(x.shape, "int64")
    interpolate(builder, _saturated(builder, x).flatten(), table.astype(np.int32), result.flatten())
    return result


def _gated(builder: Builder, gate: Value, x: Value) -> Value:
    """`sigmoid(gate) * x`, with 15 more bits than `x`."""
    return builder.binary("mul", _looked_up(builder, SIGMOID_TABLE, gate), x)


def _lstm_step(
    builder: Builder,
    op: ir.Lstm,
    given: list[Value],
    recalled: list[Value],
    hidden: Value,
    cell: Value,
) -> None:
    pairs = zip(given, recalled, strict=True)
    admit, forget, candidate, emit = (builder.binary("add", *pair) for pair in pairs)
    kept = shifted_half_up(builder, _gated(builder, forget, cell), 15)
    fresh = _gated(builder, admit, _looked_up(builder, TANH_TABLE, candidate))
    total = builder.binary("add", kept, rescaled(builder, fresh, op.to_cell))
    _saturated(builder, total, out=cell)
    level = rescaled(builder, builder.copy(cell, total), op.from_cell)
    shown = _gated(builder, emit, _looked_up(builder, TANH_TABLE, level))
    _saturated(builder, rescaled(builder, shown, op.to_hidden), out=hidden)


def _gru_step(
    builder: Builder, op: ir.Recurrent, given: list[Value], recalled: list[Value], hidden: Value
) -> None:
    reset, update = (builder.binary("add", given[i], recalled[i]) for i in (0, 1))
    remembered = shifted_half_up(builder, _gated(builder, reset, recalled[2]), 15)
    candidate = _looked_up(builder, TANH_TABLE, builder.binary("add", given[2], remembered))
    fresh = _saturated(builder, rescaled(builder, candidate, op.to_hidden))
    change = _gated(builder, update, builder.binary("sub", hidden, fresh))
    builder.binary("add", fresh, shifted_half_up(builder, change, 15), out=hidden)
