"""Operators that move values without changing them."""

import lazy_loader

from mcu_core import ir
from mcu_core.codegen.portable import movement as portable
from mcu_core.codegen.portable.sources import kernel_from
from mcu_core.ir.random import spatial as random
from mcu_core.stages.operator import Lowering, Operator

# It imports torch, and so loads on first use.
lower = lazy_loader.load("mcu_core.lowering.movement", suppress_warning=True)

OPERATORS = [
    Operator(
        ir.Reshape,
        lowerings=lambda: [Lowering("reshape", lower.reshape), Lowering("_to_copy", lower.cast)],
    ),
    Operator(
        ir.Transpose,
        portable=kernel_from(portable.transpose),
        lowerings=lambda: [Lowering("permute", lower.permute)],
        draw=random.transpose,
    ),
    Operator(
        ir.Slice,
        portable=kernel_from(portable.slice_),
        lowerings=lambda: [Lowering("slice", lower.slice_), Lowering("expand", lower.expand)],
        draw=random.slice_,
    ),
    Operator(
        ir.Gather,
        portable=kernel_from(portable.gather),
        lowerings=lambda: [Lowering("index_select", lower.index_select)],
        draw=random.gather,
    ),
    Operator(
        ir.Pad,
        portable=kernel_from(portable.pad),
        lowerings=lambda: [Lowering("constant_pad_nd", lower.pad)],
        draw=random.pad,
    ),
    Operator(
        ir.Concat,
        portable=kernel_from(portable.concat),
        lowerings=lambda: [Lowering("cat", lower.cat)],
        draw=random.concat,
    ),
]
