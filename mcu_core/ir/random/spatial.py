"""Random pools, reductions and data movement."""

import dataclasses
from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.ir.random.draw import Draw


def _pool(draw: Draw, dilated: bool) -> Any:
    window, height, width = draw.window()
    if draw.one_in(5):
        window = ir.Window((height, width))
    # No window may see only padding.
    if not dilated or any(window.padding):
        limits = np.repeat(window.size, 2) - 1
        top, bottom, left, right = np.minimum(window.padding, limits).tolist()
        window = dataclasses.replace(window, padding=(top, bottom, left, right), dilation=(1, 1))
        height = max(height, window.size[0] - top - bottom)
        width = max(width, window.size[1] - left - right)
    x = draw.tensor((draw.batch(), height, width, draw.channels()))
    y = draw.like(x, (x.shape[0], *window.output_size(height, width), x.shape[3]))
    return {"name": "op", "inputs": (x,), "outputs": (y,), "window": window, "clamp": draw.clamp(y)}


def max_pool(draw: Draw) -> ir.MaxPool:
    return ir.MaxPool(**_pool(draw, dilated=True))


def avg_pool(draw: Draw) -> ir.AvgPool:
    return ir.AvgPool(**_pool(draw, dilated=False))


def _reduced(draw: Draw) -> tuple[ir.Tensor, tuple[int, int]]:
    count = draw.pick((draw.channels(), draw.channels(), 49, 300))
    outer, inner = draw.batch(), draw.pick((1, draw.channels(), draw.channels()))
    return draw.tensor((outer, count, inner), draw.pick(("int8",) * 4 + ("int16",))), (outer, inner)


def reduce_sum(draw: Draw) -> ir.ReduceSum:
    x, shape = _reduced(draw)
    y, count = draw.tensor(shape, draw.pick(("int8",) * 4 + ("int16",))), x.shape[1]
    spread = np.iinfo(x.dtype).max * count**0.5 + abs(x.zero_point) * count / 2
    rescale = draw.rescale(spread, dtype=y.dtype)
    return ir.ReduceSum(name="op", inputs=(x,), outputs=(y,), rescale=rescale, clamp=draw.clamp(y))


def reduce_max(draw: Draw) -> ir.ReduceMax:
    x, shape = _reduced(draw)
    return ir.ReduceMax(name="op", inputs=(x,), outputs=(draw.like(x, shape),))


def argmax(draw: Draw) -> ir.Argmax:
    x, shape = _reduced(draw)
    return ir.Argmax(name="op", inputs=(x,), outputs=(draw.tensor(shape, "int32"),))


def _taps(draw: Draw, size: int) -> tuple[Array, Array]:
    shape = draw.between(1, 9), draw.between(1, 3)
    weights = np.floor(draw.arrays.dirichlet(np.ones(shape[1]), shape[0]) * 2048)
    return draw.arrays.integers(0, size, shape).astype(np.int32), weights.astype(np.int16)


def resample(draw: Draw) -> ir.Resample:
    x = draw.tensor((draw.batch(), draw.between(1, 6), draw.between(1, 6), draw.channels(17)))
    (rows, row_weights), (columns, column_weights) = (_taps(draw, n) for n in x.shape[1:3])
    return ir.Resample(
        name="op",
        inputs=(x,),
        outputs=(draw.like(x, (x.shape[0], len(rows), len(columns), x.shape[3])),),
        rows=rows,
        row_weights=row_weights,
        columns=columns,
        column_weights=column_weights,
        rescale=ir.Rescale.of(draw.pick((1.0, 0.7, 1.3)) / 2**22),
    )


def _moved(draw: Draw) -> ir.Tensor:
    return draw.tensor(draw.shape(), draw.pick(("int8",) * 6 + ("int16", "int32", "uint8")))


def transpose(draw: Draw) -> ir.Transpose:
    x = _moved(draw)
    x = draw.like(x, (draw.channels(17), *x.shape))
    order = tuple(draw.arrays.permutation(len(x.shape)).tolist())
    order = order[::-1] if order == tuple(sorted(order)) else order
    y = draw.like(x, [x.shape[axis] for axis in order])
    return ir.Transpose(name="op", inputs=(x,), outputs=(y,), permutation=order)


def pad(draw: Draw) -> ir.Pad:
    x = _moved(draw)
    before, after = (tuple(draw.pick((0, 0, 1, 2, 3)) for _ in x.shape) for _ in range(2))
    y = draw.like(x, [sum(sizes) for sizes in zip(before, x.shape, after, strict=True)])
    value = draw.pick((x.zero_point, int(draw.integers((), x.dtype))))
    return ir.Pad(name="op", inputs=(x,), outputs=(y,), before=before, after=after, value=value)


def slice_(draw: Draw) -> ir.Slice:
    x = _moved(draw)
    starts = tuple(draw.pick((0, draw.between(0, size - 1))) for size in x.shape)
    steps = tuple(draw.pick((1, 1, 1, 1, 2, 3, -1, 0)) for _ in x.shape)
    room = [
        len(range(start, size if step > 0 else -1, step)) if step else 4
        for start, step, size in zip(starts, steps, x.shape, strict=True)
    ]
    y = draw.like(x, [draw.pick((most, draw.between(1, most))) for most in room])
    return ir.Slice(name="op", inputs=(x,), outputs=(y,), starts=starts, steps=steps)


def concat(draw: Draw) -> ir.Concat:
    x = _moved(draw)
    axis = draw.between(0, len(x.shape) - 1)
    sizes = [draw.channels(9) for _ in range(draw.between(2, 4))]
    *inputs, y = (
        draw.like(x, (*x.shape[:axis], size, *x.shape[axis + 1 :])) for size in (*sizes, sum(sizes))
    )
    return ir.Concat(name="op", inputs=tuple(inputs), outputs=(y,), axis=axis)


def gather(draw: Draw) -> ir.Gather:
    x = _moved(draw)
    axis, indices = draw.between(0, len(x.shape) - 1), draw.tensor((draw.between(1, 9),), "int32")
    y = draw.like(x, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return ir.Gather(name="op", inputs=(x, indices), outputs=(y,), axis=axis)
