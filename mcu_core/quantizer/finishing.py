"""Writes the quantized graph: the decomposed one, with quantize and dequantize nodes."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.ao.quantization.fx import _decomposed  # noqa: F401  Registers quantized_decomposed.
from torch.fx import Graph, GraphModule, Node

from mcu_core.base.origin import Origin, read_origin, write_origin
from mcu_core.fx.builder import arguments_of, name_of, shape_of
from mcu_core.fx.structure import WEIGHTED, is_fused_padding
from mcu_core.ir.grids import Grid
from mcu_core.quantizer.layers import Rounded, Weights, parameters_of
from mcu_core.quantizer.planning import Plan
from mcu_core.quantizer.weights import WEIGHT_LIMITS


def grid_of(node: Node) -> Grid:
    """The grid of a quantize or dequantize node, or of the one before a convolution's padding."""
    if is_fused_padding(node):
        return grid_of(node.all_input_nodes[0])
    _, scale, zero_point, _, _, dtype, *_ = arguments_of(node)
    return Grid(scale, zero_point, str(dtype).removeprefix("torch."))


def finish(
    graph: Graph,
    constants: Mapping[Node, Tensor],
    plan: Plan,
    weights: Weights,
    changed: Collection[Node],
) -> GraphModule:
    """The `changed` nodes no longer hold the float graph's values, and so lose their source."""
    writer = _Writer(constants, plan, weights)
    for node in graph.nodes:
        origin = read_origin(node.meta)
        writer.origin = replace(origin, node="") if node in changed else origin
        writer.copy(node)
    for node in reversed(writer.graph.nodes):
        if not node.users and node.op in ("call_function", "get_attr"):
            writer.graph.erase_node(node)
    return GraphModule(writer.root, writer.graph)


class _Writer:
    def __init__(self, constants: Mapping[Node, Tensor], plan: Plan, weights: Weights) -> None:
        self.graph, self.root, self.origin = Graph(), nn.Module(), Origin()
        self._constants, self._plan, self._weights = constants, plan, weights
        self._operators = torch.ops.quantized_decomposed
        self._values: dict[Node, Node] = {}
        self._narrowed: dict[Node, Node] = {}
        self._buffers: dict[int, str] = {}

    def copy(self, node: Node) -> None:
        if node.op == "get_attr":
            return  # it is written for the node that reads it
        own, self.origin = self.origin, replace(self.origin, node="")
        inputs = self._parameters(node)
        inputs |= {x: self._read(node, x) for x in node.all_input_nodes if x not in inputs}
        value = self.graph.node_copy(node, inputs.__getitem__)
        write_origin(value.meta, own)
        self.origin = own
        if node in self._plan.narrow_writes:
            value = self._rounded(value, self._plan.narrow[node])
            self.origin = replace(own, node="")
        if node in self._plan.grids:
            value = self._rounded(value, self._plan.grids[node])
        self._values[node] = value

    def _read(self, node: Node, source: Node) -> Node:
        plan = self._plan
        if source.op == "get_attr" and source not in plan.grids:
            return self._constant(self._constants[source])
        if source.op == "get_attr":
            grid = plan.grid_read(node, source)
            steps = grid.quantize(np.nan_to_num(self._constants[source].numpy()))
            return self._dequantized(self._constant(torch.from_numpy(steps)), grid)
        if (node, source) not in plan.narrow_reads:
            return self._values[source]
        if source not in self._narrowed:
            self._narrowed[source] = self._rounded(self._values[source], plan.narrow[source])
        return self._narrowed[source]

    def _parameters(self, layer: Node) -> dict[Node, Node]:
        """A bias stays in float where it may not fit int32, or the lowering picks its scale."""
        found = {}
        for weight, bias in parameters_of(layer):
            rounded = self._weights[weight]
            found[weight] = self._per_channel(rounded, WEIGHT_LIMITS[rounded.bits])
            given = (
                self._read(layer, layer.all_input_nodes[0]) if name_of(layer) in WEIGHTED else None
            )
            if given is None or grid_of(given).dtype == "int16":
                found[bias] = self._constant(torch.from_numpy(rounded.bias))
                continue
            scales = np.resize(rounded.scales.astype(np.float64), len(rounded.bias))
            scales *= grid_of(given).scale
            steps = np.rint(rounded.bias / scales).astype(np.int32)
            found[bias] = self._per_channel(Rounded(steps, scales, steps), (-(2**31), 2**31 - 1))
        return found

    def _per_channel(self, rounded: Rounded, limits: tuple[int, int]) -> Node:
        steps = torch.from_numpy(np.ascontiguousarray(rounded.steps))
        scales = self._constant(torch.from_numpy(rounded.scales.astype(np.float64)))
        arguments = (self._constant(steps), scales, None, rounded.axis, *limits, steps.dtype)
        return self._call("dequantize_per_channel", arguments, torch.float32)

    def _rounded(self, value: Node, grid: Grid) -> Node:
        dtype = getattr(torch, grid.dtype)
        return self._dequantized(self._call("quantize_per_tensor", _on(value, grid), dtype), grid)

    def _dequantized(self, steps: Node, grid: Grid) -> Node:
        return self._call("dequantize_per_tensor", _on(steps, grid), torch.float32)

    def _call(self, name: str, arguments: tuple[Any, ...], dtype: torch.dtype) -> Node:
        target = getattr(self._operators, name).default
        node = self.graph.create_node("call_function", target, arguments, name=name)
        node.meta["val"] = torch.empty(shape_of(arguments[0]), dtype=dtype, device="meta")
        write_origin(node.meta, self.origin)
        return node

    def _constant(self, value: Tensor) -> Node:
        name = self._buffers.setdefault(id(value), f"constant_{len(self._buffers)}")
        self.root.register_buffer(name, value)
        node = self.graph.get_attr(name)
        node.meta["val"] = value.to("meta")
        return node


def _on(value: Node, grid: Grid) -> tuple[Any, ...]:
    return value, grid.scale, grid.zero_point, *grid.limits, getattr(torch, grid.dtype)
