"""Transposes of bytes: whole vectors on one side, and gathers or scatters on the other."""

import math

from mcu_core.ir import Transpose
from mcu_core.ir.analysis.strides import LoopAxis, merged_axes, strides_of
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.assembly import Assembly
from mcu_cortex_m.kernels.helium.vectors import Pointer, lane_loop, nested_loops

_MOST_AXES = 8


def _lanes(axis: LoopAxis) -> int:
    """As many as leave room in a lane for its own offset."""
    count, steps = axis
    fits = (n for n in (16, 8) if (min(n, count) - 1) * max(steps) < 2 ** (128 // n))
    return next(fits, 4)


def _instructions(axis: LoopAxis) -> float:
    """For each element, if this is the innermost loop."""
    return (4 * math.ceil(axis[0] / _lanes(axis)) + 6) / axis[0]


def transpose(op: Transpose, context: KernelContext) -> Kernel | None:
    reads = [strides_of(op.input.shape)[axis] for axis in op.permutation]
    axes = merged_axes(op.output.shape, [reads, strides_of(op.output.shape)])
    if op.input.nbytes > op.input.size or not 1 < len(axes) <= _MOST_AXES:
        return None
    inner = min((axis for axis in axes if 1 in axis[1]), key=_instructions)
    (count, steps), lanes = inner, _lanes(inner)
    bits = 128 // lanes
    asm = Assembly("const void *input", "void *output")
    source, target = pointers = [Pointer(asm, register, 1) for register in asm.arguments]
    asm("mov r2, #0", f"vidup.u{bits} q1, r2, #1")
    asm.constant("r2", max(steps))
    asm(f"vmul.i{bits} q1, q1, r2")
    walk = [(pointer, 0, lanes * step) for pointer, step in zip(pointers, steps, strict=True)]
    outer = [axis for axis in axes if axis is not inner]
    with nested_loops(outer, pointers), lane_loop(asm, count, lanes, walk):
        if steps[0] == 1:
            source.load("q0", 0, f"b.u{bits}")
        else:
            asm(f"vldrb.u{bits} q0, [r0, q1]")
        if steps[1] == 1:
            target.store("q0", 0, f"b.{bits}")
        else:
            asm(f"vstrb.{bits} q0, [r1, q1]")
    summary = f"transpose: {op.input.shape} by {op.permutation}"
    function = asm.finish(f"{context.prefix}helium_transpose", summary)
    return function.kernel("helium_transpose", "input0", "output0")
