"""A transposed convolution: an ordinary one for each phase, whose outputs interleave."""

from mcu_core.ir import TransposeConv2d
from mcu_core.ir.analysis.transposed import parts_of
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.assembly import kernel_of
from mcu_cortex_m.kernels.helium.convolution import Convolution
from mcu_cortex_m.kernels.helium.sweep import Spacing
from mcu_cortex_m.kernels.helium.vectors import OVERRUN

# Each phase has code of its own.
_MOST_PHASES = {"speed": 16, "size": 1}


def transposed_convolution(op: TransposeConv2d, context: KernelContext) -> Kernel | None:
    parts = parts_of(op)
    if len(parts) > _MOST_PHASES[context.optimize]:
        return None
    functions, calls, constants, scratch_bytes = [], [], {}, 0
    for index, part in enumerate(parts):
        plan = Convolution(part.conv, part.geometry, context)
        function = plan.function(op.kind, Spacing(part.pixel_step, part.row_step, part.image_step))
        table, scratch = f"filters{index}", "scratch" if plan.scratch_bytes else 0
        functions.append(function)
        calls.append(function.call("input0", f"output0 + {part.first}", table, scratch))
        constants[table] = plan.table
        scratch_bytes = max(scratch_bytes, plan.scratch_bytes)
    fields = {"constants": constants, "scratch_bytes": scratch_bytes, "overread": OVERRUN}
    return kernel_of(f"helium_{op.kind}", "\n".join(calls), functions, **fields)
