"""Pools and reductions."""

import math
from dataclasses import replace

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array, Shape
from mcu_ethos_u.tosa.builder import PROPAGATE, Builder, Value, refuse_unless
from mcu_ethos_u.tosa.elementwise import extreme
from mcu_ethos_u.tosa.weighted import convolve, fit_window

MAX_KERNEL = 64
_LARGEST_PADDED_AVERAGE = 8
_LONGEST_U55_ARGMAX = 127
_LONGEST_DOT_PRODUCT = 2**14
# A larger window over a single output pixel would leave most of the NPU idle.
_SMALL_WINDOW = 16


def max_pool(b: Builder, op: ir.MaxPool, x: Value) -> Value:
    refuse_unless(op.window.extent == op.window.size, "the NPU has no dilated pool")
    x, padding, stride = fit_window(b, b.reshape(x, op.input.shape), op.window)
    attributes = (list(op.window.size), stride, padding, PROPAGATE)
    return b.clamp(b.op("MAX_POOL2D", [x], *attributes, shape=op.output.shape), op.clamp)


def average_pool(b: Builder, op: ir.AvgPool, x: Value) -> Value:
    """The reference averages stored values, so zero points play no part."""
    window, (batch, height, width, channels) = op.window, op.input.shape
    taps, is_padded = math.prod(window.size), any(window.padding)
    is_global = window.size == (height, width) and taps > _SMALL_WINDOW
    is_across_channels = window.size == (1, width) and channels == 1
    if not is_padded and (is_global or is_across_channels):
        sums = summed(b, x, 0, (op.output.size // channels, taps, channels))
        return b.clamp(_divided(b, sums, np.array(taps), x.dtype), op.clamp)

    image = b.reshape(x, (batch, height, width, channels))
    if window.extent == window.size and (
        not is_padded or max(window.size) <= _LARGEST_PADDED_AVERAGE
    ):
        image, padding, stride = fit_window(b, image, window)
        zero = b.constant(0, x.dtype)
        attributes = (list(window.size), stride, padding, ("DType", "INT32"))
        mean = b.op("AVG_POOL2D", [image, zero, zero], *attributes, shape=op.output.shape)
        return b.clamp(mean, op.clamp)
    counts = sum(pixels for _, _, pixels in window.taps(np.ones((1, height, width, 1), int), 0))
    sums = _as_int32(b, _box(b, image, 0, window))
    return b.clamp(_divided(b, sums, np.asarray(counts), x.dtype), op.clamp)


def _divided(b: Builder, sums: Value, counts: Array, dtype: str) -> Value:
    """Halves go away from zero, because each reciprocal is a little too large."""
    shift = 29 + int(counts.min()).bit_length()
    if counts.size > 1:
        shift = min(shift, 31)  # beyond that, the NPU would round a product twice
    reciprocals = (1 << shift) // counts + 1
    # Its error must stay below the distance between a half and the nearest other quotient.
    largest_sum = int(counts.max()) * (np.iinfo(dtype).max + 1)
    refuse_unless(2 * largest_sum * int(counts.max()) < 1 << shift, "its window is too large")
    if counts.size == 1:
        return b.rescale(sums, reciprocals.item(), shift, dtype)
    return b.convert(b.multiply(sums, b.constant(reciprocals, "int32"), shift), dtype)


def _box(b: Builder, image: Value, zero_point: int, window: ir.Window) -> Value:
    return convolve(b, image, zero_point, np.ones((*window.size, image.shape[3]), np.int8), window)


def _as_int32(b: Builder, sums: Value) -> Value:
    if sums.dtype == "int32":
        return sums
    # Without an operator in between, Vela would fold the next rescale into 48-bit sums, which
    # take only a 16-bit multiplier.
    narrow = b.convert(sums, "int32")
    return b.op("MAXIMUM", [narrow, narrow], PROPAGATE)


def summed(b: Builder, x: Value, zero_point: int, shape: Shape) -> Value:
    """The int32 sums of `x - zero_point` over the middle axis of [outer, N, inner]."""
    outer, length, inner = shape
    if inner == 1 and length <= _LONGEST_DOT_PRODUCT:
        ones = np.ones((1, 1, 1, length), np.int8)
        return _as_int32(b, convolve(b, b.rows(x, length), zero_point, ones, ir.Window((1, 1))))
    if length <= (_SMALL_WINDOW if outer == 1 else MAX_KERNEL):
        image = b.reshape(x, (1, *shape))
        return _as_int32(b, _box(b, image, zero_point, ir.Window((1, length))))

    # Columns are summed first. The partial sums of int8 fit int16.
    keeps_image = len(x.shape) == 4 and (x.shape[0], x.shape[3]) == (outer, inner)
    if keeps_image and 1 < x.shape[1] <= MAX_KERNEL and 1 < x.shape[2] <= MAX_KERNEL:
        height, width = x.shape[1:3]
    else:
        heights = range(min(math.isqrt(length), MAX_KERNEL), 0, -1)
        height = next(n for n in heights if length % n == 0)
        if length > MAX_KERNEL * height:
            height = min(math.isqrt(length) + 1, MAX_KERNEL)
        width = -(-length // height)
        missing = (0, 0, height * width - length, 0)
        x = b.pad(b.reshape(x, (1, *shape)), (0,) * 4, missing, zero_point)
    image, columns = b.reshape(x, (outer, height, width, inner)), ir.Window((height, 1))
    if height == 1 or (x.dtype == "int16" and width <= MAX_KERNEL):
        return _as_int32(b, _box(b, image, zero_point, replace(columns, size=(height, width))))
    partial = _box(b, image, zero_point, columns)
    if x.dtype == "int8":
        return summed(b, b.convert(partial, "int16"), 0, (outer, width, inner))
    wide = b.transpose(b.reshape(_as_int32(b, partial), (1, outer, width, inner)), (0, 1, 3, 2))
    return b.op("REDUCE_SUM", [wide], 3, shape=(1, outer, inner, 1))


def reduce_sum(b: Builder, op: ir.ReduceSum, x: Value) -> Value:
    sums = summed(b, x, op.input.zero_point, op.input.shape)
    return b.finish(b.rows(sums, op.output.shape[-1]) if op.rescale.per_channel else sums, op)


def row_maxima(b: Builder, rows: Value) -> Value:
    """A reduction keeps only one of the NPU's lanes busy, so many short rows are halved instead."""
    length = rows.shape[3]
    if length <= _SMALL_WINDOW <= rows.size // length:
        while (length := rows.shape[3]) > 1:
            half = (*rows.shape[:3], (length + 1) // 2)
            halves = (b.slice(rows, (0, 0, 0, start), half) for start in (0, length // 2))
            rows = extreme(b, "MAXIMUM", *halves)
        return rows
    return b.op("REDUCE_MAX", [b.whole(rows)], 3, PROPAGATE, shape=(*rows.shape[:3], 1))


def reduce_max(b: Builder, op: ir.ReduceMax, x: Value) -> Value:
    refuse_unless(op.input.dtype in ("int8", "int16"), f"its input is {op.input.dtype}")
    outer, length, inner = op.input.shape
    if inner == 1:
        return row_maxima(b, b.rows(x, length))
    image = b.whole(b.reshape(x, (1, outer, length, inner)))
    return b.op("REDUCE_MAX", [image], 2, PROPAGATE, shape=(1, outer, 1, inner))


def argmax(b: Builder, op: ir.Argmax, x: Value) -> Value:
    outer, length, inner = op.input.shape
    refuse_unless(op.input.dtype in ("int8", "int16"), f"its input is {op.input.dtype}")
    refuse_unless(
        b.is_u85 or (op.input.dtype == "int8" and length <= _LONGEST_U55_ARGMAX),
        f"Ethos-U55 and U65 search only int8, and at most {_LONGEST_U55_ARGMAX} values",
    )
    if inner > 1:
        x = b.transpose(b.reshape(x, (1, outer, length, inner)), (0, 1, 3, 2))
    rows = b.whole(b.rows(x, length))
    return b.op("ARGMAX", [rows], 3, PROPAGATE, shape=rows.shape[:3], dtype="int32")
