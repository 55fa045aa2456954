"""Softmax and log-softmax."""

from mcu_core import ir, lowering
from mcu_core.codegen.portable import normalization as portable
from mcu_core.codegen.portable.sources import kernel_from
from mcu_core.ir.random import elementwise as random
from mcu_core.stages.operator import Lowering, Operator

OPERATORS = [
    Operator(
        ir.Softmax,
        portable=kernel_from(portable.softmax),
        lowerings=lambda: [Lowering("softmax", lowering.normalization.softmax)],
        draw=random.softmax,
    ),
    Operator(
        ir.LogSoftmax,
        portable=kernel_from(portable.log_softmax),
        lowerings=lambda: [Lowering("log_softmax", lowering.normalization.log_softmax)],
        draw=random.log_softmax,
    ),
]
