"""Integer operators through ExecuTorch's portable kernels, with the reference's bytes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.codegen.plan.aliasing import part_offsets
from mcu_core.codegen.pte import control
from mcu_core.codegen.pte.builder import Builder, Value
from mcu_core.ir.ops.wide import WideMaxPool


def _lookup(builder: Builder, op: ir.Lookup, inputs: Sequence[Value], out: Value) -> None:
    source, table = inputs[0], op.table.astype(out.dtype)
    if source.dtype == "int16":
        interpolate(builder, source.flatten(), table.astype(np.int32), out.flatten())
    else:
        unsigned = source.reshape((source.size,), "uint8")
        indices = builder.cast(unsigned, builder.temporary(unsigned.shape, "int32"))
        by_byte = np.roll(table, 128 * (source.dtype == "int8"))
        builder.take(builder.constant(by_byte), 0, indices, out)


def interpolate(builder: Builder, source: Value, table: Array, out: Value) -> None:
    wide = builder.cast(source, builder.temporary(source.shape, "int32"))
    index = builder.binary("bitwise_right_shift", wide, 8)
    builder.binary("add", index, 128, out=index)
    total = builder.binary("bitwise_and", wide, 255, out=wide)
    slopes, bases = np.diff(table), table[:-1] * 256 + 128
    builder.binary("mul", total, builder.take(builder.constant(slopes), 0, index), out=total)
    builder.binary("add", total, builder.take(builder.constant(bases), 0, index), out=total)
    builder.cast(builder.binary("bitwise_right_shift", total, 8, out=total), out)


def _extreme(builder: Builder, op: ir.Op, inputs: Sequence[Value], out: Value) -> None:
    builder.binary(op.kind, inputs[0], inputs[1], out=out)


def _transpose(builder: Builder, op: ir.Transpose, inputs: Sequence[Value], out: Value) -> None:
    builder.call("aten::permute_copy.out", inputs[0], tuple(op.permutation), out=out)


def _pad(builder: Builder, op: ir.Pad, inputs: Sequence[Value], out: Value) -> None:
    pads = tuple(n for pair in zip(op.before[::-1], op.after[::-1], strict=True) for n in pair)
    builder.call("aten::constant_pad_nd.out", inputs[0], pads, op.value, out=out)


def _slice(builder: Builder, op: ir.Slice, inputs: Sequence[Value], out: Value) -> None:
    """A rising slice of each axis, then a flip, then an expansion, as far as each is needed."""
    stages: list[tuple[str, tuple[Any, ...], tuple[int, ...]]] = []
    shape, flipped = list(inputs[0].shape), []
    for axis, (start, step, size) in enumerate(zip(op.starts, op.steps, out.shape, strict=True)):
        count, stride = (size, abs(step)) if step else (1, 1)
        if step < 0 and size > 1:
            start += step * (size - 1)
            flipped.append(axis)
        if count != shape[axis]:
            shape[axis] = count
            bounds = (axis, start, start + stride * (count - 1) + 1, stride)
            stages.append(("aten::slice_copy.Tensor_out", bounds, tuple(shape)))
    if flipped:
        stages.append(("aten::flip.out", (tuple(flipped),), tuple(shape)))
    if tuple(shape) != out.shape:
        stages.append(("aten::expand_copy.out", (out.shape, False), out.shape))
    if not stages:
        builder.copy(inputs[0], out)
    value = inputs[0]
    for number, (operator, arguments, result) in enumerate(stages, 1):
        destination = out if number == len(stages) else builder.temporary(result, out.dtype)
        value = builder.call(operator, value, *arguments, out=destination)


def _concat(builder: Builder, op: ir.Concat, inputs: Sequence[Value], out: Value) -> None:
    places = [replace(out, offset=out.offset + start) for _, start in part_offsets(op)]
    pairs = [(x, at.reshape(x.shape)) for x, at in zip(inputs, places, strict=False)]
    if not any(part == place for part, place in pairs):
        builder.call("aten::cat.out", tuple(inputs), op.axis, out=out)
        return
    for part, place in pairs:  # some were written in place
        if part != place:
            builder.copy(part, place)


def _gather(builder: Builder, op: ir.Gather, inputs: Sequence[Value], out: Value) -> None:
    builder.take(inputs[0], op.axis, inputs[1], out)


def _reduce_max(builder: Builder, op: ir.ReduceMax, inputs: Sequence[Value], out: Value) -> None:
    source = inputs[0]
    builder.call("aten::amax.out", source, (1,), False, out=out.reshape(source.shape[::2]))


def _max_pool(builder: Builder, op: WideMaxPool, inputs: Sequence[Value], out: Value) -> None:
    """Down the columns, then along the rows. A tap in the padding repeats one that is not."""
    image, window = inputs[0], op.window
    for axis in (0, 1):
        taps = window.places(axis, out.shape[1 + axis])
        inside = (taps >= 0) & (taps < image.shape[1 + axis])
        taps = np.where(inside, taps, np.where(inside, taps, 0).max(1, keepdims=True))
        best, *others = (builder.constant(indices, "int32") for indices in taps.T)
        best = builder.take(image, 1 + axis, best)
        for indices in others:
            builder.binary("maximum", best, builder.take(image, 1 + axis, indices), out=best)
        image = best
    builder.call("aten::clamp.out", image, *op.clamp, out=out)


def _argmax(builder: Builder, op: ir.Argmax, inputs: Sequence[Value], out: Value) -> None:
    wide = builder.temporary(inputs[0].shape[::2], "int64")
    builder.call("aten::argmax.out", inputs[0], 1, False, out=wide)
    builder.cast(wide, out.reshape(wide.shape))


EMITTERS: dict[type[ir.Op], Callable[[Builder, Any, Sequence[Value], Value], None]] = {
    ir.Lookup: _lookup,
    ir.Minimum: _extreme,
    ir.Maximum: _extreme,
    ir.Transpose: _transpose,
    ir.Pad: _pad,
    ir.Slice: _slice,
    ir.Concat: _concat,
    ir.Gather: _gather,
    ir.ReduceMax: _reduce_max,
    WideMaxPool: _max_pool,
    ir.Argmax: _argmax,
    **control.EMITTERS,
}
