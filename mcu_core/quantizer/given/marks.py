"""Carries a model's grids through decomposition.

Each quantize and dequantize pair becomes one *mark*: a node that rounds to a grid, and that no
rule looks through. So what the model rounds twice is not merged, and is still rounded twice.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Graph, Node

from mcu_core.base.origin import read_origin
from mcu_core.fx.builder import (
    Builder,
    arguments_of,
    aten,
    example_of,
    name_of,
    set_source,
    shape_of,
)
from mcu_core.fx.structure import DEQUANTIZE, QUANTIZE, clamp_limits
from mcu_core.ir.grids import MASKED, Grid, Range
from mcu_core.stages.programs import FloatProgram

_MARK = aten.fake_quantize_per_tensor_affine.default
_MARK_NAME = "fake_quantize_per_tensor_affine"
# For `decompose`.
RULES = {_MARK_NAME: lambda b, *arguments: b.keep(_MARK, *arguments)}

_MASK_LEVEL = -1e8
_KEEPING_VALUES = {"reshape", "permute", "transpose", "slice", "select", "expand", "index_select"}
_KEEPING_VALUES |= {"max_pool1d", "max_pool2d"}


def _as_grid(scale: float, zero_point: int, low: int, high: int) -> Grid:
    """The grid of ours that holds these steps. Unsigned steps are signed ones, shifted."""
    scale = float(np.float32(scale))
    if high - low < 256:
        shift = 0 if low >= -128 and high <= 127 else -128 - low
        return Grid(scale, zero_point + shift)
    if max(zero_point - low - 1, high - zero_point) <= 32767:
        return Grid(scale, 0, "int16")
    return Grid.wide(scale * max(zero_point - low, high - zero_point))  # int16 has no zero point


def _grid_of(mark: Node) -> Grid:
    _, scale, zero_point, _, high = arguments_of(mark)
    return Grid(scale, zero_point, "int8" if high == 127 else "int16")


def _is_on(x: Node, grid: Grid) -> bool:
    while name_of(x) in _KEEPING_VALUES or (
        name_of(x) == "constant_pad_nd" and arguments_of(x)[2] == 0
    ):
        x = x.all_input_nodes[0]
    return x.target is _MARK and _grid_of(x) == grid


def _adds_a_mask(b: Builder, x: Node) -> bool:
    operands = b.arguments(x) if name_of(x) == "add" else []
    return any(isinstance(each, Tensor) and each.min() <= _MASK_LEVEL for each in operands)


def _mark(b: Builder, x: Node, scale: Any, zero_point: Any, low: int, high: int) -> Any:
    scale, zero_point = float(scale), int(zero_point)
    if _adds_a_mask(b, x):
        # Decomposition shrinks the mask to MASKED, so its grid must shrink too.
        scale = min(scale, -MASKED / max(zero_point - low, 1))
    grid = _as_grid(scale, zero_point, low, high)
    if high - low < grid.limits[1] - grid.limits[0] or grid.scale > 1.001 * scale:
        limits = Range(scale * (low - zero_point), scale * (high - zero_point))
        x = b.call(aten.clamp.default, x, *limits)
    return x if _is_on(x, grid) else b.call(_MARK, x, grid.scale, grid.zero_point, *grid.limits)


def with_marks(program: FloatProgram) -> FloatProgram:
    """Pairs whose scale is computed on each call are dropped: a device cannot do that."""
    b, graph = Builder(), program.module.graph
    inputs = []
    for placeholder in graph.find_nodes(op="placeholder"):
        inputs.append(b.input(placeholder.name, example_of(placeholder)))
        set_source(inputs[-1], read_origin(placeholder.meta).node)
    # By the integers that a quantize node gives: their real values, scale and zero point.
    quantized: dict[Node, tuple[Node, Any, Any]] = {}

    def emit(node: Node, args: Any, kwargs: Any) -> Any:
        origin, name = read_origin(node.meta), name_of(node)
        b.origin = origin.without_node()
        if name == "getitem":
            result = args[0][args[1]]
        elif name == QUANTIZE:
            result = _quantize(b, quantized, *args[:6])
        elif name == DEQUANTIZE:
            result = _dequantize(b, quantized, *args[:5])
        elif node.target is _MARK:
            result = _mark(b, *args)
        else:
            result = b.keep(node.target, *args, **kwargs)
        if isinstance(result, Node) and not read_origin(result.meta).node:
            set_source(result, origin.node)
        return result

    b.set_outputs(b.replay(graph, inputs, emit))
    _drop_marks_before_clamps(b.graph)
    return replace(program, module=b.finish())


def _quantize(b: Builder, quantized: dict[Node, Any], x: Node, *grid: Any) -> Any:
    scale, zero_point, low, high, dtype = grid
    real = x if isinstance(scale, Node) else _mark(b, x, scale, zero_point, low, high)
    steps = b.call(aten.round.default, b.call(aten.div.Tensor, real, scale))
    result = b.cast(b.call(aten.add.Tensor, steps, zero_point), dtype)
    quantized[result] = (real, scale, zero_point)
    return result


def _dequantize(b: Builder, quantized: dict[Node, Any], steps: Node, *grid: Any) -> Any:
    scale, zero_point, low, high = grid
    if steps in quantized and quantized[steps][1:] == (scale, zero_point):
        return quantized[steps][0]
    centred = b.call(aten.sub.Tensor, b.cast(steps, torch.float32), zero_point)
    return _mark(b, b.call(aten.mul.Tensor, centred, scale), scale, zero_point, low, high)


def _drop_marks_before_clamps(graph: Graph) -> None:
    """With one grid on both sides of a clamp, the layer before can take the clamp over."""
    for mark in graph.find_nodes(op="call_function", target=_MARK):
        clamp = mark.all_input_nodes[0]
        if clamp_limits(clamp) is not None:
            earlier = clamp.all_input_nodes[0]
            is_same = earlier.target is _MARK and _grid_of(earlier) == _grid_of(mark)
            if is_same and len(earlier.users) == len(clamp.users) == 1:
                clamp.replace_input_with(earlier, earlier.all_input_nodes[0])


def has_marks(program: FloatProgram) -> bool:
    return _MARK_NAME in program.operator_counts()


def take_marks(graph: Graph) -> dict[Node, Grid]:
    """Turns each mark into a reshape that does nothing, and gives the grid that it is to have."""
    grids = {mark: _grid_of(mark) for mark in graph.find_nodes(op="call_function", target=_MARK)}
    _stop_rounding(grids)
    return grids


def _stop_rounding(marks: Iterable[Node]) -> None:
    for node in marks:
        node.target, node.args = aten.reshape.default, (node.args[0], list(shape_of(node)))


@contextmanager
def saturating(marks: Mapping[Node, Grid]) -> Iterator[None]:
    """The marks clip, for calibration. A model often has no ReLU but the end of a grid."""
    for node, grid in marks.items():
        node.target, node.args = aten.clamp.default, (node.args[0], *grid.range)
    yield
    _stop_rounding(marks)


def unchanged(graph: Graph, x: Node, before: Node) -> Node:
    """A node with the values of `x`, so that they can have a second grid."""
    with graph.inserting_before(before):
        node = graph.call_function(aten.reshape.default, (x, list(shape_of(x))))
    node.meta["val"] = example_of(x)
    return node
