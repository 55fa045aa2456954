"""Non-maximum suppression that a model can call, and that compiles."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mcu_core.base.errors import ModelError
from mcu_core.fx.control import mcuflow


class Detections(NamedTuple):
    """`max_boxes` places, best first. An empty place has zeros, and -1 as its class and index."""

    boxes: Tensor
    scores: Tensor
    classes: Tensor
    indices: Tensor


def nms(
    boxes: Tensor,
    scores: Tensor,
    max_boxes: int,
    iou_threshold: float = 0.5,
    score_threshold: float = -math.inf,
) -> Detections:
    """The best boxes, without those that overlap a better one by more than `iou_threshold`.

    `boxes` is [N, 4], as x1, y1, x2, y2. `scores` is [N], or [N, classes] to suppress within each
    class. Both may have a batch axis in front. Only scores above `score_threshold` count. Of
    equal scores, the lowest class comes first, and then the lowest index.
    """
    _check(boxes, scores, max_boxes, iou_threshold)
    if boxes.dim() == 2:
        found = nms(boxes[None], scores[None], max_boxes, iou_threshold, score_threshold)
        return Detections(*(part[0] for part in found))
    by_class = scores[:, None] if scores.dim() == 2 else scores.transpose(1, 2)
    kept = mcuflow.nms(boxes, by_class, max_boxes, iou_threshold, score_threshold)
    best, indices = by_class.gather(2, kept.clamp(min=0)).flatten(1), kept.flatten(1)
    classes = torch.zeros(indices.shape, dtype=torch.int64)
    if by_class.shape[1] > 1:
        by_score = best.argsort(dim=1, descending=True, stable=True)
        order = by_score.gather(1, _filled_first(indices.gather(1, by_score))[:, :max_boxes])
        best, indices, classes = best.gather(1, order), indices.gather(1, order), order // max_boxes
    filled = indices >= 0
    corners = boxes.gather(1, indices.clamp(min=0)[..., None].expand(-1, -1, 4))
    return Detections(
        mcuflow.select(filled[..., None], corners, torch.zeros(1, 1, 1)),
        mcuflow.select(filled, best, torch.zeros(1, 1)),
        torch.where(filled, classes, -1),
        indices,
    )


def selected_indices(
    boxes: Tensor,
    scores: Tensor,
    max_boxes: int,
    iou_threshold: float,
    score_threshold: float,
    centred: bool = False,
) -> Tensor:
    """ONNX's NonMaxSuppression: rows of (image, class, box), filled up with rows of -1.

    `scores` is [batch, classes, N]. With `centred`, a box is its centre and its size.
    """
    if centred:
        centres, halves = boxes[..., :2], boxes[..., 2:] / 2
        boxes = torch.cat([centres - halves, centres + halves], -1)
    kept = mcuflow.nms(boxes, scores, max_boxes, iou_threshold, score_threshold).flatten()
    batch, classes, _ = scores.shape
    places = torch.arange(len(kept))
    if batch * classes > 1:
        places = _filled_first(kept)
        kept = kept.index_select(0, places)
    group = places // max_boxes
    rows = torch.stack([group // classes, group % classes, kept], 1)
    return torch.where(kept[:, None] >= 0, rows, -1)


def _filled_first(indices: Tensor) -> Tensor:
    """The order of the last axis that moves each -1 to the end, and nothing else."""
    return indices.clamp(max=0).argsort(dim=-1, descending=True, stable=True)


def _check(boxes: Tensor, scores: Tensor, max_boxes: int, iou_threshold: float) -> None:
    rank = boxes.dim()
    if (
        rank not in (2, 3)
        or boxes.shape[-1] != 4
        or scores.dim() > rank
        or scores.shape[: rank - 1] != boxes.shape[:-1]
    ):
        raise ModelError(
            "nms takes boxes [N, 4] and scores [N] or [N, classes], with or without a batch axis, "
            f"but got {list(boxes.shape)} and {list(scores.shape)}."
        )
    if not (boxes.is_floating_point() and scores.is_floating_point()):
        raise ModelError("nms takes float boxes and scores. Convert them with .float().")
    if not isinstance(max_boxes, int) or max_boxes < 1 or not 0 <= iou_threshold <= 1:
        raise ModelError(
            "nms takes a whole max_boxes of at least 1 and an iou_threshold within 0..1, "
            f"but got {max_boxes} and {iou_threshold}."
        )
