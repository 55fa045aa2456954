"""Comparisons, selection, casts, and arithmetic on plain integers. A bool is int8 0 or 1."""

import numpy as np

from mcu_core import ir
from mcu_core.frontend.importers.tflite.call import COMPARISONS, Call, Rules, require
from mcu_core.frontend.importers.tflite.integer.builder import IntegerBuilder, grid_of
from mcu_core.frontend.importers.tflite.integer.operands import aligned, all_values
from mcu_core.frontend.importers.tflite.movement.shapes import choice_shape
from mcu_core.ir.grids import Grid
from mcu_core.ir.ops.integers import IntegerArithmetic, Select

rules = Rules()

# What these do on tensors that are not quantized.
PLAIN_FUNCTIONS = {
    "ADD": "add",
    "SUB": "sub",
    "MUL": "mul",
    "DIV": "trunc_divide",
    "FLOOR_DIV": "floor_divide",
    "FLOOR_MOD": "remainder",
    "LOGICAL_AND": "bitwise_and",
    "LOGICAL_OR": "bitwise_or",
}


def _exact(b: IntegerBuilder, call: Call, function: str, *operands: ir.Tensor) -> ir.Tensor:
    inputs, shape = aligned(b, operands)
    wraps = call.output.dtype != "int64"  # which is stored as int32, and so may not fit
    return b.emit(
        IntegerArithmetic, inputs, shape, grid_of(call.output), function=function, wraps=wraps
    )


@rules.on("FLOOR_DIV", "FLOOR_MOD", "LOGICAL_AND", "LOGICAL_OR")
def plain_arithmetic(b: IntegerBuilder, call: Call) -> ir.Tensor:
    require(not call.output.is_quantized, "it does not take quantized tensors")
    require(call.output.dtype not in ("int8", "uint8", "int16"), "it takes only quantized tensors")
    require(not call["fused_activation_function"], "it has a fused activation")
    return _exact(b, call, PLAIN_FUNCTIONS[call.kind], b.operand(call, 0), b.operand(call, 1))


def _with_zero(b: IntegerBuilder, call: Call, function: str) -> ir.Tensor:
    zero = b.inner([1], Grid(1.0), np.zeros(1))
    return _exact(b, call, function, b.operand(call, 0), zero)


rules["LOGICAL_NOT"] = lambda b, call: _with_zero(b, call, "eq")
rules["CAST"] = lambda b, call: _with_zero(b, call, "ne" if call.output.dtype == "bool" else "add")


@rules.on(*COMPARISONS)
def _compare(b: IntegerBuilder, call: Call) -> ir.Tensor:
    sides = [b.operand(call, index) for index in (0, 1)]
    if not call.tensor(0).is_quantized or {x.dtype for x in sides} != {"int8"}:
        require(grid_of(sides[0]) == grid_of(sides[1]), "its inputs are quantized differently")
    else:
        # TFLite compares real values in 256ths. Their ranks among both sides' values fit int16.
        real = [ir.Rescale.of(x.scale).apply(all_values(x) << 8) for x in sides]
        ranks = np.unique(np.concatenate(real), return_inverse=True)[1].reshape(2, 256)
        grid = Grid(1.0, 0, "int16")
        sides = [
            b.emit(ir.Lookup, [x], x.shape, grid, table=own.astype(np.int16))
            for x, own in zip(sides, ranks, strict=True)
        ]
    return _exact(b, call, COMPARISONS[call.kind], *sides)


@rules.on("SELECT", "SELECT_V2")
def _select(b: IntegerBuilder, call: Call) -> ir.Tensor:
    """It takes the stored values, whatever their scales."""
    grid = grid_of(call.output)
    condition, *sides = (b.operand(call, index) for index in range(3))
    condition = b.reshape(condition, choice_shape(call, condition.shape, sides[0].shape))
    inputs, shape = aligned(b, [condition, *(b.view(x, x.shape, grid) for x in sides)])
    return b.emit(Select, inputs, shape, grid)
