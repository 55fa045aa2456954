"""Operators that move values, all as strided copies."""

import math
from collections.abc import Mapping
from dataclasses import replace

from mcu_core.codegen.c_text import block, integer
from mcu_core.codegen.portable.loops import Loop, axes_of, nest, unrolling
from mcu_core.codegen.portable.sources import Code
from mcu_core.ir import Concat, Gather, Pad, Slice, Tensor, Transpose
from mcu_core.ir.analysis.copies import StridedCopy, copies_of, transposition
from mcu_core.stages.kernels import KernelContext

_LONG_RUN = 32  # bytes from which a call to the C library beats a loop over elements


def _loops(copy: StridedCopy) -> tuple[list[Loop], dict[str, int], int]:
    """In values: the loops around each run, where "source" and "output" start, and the run."""

    def in_values(source: int, output: int) -> dict[str, int]:
        return {"source": source // copy.itemsize, "output": output // copy.itemsize}

    loops = [Loop(count, in_values(*steps)) for count, steps in copy.axes]
    return loops, in_values(copy.source_start, copy.target_start), copy.run // copy.itemsize


def _copy(index: int, copy: StridedCopy, context: KernelContext) -> list[str]:
    (loops, starts, run), unroll = _loops(copy), unrolling(context)
    if copy.run % 4 == 0 and copy.alignment(0) == copy.alignment(1) == 4:
        statement, step = "mcu_copy_word(&{to}, &{source});", max(4 // copy.itemsize, 1)
    elif copy.run >= _LONG_RUN:
        statement, step, unroll = f"memmove(&{{to}}, &{{source}}, {copy.run});", run, 1
    else:
        statement, step = "{to} = {source};", 1

    def body(at: Mapping[str, str]) -> list[str]:
        to, source = f"output0[{at['output']}]", f"input{index}[{at['source']}]"
        return [statement.format(to=to, source=source)]

    loops += axes_of([run // step], source=[step], output=[step])
    return nest(loops, starts, body, unroll=unroll)


def _fill(copy: StridedCopy, value: int) -> list[str]:
    loops, starts, run = _loops(copy)
    if copy.run >= _LONG_RUN and (copy.itemsize == 1 or value == 0):
        statement = f"memset(&output0[{{}}], {value}, {copy.run});"
    else:
        statement = f"output0[{{}}] = {integer(value)};"
        loops += axes_of([run], source=[1], output=[1])
    return nest(loops, starts, lambda at: [statement.format(at["output"])])


def transpose(op: Transpose, context: KernelContext) -> Code:
    copy, short = transposition(op), unrolling(context)
    if copy.run == copy.itemsize:
        # Any order will do: the longest loop goes inside, around axes short enough to unroll.
        axes = sorted(copy.axes, key=lambda axis: math.inf if axis[0] <= short else axis[0])
        copy = replace(copy, axes=tuple(axes))
    return Code(_copy(0, copy, context), overlap={0: copy.lead()}, own_function=True)


def rearrangement(op: Slice | Concat | Pad, context: KernelContext) -> Code:
    copies, lines = copies_of(op), []
    for index, copy in copies:
        lines += _copy(index, copy, context) if copy.fill is None else _fill(copy, copy.fill)
    return Code(lines, overlap={copies[0][0]: copies[0][1].lead()}, own_function=True)


def gather(op: Gather, context: KernelContext) -> Code:
    values, indices = op.inputs
    axis = op.axis % len(values.shape)
    count, inner = values.shape[axis], math.prod(values.shape[axis + 1 :])
    row_bytes = inner * values.itemsize
    shape = (math.prod(values.shape[:axis]), indices.size)
    axes = axes_of(
        shape, source=(count * inner, 0), index=(0, 1), output=(indices.size * inner, inner)
    )

    def body(at: Mapping[str, str]) -> list[str]:
        source = f"input0[{at['source']} + {inner} * input1[{at['index']}]]"
        if inner == 1:
            return [f"output0[{at['output']}] = {source};"]
        return [f"mcu_move(&output0[{at['output']}], &{source}, {row_bytes});"]

    return Code(
        nest(axes, {"source": 0, "index": 0, "output": 0}, body),
        ["move"] if inner > 1 else [],
        own_function=True,
        check=index_check(indices, count),
    )


def index_check(indices: Tensor, count: int) -> list[str]:
    """Fails the inference unless the second input, `indices`, is within `0..count - 1`."""
    if indices.data is not None and 0 <= indices.data.min() <= indices.data.max() < count:
        return []
    refuse = block(f"if ((uint32_t)input1[i] >= {count}u)", ["return 2;"])
    return block(f"for (int32_t i = 0; i < {indices.size}; ++i)", refuse)
