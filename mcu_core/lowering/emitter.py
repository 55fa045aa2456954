"""Collects integer operators, and moves bytes when an operator needs another layout."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mcu_core import ir
from mcu_core.base.arrays import Array, Shape
from mcu_core.base.origin import Origin
from mcu_core.ir.grids import Grid
from mcu_core.ir.ops.wide import MAX_RESCALED, MAX_SHIFT
from mcu_core.lowering.views import Run, View, by_stride, merged, permuted, row_major
from mcu_core.model.memory_format import inverse


def grid_of(tensor: ir.Tensor) -> Grid:
    return Grid(tensor.scale, tensor.zero_point, tensor.dtype)


def reach_of(tensor: ir.Tensor) -> int:
    """The largest distance of a value from the zero point. int32 holds only indices and counts."""
    return min(max(abs(limit - tensor.zero_point) for limit in grid_of(tensor).limits), 2**15)


def safe_rescale(factor: ArrayLike, bound: ArrayLike) -> ir.Rescale:
    """Caps a factor whose left shift would wrap an accumulator of up to `bound`.

    That takes an output range a million times narrower than the sums, which saturates anyway.
    """
    largest = np.maximum(2.0**30 / np.maximum(bound, 2), 1) * (1 - 2.0**-30)
    factors = np.asarray(factor, np.float64)
    return ir.Rescale.of(np.clip(factors, -largest, largest))


def safe_wide_rescale(factor: ArrayLike, bound: ArrayLike) -> ir.Rescale:
    """As `safe_rescale`, for the wide operators, whose sums have 48 bits."""
    largest = np.minimum(MAX_RESCALED / np.maximum(bound, 1), 2.0**MAX_SHIFT) * 0.999
    return ir.Rescale.of(np.minimum(np.asarray(factor, np.float64), largest))


@dataclass(frozen=True)
class AxisRows:
    """A tensor whose last axis is one axis of a view. Element `i` there is `places[i]` here."""

    tensor: ir.Tensor
    places: Array
    same_layout: Callable[[ir.Tensor], View]  # for a result with an element for each of ours
    new_axis: Callable[[ir.Tensor], View]  # for one whose last axis is new, and in order


class Emitter:
    def __init__(self) -> None:
        self.ops: list[ir.Op] = []
        self.origin = Origin()  # of the operators made next
        self._taken: set[str] = set()
        self._repeats: Counter[str] = Counter()
        self._moved: dict[tuple[ir.Tensor, tuple[Run, ...]], ir.Tensor] = {}
        self._converted: dict[tuple[ir.Tensor, Grid], ir.Tensor] = {}
        self._before_widening: dict[ir.Tensor, ir.Tensor] = {}  # saves converting twice
        self._reshaped: dict[tuple[ir.Tensor, Shape], ir.Tensor] = {}

    def name(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._repeats[wanted] += 1
            name = f"{wanted}_{self._repeats[wanted]}"
        self._taken.add(name)
        return name

    def tensor(self, name: str, shape: Sequence[int], grid: Grid) -> ir.Tensor:
        return ir.Tensor(
            self.name(name), tuple(shape) or (1,), grid.dtype, grid.scale, grid.zero_point
        )

    def constant(self, steps: Array, grid: Grid) -> ir.Tensor:
        tensor = self.tensor("constant", steps.shape, grid)
        return replace(tensor, data=np.array(steps, grid.dtype, order="C").reshape(tensor.shape))

    def op_name(self, kind: str) -> str:
        """The module's path, with the kind unless that is what such a module is."""
        path = re.sub(r"[^\w./:-]", "_", "".join(self.origin.modules[:1]), flags=re.ASCII)
        kind = kind.removeprefix("wide_")
        main = kind in ("conv2d", "depthwise_conv2d", "transpose_conv2d", "linear", "lstm", "gru")
        return path if main and path and not path[0].isdigit() else f"{path}.{kind}".lstrip(".")

    def emit(
        self,
        kind: type[ir.Op],
        inputs: Sequence[ir.Tensor],
        shape: Sequence[int],
        grid: Grid | None = None,
        **fields: Any,
    ) -> ir.Tensor:
        """Adds an operator. Its output, of the same name, has the first input's grid by default."""
        output = self.tensor(self.op_name(kind.kind), shape, grid or grid_of(inputs[0]))
        op = kind(
            name=output.name, inputs=tuple(inputs), outputs=(output,), origin=self.origin, **fields
        )
        if all(tensor.data is not None for tensor in inputs):
            return replace(output, data=op.run([np.asarray(tensor.data) for tensor in inputs])[0])
        self.ops.append(op)
        return output

    def reshape(self, tensor: ir.Tensor, shape: Sequence[int]) -> ir.Tensor:
        key = (tensor, tuple(shape) or (1,))
        if key[1] != tensor.shape and key not in self._reshaped:
            self._reshaped[key] = self.emit(ir.Reshape, [tensor], shape)
        return self._reshaped.get(key, tensor)

    def convert(self, view: View, grid: Grid) -> View:
        """The same values on another grid."""
        if grid == grid_of(view.tensor):
            return view
        x = self._before_widening.get(view.tensor, view.tensor)
        key = (x, grid)
        if grid != grid_of(x) and key not in self._converted:
            rescale = safe_rescale(x.scale / grid.scale, reach_of(x))
            self._converted[key] = self.emit(
                ir.Requantize, [x], x.shape, grid, rescale=rescale, clamp=grid.limits
            )
            if grid.dtype == "int16":
                self._before_widening[self._converted[key]] = x
        return view.on(self._converted.get(key, x))

    def transposed(self, view: View, order: Sequence[int]) -> View:
        moved = view.transposed(order)
        if moved is None:
            moved = View.of(self._in_order(view, view.shape), view.shape).transposed(order)
        assert moved is not None
        return moved

    def arrange(self, view: View, order: Sequence[int], shape: Shape | None = None) -> ir.Tensor:
        """A tensor with the view's axes in this order, under `shape` if that is given."""
        moved = self.transposed(view, order)
        shape = moved.shape if shape is None else shape
        return self.reshape(self._in_order(moved, shape), shape)

    def cost(self, view: View, order: Sequence[int]) -> int:
        """The bytes that `arrange` would move at run time."""
        moved = view.transposed(order)
        done = moved is not None and (
            len(moved.runs) <= 1 or (moved.tensor, moved.runs) in self._moved
        )
        return 0 if done or view.tensor.data is not None else view.tensor.nbytes

    def common_order(self, views: Sequence[View]) -> Shape:
        """The cheapest order for all. In a draw, channels go last as they mostly must."""
        ranked = sorted(
            views, key=lambda v: (v.tensor.data is not None, -v.tensor.size, v.hint is None)
        )
        orders = list(dict.fromkeys(view.order() for view in ranked))
        return min(orders, key=lambda o: (sum(self.cost(v, o) for v in views), o[-1:] != (1,)))

    def rows(self, view: View, axis: int) -> AxisRows:
        """Brings an axis innermost, and leaves the order within it and of the others as it is."""
        if view.axis_runs() is None:
            view = View.of(self._in_order(view, view.shape), view.shape)
        groups, axis = view.axis_runs() or [], axis % len(view.shape)
        runs = [run for group in groups for run in group]
        first, count = sum(map(len, groups[:axis])), len(groups[axis])
        inner = [index for index in by_stride(runs) if first <= index < first + count]
        outer = [index for index in by_stride(runs) if index not in inner]
        sizes, order = tuple(run.size for run in runs), (*outer, *inner)
        length, exploded = view.shape[axis], view.reshaped([run.size for run in runs])
        shape = view.tensor.shape
        if not exploded.holds(order) or shape[-1] != length or len(shape) != len(view.shape):
            others = [view.shape[a] for a in view.order() if a != axis]
            shape = (*others, length)
        places = np.arange(length).reshape(sizes[first : first + count])

        def same_layout(result: ir.Tensor) -> View:
            return replace(View.of(result, sizes, order).reshaped(view.shape), hint=view.hint)

        def new_axis(result: ir.Tensor) -> View:
            size = result.shape[-1]
            moved = [index - (count - 1) * (index >= first) for index in outer]
            parts = (*sizes[:first], size, *sizes[first + count :])
            new_shape = (*view.shape[:axis], size, *view.shape[axis + 1 :])
            return View.of(result, parts, (*moved, first)).reshaped(new_shape)

        tensor = self.arrange(exploded, order, shape)
        return AxisRows(
            tensor, places.transpose([i - first for i in inner]).ravel(), same_layout, new_axis
        )

    def _in_order(self, view: View, shape: Shape) -> ir.Tensor:
        """A tensor whose bytes are in the view's row-major order, with `shape` if that is free."""
        if len(view.runs) <= 1:
            return view.tensor
        key = (view.tensor, view.runs)
        if key not in self._moved:
            source, permutation = self._as_transposition(view, shape)
            result = permuted(source.shape, permutation)
            self._moved[key] = self.emit(ir.Transpose, [source], result, permutation=permutation)
        return self._moved[key]

    def _as_transposition(self, view: View, shape: Shape) -> tuple[ir.Tensor, Shape]:
        own = row_major(view.tensor.shape)
        if len(own) == len(shape) <= 4:
            for permutation in _permutations(view.tensor.shape, shape):
                if merged([own[axis] for axis in permutation]) == view.runs:
                    return view.tensor, permutation
        order = by_stride(view.runs)
        sizes = [view.runs[index].size for index in order]
        assert math.prod(sizes) == view.tensor.size
        return self.reshape(view.tensor, sizes), inverse(order)


def _permutations(source: Shape, result: Shape) -> list[Shape]:
    every = itertools.permutations(range(len(source)))
    return [order for order in every if permuted(source, order) == result]
