"""LSTM and SVDF layers, which keep their state in variable tensors."""

import math

import numpy as np

from mcu_core import ir
from mcu_core.frontend.importers.tflite.call import Call, Rules
from mcu_core.frontend.importers.tflite.integer.builder import IntegerBuilder, grid_of
from mcu_core.frontend.importers.tflite.integer.operands import activation, checked_grid
from mcu_core.frontend.importers.tflite.integer.weighted import int8_weights, product_rescale
from mcu_core.frontend.importers.tflite.lstm import (
    BIASES,
    CELL,
    HIDDEN,
    HIDDEN_WEIGHTS,
    INPUT_WEIGHTS,
    require_plain_lstm,
)
from mcu_core.ir.ops.tflite_weighted import SequenceLstm, Svdf

rules = Rules()


def _to_gates(call: Call, source: int, weights: range) -> ir.Rescale:
    rescales = [product_rescale(call.tensor(source), call.tensor(i), 2.0**-12) for i in weights]
    return ir.Rescale(
        np.concatenate([rescale.multiplier for rescale in rescales]),
        np.concatenate([rescale.shift for rescale in rescales]),
    )


@rules.on("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(b: IntegerBuilder, call: Call) -> ir.Tensor:
    require_plain_lstm(call)
    order = (0, 1, 2) if call["time_major"] else (1, 0, 2)
    x = b.transpose(activation(b, call, 0), order)
    hidden_grid, cell_grid = checked_grid(call.tensor(HIDDEN)), checked_grid(call.tensor(CELL))
    hidden, cell = b.operand(call, HIDDEN), b.operand(call, CELL)
    sequence = b.inner((*x.shape[:2], hidden.shape[-1]), hidden_grid)
    last_hidden, last_cell = b.inner(hidden.shape, hidden_grid), b.inner(cell.shape, cell_grid)
    clip = int(min(call["cell_clip"] / cell.scale, 32767))
    b.add(
        SequenceLstm,
        [x, hidden, cell],
        [sequence, last_hidden, last_cell],
        input_weights=np.stack([int8_weights(call, index) for index in INPUT_WEIGHTS]),
        hidden_weights=np.stack([int8_weights(call, index) for index in HIDDEN_WEIGHTS]),
        bias=np.stack([call.constant(index) for index in BIASES]).astype(np.int64, casting="safe"),
        from_input=_to_gates(call, 0, INPUT_WEIGHTS),
        from_hidden=_to_gates(call, HIDDEN, HIDDEN_WEIGHTS),
        keep_cell=ir.Rescale.of(2.0**-15),
        to_cell=ir.Rescale.of(2.0**-30 / cell.scale),
        cell_shift=round(math.log2(cell.scale)) + 12,
        cell_clamp=(-clip, clip) if call["cell_clip"] > 0 else cell.limits,
        rescale=ir.Rescale.of(2.0**-30 / hidden.scale),
        clamp=hidden.limits,
    )
    call.assign(HIDDEN, last_hidden)
    call.assign(CELL, last_cell)
    return b.transpose(sequence, order)


@rules.on("SVDF")
def _svdf(b: IntegerBuilder, call: Call) -> ir.Tensor:
    """As in TFLite Micro, the output's range stands in for the fused activation."""
    x, grid, times = activation(b, call, 0, "int8"), grid_of(call.output), call.constant(2)
    state_grid, units = checked_grid(call.tensor(4)), len(times) // call["rank"]
    state = b.reshape(b.operand(call, 4), (x.shape[0], *times.shape))
    output, memory = b.inner((x.shape[0], units), grid), b.inner(state.shape, state_grid)
    source, features, weights, stored = (call.tensor(index).scale for index in (0, 1, 2, 4))
    b.add(
        Svdf,
        [x, state],
        [output, memory],
        feature_weights=int8_weights(call, 1),
        time_weights=times,
        bias=call.constant(3) if call.has(3) else np.zeros(units, np.int32),
        to_state=ir.Rescale.of(source * features / stored),
        rescale=ir.Rescale.of(stored * weights / grid.scale),
    )
    call.assign(4, memory)
    return output
