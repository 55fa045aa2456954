"""Operators that move values, as strided copies and gathers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from mcu_core.ir import Concat, Gather, Op, Pad, Slice, Transpose
from mcu_core.ir.analysis.copies import StridedCopy, constant_picks, copies_of, transposition
from mcu_core.ir.analysis.strides import LoopAxis
from mcu_core.ir.ops.ring import RingOp
from mcu_core.operators.ring import ring_statements
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.assembly import Assembly, Function, kernel_of
from mcu_cortex_m.kernels.helium.copies import MOST_AXES, copy_function, lanes_along
from mcu_cortex_m.kernels.helium.vectors import (
    OVERRUN,
    VECTOR_BYTES,
    Pointer,
    lane_loop,
    strided_loop,
)

# Portable C moves so few values in fewer instructions than a call takes.
_FEWEST_VALUES = 9


def _kernel(
    op: Op,
    context: KernelContext,
    copies: Sequence[tuple[int, StridedCopy]],
    overlap: Mapping[int, int],
) -> Kernel | None:
    """Runs each copy in turn, from the input with that index."""
    if op.output.size < _FEWEST_VALUES or any(len(copy.axes) > MOST_AXES for _, copy in copies):
        return None
    functions, calls, size = [], [], op.output.itemsize
    for index, copy in copies:
        functions.append(copy_function(copy, context))
        source = f"input{index} + {copy.source_start // size}"
        calls.append(functions[-1].call(source, f"output0 + {copy.target_start // size}"))
    name = f"helium_{op.kind}"
    return kernel_of(name, "\n".join(calls), functions, overlap=overlap, overread=OVERRUN)


def transpose(op: Transpose, context: KernelContext) -> Kernel | None:
    copy = transposition(op)

    def instructions(axis: LoopAxis) -> float:
        """For each run, if this is the innermost loop."""
        return (4 * math.ceil(axis[0] / lanes_along(axis, copy.run)) + 6) / axis[0]

    # Any order will do, so the inner loop is the best one that is contiguous on one side.
    if candidates := [axis for axis in copy.axes if copy.run in axis[1]]:
        inner = min(candidates, key=instructions)
        copy = replace(copy, axes=(*(axis for axis in copy.axes if axis is not inner), inner))
    return _kernel(op, context, [(0, copy)], {})


def rearrangement(op: Slice | Concat | Pad, context: KernelContext) -> Kernel | None:
    if isinstance(op, Pad) and op.output.itemsize > 2:  # A fill repeats a halfword.
        return None
    copies = copies_of(op)
    return _kernel(op, context, copies, {copies[0][0]: copies[0][1].lead()})


def gather(op: Gather, context: KernelContext) -> Kernel | None:
    """Takes indices that are constant and pick few bytes each, as a table of offsets."""
    if (picks := constant_picks(op)) is None:
        return None
    (outer, count, run), indices = picks, op.inputs[1]
    assert indices.data is not None
    if run >= VECTOR_BYTES or op.output.size < _FEWEST_VALUES:
        return None
    unit = math.gcd(run, 4)
    offsets = np.add.outer(np.ravel(indices.data).astype(np.int64) * run, range(0, run, unit))
    bits = next(n for n in (8, 16, 32) if n >= 8 * unit and offsets.max() < 2**n)
    letter, table_letter = ({1: "b", 2: "h", 4: "w"}[size] for size in (unit, bits // 8))
    asm = Assembly("const void *input", "void *output", "const void *offsets")
    source, target, table = (Pointer(asm, register, unit) for register in asm.arguments)
    rows = [(source, 0, count * run), (target, 0, offsets.size * unit), (table, 0, 0)]
    walk = [(target, 0, 128 // bits * unit), (table, 0, VECTOR_BYTES)]
    with (
        strided_loop(asm, outer, rows),
        lane_loop(asm, offsets.size, 128 // bits, walk),
    ):
        table.load("q0", 0, f"{table_letter}.u{bits}")
        asm(f"vldr{letter}.u{bits} q1, [r0, q0]")
        target.store("q1", 0, f"{letter}.{bits}")
    function = asm.finish(f"{context.prefix}helium_gather", f"gather: {op.output.size} values")
    constants = {"offsets": offsets.ravel().astype(f"uint{bits}")}
    return function.kernel("helium_gather", "input0", "output0", "offsets", constants=constants)


def _mover(context: KernelContext) -> Function:
    asm = Assembly("void *target", "const void *source", "int32_t bytes")
    top, end = asm.label(), asm.label()
    asm(f"wlstp.8 lr, r2, {end}")
    asm.place(top)
    asm("vldrb.u8 q0, [r1], #16", "vstrb.8 q0, [r0], #16", f"letp lr, {top}")
    asm.place(end)
    return asm.finish(f"{context.prefix}helium_move", "A copy of any length.")


def copy_kernel(nbytes: int, context: KernelContext) -> Kernel:
    return _mover(context).kernel("helium_copy", "output0", "input0", nbytes)


def ring(op: RingOp, context: KernelContext) -> Kernel:
    """Where a ring's rows lie is only known at run time, and so is the length of each copy."""
    function = _mover(context)
    call = "\n".join(["{", *ring_statements(op, function.name), "}"])
    return kernel_of(f"helium_{op.kind}", call, [function])
