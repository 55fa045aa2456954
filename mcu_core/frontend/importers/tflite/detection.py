"""TFLite's detection post-processing: from an SSD's raw outputs to its best boxes.

The four outputs are boxes as (top, left, bottom, right), classes, scores, and how many count.
The other rows are zero.
"""

from abc import ABC, abstractmethod
from typing import Any, Generic

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.frontend.importers.tflite.call import Call, Mover, V, checked_shape, require
from mcu_core.frontend.importers.tflite.movement.shapes import cut

_DEFAULT_PER_CLASS = 100


class Detector(ABC, Generic[V]):
    """The steps are the same for both kinds of graph, which supply the operators below."""

    def __init__(self, b: Mover[V], call: Call) -> None:
        self.mover, self.call = b, call

    @abstractmethod
    def decode(self, shift: V, growth: V, centre: Array, size: Array, side: str) -> tuple[V, V]:
        """Both edges of the boxes along one axis. All are [1, N, 1], and `side` is "yh" or "xw".

        Their middle is `centre + size * shift / y_scale`, and their length is
        `size * exp(growth / h_scale)`.
        """

    @abstractmethod
    def suppress(self, boxes: V, scores: V, count: int) -> V:
        """[1, N, 4] and [1, C, N] to the indices [1, C, count], which end in -1 if fewer stay."""

    @abstractmethod
    def largest(self, rows: V) -> V: ...

    @abstractmethod
    def best(self, rows: V, count: int, valid: V | None = None) -> V:
        """The positions of each row's largest values. Those that are not `valid` come last."""

    @abstractmethod
    def integers(self, function: str, left: V, right: V | Array) -> V:
        """`function` is "add", "mul", "maximum" or "ge". Both sides have one rank."""

    @abstractmethod
    def constant(self, indices: Array) -> V: ...

    @abstractmethod
    def masked(self, valid: V, x: V) -> V:
        """Zero where it is not valid, and as floats."""

    @abstractmethod
    def count(self, valid: V) -> V: ...

    def outputs(self) -> list[V]:
        b, call = self.mover, self.call
        boxes, scores = self._boxes(), b.operand(call, 1)
        (_, anchors, columns), classes = b.shape(scores), call["num_classes"]
        fits = columns - classes in (0, 1) and anchors == b.shape(boxes)[1]
        if not fits or call["max_detections"] < 1 or not 0 < call["nms_iou_threshold"] <= 1:
            raise ValueError("its scores, classes or limits are not valid")
        checked_shape([classes, call["max_detections"]])
        scores = b.reshape(scores, (anchors, columns))
        scores = cut(b, scores, 1, range(columns - classes, columns))  # less the background
        choose = self._for_each_class if call["use_regular_nms"] else self._for_all_classes
        chosen, labels = choose(boxes, scores)
        valid, rows = self._split(chosen)
        places = self.integers("add", self.integers("mul", rows, np.array([classes])), labels)
        (count,) = b.shape(chosen)
        return [
            self.masked(b.reshape(valid, (1, count, 1)), b.take(boxes, rows, 1)),
            b.reshape(self.masked(valid, labels), (1, count)),
            b.reshape(
                self.masked(valid, b.take(b.reshape(scores, [anchors * classes]), places, 0)),
                (1, count),
            ),
            self.count(valid),
        ]

    def _split(self, chosen: V) -> tuple[V, V]:
        """Which indices stand for a box, and all of them with 0 in place of -1."""
        valid, safe = (self.integers(name, chosen, np.zeros(1, int)) for name in ("ge", "maximum"))
        return valid, safe

    def _boxes(self) -> V:
        b, call = self.mover, self.call
        codes, anchors = b.operand(call, 0), call.tensor(2).dequantized(call.constant(2))
        require(b.shape(codes)[0] == 1, "it takes one image at a time")
        positive = all(call[f"{name}_scale"] > 0 for name in "yxhw")
        if anchors.shape != (b.shape(codes)[1], 4) or b.shape(codes)[2] < 4 or not positive:
            raise ValueError("its anchors or scales do not fit its boxes")
        edges: list[Any] = []
        for axis, side in enumerate(("yh", "xw")):
            shift, growth = (cut(b, codes, 2, range(at, at + 1)) for at in (axis, axis + 2))
            centre, size = (
                anchors[None, :, at, None].astype(np.float64) for at in (axis, axis + 2)
            )
            edges.append(self.decode(shift, growth, centre, size, side))
        (top, bottom), (left, right) = edges
        return b.concat([top, left, bottom, right], 2)

    def _for_all_classes(self, boxes: V, scores: V) -> tuple[V, V]:
        """One suppression by each box's best score. A box that stays gives its best classes."""
        b, most = self.mover, self.call["max_detections"]
        anchors, classes = b.shape(scores)
        each = min(self.call["max_classes_per_detection"], classes)
        best_scores = b.reshape(self.largest(scores), (1, 1, anchors))
        chosen = b.reshape(self.suppress(boxes, best_scores, most), [most])
        labels = self.best(b.take(scores, self._split(chosen)[1], 0), each)
        repeated = b.broadcast(b.reshape(chosen, (most, 1)), (most, each))
        return b.reshape(repeated, [most * each]), b.reshape(labels, [most * each])

    def _for_each_class(self, boxes: V, scores: V) -> tuple[V, V]:
        """A suppression for each class, and then the best of all that stay."""
        b, most = self.mover, self.call["max_detections"]
        anchors, classes = b.shape(scores)
        each = min(self.call.node.options.get("detections_per_class", _DEFAULT_PER_CLASS), most)
        by_class = b.reshape(b.transpose(scores, (1, 0)), (1, classes, anchors))
        chosen = b.reshape(self.suppress(boxes, by_class, each), [classes * each])
        if (missing := most - classes * each) > 0:
            chosen = b.concat([chosen, self.constant(np.full(missing, -1))], 0)
        labels = np.pad(np.repeat(np.arange(classes), each), (0, max(missing, 0)))
        valid, rows = self._split(chosen)
        places = self.integers("add", rows, labels * anchors)
        found = b.take(b.reshape(by_class, [classes * anchors]), places, 0)
        row, valid = (b.reshape(x, (1, len(labels))) for x in (found, valid))
        order = b.reshape(self.best(row, most, valid), [most])
        return b.take(chosen, order, 0), b.take(self.constant(labels), order, 0)
