"""Convolutions, products, pools and softmax on int16. `ir/ops/wide.py` has the arithmetic."""

from mcu_core.codegen.portable import wide as portable
from mcu_core.codegen.portable.sources import kernel_from
from mcu_core.ir.ops import wide
from mcu_core.ir.ops.wide_softmax import WideSoftmax
from mcu_core.ir.random import wide as random
from mcu_core.stages.operator import Operator

OPERATORS = [
    Operator(wide.WideConv2d, portable=kernel_from(portable.conv2d), draw=random.conv2d),
    Operator(
        wide.WideDepthwiseConv2d,
        portable=kernel_from(portable.depthwise_conv2d),
        draw=random.depthwise_conv2d,
    ),
    Operator(
        wide.WideTransposeConv2d,
        portable=kernel_from(portable.transpose_conv2d),
        draw=random.transpose_conv2d,
    ),
    Operator(wide.WideLinear, portable=kernel_from(portable.linear), draw=random.linear),
    Operator(wide.WideMatmul, portable=kernel_from(portable.matmul), draw=random.matmul),
    Operator(wide.WideMaxPool, portable=kernel_from(portable.pool), draw=random.max_pool),
    Operator(wide.WideAvgPool, portable=kernel_from(portable.pool), draw=random.avg_pool),
    Operator(WideSoftmax, portable=kernel_from(portable.softmax), draw=random.softmax),
]
