"""Pools, reductions and resampling."""

from mcu_core import ir, lowering
from mcu_core.codegen.portable import pooling as portable
from mcu_core.codegen.portable.sources import kernel_from
from mcu_core.ir.random import spatial as random
from mcu_core.stages.operator import Lowering, Operator

OPERATORS = [
    Operator(
        ir.MaxPool,
        portable=kernel_from(portable.pool),
        lowerings=lambda: [Lowering("max_pool2d", lowering.pooling.max_pool)],
        draw=random.max_pool,
    ),
    Operator(
        ir.AvgPool,
        portable=kernel_from(portable.pool),
        lowerings=lambda: [Lowering("avg_pool2d", lowering.pooling.average_pool)],
        draw=random.avg_pool,
    ),
    Operator(
        ir.Resample,
        portable=kernel_from(portable.resample),
        lowerings=lambda: [
            Lowering("adaptive_avg_pool2d", lowering.pooling.adaptive_average_pool),
            Lowering("upsample_bilinear2d", lowering.pooling.bilinear),
        ],
        draw=random.resample,
    ),
    Operator(
        ir.ReduceSum,
        portable=kernel_from(portable.reduction),
        lowerings=lambda: [
            Lowering("sum", lowering.pooling.sum_or_mean),
            Lowering("mean", lowering.pooling.sum_or_mean),
        ],
        draw=random.reduce_sum,
    ),
    Operator(
        ir.ReduceMax,
        portable=kernel_from(portable.reduction),
        lowerings=lambda: [Lowering("amax", lowering.pooling.amax)],
        draw=random.reduce_max,
    ),
    Operator(
        ir.Argmax,
        portable=kernel_from(portable.reduction),
        lowerings=lambda: [Lowering("argmax", lowering.pooling.argmax)],
        draw=random.argmax,
    ),
]
