"""Picking the best values and boxes. Of equal values, the one at the lowest index comes first."""

from dataclasses import dataclass

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir.ops.base import ACTIVATIONS, Op

# The `iou_threshold` that stands for 1.
WHOLE_OVERLAP = 1 << 16


@dataclass(frozen=True, eq=False, kw_only=True)
class TopK(Op):
    """[outer, N, inner] of any type to the int32 indices [outer, K, inner] of the best, in order.

    With K equal to N it is a stable argsort.
    """

    largest: bool = True

    def check(self) -> None:
        self.require_tensors(1, rank=3)
        self.require_type(self.outputs, "int32")
        outer, length, inner = self.input.shape
        self.require_output_shape((outer, min(self.output.shape[1], length), inner))

    def compute(self, *inputs: Array) -> Array:
        order = np.argsort(-inputs[0] if self.largest else inputs[0], axis=1, kind="stable")
        return order[:, : self.output.shape[1]]


@dataclass(frozen=True, eq=False, kw_only=True)
class NonMaxSuppression(Op):
    """Boxes [batch, N, 4] and scores [batch, classes, N] to int32 indices [batch, classes, K].

    A box is two opposite corners, on one grid. Each class keeps its best box whose stored score
    is at least `lowest_score`, drops the boxes whose intersection over union with that one is
    above `iou_threshold / WHOLE_OVERLAP`, and so on. Places that stay empty hold -1.
    """

    iou_threshold: int
    lowest_score: int = -32768

    def check(self) -> None:
        self.require_tensors(2, rank=3)
        boxes, scores = self.inputs
        self.require_type([boxes], "uint8", *ACTIVATIONS)
        self.require_type([scores], "uint8", *ACTIVATIONS)
        self.require_type(self.outputs, "int32")
        batch, classes, _ = self.output.shape
        self.require(boxes.shape[::2] == (batch, 4), "its boxes must be [batch, N, 4]")
        wanted = (batch, classes, boxes.shape[1])
        self.require(scores.shape == wanted, f"its scores must have the shape {list(wanted)}")
        self.require(0 <= self.iou_threshold <= WHOLE_OVERLAP, "its threshold must be within 0..1")
        self.require(abs(self.lowest_score) <= 32768, "its lowest score must be within 16 bits")

    def compute(self, *inputs: Array) -> Array:
        boxes, scores = inputs
        threshold = self.iou_threshold / WHOLE_OVERLAP  # its products are exact in float64
        return suppress(boxes, scores, scores >= self.lowest_score, self.output.shape[2], threshold)


def suppress(boxes: Array, scores: Array, eligible: Array, count: int, threshold: float) -> Array:
    """`NonMaxSuppression` on integers or floats, among the scores marked in `eligible`."""
    corners = boxes.astype(np.float64).reshape(*boxes.shape[:2], 2, 2)
    lows, highs = corners.min(2), corners.max(2)
    kept = np.full((*scores.shape[:2], count), -1, np.int64)
    for image, kind in np.ndindex(*scores.shape[:2]):
        low, high = lows[image], highs[image]
        areas = (high - low).prod(1)
        waiting = np.flatnonzero(eligible[image, kind])
        waiting = waiting[np.argsort(-scores[image, kind, waiting], kind="stable")]
        for place in range(count):
            if not waiting.size:
                break
            best, rest = waiting[0], waiting[1:]
            kept[image, kind, place] = best
            sides = np.minimum(high[rest], high[best]) - np.maximum(low[rest], low[best])
            shared = np.maximum(sides, 0).prod(1)
            waiting = rest[~(shared > threshold * (areas[rest] + areas[best] - shared))]
    return kept
