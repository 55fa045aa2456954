"""Finds the layer norms that exporters spell out, as they must before opset 17.

As one operator, a layer norm is faster, and its variance is never rounded. There are many
spellings, so none is matched. Instead, the arithmetic around each square root is run on random
rows: two algebraic expressions that agree there agree everywhere.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mcu_core.base.origin import read_origin
from mcu_core.fx.builder import Builder, aten, is_float, merged_origin, name_of, nodes_in, shape_of

_REDUCTIONS = {"mean", "sum"}
_ALGEBRAIC = {"add", "sub", "mul", "div", "neg", "pow", "sqrt", "rsqrt", "reciprocal"}
_ALGEBRAIC |= _REDUCTIONS | {"reshape", "permute", "expand"}
_TOLERANCE = 1e-6


def fuse_layer_norms(b: Builder) -> None:
    for root in [node for node in b.graph.nodes if name_of(node) in ("sqrt", "rsqrt")]:
        total = root.all_input_nodes[0]
        if name_of(total) != "add" or not is_float(total):
            continue
        variance, epsilon = b.arguments(total)[:2]
        is_number = isinstance(epsilon, float) or (
            isinstance(epsilon, Tensor) and epsilon.numel() == 1
        )
        if is_number and epsilon > 0 and (x := _source(b, variance)):
            _fuse(b, x, root, float(epsilon))


def _size(node: Node) -> int:
    return math.prod(shape_of(node))


def _source(b: Builder, variance: Node) -> Node | None:
    """The nearest tensor from which the variance is computed, by way of two reductions."""
    frontier, reductions = {variance}, 0
    while len(frontier) > 1 or reductions < 2:
        latest = max(frontier)
        if name_of(latest) not in _ALGEBRAIC:
            return None
        reductions += name_of(latest) in _REDUCTIONS
        frontier = frontier - {latest} | set(nodes_in(b.arguments(latest)))
    return frontier.pop()


def _run_from(b: Builder, x: Node, values: Tensor) -> dict[Node, Tensor]:
    """Every node that is algebra on `x` and constants alone, in float64."""
    known, pending = {x: values}, set(x.users)
    while pending:
        pending.remove(node := min(pending))
        if name_of(node) not in _ALGEBRAIC or node.kwargs:
            continue
        arguments = b.arguments(node)[: len(node.args)]
        if all(source in known for source in nodes_in(arguments)):
            target: Any = node.target
            known[node] = target(*(known[a] if isinstance(a, Node) else a for a in arguments))
            pending.update(node.users)
    return known


def _fuse(b: Builder, x: Node, root: Node, epsilon: float) -> None:
    """Replaces the last node that is a gain and an offset of the normalised rows of `x`."""
    shape, count = shape_of(x), _size(x) // _size(root)
    rows = [shape[axis:] for axis in range(len(shape)) if math.prod(shape[axis:]) == count]
    if not rows or count < 3:
        return
    random = torch.Generator().manual_seed(0)
    spreads = (1, 1, 10, math.sqrt(epsilon))
    probes = [s * torch.randn(shape, generator=random, dtype=torch.float64) for s in spreads]
    runs = [_run_from(b, x, probe) for probe in probes]
    normal = torch.layer_norm(torch.stack(probes).view(-1, count), [count], eps=epsilon)
    for node in reversed(runs[0]):
        if _size(node) != _size(x) or node < root:
            continue
        if line := _line(normal, torch.stack([run[node] for run in runs]).view(-1, count)):
            gain, offset = (part.float().view(rows[-1]) for part in line)
            b.origin = merged_origin(read_origin(root.meta), read_origin(node.meta))
            with b.graph.inserting_before(node):
                fused = b.call(aten.layer_norm.default, x, list(rows[-1]), gain, offset, epsilon)
                node.replace_all_uses_with(b.reshape(fused, shape_of(node)))
            return


def _line(given: Tensor, results: Tensor) -> tuple[Tensor, Tensor] | None:
    """The gain and offset of each column, if the results are exactly that."""
    centred = given - given.mean(0)
    gain = (centred * results).sum(0) / centred.square().sum(0)
    offset = results.mean(0) - gain * given.mean(0)
    error = (given * gain + offset - results).abs().max()
    return (gain, offset) if error <= _TOLERANCE * gain.abs().max() else None
