"""Operators that move values without changing them."""

from mcu_core import ir, lowering
from mcu_core.codegen.portable import movement as portable
from mcu_core.codegen.portable.sources import kernel_from
from mcu_core.ir.random import spatial as random
from mcu_core.stages.operator import Lowering, Operator

OPERATORS = [
    Operator(
        ir.Reshape,
        lowerings=lambda: [
            Lowering("reshape", lowering.movement.reshape),
            Lowering("_to_copy", lowering.movement.cast),
            Lowering("mcuflow::to_fixed_point", lowering.movement.to_fixed_point),
            Lowering(
                "mcuflow::from_fixed_point", lowering.movement.from_fixed_point, writes_int16=True
            ),
        ],
    ),
    Operator(
        ir.Transpose,
        portable=kernel_from(portable.transpose),
        lowerings=lambda: [Lowering("permute", lowering.movement.permute)],
        draw=random.transpose,
    ),
    Operator(
        ir.Slice,
        portable=kernel_from(portable.rearrangement),
        lowerings=lambda: [
            Lowering("slice", lowering.movement.slice_),
            Lowering("expand", lowering.movement.expand),
        ],
        draw=random.slice_,
    ),
    Operator(
        ir.Gather,
        portable=kernel_from(portable.gather),
        lowerings=lambda: [Lowering("index_select", lowering.movement.index_select)],
        draw=random.gather,
    ),
    Operator(
        ir.Pad,
        portable=kernel_from(portable.rearrangement),
        lowerings=lambda: [Lowering("constant_pad_nd", lowering.movement.pad)],
        draw=random.pad,
    ),
    Operator(
        ir.Concat,
        portable=kernel_from(portable.rearrangement),
        lowerings=lambda: [Lowering("cat", lowering.movement.cat)],
        draw=random.concat,
    ),
]
