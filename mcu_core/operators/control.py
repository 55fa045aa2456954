"""The operators of counters, caches, detectors and branches.

Their rules are in `frontend.decompose`, and their conformance cases in `testing.cases.control`.
"""

from mcu_core import lowering
from mcu_core.codegen.portable import integers, ranking
from mcu_core.codegen.portable.sources import kernel_from
from mcu_core.ir.ops.integers import CheckedIndex, IntegerArithmetic, Select
from mcu_core.ir.ops.ranking import NonMaxSuppression, TopK
from mcu_core.ir.ops.scatter import Scatter
from mcu_core.ir.random import control as random
from mcu_core.stages.operator import Lowering, Operator

OPERATORS = [
    Operator(
        IntegerArithmetic,
        portable=kernel_from(integers.arithmetic),
        lowerings=lambda: [Lowering("mcuflow::exact", lowering.control.exact, reads_int16=True)],
        draw=random.arithmetic,
    ),
    Operator(
        CheckedIndex,
        portable=kernel_from(integers.checked_index),
        lowerings=lambda: [Lowering("mcuflow::checked_index", lowering.control.checked_index)],
        draw=random.checked_index,
    ),
    Operator(
        Select,
        portable=kernel_from(integers.select),
        lowerings=lambda: [
            Lowering(
                "mcuflow::select",
                lowering.control.select,
                reads_int16=True,
                writes_int16=True,
                grid="all inputs",
            ),
            Lowering(
                "mcuflow::branch_input",
                lowering.control.branch_input,
                parameters=(3,),
                reads_int16=True,
                writes_int16=True,
                grid="first input",
            ),
        ],
        draw=random.select,
    ),
    Operator(
        Scatter,
        portable=kernel_from(integers.scatter),
        lowerings=lambda: [
            Lowering(
                "mcuflow::scatter",
                lowering.control.scatter,
                reads_int16=True,
                writes_int16=True,
                grid="all inputs",
            )
        ],
        draw=random.scatter,
    ),
    Operator(
        TopK,
        portable=kernel_from(ranking.top_k),
        lowerings=lambda: [Lowering("mcuflow::top_k", lowering.control.top_k, reads_int16=True)],
        draw=random.top_k,
    ),
    Operator(
        NonMaxSuppression,
        portable=kernel_from(ranking.non_max_suppression),
        lowerings=lambda: [
            Lowering("mcuflow::nms", lowering.control.nms, reads_int16=True, prefers_int16=True)
        ],
        draw=random.non_max_suppression,
    ),
]
