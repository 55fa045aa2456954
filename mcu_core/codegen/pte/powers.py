"""Sums of squares, filter banks and curves, exactly, in ExecuTorch's portable int64 kernels."""

from collections.abc import Sequence

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.codegen.pte.builder import Builder, Value
from mcu_core.codegen.pte.integers import centred, shifted_half_up
from mcu_core.ir.ops.power import FRACTION_BITS, Bands, Curve, Power, frames_of


def emit_power(builder: Builder, op: Power, inputs: Sequence[Value], out: Value) -> None:
    total = None
    for x, size, hop, gain in zip(
        centred(builder, op, inputs), op.sizes, op.hops, op.gains, strict=True
    ):
        squares = builder.binary("mul", x, x, out=x).reshape((x.size // x.shape[-1], x.shape[-1]))
        places = builder.constant(frames_of(np.arange(x.shape[-1]), size, hop), "int32")
        frames = builder.take(squares, 1, places).reshape((squares.shape[0], op.bins, size))
        sums = builder.temporary(frames.shape[:2], "int64")
        builder.call("aten::sum.IntList_out", frames, (2,), False, None, out=sums)
        builder.binary("mul", sums, gain, out=sums)
        total = builder.binary("add", total, sums, out=total) if total else sums
    assert total is not None
    builder.binary("bitwise_right_shift", total, op.shift, out=total)
    fine = _curve(builder, op.curve, _bands(builder, op.bands, total) if op.bands else total)
    steps = shifted_half_up(builder, fine, FRACTION_BITS)
    builder.cast(
        builder.call("aten::clamp.out", steps, *op.output.limits, out=steps),
        out.reshape(steps.shape),
    )


def _bands(builder: Builder, bands: Bands, powers: Value) -> Value:
    values = _curve(builder, bands.root, powers) if bands.root else powers
    matrix = bands.matrix(values.shape[1]).T
    sums = builder.temporary((values.shape[0], matrix.shape[1]), "int64")
    builder.call("aten::mm.out", values, builder.constant(matrix), out=sums)
    return builder.binary("add", sums, bands.offsets, out=sums)


def _curve(builder: Builder, curve: Curve, values: Value) -> Value:
    """`Curve.__call__`. A negative value stands for one of 2**63 or more."""
    binary = builder.binary

    def is_not_zero(x: Value) -> Value:
        sign = builder.call("aten::clamp.out", x, -1, 1, out=builder.temporary(x.shape, "int64"))
        return binary("mul", sign, sign, out=sign)

    def entries(table: Array, index: Value) -> Value:
        return builder.take(builder.constant(table, "int64"), 0, index).reshape(index.shape)

    highest_bit = binary("mul", values, 0)
    for step in (32, 16, 8, 4, 2, 1):
        rest = binary("bitwise_right_shift", values, binary("add", highest_bit, step))
        binary("add", highest_bit, binary("mul", is_not_zero(rest), step), out=highest_bit)
    # The fraction is the 32 bits below the highest.
    excess = np.arange(64) - 32
    lowered = binary("bitwise_right_shift", values, entries(np.maximum(excess, 0), highest_bit))
    raised = binary("mul", lowered, entries(1 << np.maximum(-excess, 0), highest_bit))
    fraction = binary("bitwise_and", raised, 2**32 - 1)
    octave = binary("add", binary("add", highest_bit, is_not_zero(values)), -1 - curve.first)
    position = binary("mul", binary("add", binary("mul", octave, 2**32), fraction), 1 << curve.bits)
    index = binary("add", binary("bitwise_right_shift", position, 32), 1)
    builder.call("aten::clamp.out", index, 0, len(curve.table) - 1, out=index)
    slopes = np.concatenate([[0], np.diff(curve.table[1:].astype(np.int64)), [0]])
    between = binary("bitwise_right_shift", binary("bitwise_and", position, 2**32 - 1), 1)
    rise = binary("bitwise_right_shift", binary("mul", entries(slopes, index), between), 31)
    return binary("add", entries(curve.table, index), rise)
