"""Softmax and log-softmax, and loops for any operator that works along rows."""

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.codegen.c_text import block
from mcu_core.codegen.portable.rescaling import Rescaler
from mcu_core.codegen.portable.sources import Code
from mcu_core.ir import LogSoftmax, Op, Softmax
from mcu_core.ir.analysis.overlap import elementwise_lead
from mcu_core.stages.kernels import KernelContext

# A smaller Q31 power rounds to nothing, in the row's total as in the output.
_SMALLEST_POWER = 2**11


def softmax(op: Softmax, context: KernelContext) -> Code:
    length = op.input.shape[-1]
    powers = op.exponentials()
    reach = int(np.flatnonzero(powers >= _SMALLEST_POWER)[-1]) + 1
    call = f"mcu_softmax(input0, output0, {op.input.size // length}, {length}, powers, {reach});"
    return Code([call], ["softmax"], {"powers": powers[:reach].astype(np.int32)}, {0: 0})


def along_row(op: Op, body: list[str]) -> list[str]:
    return block(f"for (int32_t i = 0; i < {op.input.shape[-1]}; ++i)", body)


def each_row(op: Op, body: list[str], constants: dict[str, Array]) -> Code:
    length = op.input.shape[-1]
    step = f"++row, input0 += {length}, output0 += {length}"
    lines = block(f"for (int32_t row = 0; row < {op.input.size // length}; {step})", body)
    overlap = {0: elementwise_lead(op.input, op.output)}
    return Code(lines, ["arithmetic", "normalization"], constants, overlap, own_function=True)


def log_softmax(op: LogSoftmax, context: KernelContext) -> Code:
    rescaler = Rescaler()
    value = f"(input0[i] - top) * {op.step} - logarithm"
    body = [
        "int32_t top = -128;",
        "uint32_t total = 0;",
        *along_row(op, ["top = input0[i] > top ? input0[i] : top;"]),
        *along_row(op, ["total += powers[top - input0[i]];"]),
        "const int32_t logarithm = mcu_log2(total);",
        *along_row(op, rescaler.finish(op, value, "i", "i")),
    ]
    return each_row(op, body, {"powers": op.powers.astype(np.uint16), **rescaler.tables})
