"""Builds the integer operators that replace one operator."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mcu_core import ir
from mcu_core.base.arrays import Array, Shape
from mcu_core.ir.grids import Grid, fill_undefined
from mcu_core.ir.ops.wide import WideLinear
from mcu_core.lowering.emitter import grid_of
from mcu_ethos_u.tosa.adding import FIXED_FACTORS


def with_size(shape: Sequence[int], axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def capped(factor: ArrayLike, largest: float) -> ir.Rescale:
    """A rescale that cannot overflow on values up to `largest`. A larger one would saturate."""
    return ir.Rescale.of(np.minimum(factor, max(2.0**29 / largest, 1 - 2.0**-30)))


class Layers:
    """New operators are named after `original`, and have its origin. `taken` holds all names."""

    def __init__(self, original: ir.Op, taken: set[str]) -> None:
        self.original = original
        self.ops: list[ir.Op] = []
        self._taken = taken
        self._counts: dict[str, int] = {}

    def _name(self, kind: str) -> str:
        name = f"{self.original.name}.{kind}"
        while name in self._taken:
            self._counts[kind] = self._counts.get(kind, 0) + 1
            name = f"{self.original.name}.{kind}_{self._counts[kind]}"
        self._taken.add(name)
        return name

    def constant(self, steps: ArrayLike, grid: Grid) -> ir.Tensor:
        data = np.array(steps, grid.dtype, order="C")
        name = self._name("constant")
        return ir.Tensor(name, data.shape, grid.dtype, grid.scale, grid.zero_point, data)

    def real_constant(self, values: Array) -> ir.Tensor:
        grid = Grid.wide(float(np.abs(values).max()))
        return self.constant(grid.quantize(values), grid)

    def emit(
        self,
        kind: type[ir.Op],
        inputs: Sequence[ir.Tensor],
        shape: Sequence[int],
        grid: Grid | None = None,
        **fields: Any,
    ) -> ir.Tensor:
        """The result has the first input's grid by default. Constants are folded."""
        name, grid = self._name(kind.kind), grid or grid_of(inputs[0])
        output = ir.Tensor(name, tuple(map(int, shape)), grid.dtype, grid.scale, grid.zero_point)
        if issubclass(kind, ir.Rescaling):
            fields.setdefault("clamp", grid.limits)
        origin = replace(self.original.origin, node="")
        op = kind(name=name, inputs=tuple(inputs), outputs=(output,), origin=origin, **fields)
        if all(tensor.data is not None for tensor in inputs):
            return replace(output, data=op.run([np.asarray(tensor.data) for tensor in inputs])[0])
        self.ops.append(op)
        return output

    def variant(
        self, x: ir.Tensor, shape: Sequence[int], kind: Any = None, **changes: Any
    ) -> ir.Tensor:
        """The original operator on another input, with some fields changed."""
        kind, own = kind or type(self.original), vars(self.original)
        shared = own.keys() & kind.__dataclass_fields__ - ir.Op.__dataclass_fields__.keys()
        fields = {name: own[name] for name in shared} | changes
        return self.emit(kind, [x], shape, grid_of(self.original.output), **fields)

    def finish(self, results: Sequence[ir.Tensor]) -> list[ir.Op]:
        """The operators, ending in the original's own output tensors."""
        for index, (result, output) in enumerate(zip(results, self.original.outputs, strict=True)):
            name, origin = (
                self._name("result") if index else self.original.name,
                self.original.origin,
            )
            last = self.ops[-1] if self.ops else None
            if (
                len(results) == 1
                and last
                and last.output is result
                and result.shape == output.shape
            ):
                self.ops[-1] = replace(last, name=name, outputs=(output,), origin=origin)
            else:
                self.ops.append(
                    ir.Reshape(name=name, inputs=(result,), outputs=(output,), origin=origin)
                )
        return self.ops

    def reshape(self, x: ir.Tensor, *shape: int, grid: Grid | None = None) -> ir.Tensor:
        """One size may be -1. A grid gives the same bytes another meaning."""
        sizes = tuple(x.size // -math.prod(shape) if size < 0 else size for size in shape)
        return x if sizes == x.shape and grid is None else self.emit(ir.Reshape, [x], sizes, grid)

    def transpose(self, x: ir.Tensor, *order: int) -> ir.Tensor:
        return self.emit(ir.Transpose, [x], [x.shape[axis] for axis in order], permutation=order)

    def slice(self, x: ir.Tensor, axis: int, start: int, count: int, step: int = 1) -> ir.Tensor:
        rank = len(x.shape)
        axis %= rank
        if (start, count, step) == (0, x.shape[axis], 1):
            return x
        starts, steps = with_size([0] * rank, axis, start), with_size([1] * rank, axis, step)
        return self.emit(ir.Slice, [x], with_size(x.shape, axis, count), starts=starts, steps=steps)

    def fit(self, x: ir.Tensor, axis: int, start: int, count: int, fill: int) -> ir.Tensor:
        """A range of one axis, which holds `fill` where it leaves the tensor."""
        first, end = max(start, 0), min(start + count, x.shape[axis])
        x, none = self.slice(x, axis, first, end - first), [0] * len(x.shape)
        if end - first == count:
            return x
        before, after = (with_size(none, axis, n) for n in (first - start, start + count - end))
        shape = with_size(x.shape, axis, count)
        return self.emit(ir.Pad, [x], shape, before=before, after=after, value=fill)

    def concat(self, parts: Sequence[ir.Tensor], axis: int) -> ir.Tensor:
        if len(parts) == 1:
            return parts[0]
        shape = with_size(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return self.emit(ir.Concat, parts, shape, axis=axis)

    def requantize(self, x: ir.Tensor, grid: Grid, **clamp: Any) -> ir.Tensor:
        rescale = capped(x.scale / grid.scale, x.reach)
        return self.emit(ir.Requantize, [x], x.shape, grid, rescale=rescale, **clamp)

    def add(
        self,
        left: ir.Tensor,
        right: ir.Tensor,
        grid: Grid,
        gains: Sequence[float] = (1, 1),
        **clamp: Any,
    ) -> ir.Tensor:
        """`gains[0] * left + gains[1] * right`, as an add that is one operation on the NPU."""
        if left.dtype != right.dtype:
            left, right = (
                x if x.dtype == "int16" else self.requantize(x, Grid(x.scale / 128, 0, "int16"))
                for x in (left, right)
            )
        factors = np.array([left.scale, right.scale]) * gains
        # Whole factors leave nothing to round. Equal ones must fit 16 bits.
        shares = np.abs(factors) / np.abs(factors).max()
        largest = FIXED_FACTORS["int16" if shares.min() > 1 - 2.0**-19 else left.dtype]
        unit = np.abs(factors).max() / largest
        whole = np.sign(factors) * np.maximum(np.rint(np.abs(factors) / unit), 1)
        return self.emit(
            ir.Add,
            [left, right],
            np.broadcast_shapes(left.shape, right.shape),
            grid,
            input_rescales=tuple(ir.Rescale.of(factor / (2 * largest)) for factor in whole),
            left_shift=largest.bit_length(),
            rescale=capped(unit / grid.scale, (left.reach + right.reach) * largest),
            **clamp,
        )

    def total(self, terms: Sequence[ir.Tensor], grid: Grid) -> ir.Tensor:
        """The first term must be on the grid.

        Vela computes an add's second input first. In this order, it holds few terms at a time.
        """
        return reduce(lambda earlier, term: self.add(term, earlier, grid), terms)

    def mul(self, left: ir.Tensor, right: ir.Tensor, grid: Grid, **clamp: Any) -> ir.Tensor:
        rescale = capped(left.scale * right.scale / grid.scale, left.reach * right.reach)
        shape = np.broadcast_shapes(left.shape, right.shape)
        return self.emit(ir.Mul, [left, right], shape, grid, rescale=rescale, **clamp)

    def function(self, x: ir.Tensor, function: Callable[[Array], Array], grid: Grid) -> ir.Tensor:
        """A table from int16 to int16."""
        with np.errstate(all="ignore"):
            values = fill_undefined(function(grid_of(x).table_points().astype(np.float64)))
        return self.emit(ir.Lookup, [x], x.shape, grid, table=even_table(values / grid.scale))

    def linear(
        self,
        x: ir.Tensor,
        weights: Array,
        units: ArrayLike,
        grid: Grid,
        bias: ArrayLike = 0,
        **clamp: Any,
    ) -> ir.Tensor:
        """`weights` are int8 [O, I] in steps of `units`. `bias` is in steps of the sums."""
        biases = np.broadcast_to(np.rint(bias), len(weights)).astype(np.int64)
        largest = np.abs(weights.astype(np.int64)).sum(1).max() * x.reach + np.abs(biases).max()
        factor = np.minimum(
            np.multiply(units, x.scale / grid.scale), min(2.0**29 / max(largest, 1), 2**13)
        )
        shape = (*x.shape[:-1], len(weights))
        fields = {
            "weights": weights.astype(np.int8),
            "bias": biases,
            "rescale": ir.Rescale.of(factor),
        }
        return self.emit(WideLinear, [x], shape, grid, **fields, **clamp)

    def row_sums(self, x: ir.Tensor, grid: Grid, gain: float = 1, offset: float = 0) -> ir.Tensor:
        """`gain * sum + offset` along the last axis, which stays with size 1."""
        return self.linear(x, np.ones((1, x.shape[-1])), gain, grid, offset / (gain * x.scale))


def even_table(steps: Array) -> Array:
    """The NPU's table has an entry between each two of ours, which is exact for even numbers."""
    return np.asarray(np.clip(2 * np.rint(steps / 2), -32768, 32766), np.int16)
