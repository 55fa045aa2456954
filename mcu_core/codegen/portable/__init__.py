"""Portable C for every integer operator but the reshape, which never needs code.

Convolutions and other heavy kernels are functions in `c/` that take their shapes as parameters.
Light ones are loops written for one shape.
"""

from collections.abc import Callable
from typing import Any

from mcu_core import ir
from mcu_core.base.errors import ModelError
from mcu_core.codegen.portable import (
    elementwise,
    movement,
    normalization,
    pooling,
    recurrent,
    weighted,
)
from mcu_core.codegen.portable.sources import Code, as_kernel, module_sources, with_prefix
from mcu_core.stages.kernels import Kernel, KernelContext

_WRITERS: dict[type[ir.Op], Callable[[Any, KernelContext], Code]] = {
    ir.Add: elementwise.add,
    ir.Argmax: pooling.reduction,
    ir.AvgPool: pooling.pool,
    ir.Concat: movement.concat,
    ir.Conv2d: weighted.conv2d,
    ir.ConvAdd: weighted.conv_add,
    ir.DepthwiseConv2d: weighted.depthwise_conv2d,
    ir.Gather: movement.gather,
    ir.Gru: recurrent.recurrent,
    ir.LayerNorm: normalization.layer_norm,
    ir.Linear: weighted.linear,
    ir.LogSoftmax: normalization.log_softmax,
    ir.Lookup: elementwise.lookup,
    ir.Lstm: recurrent.recurrent,
    ir.Matmul: weighted.matmul,
    ir.MaxPool: pooling.pool,
    ir.Maximum: elementwise.extremum,
    ir.Minimum: elementwise.extremum,
    ir.Mul: elementwise.mul,
    ir.Pad: movement.pad,
    ir.Prelu: elementwise.prelu,
    ir.ReduceMax: pooling.reduction,
    ir.ReduceSum: pooling.reduction,
    ir.Requantize: elementwise.requantize,
    ir.Resample: pooling.resample,
    ir.Slice: movement.slice_,
    ir.Softmax: normalization.softmax,
    ir.Transpose: movement.transpose,
    ir.TransposeConv2d: weighted.transpose_conv2d,
}


def portable_kernel(op: ir.Op, context: KernelContext) -> Kernel:
    if type(op) not in _WRITERS:
        raise ModelError(f"Layer '{op.name}' is a {op.kind}, which has no portable C kernel.")
    return as_kernel(_WRITERS[type(op)](op, context), op, context)


def copy_kernel(destination: str, source: str, nbytes: int, context: KernelContext) -> Kernel:
    """Copies between two C addresses, which may overlap."""
    return Kernel(
        name="copy",
        call=f"{with_prefix('mcu_move', context.prefix)}({destination}, {source}, {nbytes});",
        declarations=with_prefix('#include "mcu_move.h"', context.prefix),
        sources=module_sources(["move"], context),
    )
