"""Float inputs that the model casts to integers, such as tokens or a table's category columns.

One step of error in an index picks another row. So such an input is stored as int32 in fixed
point, is sliced in that form, and only the parts that are used as numbers are then quantized.
"""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from mcu_core.base.arrays import Calibration
from mcu_core.base.origin import read_origin, write_origin
from mcu_core.fx import upstream
from mcu_core.fx.builder import (
    Builder,
    aten,
    dtype_of,
    example_of,
    is_float,
    is_integer,
    name_of,
    set_source,
)
from mcu_core.fx.cleanup import emit_clean
from mcu_core.fx.control import mcuflow
from mcu_core.stages.programs import FloatProgram

# Their results hold only values of their float arguments.
_MOVES = {
    *("reshape", "expand", "repeat", "tile", "flip", "roll", "cat", "stack", "hstack", "vstack"),
    *("permute", "transpose", "t", "numpy_T", "mT", "movedim", "moveaxis", "swapaxes", "swapdims"),
    *("slice", "select", "narrow", "index", "index_select", "gather", "unfold", "diagonal"),
    *("split", "split_with_sizes", "tensor_split", "chunk", "unbind", "getitem"),
}
_ROUNDINGS = {"trunc", "floor", "ceil", "round"}
# An input may be this many times larger than any in the samples.
_HEADROOM = 16


def with_exact_indices(program: FloatProgram, samples: Calibration) -> FloatProgram:
    graph = program.module.graph
    inputs = graph.find_nodes(op="placeholder")[: len(program.signature.inputs)]
    # For each float tensor that holds only values of inputs: the positions of those inputs.
    sources = {node: {position} for position, node in enumerate(inputs) if is_float(node)}
    indexing: set[int] = set()
    for node in graph.nodes:
        if _moves_only(node, sources):
            sources[node] = {each for x in node.all_input_nodes for each in sources.get(x, ())}
        elif _is_cast(node):
            indexing |= sources.get(_before_rounding(node), set())
    if not indexing:
        return program
    largest = max((np.abs(x[position]).max() for x in samples for position in indexing), default=0)
    rewriter = _Rewriter(_fraction_bits(graph, float(largest)))
    return replace(program, module=rewriter.rewritten(graph, [inputs[i] for i in indexing]))


def _moves_only(node: Node, among: Collection[Node]) -> bool:
    data = [x for x in node.all_input_nodes if not is_integer(x)]
    return name_of(node) in _MOVES and bool(data) and all(x in among for x in data)


def _is_cast(node: Node) -> bool:
    is_wide = name_of(node) == "to" and dtype_of(node) in (torch.int32, torch.int64)
    return is_wide and is_float(node.all_input_nodes[0])


def _before_rounding(cast: Node) -> Node:
    source = cast.all_input_nodes[0]
    is_rounded = name_of(source) in _ROUNDINGS and not source.kwargs
    return source.all_input_nodes[0] if is_rounded else source


def _fraction_bits(graph: Graph, largest: float) -> int:
    """As many as leave room for the samples, and for an index into the model's longest axis."""
    examples = upstream.tree_leaves([node.meta.get("val") for node in graph.nodes])
    longest = max((size for x in examples if x is not None for size in x.shape), default=1)
    return max(31 - math.ceil(math.log2(max(_HEADROOM * largest, 2 * longest))), 0)


class _Rewriter(Builder):
    """`bits` of each fixed-point value lie below the point."""

    def __init__(self, bits: int) -> None:
        super().__init__()
        self._bits = bits
        self._fixed: dict[Node, Any] = {}  # for the chosen inputs, and what is moved from them

    def rewritten(self, graph: Graph, chosen: Collection[Node]) -> GraphModule:
        inputs = []
        for node in graph.find_nodes(op="placeholder"):
            value = self.input(node.name, example_of(node))
            write_origin(value.meta, read_origin(node.meta))
            if node in chosen:
                self._fixed[node] = self.call(mcuflow.to_fixed_point.default, value, self._bits)
            inputs.append(self._as_real(node) if node in chosen else value)
        self.set_outputs(self.replay(graph, inputs, self._emit))
        return self.finish()

    def _emit(self, node: Node, args: Any, kwargs: Any) -> Any:
        origin = read_origin(node.meta)
        self.origin = origin.without_node()
        if _moves_only(node, self._fixed):
            data = map_arg(node.args[0], self._fixed.__getitem__)
            self._fixed[node] = emit_clean(self, node, (data, *args[1:]), kwargs)
            result = self._as_real(node)
        elif _is_cast(node) and _before_rounding(node) in self._fixed:
            result = self.cast(self._whole(node), dtype_of(node))
        else:
            result = emit_clean(self, node, args, kwargs)
        if isinstance(result, Node) and not read_origin(result.meta).node:
            set_source(result, origin.node)
        return result

    def _as_real(self, node: Node) -> Any:
        """For the readers that want numbers. Without any, it is dead code."""
        return upstream.tree_map(
            lambda steps: self.call(mcuflow.from_fixed_point.default, steps, self._bits),
            self._fixed[node],
        )

    def _whole(self, cast: Node) -> Any:
        source, rounding = _before_rounding(cast), name_of(cast.all_input_nodes[0])
        x, one = self._fixed[source], 1 << self._bits

        def divided(steps: Any, mode: str = "floor") -> Any:
            return self.call(aten.div.Tensor_mode, steps, one, rounding_mode=mode)

        if rounding == "ceil":
            return divided(self.call(aten.add.Tensor, x, one - 1))
        if rounding == "round" and one > 1:  # halves go to the even neighbour
            is_odd = self.call(aten.bitwise_and.Scalar, divided(x), 1)
            nearly_half = self.call(aten.add.Tensor, x, one // 2 - 1)
            return divided(self.call(aten.add.Tensor, nearly_half, is_odd))
        return divided(x, "floor" if rounding == "floor" else "trunc")
