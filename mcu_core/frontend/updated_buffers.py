"""Finds the buffers and parameters that are state, among those that `forward` writes to."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node
from torch.fx.node import map_arg

from mcu_core.fx import upstream

_UPDATES = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
# Scaling weights to a norm may move them by a last bit a few more times.
_CALLS_TO_SETTLE = 8
_LAST_BITS = 1e-5


def state_outputs(exported: ExportedProgram, stored: Mapping[str, Any]) -> dict[str, int]:
    """The output index of each updated buffer that can change a later result."""
    graph_signature, results = exported.graph_signature, exported.graph.output_node().args[0]
    assert isinstance(results, Sequence)
    specs = list(enumerate(graph_signature.output_specs))
    updated = {str(spec.target): index for index, spec in specs if spec.kind in _UPDATES}
    targets = {spec.arg.name: str(spec.target) for spec in graph_signature.input_specs}
    placeholders = {targets[x.name]: x for x in exported.graph.find_nodes(op="placeholder")}
    constants = {x: stored[name] for name, x in placeholders.items() if name in stored}
    varying = {placeholders[name] for name in updated}
    fixed = {node: value for node, value in constants.items() if node not in varying}
    updates = {}
    for name, index in updated.items():
        if not _has_no_effect(placeholders[name], stored[name], results[index], fixed):
            updates[placeholders[name]] = results[index]
    pending = [results[index] for index, spec in specs if spec.kind == OutputKind.USER_OUTPUT]
    seen = set()
    while pending:
        node = pending.pop()
        if isinstance(node, Node) and node not in seen:
            seen.add(node)
            pending += [*node.all_input_nodes, updates.get(node)]
    live = seen & updates.keys()
    return {name: index for name, index in updated.items() if placeholders[name] in live}


def _has_no_effect(buffer: Node, first: Tensor, update: Node, fixed: Mapping[Node, Any]) -> bool:
    """Whether the rest of the model sees the same values on every call.

    That is so for weights that `forward` first clamps or renormalises, as doing it again changes
    nothing.
    """
    ancestors, pending = set(), [update]
    while pending:
        if (node := pending.pop()) not in ancestors:
            ancestors.add(node)
            pending += node.all_input_nodes
    steps = sorted(ancestors - {buffer, *fixed})
    if not all(node.op == "call_function" and _is_on_tensors(node) for node in steps):
        return False
    seen_outside = [x for x in (buffer, *steps) if x is update or not ancestors.issuperset(x.users)]

    def call(value: Tensor) -> dict[Node, Any]:
        known = {**fixed, buffer: value}
        for node in steps:
            args, kwargs = map_arg((node.args, node.kwargs), known.__getitem__)
            assert callable(node.target)
            known[node] = node.target(*args, **kwargs)
        return known

    original = latest = call(first)
    for _ in range(_CALLS_TO_SETTLE):
        latest = call(latest[update].to(first.dtype))
        if not all(_are_close(latest[node], original[node]) for node in seen_outside):
            return False
        if torch.equal(latest[update].to(first.dtype), latest[buffer]):
            return True
    return False


def _is_on_tensors(node: Node) -> bool:
    values = upstream.tree_leaves(node.meta.get("val"))
    return all(isinstance(x, Tensor) for x in values) and not upstream.is_higher_order(node.target)


def _are_close(left: Any, right: Any) -> bool:
    pairs = zip(upstream.tree_leaves(left), upstream.tree_leaves(right), strict=True)
    return all(
        torch.allclose(a, b, _LAST_BITS, 0) if a.is_floating_point() else torch.equal(a, b)
        for a, b in pairs
    )
