"""Softmax and log-softmax."""

import lazy_loader

from mcu_core import ir
from mcu_core.codegen.portable import normalization as portable
from mcu_core.codegen.portable.sources import kernel_from
from mcu_core.ir.random import elementwise as random
from mcu_core.stages.operator import Lowering, Operator

# It imports torch, and so loads on first use.
lower = lazy_loader.load("mcu_core.lowering.normalization", suppress_warning=True)

OPERATORS = [
    Operator(
        ir.Softmax,
        portable=kernel_from(portable.softmax),
        lowerings=lambda: [Lowering("softmax", lower.softmax)],
        draw=random.softmax,
    ),
    Operator(
        ir.LogSoftmax,
        portable=kernel_from(portable.log_softmax),
        lowerings=lambda: [Lowering("log_softmax", lower.log_softmax)],
        draw=random.log_softmax,
    ),
]
