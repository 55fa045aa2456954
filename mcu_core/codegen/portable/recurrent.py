"""LSTM and GRU. One loop serves every sequence length."""

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.codegen.c_text import Fields, struct
from mcu_core.codegen.portable.rescaling import pairs, range_fields
from mcu_core.codegen.portable.sources import Code
from mcu_core.ir import Lstm, Recurrent
from mcu_core.ir.analysis.overlap import row_lead
from mcu_core.ir.ops.recurrent import SIGMOID_TABLE, TANH_TABLE
from mcu_core.stages.kernels import KernelContext


def recurrent(op: Recurrent, context: KernelContext) -> Code:
    steps, batch, inputs = op.input.shape
    rows, units = op.from_hidden.weights.shape
    gates = rows // units

    def by_unit(values: Array) -> Array:
        return values.reshape(gates, units, -1).swapaxes(0, 1).reshape(units, -1)

    projections = (op.from_input, op.from_hidden)
    offsets = op.input.zero_point * op.from_input.weights.sum(axis=1, dtype=np.int64)
    biases = (op.from_input.bias - offsets, op.from_hidden.bias)
    others = [
        op.to_hidden,
        op.rescale,
        *((op.to_cell, op.from_cell) if isinstance(op, Lstm) else ()),
    ]
    rescales = np.hstack(
        [by_unit(pairs(projection.rescale.for_channels(rows))) for projection in projections]
        + [pairs(rescale.for_channels(units)) for rescale in others]
    )
    is_shared = bool((rescales == rescales[0]).all())
    constants = {
        "weights": np.hstack([by_unit(p.weights) for p in projections]).astype(np.int8),
        "bias": np.hstack([by_unit(bias) for bias in biases]).astype(np.int32),
        "rescales": rescales[0] if is_shared else rescales,
        "tables": np.stack([SIGMOID_TABLE, TANH_TABLE]),
    }
    fields: Fields = {
        "gates": gates,
        "steps": steps,
        "batch": batch,
        "inputs": inputs,
        "units": units,
        "reverse": op.reverse,
        "rescale_step": 0 if is_shared else rescales.shape[1],
        "range": range_fields(op),
    }
    cell = "output2" if isinstance(op, Lstm) else "NULL"
    lines = [
        struct("mcu_recurrent_params", "params", fields),
        *(f"memcpy(output{i}, input{i}, {2 * batch * units});" for i in range(1, len(op.inputs))),
        f"mcu_recurrent(&params, input0, output0, output1, {cell}, (int16_t *)scratch,",
        "    weights, bias, rescales, tables);",
    ]
    overlap = {} if op.reverse else {0: row_lead(steps * batch, inputs, units)}
    return Code(lines, ["recurrent"], constants, overlap, scratch_bytes=2 * units)
