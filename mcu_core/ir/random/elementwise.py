"""Random elementwise operators, and those that work along rows."""

import math
from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.ir.random.draw import Draw


def _dtype(draw: Draw) -> str:
    return "int16" if draw.one_in(6) else "int8"


def _spread(tensor: ir.Tensor) -> float:
    limits = np.iinfo(tensor.dtype)
    middle = (int(limits.max) + int(limits.min)) / 2
    return (int(limits.max) - int(limits.min)) / 4 + abs(tensor.zero_point - middle) / 2


def _pair(draw: Draw, dtypes: tuple[str, str]) -> tuple[ir.Tensor, ir.Tensor]:
    """Two tensors that broadcast, or one tensor twice."""
    shape = draw.shape()
    ones = (1,) * len(shape)
    anyhow = [tuple(draw.pick((size, 1)) for size in shape) for _ in range(2)]
    pairs = [(shape, shape)] * 5 + [(shape, (*ones[1:], shape[-1])), (shape, ones), (ones, shape)]
    shapes = draw.pick([*pairs, (shape, (*shape[:-1], 1)), (anyhow[0], anyhow[1])])
    left, right = (draw.tensor(s, dtype) for s, dtype in zip(shapes, dtypes, strict=True))
    return (left, left) if draw.one_in(15) else (left, right)


def _dtypes(draw: Draw) -> tuple[str, str, str]:
    if draw.one_in(5):
        first, second, third = (draw.pick(("int16", "int8")) for _ in range(3))
        return first, second, third
    return "int8", "int8", "int8"


def add_of(draw: Draw, left: ir.Tensor, right: ir.Tensor, dtype: str = "int8") -> ir.Add:
    y = draw.tensor(np.broadcast_shapes(left.shape, right.shape), dtype)
    shift = 15 if "int16" in (left.dtype, right.dtype) else 20
    smaller = draw.pick((0.5, 0.25, *draw.arrays.uniform(0.05, 0.5, 5), 0.001))
    factors = [0.5, smaller][:: draw.pick((1, -1))]
    factors[1] *= draw.pick((1, 1, 1, -1))
    spread = (_spread(left) * factors[0] + _spread(right) * abs(factors[1])) * 2**shift
    return ir.Add(
        name="add",
        inputs=(left, right),
        outputs=(y,),
        input_rescales=(ir.Rescale.of(factors[0]), ir.Rescale.of(factors[1])),
        left_shift=shift,
        rescale=draw.rescale(spread, dtype=dtype),
        clamp=draw.clamp(y),
    )


def add(draw: Draw) -> ir.Add:
    dtypes = _dtypes(draw)
    return add_of(draw, *_pair(draw, dtypes[:2]), dtypes[2])


def mul(draw: Draw) -> ir.Mul:
    dtypes = _dtypes(draw)
    left, right = _pair(draw, dtypes[:2])
    y = draw.tensor(np.broadcast_shapes(left.shape, right.shape), dtypes[2])
    rescale = draw.rescale(_spread(left) * _spread(right), dtype=y.dtype)
    return ir.Mul(
        name="op", inputs=(left, right), outputs=(y,), rescale=rescale, clamp=draw.clamp(y)
    )


def _extreme(draw: Draw, kind: type[ir.Minimum | ir.Maximum]) -> ir.Op:
    dtype = _dtype(draw)
    left, other = _pair(draw, (dtype, dtype))
    right = draw.like(left, other.shape)
    y = draw.like(left, np.broadcast_shapes(left.shape, right.shape))
    return kind(name="op", inputs=(left, right), outputs=(y,))


def minimum(draw: Draw) -> ir.Op:
    return _extreme(draw, ir.Minimum)


def maximum(draw: Draw) -> ir.Op:
    return _extreme(draw, ir.Maximum)


def requantize(draw: Draw) -> ir.Requantize:
    x = draw.tensor(draw.shape(), draw.pick(("int8", "int8", "int16", "uint8")))
    y = draw.tensor(x.shape, _dtype(draw))
    rescale = draw.rescale(_spread(x), dtype=y.dtype)
    return ir.Requantize(name="op", inputs=(x,), outputs=(y,), rescale=rescale, clamp=draw.clamp(y))


def prelu(draw: Draw) -> ir.Prelu:
    x = draw.tensor(draw.shape())
    y, rescale = draw.tensor(x.shape), draw.rescale(_spread(x))
    slopes = draw.arrays.uniform(-0.5, 1.5, draw.pick((1, x.shape[-1])))
    negative = ir.Rescale.of(rescale.factor * slopes)
    return ir.Prelu(name="op", inputs=(x,), outputs=(y,), rescale=rescale, negative=negative)


def lookup(draw: Draw) -> ir.Lookup:
    x = draw.tensor(draw.shape(), draw.pick(("int8", "int8", "int8", "int16", "uint8")))
    y = draw.tensor(x.shape, _dtype(draw))
    table = draw.integers((257 if x.dtype == "int16" else 256,), y.dtype)
    return ir.Lookup(name="op", inputs=(x,), outputs=(y,), table=table)


def rows_of_any_length(draw: Draw) -> ir.Tensor:
    length = draw.pick((draw.channels(), draw.channels(), 10, draw.between(68, 1000)))
    return draw.tensor((draw.between(1, 5), length))


def input_scale(draw: Draw) -> float:
    return float(draw.pick((0.05, 0.001, 0.02, 0.1, 0.25, 2.0)) * draw.arrays.uniform(0.7, 1.4))


def softmax(draw: Draw) -> ir.Softmax:
    x = rows_of_any_length(draw)
    y = draw.tensor(x.shape, zero_point=-128)
    parameters: dict[str, Any] = ir.Softmax.parameters(input_scale(draw))
    return ir.Softmax(name="op", inputs=(x,), outputs=(y,), **parameters)


def log_softmax(draw: Draw) -> ir.LogSoftmax:
    x, scale, dtype = rows_of_any_length(draw), input_scale(draw), _dtype(draw)
    y = draw.tensor(x.shape, dtype, 127 if dtype == "int8" else 0)
    step = round(scale / math.log(2) * 2**16)
    return ir.LogSoftmax(
        name="op",
        inputs=(x,),
        outputs=(y,),
        powers=np.rint(np.exp(-np.arange(256) * scale) * 2**15).astype(np.uint16),
        step=step,
        rescale=draw.rescale(64 * step + 2**17, dtype=dtype),
        clamp=draw.clamp(y),
    )
