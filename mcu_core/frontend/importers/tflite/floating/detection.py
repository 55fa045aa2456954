"""Detection post-processing in a float graph."""

from typing import Any

import numpy as np
import torch

from mcu_core.base.arrays import Array
from mcu_core.frontend.importers.tflite.call import Call
from mcu_core.frontend.importers.tflite.detection import Detector
from mcu_core.frontend.importers.tflite.floating.builder import FloatBuilder
from mcu_core.fx.builder import Operand, aten
from mcu_core.fx.control import mcuflow


class FloatDetector(Detector[Operand]):
    def __init__(self, b: FloatBuilder, call: Call) -> None:
        super().__init__(b, call)
        self.b = b

    def decode(
        self, shift: Operand, growth: Operand, centre: Array, size: Array, side: str
    ) -> tuple[Operand, Operand]:
        b, (to_shift, to_growth) = self.b, (1 / self.call[f"{name}_scale"] for name in side)
        centres, sizes = torch.tensor(centre).float(), torch.tensor(size).float()
        middle = b.call(aten.add.Tensor, b.call(aten.mul.Tensor, shift, sizes * to_shift), centres)
        factors = b.call(aten.exp.default, b.call(aten.mul.Tensor, growth, to_growth))
        half = b.call(aten.mul.Tensor, factors, sizes / 2)
        return b.call(aten.sub.Tensor, middle, half), b.call(aten.add.Tensor, middle, half)

    def suppress(self, boxes: Operand, scores: Operand, count: int) -> Any:
        # TFLite counts a score that equals its threshold, and the operator does not.
        below = np.nextafter(np.float32(self.call["nms_score_threshold"]), np.float32(-np.inf))
        limits = (count, self.call["nms_iou_threshold"], float(below))
        return self.b.call(mcuflow.nms.default, boxes, scores, *limits)

    def largest(self, rows: Operand) -> Any:
        return self.b.call(aten.amax.default, rows, [1])

    def best(self, rows: Operand, count: int, valid: Operand | None = None) -> Any:
        if valid is not None:
            rows = self.b.call(
                aten.where.ScalarOther, valid, rows, self.call["nms_score_threshold"] - 1
            )
        _, order = self.b.fx.call(aten.sort.stable, rows, stable=True, dim=1, descending=True)
        return self.b.fx.slice(order, 1, 0, count)

    def integers(self, function: str, left: Operand, right: Operand | Array) -> Any:
        target = aten.maximum.default if function == "maximum" else getattr(aten, function).Tensor
        return self.b.call(
            target, left, self.constant(right) if isinstance(right, np.ndarray) else right
        )

    def constant(self, indices: Array) -> Operand:
        return torch.tensor(indices.astype(np.int64))

    def masked(self, valid: Operand, x: Operand) -> Any:
        return self.b.call(aten.where.ScalarOther, valid, self.b.fx.cast(x, torch.float32), 0.0)

    def count(self, valid: Operand) -> Any:
        return self.b.call(aten.sum.dim_IntList, self.b.fx.cast(valid, torch.float32), [0], True)
