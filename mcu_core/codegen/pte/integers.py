"""The reference's arithmetic through ExecuTorch's portable kernels, exactly, in int64.

This is slow, and takes eight bytes a value. It serves the odd layer that an NPU cannot run.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.codegen.pte.builder import Builder, Value
from mcu_core.ir.ops import wide
from mcu_core.ir.ops.wide_softmax import EXP_TABLE, RECIPROCAL_TABLE, WideSoftmax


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


def _fine_lookup(builder: Builder, table: Array, x: Value) -> Value:
    """`wide_softmax.fine_lookup` of the values saturated to int16. It overwrites `x`."""
    builder.call("aten::clamp.out", x, -32768, 32767, out=x)
    index = builder.binary("bitwise_right_shift", x, 7)
    builder.binary("add", index, 256, out=index)
    entries = table.astype(np.int64)
    base, slope = (_entries(builder, values, index) for values in (entries, np.diff(entries)))
    builder.binary("mul", builder.binary("bitwise_and", x, 127, out=x), slope, out=x)
    return builder.binary("add", shifted_half_up(builder, x, 7), base, out=x)


def _entries(builder: Builder, table: Array, index: Value) -> Value:
    return builder.take(builder.constant(table, "int64"), 0, index).reshape(index.shape)


def _row_sums(builder: Builder, x: Value) -> Value:
    total = builder.temporary((x.shape[0], 1), "int64")
    return builder.call("aten::sum.IntList_out", x, (1,), True, None, out=total)


def _wide_softmax(builder: Builder, op: WideSoftmax, inputs: Sequence[Value], out: Value) -> None:
    rows = inputs[0].reshape((out.size // out.shape[-1], out.shape[-1]))
    x = builder.cast(rows, builder.temporary(rows.shape, "int64"))
    largest = builder.temporary((x.shape[0], 1), "int64")
    builder.binary("sub", x, builder.call("aten::amax.out", x, (1,), True, out=largest), out=x)
    rescaled(builder, x, ir.Rescale(np.array([op.multiplier]), np.array([op.shift])))
    powers = _fine_lookup(builder, EXP_TABLE, builder.binary("add", x, 32767, out=x))
    total = _row_sums(builder, powers)
    # A number has as many bits as there are shifts that leave something of it.
    shifts = np.arange(32)
    left_over = builder.binary("bitwise_right_shift", total, shifts)
    bits = _row_sums(builder, builder.binary("minimum", left_over, 1, out=left_over))
    builder.binary("mul", total, _entries(builder, 1 << (31 - shifts), bits), out=total)
    mantissa = builder.binary("sub", shifted_half_up(builder, total, 14), 3 * 2**15, out=total)
    builder.binary("mul", powers, _fine_lookup(builder, RECIPROCAL_TABLE, mantissa), out=powers)
    builder.binary("add", powers, _entries(builder, (1 << shifts) >> 2, bits), out=powers)
    builder.binary("bitwise_right_shift", powers, builder.binary("sub", bits, 1), out=powers)
    builder.call("aten::clamp.out", powers, 0, 32767, out=powers)
    builder.cast(powers, out.reshape(powers.shape))


EMITTERS: dict[type[ir.Op], Callable[[Builder, Any, Sequence[Value], Value], None]] = {
    ir.Add: _add,
    ir.Mul: _mul,
    ir.Requantize: _requantize,
    ir.ReduceSum: _reduce_sum,
    ir.Matmul: _matmul,
    wide.WideMatmul: _matmul,
    WideSoftmax: _wide_softmax,
}
