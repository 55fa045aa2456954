"""Which generator an operator's shape goes to."""

from mcu_core import ir
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.thumb.emit import Style
from mcu_cortex_m.kernels.thumb.matrix_vector import is_one_row
from mcu_cortex_m.kernels.thumb1.addition import adder_for, addition
from mcu_cortex_m.kernels.thumb1.convolution import (
    convolution,
    matrix_vector,
    transposed_convolution,
)
from mcu_cortex_m.kernels.thumb1.depthwise import depthwise


def select(op: ir.Op, style: Style) -> Kernel | None:
    if not all(tensor.size and tensor.dtype == "int8" for tensor in (*op.inputs, *op.outputs)):
        return None
    match op:
        case ir.Conv2d() | ir.Linear():
            return matrix_vector(op, style) if is_one_row(op) else convolution(op, style)
        case ir.ConvAdd() if op.conv.groups == 1 and not is_one_row(op.conv):
            adder = adder_for(op.add, style)
            return convolution(op.conv, style, adder) if adder else None
        case ir.TransposeConv2d():
            return transposed_convolution(op, style)
        case ir.DepthwiseConv2d():
            return depthwise(op, style)
        case ir.Add():
            return addition(op, style)
    return None
