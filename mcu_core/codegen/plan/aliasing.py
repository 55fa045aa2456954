"""Gives each tensor a view of a block. Tensors that hold the same bytes share them."""

import math
from collections.abc import Mapping

import numpy as np

from mcu_core.codegen.plan.schedule import TENSOR_ALIGNMENT, Block, BlockPart
from mcu_core.ir import Concat, Graph, Op, Reshape, Slice, Tensor, Transpose
from mcu_core.model.memory_format import keeps_byte_order


def assign_views(
    graph: Graph, share_parts: bool, overwrites: Mapping[Tensor, Tensor] | None = None
) -> dict[Tensor, BlockPart]:
    """With `share_parts`, slices stay in their source and parts are written into their concat.

    Each key of `overwrites` takes the place of its value.
    """
    inside = {new: (old, 0) for new, old in (overwrites or {}).items()}
    initial = {state.read: state.initial for state in graph.states}

    def locate(tensor: Tensor) -> tuple[Tensor, int]:
        offset = 0
        while tensor in inside:
            tensor, step = inside[tensor]
            offset += step
        return tensor, offset

    for op in graph.ops:
        start = start_in_input(op)
        if start is not None and (share_parts or op.output.nbytes == op.input.nbytes):
            inside[op.output] = (op.input, start)
        for part, offset in part_offsets(op) if share_parts else ():
            root, _ = locate(part)
            is_free = root.data is None and root not in initial and root is not op.output
            if is_free and root.nbytes == part.nbytes and offset % TENSOR_ALIGNMENT == 0:
                inside[root] = (op.output, offset)

    blocks: dict[Tensor, Block] = {}
    views = {}
    for tensor in graph.tensors():
        root, offset = locate(tensor)
        if root not in blocks:
            data = initial.get(root, root.data)
            if data is None:
                blocks[root] = Block(root.name, root.nbytes)
            else:
                blocks[root] = Block(
                    root.name,
                    root.nbytes,
                    "state" if root in initial else "constant",
                    data=np.asarray(data).astype(root.dtype).ravel(),
                )
        views[tensor] = BlockPart(blocks[root], offset, tensor.nbytes)
    return views


def part_offsets(op: Op) -> list[tuple[Tensor, int]]:
    """The parts of a concat and where they start, if each is one run of its bytes."""
    if not isinstance(op, Concat) or math.prod(op.output.shape[: op.axis]) != 1:
        return []
    starts = np.cumsum([0, *(part.nbytes for part in op.inputs[:-1])])
    return list(zip(op.inputs, map(int, starts), strict=True))


def start_in_input(op: Op) -> int | None:
    """Where the output's bytes already lie within the input's, if they do and are aligned."""
    if isinstance(op, Reshape):
        return 0
    if isinstance(op, Transpose):
        return 0 if keeps_byte_order(op.input.shape, op.permutation) else None
    if not isinstance(op, Slice):
        return None
    source, shape = op.input.shape, op.output.shape
    start = 0
    for axis, size in enumerate(shape):
        stride = math.prod(source[axis + 1 :])
        if size > 1 and op.steps[axis] * stride != math.prod(shape[axis + 1 :]):
            return None
        start += op.starts[axis] * stride * np.dtype(op.input.dtype).itemsize
    return start if start % TENSOR_ALIGNMENT == 0 else None
