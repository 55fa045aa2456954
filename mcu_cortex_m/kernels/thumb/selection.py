"""Which generator an operator's shape goes to."""

from dataclasses import replace

from mcu_core import ir
from mcu_core.ir.ops.wide import WideMatmul, WidePool, WideWeighted
from mcu_core.ir.ops.wide_softmax import WideSoftmax
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.thumb.convolution import convolution, transposed_convolution
from mcu_cortex_m.kernels.thumb.depthwise import depthwise
from mcu_cortex_m.kernels.thumb.elementwise import combiner_for, elementwise
from mcu_cortex_m.kernels.thumb.emit import Style
from mcu_cortex_m.kernels.thumb.matmul import matmul
from mcu_cortex_m.kernels.thumb.matrix_vector import is_one_row, matrix_vector
from mcu_cortex_m.kernels.thumb.pooling import pool, reduction
from mcu_cortex_m.kernels.thumb.recurrent import recurrent
from mcu_cortex_m.kernels.thumb.softmax import softmax, wide_softmax
from mcu_cortex_m.kernels.thumb.transpose import transpose
from mcu_cortex_m.kernels.thumb.wide import twin_of


def select(op: ir.Op, style: Style) -> Kernel | None:
    tensors = (*op.inputs, *op.outputs)
    if not all(tensor.size for tensor in tensors):
        return None
    if isinstance(op, WideWeighted) and style.dsp:
        op, style = twin_of(op), replace(style, wide=True)
    match op:
        case ir.Lstm() | ir.Gru():
            return recurrent(op, style)
        case ir.Matmul() | WideMatmul() if style.dsp:
            return matmul(op, style)
        case ir.Softmax() if style.dsp and not style.compact:
            return softmax(op, style)
        case WideSoftmax() if style.dsp:
            return wide_softmax(op, style)
        case WidePool() if style.dsp:
            return pool(op, style)
        case ir.ReduceMax() if style.dsp and op.input.dtype == "int16":
            return reduction(op, style)
        case _ if not style.wide and any(tensor.dtype != "int8" for tensor in tensors):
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
