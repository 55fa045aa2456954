"""A transposed convolution: an ordinary one for each phase, whose outputs interleave."""

from dataclasses import replace
from typing import cast

from mcu_core.ir import Conv2d, TransposeConv2d
from mcu_core.ir.analysis.transposed import parts_of
from mcu_core.ir.ops.wide import WideConv2d, WideTransposeConv2d
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.assembly import kernel_of
from mcu_cortex_m.kernels.helium.convolution import Convolution
from mcu_cortex_m.kernels.helium.endings import has_ending
from mcu_cortex_m.kernels.helium.sweep import Spacing
from mcu_cortex_m.kernels.helium.vectors import OVERRUN

# Each phase has code of its own.
_MOST_PHASES = {"speed": 16, "size": 1}


def transposed_convolution(
    op: TransposeConv2d | WideTransposeConv2d, context: KernelContext
) -> Kernel | None:
    parts = parts_of(cast(TransposeConv2d, op))
    if len(parts) > _MOST_PHASES[context.optimize]:
        return None
    functions, calls, constants, scratch_bytes = [], [], {}, 0
    for index, part in enumerate(parts):
        conv: Conv2d | WideConv2d = replace(part.conv, weight_bits=op.weight_bits)
        if isinstance(op, WideTransposeConv2d):
            conv = WideConv2d(**vars(conv))
        if not has_ending(conv):
            return None
        plan = Convolution(conv, part.geometry.in_bytes(op), context)
        steps = (part.pixel_step, part.row_step, part.image_step)
        function = plan.function(op.kind, Spacing(*(step * op.output.itemsize for step in steps)))
        table, scratch = f"filters{index}", "scratch" if plan.scratch_bytes else 0
        functions.append(function)
        calls.append(function.call("input0", f"output0 + {part.first}", table, scratch))
        constants[table] = plan.table
        scratch_bytes = max(scratch_bytes, plan.scratch_bytes)
    fields = {"constants": constants, "scratch_bytes": scratch_bytes, "overread": OVERRUN}
    return kernel_of(f"helium_{op.kind}", "\n".join(calls), functions, **fields)
