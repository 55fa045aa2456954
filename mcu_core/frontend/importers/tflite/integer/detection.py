"""Detection post-processing in integers. TFLite Micro has it only in float.

Boxes are decoded to int16, so they are near TFLite Micro's and not equal to them.
"""

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.frontend.importers.tflite.call import Call, require
from mcu_core.frontend.importers.tflite.detection import Detector
from mcu_core.frontend.importers.tflite.integer.builder import IntegerBuilder, grid_of
from mcu_core.frontend.importers.tflite.integer.operands import all_values, lookup
from mcu_core.ir.grids import Grid
from mcu_core.ir.ops.integers import IntegerArithmetic, Select
from mcu_core.ir.ops.ranking import WHOLE_OVERLAP, NonMaxSuppression, TopK
from mcu_core.model.memory_format import dequantize

_INDICES, _MASK, _WHOLE = Grid(1.0, 0, "int32"), Grid(1.0), Grid(1.0, 0, "int16")
# Edges saturate at so many times the furthest anchor's, and sizes at so many times their own.
_FURTHEST, _LARGEST_GROWTH = 8, 64


class IntegerDetector(Detector[ir.Tensor]):
    def __init__(self, b: IntegerBuilder, call: Call) -> None:
        super().__init__(b, call)
        self.b = b
        anchors = np.abs(call.tensor(2).dequantized(call.constant(2)))
        self._edges = Grid.wide(_FURTHEST * float((anchors[:, :2] + anchors[:, 2:] / 2).max()))

    def _times(self, x: ir.Tensor, factors: Array) -> ir.Tensor:
        grid = Grid.wide(float(np.abs(factors).max()))
        constant = self.b.inner(factors.shape, grid, grid.quantize(factors))
        rescale = ir.Rescale.of(x.scale * grid.scale / self._edges.scale)
        edges = self._edges
        return self.b.emit(
            ir.Mul, [x, constant], x.shape, edges, rescale=rescale, clamp=edges.limits
        )

    def _sum(self, left: ir.Tensor, right: ir.Tensor, sign: int = 1) -> ir.Tensor:
        return self.b.emit(
            ir.Add,
            [left, right],
            left.shape,
            self._edges,
            input_rescales=(ir.Rescale.of(0.5), ir.Rescale.of(0.5 * sign)),
            left_shift=15,
            rescale=ir.Rescale.of(2.0**-14),
            clamp=self._edges.limits,
        )

    def decode(
        self, shift: ir.Tensor, growth: ir.Tensor, centre: Array, size: Array, side: str
    ) -> tuple[ir.Tensor, ir.Tensor]:
        require(shift.dtype == "int8", f"its boxes are {shift.dtype}")
        to_shift, to_growth = (1 / self.call[f"{name}_scale"] for name in side)
        factors = np.minimum(np.exp(all_values(growth) * growth.scale * to_growth), _LARGEST_GROWTH)
        grid = Grid.wide(float(factors.max()))
        half = self._times(lookup(self.b, growth, grid, lambda _: grid.quantize(factors)), size / 2)
        anchored = self.b.inner(centre.shape, self._edges, self._edges.quantize(centre))
        middle = self._sum(self._times(shift, size * to_shift), anchored)
        return self._sum(middle, half, -1), self._sum(middle, half)

    def suppress(self, boxes: ir.Tensor, scores: ir.Tensor, count: int) -> ir.Tensor:
        require(scores.dtype == "int8", f"its scores are {scores.dtype}")
        possible = dequantize(all_values(scores), scores.scale, 0)
        too_low = int((possible < np.float32(self.call["nms_score_threshold"])).sum())
        return self.b.emit(
            NonMaxSuppression,
            [boxes, scores],
            (*scores.shape[:2], count),
            _INDICES,
            iou_threshold=round(self.call["nms_iou_threshold"] * WHOLE_OVERLAP),
            lowest_score=scores.limits[0] + too_low,
        )

    def largest(self, rows: ir.Tensor) -> ir.Tensor:
        source = self.b.reshape(rows, (*rows.shape, 1))
        return self.b.emit(ir.ReduceMax, [source], (rows.shape[0], 1), grid_of(rows))

    def best(self, rows: ir.Tensor, count: int, valid: ir.Tensor | None = None) -> ir.Tensor:
        if valid is not None:
            rows = self.masked(valid, lookup(self.b, rows, _WHOLE, lambda values: values + 256))
        source = self.b.reshape(rows, (*rows.shape, 1))
        return self.b.emit(TopK, [source], (rows.shape[0], count, 1), _INDICES)

    def integers(self, function: str, left: ir.Tensor, right: ir.Tensor | Array) -> ir.Tensor:
        other = self.constant(right) if isinstance(right, np.ndarray) else right
        grid = _MASK if function == "ge" else _INDICES
        return self.b.emit(
            IntegerArithmetic, [left, other], left.shape, grid, function=function, wraps=True
        )

    def constant(self, indices: Array) -> ir.Tensor:
        return self.b.inner(indices.shape, _INDICES, indices)

    def masked(self, valid: ir.Tensor, x: ir.Tensor) -> ir.Tensor:
        zero = self.b.inner([1] * len(x.shape), grid_of(x), np.array(x.zero_point))
        return self.b.emit(Select, [valid, x, zero], x.shape, grid_of(x))

    def count(self, valid: ir.Tensor) -> ir.Tensor:
        source, same = self.b.reshape(valid, (1, valid.size, 1)), ir.Rescale.of(1.0)
        total = self.b.emit(
            ir.ReduceSum, [source], (1, 1), _WHOLE, rescale=same, clamp=_WHOLE.limits
        )
        return self.b.reshape(total, [1])
