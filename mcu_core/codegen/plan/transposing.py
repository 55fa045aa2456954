"""Splits the transposition of a large image, so that it needs no second image's worth of memory.

Planes [C, H, W] become [H, W, C] in two steps. The rows of the planes are interleaved where they
lie, which gives [H, C, W]. What is left works on one row at a time, and so can run in bands.
"""

import math
from dataclasses import replace

from mcu_core import ir
from mcu_core.ir.editing import GraphEditor, without_unused_ops
from mcu_core.ir.ops.interleave import InterleaveRows

# A smaller row costs more to find than to move.
_SHORTEST_ROW_BYTES = 16


def with_split_transpose(graph: ir.Graph, op: ir.Op | None) -> ir.Graph | None:
    """None unless `op` turns planes into an NHWC image."""
    if not isinstance(op, ir.Transpose):
        return None
    order = [axis for axis in op.permutation if op.input.shape[axis] > 1]
    readers = [other for other in graph.ops if op.output in other.inputs]
    reshaped = len(readers) == 1 and isinstance(readers[0], ir.Reshape)
    image = readers[0].output if reshaped else op.output
    if len(image.shape) != 4 or image.shape[0] != 1 or order != [*sorted(order)[1:], min(order)]:
        return None
    _, height, width, channels = image.shape
    row_bytes = image.nbytes // math.prod((height, channels))
    if channels != op.input.shape[min(order)] or height < 2 or row_bytes < _SHORTEST_ROW_BYTES:
        return None
    editor = GraphEditor(graph)
    planes = editor.reshape(op.input, (1, channels, height, width))
    rows = editor.tensor(planes, f"{op.name}.rows", (1, height, channels, width))
    editor.make(rows, InterleaveRows, [planes])
    editor.make(image, ir.Transpose, [rows], permutation=(0, 1, 3, 2))
    edited = editor.graph()
    named = (replace(x, name=op.name) if x.output is image else x for x in edited.ops)
    return without_unused_ops(replace(edited, ops=tuple(named)))
