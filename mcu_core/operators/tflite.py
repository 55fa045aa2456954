"""Operators that only .tflite files have, because they round as TFLite Micro's kernels do."""

from mcu_core.codegen.portable import tflite as portable
from mcu_core.codegen.portable.sources import kernel_from
from mcu_core.ir.ops.tflite_elementwise import Difference, Divide, IntegerPrelu, WideSigmoid
from mcu_core.ir.ops.tflite_rows import CoarseLogSoftmax, FineSoftmax, L2Normalize
from mcu_core.ir.ops.tflite_weighted import SequenceLstm, Svdf, WrappingConv2d
from mcu_core.ir.random import tflite as random
from mcu_core.stages.operator import Operator

OPERATORS = [
    Operator(Difference, portable=kernel_from(portable.difference), draw=random.difference),
    Operator(Divide, portable=kernel_from(portable.divide), draw=random.divide),
    Operator(IntegerPrelu, portable=kernel_from(portable.integer_prelu), draw=random.integer_prelu),
    Operator(WideSigmoid, portable=kernel_from(portable.wide_sigmoid), draw=random.wide_sigmoid),
    Operator(
        CoarseLogSoftmax,
        portable=kernel_from(portable.coarse_log_softmax),
        draw=random.coarse_log_softmax,
    ),
    Operator(FineSoftmax, portable=kernel_from(portable.fine_softmax), draw=random.fine_softmax),
    Operator(L2Normalize, portable=kernel_from(portable.l2_normalize), draw=random.l2_normalize),
    Operator(SequenceLstm, portable=kernel_from(portable.sequence_lstm), draw=random.sequence_lstm),
    Operator(Svdf, portable=kernel_from(portable.svdf), draw=random.svdf),
    Operator(
        WrappingConv2d, portable=kernel_from(portable.wrapping_conv2d), draw=random.wrapping_conv2d
    ),
]
