"""Elementwise arithmetic and lookup tables."""

from mcu_core import ir, lowering
from mcu_core.codegen.portable import elementwise as portable
from mcu_core.codegen.portable.sources import kernel_from
from mcu_core.ir.random import elementwise as random
from mcu_core.stages.operator import Lowering, Operator

OPERATORS = [
    Operator(
        ir.Add,
        portable=kernel_from(portable.add),
        lowerings=lambda: [
            Lowering("add", lowering.elementwise.add),
            Lowering("sub", lowering.elementwise.add),
        ],
        draw=random.add,
    ),
    Operator(
        ir.Mul,
        portable=kernel_from(portable.mul),
        lowerings=lambda: [
            Lowering("mul", lowering.elementwise.mul),
            Lowering("addcmul", lowering.elementwise.affine),
        ],
        draw=random.mul,
    ),
    Operator(
        ir.Minimum,
        portable=kernel_from(portable.extremum),
        lowerings=lambda: [Lowering("minimum", lowering.elementwise.extremum)],
        draw=random.minimum,
    ),
    Operator(
        ir.Maximum,
        portable=kernel_from(portable.extremum),
        lowerings=lambda: [Lowering("maximum", lowering.elementwise.extremum)],
        draw=random.maximum,
    ),
    Operator(ir.Requantize, portable=kernel_from(portable.requantize), draw=random.requantize),
    Operator(
        ir.Prelu,
        portable=kernel_from(portable.prelu),
        lowerings=lambda: [Lowering("prelu", lowering.elementwise.prelu)],
        draw=random.prelu,
    ),
    Operator(ir.Lookup, portable=kernel_from(portable.lookup), draw=random.lookup),
]
