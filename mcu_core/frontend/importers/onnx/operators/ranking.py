"""TopK and non-maximum suppression."""

import math
from typing import Any

import torch
from torch.fx import Node

from mcu_core.base.errors import warn
from mcu_core.frontend.detection import selected_indices
from mcu_core.frontend.importers.onnx.call import (
    Call,
    Converters,
    UnsupportedNodeError,
    axis_of,
    constant,
    require_small,
)
from mcu_core.fx import upstream
from mcu_core.fx.builder import Operand, aten, name_of, rank_of, shape_of
from mcu_core.fx.cleanup import emit_clean

converters = Converters()

# The key in `meta` of a list of indices that is filled up with -1.
_PADDED = "mcuflow_padded_indices"
_KEEPING_VALUES = ("reshape", "permute", "slice", "index_select", "expand", "to")


def is_padded(indices: Operand) -> bool:
    """Whether -1 among these indices means "no box", and not "the last one"."""
    while isinstance(indices, Node) and _PADDED not in indices.meta:
        if name_of(indices) not in _KEEPING_VALUES:
            return False
        indices = indices.all_input_nodes[0]
    return isinstance(indices, Node)


@converters.on("TopK")
def _top_k(call: Call, x: Operand, count: Any = None) -> Any:
    """Of equal values the first comes first, which torch's own `topk` does not promise."""
    k = call["k"] if count is None else int(constant(count, "k"))
    b, axis, largest = call.b, axis_of(call["axis"], rank_of(x)), bool(call.get("largest", 1))
    if not 0 <= k <= shape_of(x)[axis]:
        raise ValueError(f"k is {k}")
    if k == 1:
        return tuple(b.call(aten.max.dim if largest else aten.min.dim, x, axis, True))
    ordered = b.call(aten.sort.stable, x, stable=True, dim=axis, descending=largest)
    return tuple(b.slice(part, axis, 0, k) for part in ordered)


@converters.on("NonMaxSuppression")
def _suppress(call: Call, boxes: Operand, scores: Operand, *given: Any) -> Any:
    most, overlap, threshold = (
        default if value is None else constant(value, "limits").item()
        for value, default in zip((*given, None, None, None), (0, 0.0, -math.inf), strict=False)
    )
    b, (batch, classes, count) = call.b, shape_of(scores)
    if shape_of(boxes) != (batch, count, 4) or not 0 <= overlap <= 1:
        raise ValueError("its boxes do not fit its scores, or its overlap is outside 0 to 1")
    if most < 1:
        raise UnsupportedNodeError("max_output_boxes_per_class is 0, so it selects nothing")
    most = min(int(most), count)
    require_small([batch, classes, most, 3])
    settings = (most, overlap, threshold, bool(call["center_point_box"]))
    examples = [torch.zeros(shape_of(x)) for x in (boxes, scores)]
    traced = upstream.trace(
        lambda corners, ratings: selected_indices(corners, ratings, *settings), examples
    )
    (rows,) = b.replay(traced.graph, [boxes, scores], lambda *node: emit_clean(b, *node))
    if isinstance(rows, Node):
        rows.meta[_PADDED] = True
    warn(
        f"A compiled model has fixed shapes, so NonMaxSuppression always gives {shape_of(rows)[0]} "
        "rows. Those after the last box hold -1, and the floats gathered by them are 0."
    )
    return rows
