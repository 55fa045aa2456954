"""Comparisons and selections, in arithmetic, because U55 and U65 have no booleans."""

import numpy as np

from mcu_core.ir.analysis.branches import is_branch_end
from mcu_core.ir.ops.integers import COMPARISONS, FUNCTIONS, IntegerArithmetic, Select
from mcu_ethos_u.tosa.builder import Builder, Value, as_image, refuse_unless
from mcu_ethos_u.tosa.elementwise import byte_lookup, centred, multiplied

_STEPS = np.arange(-128, 128)


def _images(b: Builder, op: IntegerArithmetic | Select, values: tuple[Value, ...]) -> list[Value]:
    narrow = all(tensor.dtype in ("int8", "int16") for tensor in op.inputs)
    refuse_unless(narrow, "the host core works on counters and indices")
    return [
        b.whole(b.reshape(x, as_image(t.shape)), "CONCAT")
        for x, t in zip(values, op.inputs, strict=True)
    ]


def compare(b: Builder, op: IntegerArithmetic, *values: Value) -> Value:
    """The difference keeps its sign when it saturates to int8, and a table does the rest."""
    is_comparison = op.function in COMPARISONS and op.output.dtype == "int8"
    refuse_unless(is_comparison, "the host core works on counters and indices")
    difference = b.op("SUB", [centred(b, x, 0) for x in _images(b, op, values)])
    table = FUNCTIONS[op.function](_STEPS, np.array(0)).astype(np.int8)
    return byte_lookup(b, b.convert(difference, "int8"), "int8", table)


def select(b: Builder, op: Select, *values: Value) -> Value:
    """`otherwise + mask * (chosen - otherwise)`."""
    refuse_unless(not is_branch_end(op), "the host core decides which branch runs")
    condition, chosen, otherwise = _images(b, op, values)
    if condition.data is None:
        mask = multiplied(b, byte_lookup(b, condition, "int8", (_STEPS != 0).astype(np.int8)), 0)
    else:
        mask = b.constant(condition.data != 0, "int32")
    base = multiplied(b, otherwise, 0)
    change = b.multiply(mask, b.op("SUB", [multiplied(b, chosen, 0), base]))
    return b.convert(b.op("ADD", [base, change]), chosen.dtype)
