"""What the rules for quantized arithmetic share: checked operands, clamps and tables."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.frontend.importers.tflite.call import Call, FloatOperatorError, require
from mcu_core.frontend.importers.tflite.integer.builder import IN_FLOAT, IntegerBuilder, grid_of
from mcu_core.frontend.importers.tflite.model import FileTensor
from mcu_core.frontend.importers.tflite.movement.shapes import with_rank
from mcu_core.frontend.importers.tflite.windows import activation_limits
from mcu_core.ir.grids import Grid
from mcu_core.ir.ops.wide_softmax import round_half_away


def checked_grid(tensor: FileTensor, *dtypes: str) -> Grid:
    """The quantization of an activation, which is int8 or int16 unless `dtypes` say otherwise."""
    if tensor.is_float:
        raise FloatOperatorError(IN_FLOAT)
    old = "TFLite Micro has no uint8 kernels either: convert the model with int8 activations"
    require(tensor.dtype != "uint8", old)
    require(tensor.dtype in (dtypes or ("int8", "int16")), f"it does not take {tensor.dtype}")
    require(tensor.is_quantized, "it takes only quantized tensors")
    require(tensor.dtype == "int8" or not tensor.zero_point, "an int16 zero point is not 0")
    return grid_of(tensor)


def activation(b: IntegerBuilder, call: Call, index: int, *dtypes: str) -> ir.Tensor:
    """An input of at least one axis, which has the type of the operator's output."""
    checked_grid(call.tensor(index), *dtypes)
    checked_grid(call.output, call.tensor(index).dtype)
    x = b.operand(call, index)
    return b.reshape(x, x.shape)


def aligned(b: IntegerBuilder, operands: Sequence[ir.Tensor]) -> tuple[list[ir.Tensor], Any]:
    """The operands with one rank, and the shape that they broadcast to."""
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    return [with_rank(b, x, len(shape)) for x in operands], shape


def stored_limits(grid: Grid, limits: tuple[float, float]) -> tuple[int, int]:
    steps = round_half_away(np.array(limits, np.float32) / np.float32(grid.scale))
    low, high = np.clip(steps.astype(np.float64) + grid.zero_point, *grid.limits)
    return int(low), int(high)


def fused_clamp(call: Call) -> tuple[int, int]:
    return stored_limits(grid_of(call.output), activation_limits(call))


def all_values(x: ir.Tensor) -> Array:
    """Every value that the tensor can hold, less its zero point."""
    return np.arange(x.limits[0], x.limits[1] + 1) - x.zero_point


def lookup(
    b: IntegerBuilder, x: ir.Tensor, grid: Grid, function: Callable[[Array], Array]
) -> ir.Tensor:
    """A function from a centred 8-bit value to a stored one, which is then saturated."""
    table = np.clip(function(all_values(x)), *grid.limits).astype(grid.dtype)
    return b.emit(ir.Lookup, [x], x.shape, grid, table=table)


def power_of_two(scale: float) -> int | None:
    """The exponent, if the scale is as near to a power of two as TFLite asks."""
    exponent = round(math.log2(scale))
    return exponent if abs(math.log2(scale) - exponent) < 1e-3 else None
