"""Convolutions, linear layers and matrix products."""

from mcu_core import ir, lowering
from mcu_core.codegen.portable import weighted as portable
from mcu_core.codegen.portable.sources import kernel_from
from mcu_core.ir.random import weighted as random
from mcu_core.stages.operator import Lowering, Operator

OPERATORS = [
    Operator(
        ir.Conv2d,
        portable=kernel_from(portable.conv2d),
        lowerings=lambda: [Lowering("conv2d", lowering.weighted.conv2d)],
        draw=random.conv2d,
    ),
    Operator(
        ir.DepthwiseConv2d,
        portable=kernel_from(portable.depthwise_conv2d),
        draw=random.depthwise_conv2d,
    ),
    Operator(ir.ConvAdd, portable=kernel_from(portable.conv_add), draw=random.conv_add),
    Operator(
        ir.TransposeConv2d,
        portable=kernel_from(portable.transpose_conv2d),
        lowerings=lambda: [Lowering("conv_transpose2d", lowering.weighted.conv_transpose2d)],
        draw=random.transpose_conv2d,
    ),
    Operator(
        ir.Linear,
        portable=kernel_from(portable.linear),
        lowerings=lambda: [Lowering("linear", lowering.weighted.linear)],
        draw=random.linear,
    ),
    Operator(
        ir.Matmul,
        portable=kernel_from(portable.matmul),
        lowerings=lambda: [Lowering("matmul", lowering.weighted.matmul)],
        draw=random.matmul,
    ),
]
