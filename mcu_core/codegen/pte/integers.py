"""The reference's arithmetic through ExecuTorch's portable kernels, exactly, in int64.

This is slow, and takes eight bytes a value. It serves the odd layer that an NPU cannot run.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.codegen.pte.builder import Builder, Value
from mcu_core.ir.ops import wide


def centred(builder: Builder, op: ir.Op, inputs: Sequence[Value]) -> list[Value]:
    values = [builder.cast(x, builder.temporary(x.shape, "int64")) for x in inputs]
    pairs = zip(values, op.inputs, strict=True)
    return [builder.binary("sub", x, t.zero_point, out=x) if t.zero_point else x for x, t in pairs]


def shifted_half_up(builder: Builder, x: Value, bits: Any) -> Value:
    builder.binary("add", x, (1 << np.asarray(bits, np.int64)) >> 1, out=x)
    return builder.binary("bitwise_right_shift", x, bits, out=x)


def rescaled(builder: Builder, x: Value, rescale: ir.Rescale) -> Value:
    """`Rescale.apply`, in place. The graph has proved that its left shift cannot wrap."""
    left, right = np.maximum(rescale.shift, 0), np.maximum(-rescale.shift, 0)
    builder.binary("mul", x, rescale.multiplier.astype(np.int64) << left, out=x)
    shifted_half_up(builder, x, 31)
    # Halves go away from zero if negative values are first lowered by one.
    minus_one_if_negative = builder.binary("bitwise_right_shift", x, 63)
    builder.binary("mul", minus_one_if_negative, right > 0, out=minus_one_if_negative)
    return shifted_half_up(builder, builder.binary("add", x, minus_one_if_negative, out=x), right)


def finish(builder: Builder, op: ir.Rescaling, total: Value, out: Value) -> None:
    if isinstance(op, wide.WideRescaling):
        builder.binary("mul", total, wide.reduced_multiplier(op.rescale), out=total)
        shifted_half_up(builder, total, 15 - op.rescale.shift)
    else:
        rescaled(builder, total, op.rescale)
    builder.binary("add", total, op.output.zero_point, out=total)
    builder.call("aten::clamp.out", total, *op.clamp, out=total)
    builder.cast(total, out.reshape(total.shape))


def _add(builder: Builder, op: ir.Add, inputs: Sequence[Value], out: Value) -> None:
    left, right = (
        rescaled(builder, builder.binary("mul", x, np.full(r.shift.shape, 1 << op.left_shift)), r)
        for x, r in zip(centred(builder, op, inputs), op.input_rescales, strict=True)
    )
    finish(builder, op, builder.binary("add", left, right), out)


def _mul(builder: Builder, op: ir.Mul, inputs: Sequence[Value], out: Value) -> None:
    left, right = centred(builder, op, inputs)
    finish(builder, op, builder.binary("mul", left, right), out)


def _requantize(builder: Builder, op: ir.Requantize, inputs: Sequence[Value], out: Value) -> None:
    finish(builder, op, centred(builder, op, inputs)[0], out)


def _reduce_sum(builder: Builder, op: ir.ReduceSum, inputs: Sequence[Value], out: Value) -> None:
    (x,) = centred(builder, op, inputs)
    total = builder.temporary(x.shape[::2], "int64")
    finish(builder, op, builder.call("aten::sum.IntList_out", x, (1,), False, None, out=total), out)


def _matmul(builder: Builder, op: ir.Rescaling, inputs: Sequence[Value], out: Value) -> None:
    batch, rows, columns = out.shape
    left, right = centred(builder, op, inputs)
    depth = left.shape[2]
    if left.shape[0] < batch:
        every = builder.temporary((batch, rows, depth), "int64")
        left = builder.call("aten::expand_copy.out", left, every.shape, False, out=every)
    turned = builder.temporary((right.shape[0], depth, columns), "int64")
    builder.call("aten::permute_copy.out", right, (0, 2, 1), out=turned)
    left = left.reshape((right.shape[0], batch * rows // right.shape[0], depth))
    total = builder.temporary((*left.shape[:2], columns), "int64")
    finish(builder, op, builder.call("aten::bmm.out", left, turned, out=total), out)


EMITTERS: dict[type[ir.Op], Callable[[Builder, Any, Sequence[Value], Value], None]] = {
    ir.Add: _add,
    ir.Mul: _mul,
    ir.Requantize: _requantize,
    ir.ReduceSum: _reduce_sum,
    ir.Matmul: _matmul,
    wide.WideMatmul: _matmul,
}
