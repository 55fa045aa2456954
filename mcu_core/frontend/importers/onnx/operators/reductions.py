"""Reductions along axes."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from mcu_core.frontend.importers.onnx.call import (
    BoundedBuilder,
    Call,
    Converters,
    axis_of,
    constant,
    require_small,
)
from mcu_core.fx.builder import Operand, aten, dtype_of, is_float, rank_of, shape_of

converters = Converters()

# Reduces these axes to size 1.
Reduction = Callable[[BoundedBuilder, Any, list[int]], Any]


def _sum(b: BoundedBuilder, x: Operand, axes: list[int]) -> Any:
    return b.call(aten.sum.dim_IntList, x, axes, True) if axes else x


def _sum_of_squares(b: BoundedBuilder, x: Operand, axes: list[int]) -> Any:
    return _sum(b, b.call(aten.pow.Tensor_Scalar, x, 2), axes)


def _product(b: BoundedBuilder, x: Any, axes: list[int]) -> Any:
    """Multiplies halves, so that a long axis needs few operators."""
    for axis in axes:
        if isinstance(x, Tensor):
            x = x.prod(axis, keepdim=True)
        odd = []
        while (size := shape_of(x)[axis]) > 1:
            half = size // 2
            odd += [b.slice(x, axis, size - 1, size)] * (size % 2)
            x = b.mul(b.slice(x, axis, 0, half), b.slice(x, axis, half, 2 * half))
        x = reduce(b.mul, odd, x)
    return x


def _by(target: Any, in_float: bool = False) -> Reduction:
    def reduction(b: BoundedBuilder, x: Operand, axes: list[int]) -> Any:
        operand = b.cast(x, torch.float32) if in_float else x
        return b.call(target, operand, axes, True) if axes else x

    return reduction


REDUCTIONS: dict[str, Reduction] = {
    "Sum": _sum,
    "SumSquare": _sum_of_squares,
    "Prod": _product,
    "Mean": _by(aten.mean.dim, in_float=True),
    "Max": _by(aten.amax.default),
    "Min": _by(aten.amin.default),
    "LogSumExp": _by(aten.logsumexp.default),
    "L1": lambda b, x, axes: _sum(b, b.call(aten.abs.default, x), axes),
    "L2": lambda b, x, axes: b.call(aten.sqrt.default, _sum_of_squares(b, x, axes)),
    "LogSum": lambda b, x, axes: b.call(aten.log.default, _sum(b, x, axes)),
}


def _register(name: str, reduction: Reduction) -> None:
    @converters.on(f"Reduce{name}")
    def convert(call: Call, x: Operand, given: Any = None) -> Any:
        rank = rank_of(x)
        axes = sorted({axis_of(axis, rank) for axis in call.integers("axes", given) or ()})
        if not axes and not call["noop_with_empty_axes"]:
            axes = list(range(rank))
        result = call.b.cast(reduction(call.b, x, axes), dtype_of(x))
        if call["keepdims"]:
            return result
        return call.b.reshape(result, [n for a, n in enumerate(shape_of(x)) if a not in axes])


for _name, _reduction in REDUCTIONS.items():
    _register(_name, _reduction)


def _index_of_extreme(call: Call, target: Any, x: Operand) -> Any:
    b, axis = call.b, axis_of(call["axis"], rank_of(x))
    if not call["select_last_index"]:
        return b.call(target, x, axis, bool(call["keepdims"]))
    from_end = b.call(target, b.call(aten.flip.default, x, [axis]), axis, bool(call["keepdims"]))
    return b.call(aten.rsub.Scalar, from_end, shape_of(x)[axis] - 1)


converters.on("ArgMax")(lambda call, x: _index_of_extreme(call, aten.argmax.default, x))
converters.on("ArgMin")(lambda call, x: _index_of_extreme(call, aten.argmin.default, x))


@converters.on("CumSum")
def _cumulative_sum(call: Call, x: Operand, given: Operand) -> Any:
    b, axis = call.b, axis_of(int(constant(given, "axis")), rank_of(x))
    if not isinstance(x, Tensor):  # it becomes a product with a square matrix
        require_small([shape_of(x)[axis]] * 2)
    if call["reverse"]:
        x = b.call(aten.flip.default, x, [axis])
    if call["exclusive"]:
        first = torch.zeros(shape_of(b.slice(x, axis, 0, 1)), dtype=dtype_of(x))
        x = b.cat([first, b.slice(x, axis, 0, -1)], axis)
    if is_float(x) or isinstance(x, Tensor):
        sums = b.call(aten.cumsum.default, x, axis)
    else:
        sums = b.call(aten.cumsum.default, b.cast(x, torch.float32), axis)
        sums = b.call(aten.round.default, sums)
    sums = b.cast(sums, dtype_of(x))
    return b.call(aten.flip.default, sums, [axis]) if call["reverse"] else sums
