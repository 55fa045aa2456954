"""Passes for elementwise operators and products."""

from dataclasses import dataclass

import numpy as np

from mcu_core import ir
from mcu_core.ir.grids import Grid
from mcu_core.ir.ops.wide import WideMatmul
from mcu_core.lowering.emitter import grid_of
from mcu_core.stages.context import Context
from mcu_ethos_u.passes.layers import Layers, even_table
from mcu_ethos_u.passes.rewrite import Rewrite
from mcu_ethos_u.targets import is_u85
from mcu_ethos_u.tosa.adding import FIXED_FACTORS, single_operation

_MOST_PRODUCTS_AT_ONCE = 2**14


@dataclass(frozen=True)
class SplitPrelus(Rewrite):
    """Each side of an int8 PReLU is a rescale of its own. Usually the larger one is the result."""

    name = "split-prelus"

    def replacement(self, op: ir.Op, new: Layers) -> ir.Tensor | None:
        if not isinstance(op, ir.Prelu) or op.input.dtype != "int8" or op.output.dtype != "int8":
            return None
        x, grid, channels = op.input, grid_of(op.output), op.input.shape[-1]
        steps = np.arange(-128, 128)[:, None]
        if not (op.negative.per_channel or op.rescale.per_channel):
            table = op.compute(steps).ravel().astype(np.int8)
            return new.emit(ir.Lookup, [x], x.shape, grid, table=table)

        def sloped(values: ir.Tensor, clamp: tuple[int, int]) -> ir.Tensor:
            image = values if len(x.shape) == 4 else new.reshape(values, 1, 1, -1, channels)
            signs = np.resize(np.where(op.negative.multiplier < 0, -1, 1), (1, 1, channels))
            fields = {
                "weights": signs.astype(np.int8),
                "bias": np.zeros(channels, np.int32),
                "rescale": ir.Rescale(np.abs(op.negative.multiplier), op.negative.shift),
                "window": ir.Window((1, 1)),
            }
            result = new.emit(ir.DepthwiseConv2d, [image], image.shape, grid, clamp=clamp, **fields)
            return new.reshape(result, *x.shape)

        sides = (side.apply(steps - x.zero_point) for side in (op.rescale, op.negative))
        larger = np.clip(np.maximum(*sides) + grid.zero_point, *op.clamp)
        if np.array_equal(larger, op.compute(steps)):
            above = new.variant(x, x.shape, ir.Requantize)
            return new.emit(ir.Maximum, [above, sloped(x, op.clamp)], x.shape)
        above = new.variant(x, x.shape, ir.Requantize, clamp=(grid.zero_point, 127))
        below = new.requantize(x, grid_of(x), clamp=(-128, x.zero_point))
        return new.add(above, sloped(below, grid.limits), grid, clamp=op.clamp)


@dataclass(frozen=True)
class RoundElementwise(Rewrite):
    """Rounds the constants of int16 operators, where that gives them a fast form on the NPU."""

    name = "round-elementwise"
    exact = False

    def replacement(self, op: ir.Op, new: Layers) -> ir.Tensor | None:
        grid = grid_of(op.output)
        if isinstance(op, ir.Lookup) and op.input.dtype == op.output.dtype == "int16":
            if (np.diff(op.table.astype(np.int64)) % 2).any():
                return new.variant(op.input, op.input.shape, table=even_table(op.table))
        elif isinstance(op, ir.Add) and single_operation(op) is None:
            return _with_whole_factors(op, new)
        elif isinstance(op, ir.Prelu) and "int16" in (op.input.dtype, op.output.dtype):
            x = op.input
            sides = []
            for rescale, clamp in (
                (op.rescale, (x.zero_point, x.limits[1])),
                (op.negative, (x.limits[0], x.zero_point)),
            ):
                gains = np.array(rescale.factor * grid.scale / x.scale, ndmin=len(x.shape))
                half = new.requantize(x, grid_of(x), clamp=clamp)
                sides.append(new.mul(half, new.real_constant(gains), grid))
            return new.add(sides[0], sides[1], grid, clamp=op.clamp)
        return None


def _with_whole_factors(op: ir.Add, new: Layers) -> ir.Tensor | None:
    """None if that could cost the output more than two steps of int16, as beside a mask."""
    if any(x.per_channel for x in (*op.input_rescales, op.rescale)):
        return None
    # Steps of the output for one step of each input.
    factors = (
        np.array([x.factor[0] for x in op.input_rescales]) * 2**op.left_shift * op.rescale.factor[0]
    )
    spans = np.abs(factors) * [2**15 if x.dtype == "int16" else 2**8 for x in op.inputs]
    is_narrow = all(x.dtype == "int8" for x in op.inputs)
    error = spans.max() / (2 * FIXED_FACTORS["int8" if is_narrow else "int16"])
    if (
        factors.max() <= 0
        or not factors.all()
        or error > (2 if op.output.dtype == "int16" else 0.05)
    ):
        return None
    gains = factors * op.output.scale / [x.scale for x in op.inputs]
    return new.add(op.inputs[0], op.inputs[1], grid_of(op.output), gains.tolist(), clamp=op.clamp)


@dataclass(frozen=True)
class RoundWideProducts(Rewrite):
    """U55 and U65 multiply only int8 matrices. For int16, each product is rounded, then summed."""

    name = "round-wide-products"
    exact = False

    def supports(self, context: Context) -> bool:
        return not is_u85(context.target)

    def replacement(self, op: ir.Op, new: Layers) -> ir.Tensor | None:
        if not isinstance(op, WideMatmul) or op.rescale.per_channel:
            return None
        (left, right), grid = op.inputs, grid_of(op.output)
        batch, rows, columns = op.output.shape
        depth, unit = left.shape[2], left.scale * right.scale
        products = Grid.wide(left.reach * right.reach * unit)
        gain = float(op.rescale.factor[0]) * grid.scale / unit
        together = max(_MOST_PRODUCTS_AT_ONCE // (columns * depth), 1)
        parts = []
        for index in range(batch):
            first, second = (new.slice(x, 0, index % x.shape[0], 1) for x in op.inputs)
            first = new.reshape(first, rows, 1, depth)
            for start in range(0, rows, together):
                some = new.slice(first, 0, start, min(together, rows - start))
                terms = new.mul(some, second, products)
                parts.append(new.linear(terms, np.ones((1, depth)), gain, grid, clamp=op.clamp))
        return new.concat(parts, 0)
