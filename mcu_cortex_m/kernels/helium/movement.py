"""Operators that move values, as strided copies and gathers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from mcu_core.ir import Concat, Gather, Op, Pad, Slice, Tensor, Transpose
from mcu_core.ir.analysis.strides import LoopAxis, merged_axes, strides_of
from mcu_core.ir.ops.ring import RingOp
from mcu_core.operators.ring import ring_statements
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.assembly import Assembly, kernel_of
from mcu_cortex_m.kernels.helium.copies import MOST_AXES, Copy, lanes_along
from mcu_cortex_m.kernels.helium.vectors import (
    OVERRUN,
    VECTOR_BYTES,
    Pointer,
    itemsize,
    lane_loop,
    repeated,
    strided_loop,
)

# Portable C moves so few values in fewer instructions than a call takes.
_FEWEST_VALUES = 9


def _kernel(
    op: Op, context: KernelContext, copies: Sequence[tuple[int, Copy]], overlap: Mapping[int, int]
) -> Kernel | None:
    """Runs each copy in turn, from the input with that index."""
    if op.output.size < _FEWEST_VALUES or any(len(copy.axes) > MOST_AXES for _, copy in copies):
        return None
    functions, calls, size = [], [], itemsize(op.output)
    for index, copy in copies:
        functions.append(copy.function(context))
        source = f"input{index} + {copy.source_start // size}"
        calls.append(functions[-1].call(source, f"output0 + {copy.target_start // size}"))
    name = f"helium_{op.kind}"
    return kernel_of(name, "\n".join(calls), functions, overlap=overlap, overread=OVERRUN)


def _offset(index: Sequence[int], shape: Sequence[int]) -> int:
    return sum(i * stride for i, stride in zip(index, strides_of(shape), strict=True))


def _into(part: Sequence[int], whole: Tensor, corner: Sequence[int]) -> Copy:
    axes = merged_axes(part, [strides_of(part), strides_of(whole.shape)])
    return Copy.of(axes, itemsize(whole), target=_offset(corner, whole.shape))


def transpose(op: Transpose, context: KernelContext) -> Kernel | None:
    reads = [strides_of(op.input.shape)[axis] for axis in op.permutation]
    axes = merged_axes(op.output.shape, [reads, strides_of(op.output.shape)])
    copy = Copy.of(axes, itemsize(op.input))

    def instructions(axis: LoopAxis) -> float:
        """For each run, if this is the innermost loop."""
        return (4 * math.ceil(axis[0] / lanes_along(axis, copy.run)) + 6) / axis[0]

    # Any order will do, so the inner loop is the best one that is contiguous on one side.
    if candidates := [axis for axis in copy.axes if copy.run in axis[1]]:
        inner = min(candidates, key=instructions)
        copy = replace(copy, axes=(*(axis for axis in copy.axes if axis is not inner), inner))
    return _kernel(op, context, [(0, copy)], {})


def slice_(op: Slice, context: KernelContext) -> Kernel | None:
    reads = [
        stride * step for stride, step in zip(strides_of(op.input.shape), op.steps, strict=True)
    ]
    axes = merged_axes(op.output.shape, [reads, strides_of(op.output.shape)])
    copy = Copy.of(axes, itemsize(op.input), source=_offset(op.starts, op.input.shape))
    return _kernel(op, context, [(0, copy)], {0: copy.lead()})


def concat(op: Concat, context: KernelContext) -> Kernel | None:
    corner, copies = [0] * len(op.output.shape), []
    for index, part in enumerate(op.inputs):
        copies += [(index, _into(part.shape, op.output, corner))] * bool(part.size)
        corner[op.axis] += part.shape[op.axis]
    # The output may overlap the part that is copied first.
    copies.sort(key=lambda each: -op.inputs[each[0]].size)
    return _kernel(op, context, copies, {copies[0][0]: copies[0][1].lead()})


def pad(op: Pad, context: KernelContext) -> Kernel | None:
    """The borders are filled last, when the input is no longer needed."""
    if itemsize(op.output) > 2 or not op.input.size:
        return None
    inside, fill = _into(op.input.shape, op.output, op.before), repeated(op.value, op.output)
    copies, strides = [(0, inside)], strides_of(op.output.shape)
    for axis, size in enumerate(op.input.shape):
        for start, count in ((0, op.before[axis]), (op.before[axis] + size, op.after[axis])):
            if count:
                shape = (*op.input.shape[:axis], count, *op.output.shape[axis + 1 :])
                corner = (*op.before[:axis], start, *(0,) * (len(shape) - axis - 1))
                target = _offset(corner, op.output.shape)
                border = Copy.of(merged_axes(shape, [strides] * 2), itemsize(op.output), 0, target)
                copies.append((0, replace(border, fill=fill)))
    return _kernel(op, context, copies, {0: inside.lead()})


def gather(op: Gather, context: KernelContext) -> Kernel | None:
    """Takes indices that are constant and pick few bytes each, as a table of offsets."""
    values, indices = op.inputs
    axis = op.axis % len(values.shape)
    count, run = values.shape[axis], math.prod(values.shape[axis + 1 :]) * itemsize(values)
    known = indices.data is not None and 0 <= indices.data.min() <= indices.data.max() < count
    if not known or run >= VECTOR_BYTES or op.output.size < _FEWEST_VALUES:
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
        strided_loop(asm, math.prod(values.shape[:axis]), rows),
        lane_loop(asm, offsets.size, 128 // bits, walk),
    ):
        table.load("q0", 0, f"{table_letter}.u{bits}")
        asm(f"vldr{letter}.u{bits} q1, [r0, q0]")
        target.store("q1", 0, f"{letter}.{bits}")
    function = asm.finish(f"{context.prefix}helium_gather", f"gather: {op.output.size} values")
    constants = {"offsets": offsets.ravel().astype(f"uint{bits}")}
    return function.kernel("helium_gather", "input0", "output0", "offsets", constants=constants)


def ring(op: RingOp, context: KernelContext) -> Kernel:
    """Where a ring's rows lie is only known at run time, and so is the length of each copy."""
    asm = Assembly("void *target", "const void *source", "int32_t bytes")
    top, end = asm.label(), asm.label()
    asm(f"wlstp.8 lr, r2, {end}")
    asm.place(top)
    asm("vldrb.u8 q0, [r1], #16", "vstrb.8 q0, [r0], #16", f"letp lr, {top}")
    asm.place(end)
    function = asm.finish(f"{context.prefix}helium_move", "A copy of any length.")
    call = "\n".join(["{", *ring_statements(op, function.name), "}"])
    return kernel_of(f"helium_{op.kind}", call, [function])
