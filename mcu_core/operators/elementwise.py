"""Elementwise arithmetic and lookup tables."""

import lazy_loader

from mcu_core import ir
from mcu_core.codegen.portable import elementwise as portable
from mcu_core.codegen.portable.sources import kernel_from
from mcu_core.ir.random import elementwise as random
from mcu_core.stages.operator import Lowering, Operator

# It imports torch, and so loads on first use.
lower = lazy_loader.load("mcu_core.lowering.elementwise", suppress_warning=True)

OPERATORS = [
    Operator(
        ir.Add,
        portable=kernel_from(portable.add),
        lowerings=lambda: [Lowering("add", lower.add), Lowering("sub", lower.add)],
        draw=random.add,
    ),
    Operator(
        ir.Mul,
        portable=kernel_from(portable.mul),
        lowerings=lambda: [Lowering("mul", lower.mul), Lowering("addcmul", lower.affine)],
        draw=random.mul,
    ),
    Operator(
        ir.Minimum,
        portable=kernel_from(portable.extremum),
        lowerings=lambda: [Lowering("minimum", lower.extremum)],
        draw=random.minimum,
    ),
    Operator(
        ir.Maximum,
        portable=kernel_from(portable.extremum),
        lowerings=lambda: [Lowering("maximum", lower.extremum)],
        draw=random.maximum,
    ),
    Operator(ir.Requantize, portable=kernel_from(portable.requantize), draw=random.requantize),
    Operator(
        ir.Prelu,
        portable=kernel_from(portable.prelu),
        lowerings=lambda: [Lowering("prelu", lower.prelu)],
        draw=random.prelu,
    ),
    Operator(ir.Lookup, portable=kernel_from(portable.lookup), draw=random.lookup),
]
