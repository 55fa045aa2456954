"""Arithmetic and lookup tables."""

import numpy as np
from numpy.typing import ArrayLike

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_ethos_u.tosa.adding import single_operation
from mcu_ethos_u.tosa.builder import PROPAGATE, Builder, Value, as_image, refuse_unless, stored_type


def _operands(b: Builder, op: ir.Op, *values: Value, keep_rows: bool = False) -> list[Value]:
    """Both inputs, in shapes that broadcast and that the NPU covers in one operation."""
    shape = op.output.shape
    if op.inputs[0].shape == op.inputs[1].shape:
        first = max(values, key=lambda value: value.data is None)
        usable = len(first.shape) == 4 and first.shape[0] == 1 and not keep_rows
        common = first.shape if usable else b.rows(first, shape[-1]).shape
        return [b.reshape(value, common) for value in values]
    if np.prod(shape[:-3]) == 1:
        return [
            b.reshape(x, as_image(t.shape[-3:])) for x, t in zip(values, op.inputs, strict=True)
        ]
    # Neighbouring axes that broadcast alike are merged.
    merged: list[Array] = []
    for sizes in np.transpose([tensor.shape for tensor in op.inputs])[:-1]:
        if merged and (sizes.max() == 1 or np.array_equal(merged[-1] > 1, sizes > 1)):
            merged[-1] = merged[-1] * sizes
        else:
            merged.append(sizes)
    shapes = np.transpose([*merged, [tensor.shape[-1] for tensor in op.inputs]])
    return [b.reshape(x, as_image(sizes)) for x, sizes in zip(values, shapes, strict=True)]


def centred(b: Builder, x: Value, zero_point: int) -> Value:
    """As int32, for an operator that absorbs this step."""
    return x if x.dtype == "int32" else b.convert(x, "int32", (zero_point, 0))


def multiplied(b: Builder, x: Value, zero_point: int, factor: int = 1) -> Value:
    """`(x - zero_point) * factor` as int32, for a rescale to follow.

    Vela would fold a lone rescale into its neighbours, and lose a saturation on the way.
    """
    constant = centred(b, b.like(x, factor), 0)
    return b.multiply(centred(b, x, zero_point), constant)


def widened(b: Builder, x: Value, zero_point: int) -> Value:
    """As int16 with zero point 0."""
    if x.dtype == "int16":
        return x
    if x.data is not None:
        return b.constant(x.data.astype(np.int16) - zero_point, "int16")
    return b.convert(multiplied(b, x, zero_point), "int16")


def add(b: Builder, op: ir.Add, *values: Value) -> Value:
    scaling = single_operation(op)
    if scaling is None:
        return _add_in_steps(b, op, *values)
    terms = []
    for x, tensor, rescale in zip(
        _operands(b, op, *values), op.inputs, scaling.inputs, strict=True
    ):
        multiplier, shift = np.abs(rescale.multiplier), 31 - rescale.shift
        terms.append(b.rescale(x, multiplier, shift, "int32", (tensor.zero_point, 0)))
    first, second = (rescale.multiplier[0] > 0 for rescale in scaling.inputs)
    total = b.op("ADD" if first and second else "SUB", terms if first else terms[::-1])
    return b.clamp(b.apply(total, scaling.output, op.output.dtype, op.output.zero_point), op.clamp)


def _add_in_steps(b: Builder, op: ir.Add, *values: Value) -> Value:
    """The reference's own steps, in int32."""
    terms = []
    operands = _operands(b, op, *values, keep_rows=True)
    for x, tensor, rescale in zip(operands, op.inputs, op.input_rescales, strict=True):
        wide = centred(b, b.whole(x, "CONCAT"), tensor.zero_point)
        signs = np.where(rescale.multiplier < 0, -1, 1)
        shifted = b.multiply(wide, b.like(wide, signs << op.left_shift))
        terms.append(
            b.apply(shifted, ir.Rescale(np.abs(rescale.multiplier), rescale.shift), "int32")
        )
    return b.finish(b.op("ADD", terms), op)


