"""Which generator an operator's shape goes to."""

from mcu_core import ir
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.thumb.convolution import convolution, transposed_convolution
from mcu_cortex_m.kernels.thumb.depthwise import depthwise
from mcu_cortex_m.kernels.thumb.elementwise import combiner_for, elementwise
from mcu_cortex_m.kernels.thumb.emit import Style
from mcu_cortex_m.kernels.thumb.matrix_vector import is_one_row, matrix_vector
from mcu_cortex_m.kernels.thumb.pooling import pool, reduction
from mcu_cortex_m.kernels.thumb.recurrent import recurrent
from mcu_cortex_m.kernels.thumb.transpose import transpose


def select(op: ir.Op, style: Style) -> Kernel | None:
    tensors = (*op.inputs, *op.outputs)
    if not all(tensor.size for tensor in tensors):
        return None
    weighted = op.conv if isinstance(op, ir.ConvAdd) else op
    if isinstance(weighted, ir.Weighted) and weighted.weights.min() < -127:
        return None  # two of these would not fit in a halfword
    match op:
        case ir.Lstm() | ir.Gru():
            return recurrent(op, style)
        case _ if any(tensor.dtype != "int8" for tensor in tensors):
            return None
        case ir.Conv2d() | ir.Linear():
            return matrix_vector(op, style) if is_one_row(op) else convolution(op, style)
        case ir.ConvAdd() if op.conv.groups == 1 and not is_one_row(op.conv):
            adder = combiner_for(op.add, style)
            return convolution(op.conv, style, adder) if adder else None
        case ir.TransposeConv2d():
            return transposed_convolution(op, style)
        case ir.DepthwiseConv2d():
            return depthwise(op, style)
        case ir.Add() | ir.Mul():
            return elementwise(op, style)
        case ir.Pool():
            return pool(op, style)
        case ir.ReduceMax() | ir.ReduceSum():
            return reduction(op, style)
        case ir.Transpose():
            return transpose(op, style)
    return None
