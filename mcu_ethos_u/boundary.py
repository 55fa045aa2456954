"""Gives the quantized graph the inputs, outputs and state of the .pte file."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from mcu_core.fx.builder import aten, name_of
from mcu_core.model.memory_format import TensorSpec, quantize
from mcu_core.stages.programs import QuantizedProgram
from mcu_ethos_u.upstream.quantizing import DEQUANTIZE, QUANTIZE

# A view would give its result other strides, and ExecuTorch would take them for a dim order.
_COPYING = {
    aten.reshape.default: aten.view_copy.default,
    aten.permute.default: aten.permute_copy.default,
    aten.slice.Tensor: aten.slice_copy.Tensor,
    aten.expand.default: aten.expand_copy.default,
}


@dataclass(frozen=True)
class Deployable:
    """A module from stored inputs to stored outputs, which updates the buffers in `states`."""

    module: GraphModule
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    states: tuple[str, ...]

    @property
    def examples(self) -> list[Tensor]:
        arrays = [np.zeros(spec.physical_shape, spec.storage) for spec in self.inputs]
        return list(map(torch.from_numpy, arrays))


def make_deployable(program: QuantizedProgram, integer_io: bool) -> Deployable:
    module = GraphModule(program.module, copy.deepcopy(program.module.graph))
    graph, signature = module.graph, program.signature
    for node in list(graph.nodes):
        node.target = _COPYING.get(node.target, node.target)
        if name_of(node) in ("embedding", "argmax"):
            _on_integers(node)
    for node in graph.find_nodes(op="call_function", target=QUANTIZE):
        source = node.all_input_nodes[0]
        if source.target == DEQUANTIZE and source.args[1:] == node.args[1:]:
            node.replace_all_uses_with(source.all_input_nodes[0])
    graph.eliminate_dead_code()
    placeholders, output = graph.find_nodes(op="placeholder"), graph.output_node()
    results: list[Node] = list(output.args[0])  # type: ignore[arg-type]

    inputs = []
    for spec, node in zip(signature.inputs, placeholders, strict=False):
        grid = _input_grid(node)
        inputs.append(_on_grid(spec, grid, integer_io))
        if grid and integer_io:
            _take_integers(node)
    outputs = []
    for index, spec in enumerate(signature.outputs):
        node = results[index]
        grid = node.args[1:] if node.target == DEQUANTIZE else None
        outputs.append(_on_grid(spec, grid, integer_io))
        if grid and integer_io:
            results[index] = node.all_input_nodes[0]
        elif integer_io and (search := _argmax_behind(node)):  # the NPU gives 32 bits
            outputs[-1] = replace(spec, storage="int32")
            with graph.inserting_before(output):
                narrow = graph.call_function(aten.to.dtype, (search, torch.int32))
                shaped = graph.call_function(aten.view_copy.default, (narrow, spec.physical_shape))
            narrow.meta["custom"] = dict(search.meta["custom"])
            results[index] = narrow if search is node else shaped

    buffers: dict[Node, Node] = {}
    for index, state in enumerate(program.states, -len(program.states)):
        old, new, initial = placeholders[index], results[index], state.initial
        grid = _input_grid(old)
        if grid and new.target == DEQUANTIZE and new.args[1:] == grid:
            initial = quantize(initial, grid[0], grid[1], _name(grid[-1]))
            results[index] = new.all_input_nodes[0]
            results = [old if result in old.users else result for result in results]
            _take_integers(old)
        name = f"mcuflow_state_{len(buffers)}"
        module.register_buffer(name, torch.tensor(initial))
        with graph.inserting_before(old):
            buffers[old] = graph.get_attr(name)
    with graph.inserting_before(output):
        # An input or a state that is passed on needs memory of its own, before states change.
        results = [_own_copy(node) for node in results]
        for buffer, new in zip(buffers.values(), results[len(outputs) :], strict=True):
            graph.call_function(aten.copy_.default, (buffer, new))
    output.args = (tuple(results[: len(outputs)]),)
    for old, buffer in buffers.items():
        old.replace_all_uses_with(buffer)
        graph.erase_node(old)
    for node in reversed(graph.nodes):
        if not node.users and node.op == "call_function" and node.target != aten.copy_.default:
            graph.erase_node(node)
    module.recompile()
    states = tuple(str(buffer.target) for buffer in buffers.values())
    return Deployable(module, tuple(inputs), tuple(outputs), states)


def _argmax_behind(node: Node) -> Node | None:
    source = node.all_input_nodes[0] if node.target == aten.view_copy.default else node
    return source if name_of(source) == "argmax" else None


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _input_grid(node: Node) -> Any:
    """The arguments of the one quantization that all readers of an input apply, if any."""
    grids = {user.args[1:] if user.target == QUANTIZE else None for user in node.users}
    return grids.pop() if len(grids) == 1 else None


def _on_grid(spec: TensorSpec, grid: Any, as_integers: bool) -> TensorSpec:
    if not grid:
        return spec
    scale, zero_point, _, _, dtype = grid
    spec = replace(spec, scale=float(scale), zero_point=int(zero_point))
    return replace(spec, storage=_name(dtype)) if as_integers else replace(spec, grid=_name(dtype))


def _take_integers(placeholder: Node) -> None:
    for user in [user for user in placeholder.users if user.target == QUANTIZE]:
        user.replace_all_uses_with(placeholder)
        placeholder.graph.erase_node(user)


def _own_copy(node: Node) -> Node:
    if node.op == "call_function":
        return node
    return node.graph.call_function(aten.clone.default, (node,))


def _on_integers(node: Node) -> None:
    """Lets an operator that only picks or compares values work on their integers."""
    values = node.all_input_nodes[0]
    if values.target != DEQUANTIZE:
        return
    node.replace_input_with(values, values.all_input_nodes[0])
    if name_of(node) == "embedding":
        users = list(node.users)
        with node.graph.inserting_after(node):
            floats = node.graph.call_function(DEQUANTIZE, (node, *values.args[1:]))
        for user in users:
            user.replace_input_with(node, floats)
