"""Exact passes for operators that move values."""

import math
from dataclasses import dataclass

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.ir.ops.wide import WideLinear
from mcu_ethos_u.passes.layers import Layers
from mcu_ethos_u.passes.rewrite import Rewrite

_FEW_SLICES = 4
_MOST_SLICES = 1024
# A matrix that picks values has mostly zeros, which Vela compresses well.
_LARGEST_PICKING_MATRIX = 2**18
_LONGEST_SHUFFLE = 128


def picked(new: Layers, x: ir.Tensor, indices: Array) -> ir.Tensor:
    """These places of the last axis, as a product with ones and zeros."""
    kind, sums = (ir.Linear, np.int32) if x.dtype == "int8" else (WideLinear, np.int64)
    weights = (indices[:, None] == np.arange(x.shape[-1])).astype(np.int8)
    fields = {"weights": weights, "bias": np.zeros(len(indices), sums), "rescale": ir.Rescale.of(1)}
    return new.emit(kind, [x], (*x.shape[:-1], len(indices)), **fields)


def _is_activation(x: ir.Tensor) -> bool:
    return x.dtype == "int8" or (x.dtype == "int16" and x.zero_point == 0)


@dataclass(frozen=True)
class SliceConstantGathers(Rewrite):
    """A gather at constant indices, such as a reflected border, is some slices put together."""

    name = "slice-constant-gathers"

    def replacement(self, op: ir.Op, new: Layers) -> ir.Tensor | None:
        if not isinstance(op, ir.Gather) or op.inputs[1].data is None:
            return None
        indices, shape = op.inputs[1].data.ravel(), op.input.shape
        outer, length = math.prod(shape[: op.axis]), shape[op.axis]
        if indices.min() < 0 or indices.max() >= length:
            return None
        runs = _runs(indices)
        rows = new.reshape(op.input, outer, length, -1)
        fits_matrix = length * len(indices) <= _LARGEST_PICKING_MATRIX and _is_activation(rows)
        if len(runs) > _FEW_SLICES and fits_matrix:
            return new.transpose(picked(new, new.transpose(rows, 0, 2, 1), indices), 0, 2, 1)
        if len(runs) > _MOST_SLICES:
            return None
        return new.concat([new.slice(rows, 1, *run) for run in runs], 1)


def _runs(indices: Array) -> list[list[int]]:
    """The start, count and step of each stretch that rises or falls by one."""
    runs: list[list[int]] = []
    for index in indices.tolist():
        start, count, step = runs[-1] if runs else (index, 0, 0)
        if count == 1 and abs(index - start) == 1:
            runs[-1] = [start, 2, index - start]
        elif count > 1 and index == start + count * step:
            runs[-1][1] += 1
        else:
            runs.append([index, 1, 1])
    return runs


@dataclass(frozen=True)
class MultiplyShuffles(Rewrite):
    """The NPU transposes small blocks slowly, so a channel shuffle becomes a matrix product."""

    name = "multiply-shuffles"

    def replacement(self, op: ir.Op, new: Layers) -> ir.Tensor | None:
        if not isinstance(op, ir.Transpose) or not _is_activation(op.input):
            return None
        fixed = next((i for i, axis in enumerate(op.permutation) if axis != i), None)
        if fixed is None:
            return None
        block = op.input.shape[fixed:]
        length = math.prod(block)
        if length > min(_LONGEST_SHUFFLE, op.input.size // length):
            return None
        order = [axis - fixed for axis in op.permutation[fixed:]]
        indices = np.arange(length).reshape(block).transpose(order).ravel()
        if (np.diff(indices) == 1).all():
            return None
        return picked(new, new.reshape(op.input, -1, length), indices)
