"""Which generator an operator's shape goes to."""

from dataclasses import replace

from mcu_core import ir
from mcu_core.ir.ops.ring import RingOp
from mcu_core.ir.ops.tflite_weighted import SequenceLstm, Svdf
from mcu_core.ir.ops.wide import WideMatmul, WidePool, WideWeighted
from mcu_core.ir.ops.wide_softmax import WideSoftmax
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.thumb import movement
from mcu_cortex_m.kernels.thumb.convolution import convolution, transposed_convolution
from mcu_cortex_m.kernels.thumb.depthwise import depthwise
from mcu_cortex_m.kernels.thumb.elementwise import Extremum, combiner_for
from mcu_cortex_m.kernels.thumb.emit import Style
from mcu_cortex_m.kernels.thumb.functions import function_for
from mcu_cortex_m.kernels.thumb.layer_norm import layer_norm
from mcu_cortex_m.kernels.thumb.matmul import matmul
from mcu_cortex_m.kernels.thumb.matrix_vector import is_one_row, matrix_vector
from mcu_cortex_m.kernels.thumb.pooling import pool, reduction
from mcu_cortex_m.kernels.thumb.recurrent import recurrent
from mcu_cortex_m.kernels.thumb.sequence_lstm import sequence_lstm
from mcu_cortex_m.kernels.thumb.softmax import softmax, wide_softmax
from mcu_cortex_m.kernels.thumb.svdf import svdf
from mcu_cortex_m.kernels.thumb.wide import twin_of

# With dual issue, a longer search for the best order saves about a seventh of a layer's cycles.
_WORTH_A_SEARCH = 4096


def select(op: ir.Op, style: Style) -> Kernel | None:
    if not all(tensor.size for tensor in (*op.inputs, *op.outputs)):
        return None
    if style.dual_issue and op.macs >= _WORTH_A_SEARCH:
        style = replace(style, effort=8)
    if isinstance(op, ir.Lstm | ir.Gru):
        return recurrent(op, style)
    if isinstance(op, SequenceLstm):
        return sequence_lstm(op, style)
    if isinstance(op, WideWeighted):
        return _for_layer(twin_of(op), replace(style, wide=True)) if style.dsp else None
    types = {tensor.dtype for tensor in (*op.inputs, *op.outputs)}
    if style.dsp and (kernel := _needing_dsp(op, style, types)):
        return kernel
    if kernel := _for_movement(op, style):
        return kernel
    if types != {"int8"} and not (style.dsp and types <= {"int8", "int16"}):
        return None
    match op:
        case ir.Add() | ir.Mul():
            combiner = combiner_for(op, style)
            return combiner.kernel() if combiner else None
        case ir.Pool() | WidePool():
            return pool(op, style)
        case ir.ReduceMax() | ir.ReduceSum():
            return reduction(op, style)
    return _for_layer(op, style)


def _for_movement(op: ir.Op, style: Style) -> Kernel | None:
    match op:
        case ir.Transpose():
            return movement.transpose(op, style)
        case ir.Slice() | ir.Concat() | ir.Pad():
            return movement.rearrangement(op, style)
        case ir.Gather():
            return movement.gather(op, style)
        case RingOp():
            return movement.ring(op, style)
    return None


def _for_layer(op: ir.Op, style: Style) -> Kernel | None:
    match op:
        case ir.Conv2d() | ir.Linear():
            return matrix_vector(op, style) if is_one_row(op) else convolution(op, style)
        case ir.ConvAdd() if op.conv.groups == 1 and not is_one_row(op.conv):
            adder = combiner_for(op.add, style)
            return convolution(op.conv, style, adder) if adder else None
        case ir.TransposeConv2d():
            return transposed_convolution(op, style)
        case ir.DepthwiseConv2d():
            return depthwise(op, style)
    return None


def _needing_dsp(op: ir.Op, style: Style, types: set[str]) -> Kernel | None:
    match op:
        case ir.Matmul() | WideMatmul():
            return matmul(op, style)
        case ir.Softmax() if not style.compact:
            return softmax(op, style)
        case WideSoftmax():
            return wide_softmax(op, style)
        case Svdf():
            return svdf(op, style)
        case ir.LayerNorm():
            return layer_norm(op, style)
        case ir.Minimum() | ir.Maximum() if "uint8" not in types:
            return Extremum(op, style).kernel()
        case ir.Lookup() | ir.Requantize() | ir.Prelu():
            function = function_for(op, style)
            return function.kernel() if function else None
    return None