def mul(b: Builder, op: ir.Mul, *values: Value) -> Value:
    operands = _operands(b, op, *values, keep_rows=op.rescale.per_channel)
    prepare = centred if all(x.dtype == "int8" for x in values) else widened
    left, right = (prepare(b, x, t.zero_point) for x, t in zip(operands, op.inputs, strict=True))
    return b.finish(b.multiply(left, right), op)


def extremum(b: Builder, op: ir.Op, *values: Value) -> Value:
    refuse_unless(op.output.dtype != "uint8", "its tensors are unsigned")
    return extreme(b, op.kind.upper(), *_operands(b, op, *values))


def extreme(b: Builder, operator: str, left: Value, right: Value) -> Value:
    """TOSA compares only int32. Vela removes the conversions."""
    result = b.op(operator, [centred(b, left, 0), centred(b, right, 0)], PROPAGATE)
    return result if left.dtype == "int32" else b.convert(result, left.dtype)


def requantize(b: Builder, op: ir.Requantize, x: Value) -> Value:
    if op.input.dtype in ("uint8", "int8") and "uint8" in (op.input.dtype, op.output.dtype):
        refuse_unless(not op.rescale.per_channel, "its tensors are unsigned")
        table = op.compute(np.arange(256) + op.input.limits[0])
        return byte_lookup(b, x, op.input.dtype, table.astype(op.output.dtype))
    rows = b.rows(x, op.input.shape[-1] if op.rescale.per_channel else x.shape[-1])
    return b.finish(multiplied(b, rows, op.input.zero_point), op)


def lookup(b: Builder, op: ir.Lookup, x: Value) -> Value:
    x = b.rows(x, x.shape[-1])
    if op.input.dtype != "int16":
        return byte_lookup(b, x, op.input.dtype, op.table)
    if op.output.dtype == "int8":
        # At 256 times its size, the table interpolates without rounding.
        exact = _wide_table(b, x, op.table.astype(np.int64) << 8)
        return b.rescale(multiplied(b, exact, 0), 1 << 30, 38, "int8")
    is_exact = op.output.dtype == "int16" and not (np.diff(op.table.astype(np.int64)) % 2).any()
    refuse_unless(is_exact, "the NPU would round this table's interpolation differently")
    return _wide_table(b, x, op.table)


def byte_lookup(b: Builder, x: Value, dtype: str, table: Array) -> Value:
    if dtype == "uint8":
        table = np.roll(table, 128)
    if table.itemsize == 1:
        if b.is_u85 and x.comes_from("TRANSPOSE") and x.inputs[0].comes_from("CLAMP"):
            x = b.copy(x)  # Vela would drop the table
        entries = b.constant(table.view(stored_type(table.dtype.name)), "int8")
        return b.op("TABLE", [x, entries], shape=x.shape)
    refuse_unless(np.array_equal(table, table.astype(np.int16)), "its table needs 32 bits")
    on_entries = b.rescale(multiplied(b, x, 0), 1 << 30, 22, "int16")
    result = _wide_table(b, on_entries, np.append(table, table[-1]))
    return result if table.dtype == "int16" else b.op("CAST", [result], dtype="int32")


def _wide_table(b: Builder, x: Value, entries: ArrayLike) -> Value:
    """Looks up int16 in 257 entries. The NPU has 513, so it gets the midpoints too."""
    table = np.repeat(np.asarray(entries, np.int64), 2)[:-1]
    table[1::2] += np.diff(table[::2]) >> 1
    refuse_unless(np.abs(np.diff(table)).max() < 2**15, "its table is too steep")
    fine = b.op("TABLE", [x, b.constant(table, "int16")], shape=x.shape, dtype="int32")
    return b.rescale(fine, 1 << 30, 37, "int16")
