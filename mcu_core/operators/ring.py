"""Ring buffers: their portable C and random cases. Only the streaming pass makes them."""

import math
from dataclasses import replace

import numpy as np

from mcu_core.codegen.c_text import block
from mcu_core.codegen.portable.sources import Code, kernel_from
from mcu_core.ir import Tensor
from mcu_core.ir.ops.ring import RingOp, RingPush, RingRead
from mcu_core.ir.random.draw import Draw
from mcu_core.stages.kernels import KernelContext
from mcu_core.stages.operator import Operator


def ring_statements(op: RingOp, copy: str) -> list[str]:
    """The C of a read or a push. `copy` names a function (destination, source, bytes)."""
    is_push = isinstance(op, RingPush)
    rows = op.inputs[2] if is_push else op.output
    count, first = rows.shape[op.axis], op.first if isinstance(op, RingRead) else 0
    outer = math.prod(rows.shape[: op.axis])
    row = rows.size // outer // count
    ring, flat = ("output0", "input2") if is_push else ("input0", "output0")
    if outer > 1:
        ring, flat = f"{ring} + i * {op.depth * row}", f"{flat} + i * {count * row}"

    def transfer(in_ring: str, in_rows: str, length: str) -> str:
        ends = (in_ring, in_rows) if is_push else (in_rows, in_ring)
        return f"{copy}({', '.join(ends)}, {length} * {rows.nbytes // outer // count});"

    lines = [
        f"int32_t start = ((uint32_t)*input1 < {op.depth} ? *input1 : 0) + {first};",
        f"start -= start >= {op.depth} ? {op.depth} : 0;",
        f"const int32_t straight = start > {op.depth - count} ? {op.depth} - start : {count};",
    ]
    body = [transfer(f"{ring} + start * {row}", flat, "straight")]
    if count > 1:
        wrapped = transfer(ring, f"{flat} + straight * {row}", f"({count} - straight)")
        body += block(f"if (straight < {count})", [wrapped])
    if is_push:
        whole = f"{copy}(output0, input0, {op.input.nbytes});"
        lines += block("if (output0 != input0)", [whole])
    lines += block(f"for (int32_t i = 0; i < {outer}; ++i)", body) if outer > 1 else body
    if is_push:
        lines.append(f"*output1 = start + {count} - (start < {op.depth - count} ? 0 : {op.depth});")
    return lines


def _portable(op: RingOp, context: KernelContext) -> Code:
    return Code(ring_statements(op, "mcu_move"), ["move"], own_function=True)


def _draw_parts(draw: Draw) -> tuple[Tensor, Tensor, Tensor, int]:
    """A ring, its cursor, some rows and the axis."""
    ring = draw.tensor(draw.shape(), draw.pick(("int8", "int8", "int16")))
    axis = draw.between(0, len(ring.shape) - 1)
    shape = list(ring.shape)
    shape[axis] = draw.between(1, shape[axis])
    oldest = np.array([draw.between(0, ring.shape[axis])], np.int32)
    return ring, replace(draw.tensor((1,), "int32"), data=oldest), draw.like(ring, shape), axis


def _draw_read(draw: Draw) -> RingRead:
    ring, cursor, rows, axis = _draw_parts(draw)
    first = draw.between(0, ring.shape[axis] - rows.shape[axis])
    return RingRead(name="op", inputs=(ring, cursor), outputs=(rows,), axis=axis, first=first)


def _draw_push(draw: Draw) -> RingPush:
    ring, cursor, rows, axis = _draw_parts(draw)
    outputs = (draw.like(ring, ring.shape), draw.tensor((1,), "int32"))
    return RingPush(name="op", inputs=(ring, cursor, rows), outputs=outputs, axis=axis)


OPERATORS = [
    Operator(RingRead, portable=kernel_from(_portable), draw=_draw_read),
    Operator(RingPush, portable=kernel_from(_portable), draw=_draw_push),
]
