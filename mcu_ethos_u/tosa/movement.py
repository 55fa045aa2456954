"""Operators that move values."""

import math

import numpy as np

from mcu_core import ir
from mcu_core.model.memory_format import keeps_byte_order
from mcu_ethos_u.errors import RefusalError
from mcu_ethos_u.tosa.builder import Builder, Value, as_image

_NATIVE_ENLARGEMENTS = (2, 4, 8)


def reshape(b: Builder, op: ir.Reshape, x: Value) -> Value:
    """Each reader gives a value the shape that it needs."""
    return x


def transpose(b: Builder, op: ir.Transpose, x: Value) -> Value:
    shape = op.input.shape
    if keeps_byte_order(shape, op.permutation):
        return x
    if len(shape) < 4 or (len(shape) == 4 and shape[0] == 1 and op.permutation[0] == 0):
        added = 4 - len(shape)
        order = [*range(added), *(axis + added for axis in op.permutation)]
        return b.transpose(b.reshape(x, as_image(shape)), order)
    # Axes that stay neighbours move as one.
    present = [axis for axis, size in enumerate(shape) if size > 1]
    runs: list[list[int]] = []
    for axis in (axis for axis in op.permutation if axis in present):
        if runs and present.index(axis) == present.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    merged = as_image([math.prod(shape[axis] for axis in run) for run in sorted(runs)])
    added = len(merged) - len(runs)
    order = [*range(added), *(added + sorted(runs).index(run) for run in runs)]
    return b.transpose(b.reshape(x, merged), order)


def pad(b: Builder, op: ir.Pad, x: Value) -> Value:
    if x.dtype == "int32" and op.input.shape == op.output.shape:
        raise RefusalError("it adds no padding, and the NPU cannot simply copy int32")
    image = b.reshape(x, as_image(op.input.shape))
    added = [0] * (len(image.shape) - len(op.before))
    value = int(np.array(op.value).astype(x.dtype))
    return b.pad(image, [*added, *op.before], [*added, *op.after], value)


def concat(b: Builder, op: ir.Concat, *parts: Value) -> Value:
    images = [b.reshape(x, as_image(t.shape)) for x, t in zip(parts, op.inputs, strict=True)]
    return b.concat(images, op.axis + len(images[0].shape) - len(op.output.shape))


def slice_(b: Builder, op: ir.Slice, x: Value) -> Value:
    """Cuts out the span that is read, and then thins, flips or repeats each axis."""
    if (enlarged := _enlarged(b, op, x)) is not None:
        return enlarged
    x = b.reshape(x, as_image(op.input.shape))
    added = len(x.shape) - len(op.starts)
    starts, steps = (np.array([*[0] * added, *values]) for values in (op.starts, op.steps))
    counts = np.array(as_image(op.output.shape))
    reach = steps * (counts - 1)
    x = b.slice(x, np.minimum(starts, starts + reach).tolist(), (np.abs(reach) + 1).tolist())
    for axis, (step, count) in enumerate(zip(steps.tolist(), counts.tolist(), strict=True)):
        if count == 1 or step == 1:
            continue
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        x = b.reshape(x, (1, outer, x.shape[axis], inner))
        if step == 0:
            x = b.concat([x] * count, 2)
        if abs(step) > 1:
            x = b.pad(x, (0,) * 4, (0, 0, abs(step) - 1, 0), 0)
            runs = b.reshape(x, (1, outer, count, abs(step) * inner))
            x = b.slice(runs, (0,) * 4, (1, outer, count, inner))
        if step < 0:
            x = b.op("REVERSE", [b.whole(x)], 2)
        x = b.reshape(x, shape)
    return x


def _enlarged(b: Builder, op: ir.Slice, x: Value) -> Value | None:
    """[H, 1, W, 1, C] to [H, n, W, n, C] repeats each pixel, which the NPU has an operation for."""
    if len(op.steps) != 5 or x.dtype not in ("int8", "int16"):
        return None
    height, factor, width, _, channels = op.output.shape
    repeats = op.input.shape == (height, 1, width, 1, channels) and op.output.shape[3] == factor
    if not repeats or factor not in _NATIVE_ENLARGEMENTS or op.steps[::2] != (1, 1, 1):
        return None
    # Pixel centres are aligned: output i reads (2 * i + 1 - factor) / (2 * factor), rounded.
    geometry = ([2 * factor, 2] * 2, [1 - factor] * 2, [factor - 1] * 2)
    inputs = [b.whole(b.reshape(x, (1, height, width, channels)))]
    inputs += [b.constant(values, "shape") for values in geometry]
    shape = (1, height * factor, width * factor, channels)
    return b.op("RESIZE", inputs, ("ResizeMode", "NEAREST"), shape=shape)
