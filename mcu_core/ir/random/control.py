"""Random exact, scattering and ranking operators. None of them fails on any input."""

from dataclasses import replace

import numpy as np

from mcu_core.base.arrays import Shape
from mcu_core.ir import Tensor
from mcu_core.ir.ops.integers import (
    COMPARISONS,
    DIVISIONS,
    FUNCTIONS,
    CheckedIndex,
    IntegerArithmetic,
    Select,
)
from mcu_core.ir.ops.ranking import WHOLE_OVERLAP, NonMaxSuppression, TopK
from mcu_core.ir.ops.scatter import Scatter
from mcu_core.ir.random.draw import Draw

_TYPES = ("int8", "int32", "int16", "uint8")


def _broadcasting(draw: Draw, shape: Shape) -> Shape:
    return tuple(1 if draw.one_in(3) else size for size in shape)


def arithmetic(draw: Draw) -> IntegerArithmetic:
    function, shape = draw.pick(list(FUNCTIONS)), draw.shape()
    left = draw.tensor(shape, draw.pick(_TYPES), 0)
    right = draw.tensor(_broadcasting(draw, shape), draw.pick(_TYPES), 0)
    if function in DIVISIONS:
        divisors = draw.arrays.choice([-1, 1, 2, -3, 7, 16, -(2**31), 2**31 - 1], right.shape)
        right = replace(right, dtype="int32", data=divisors.astype(np.int32))
    result = draw.tensor(shape, "int8" if function in COMPARISONS else draw.pick(_TYPES), 0)
    return IntegerArithmetic(
        name="op", inputs=(left, right), outputs=(result,), function=function, wraps=True
    )


def checked_index(draw: Draw) -> CheckedIndex:
    from_end, shape = draw.one_in(2), draw.shape()
    return CheckedIndex(
        name="op",
        inputs=(draw.tensor(shape, "int8" if from_end else "uint8", 0),),
        outputs=(draw.tensor(shape, "int32"),),
        count=draw.between(128, 300) if from_end else draw.between(256, 300),
        from_end=from_end,
    )


def select(draw: Draw) -> Select:
    first = draw.tensor(draw.shape(), draw.pick(_TYPES))
    second = draw.like(first, draw.pick((first.shape, _broadcasting(draw, first.shape))))
    condition = draw.tensor(draw.pick(((1,), _broadcasting(draw, first.shape))), "int8", 0)
    if draw.one_in(2):  # random bytes are seldom zero
        condition = replace(condition, data=draw.integers(condition.shape, "int8") & 1)
    result = draw.like(first, first.shape)
    return Select(name="op", inputs=(condition, first, second), outputs=(result,))


def scatter(draw: Draw) -> Scatter:
    x = draw.tensor(draw.shape(), draw.pick(_TYPES))
    axis, count = draw.between(0, len(x.shape) - 1), draw.between(1, 5)
    places = draw.arrays.integers(0, x.shape[axis], count).astype(np.int32)
    indices = Tensor("indices", (count,), "int32", data=places)
    rows = draw.like(x, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    return Scatter(
        name="op", inputs=(x, indices, rows), outputs=(draw.like(x, x.shape),), axis=axis
    )


def top_k(draw: Draw) -> TopK:
    outer, inner = draw.batch(), draw.batch()
    length = draw.pick((draw.channels(), draw.between(100, 600)))  # long rows have ties
    count = draw.pick((1, length, draw.between(1, length)))
    return TopK(
        name="op",
        inputs=(draw.tensor((outer, length, inner), draw.pick(_TYPES)),),
        outputs=(draw.tensor((outer, count, inner), "int32"),),
        largest=not draw.one_in(3),
    )


def non_max_suppression(draw: Draw) -> NonMaxSuppression:
    batch, classes, length = draw.batch(), draw.batch(), draw.channels()
    boxes = draw.tensor((batch, length, 4), draw.pick(("int8", "int16", "uint8")))
    scores = draw.tensor((batch, classes, length), draw.pick(("int8", "int16", "uint8")))
    return NonMaxSuppression(
        name="op",
        inputs=(boxes, scores),
        outputs=(draw.tensor((batch, classes, draw.between(1, 24)), "int32"),),
        iou_threshold=draw.pick((WHOLE_OVERLAP // 4, 0, draw.between(0, WHOLE_OVERLAP))),
        lowest_score=draw.pick((-32768, draw.between(-100, 100))),
    )
