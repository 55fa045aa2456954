"""Chooses the layers whose weights take 4 bits."""

from collections.abc import Collection
from typing import Any

from torch.fx import Graph, Node

from mcu_core.fx.builder import name_of, shape_of
from mcu_core.quantizer.batching import Inputs, Run
from mcu_core.quantizer.judging import Judge
from mcu_core.quantizer.layers import (
    Weights,
    groups_of,
    parameters_of,
    weighted_layers,
)
from mcu_core.quantizer.planning import Plan, Planner
from mcu_core.quantizer.refining import without_mean
from mcu_core.quantizer.sensitivity import Sensitivity
from mcu_core.quantizer.work import size_of

# A layer with fewer weights saves less than the code that unpacks them takes.
_SMALLEST_LAYER = 2048
# How far all the 4-bit layers together may put the outputs from float.
_ALLOWED_DISTANCE = 0.2


def can_be_packed(layer: Node) -> bool:
    """Depthwise and transposed convolutions have no kernels for packed weights."""
    if name_of(layer) not in ("conv2d", "linear"):
        return False
    return groups_of(layer) == 1 or shape_of(parameters_of(layer)[0][0])[1] > 1


def large_layers(graph: Graph) -> list[Node]:
    layers = weighted_layers(graph)
    # All later layers build on the first, so it has to save more.
    smallest = dict.fromkeys(layers[:1], 2 * _SMALLEST_LAYER)
    return [
        x
        for x in filter(can_be_packed, layers)
        if _weight_count(x) >= smallest.get(x, _SMALLEST_LAYER)
    ]


def _weight_count(layer: Node) -> int:
    return size_of(parameters_of(layer)[0][0])


class _WeightCosts(Sensitivity):
    weights: Weights
    layers: Collection[Node]

    def compute(self, node: Node, inputs: Inputs) -> Any:
        exact = super().compute(node, inputs)
        if node not in self.layers or node not in self.graph.varying:
            return exact
        weight = parameters_of(node)[0][0]
        rounded = super().compute(node, {**inputs, weight: self.weights[weight].values()})
        return self.watch(node, exact, without_mean(node, (rounded - exact).detach()))


def costs_of_layers(
    exact: Run, planner: Planner, plan: Plan, judge: Judge, weights: Weights, layers: list[Node]
) -> dict[Node, float]:
    """The squared distance that each layer's rounded weights put between the outputs."""
    run = _WeightCosts(exact.graph, exact.constants, planner.structure, plan.grids)
    run.weights, run.layers = weights, set(layers)
    costs = run.costs(judge)
    return {layer: costs.get(layer, 0.0) for layer in layers}


def tolerant_layers(costs: dict[Node, float]) -> list[Node]:
    """Those that save most flash for what they cost, as far as the allowed distance goes."""
    chosen, total = [], 0.0
    for layer in sorted(costs, key=lambda x: costs[x] / _weight_count(x)):
        if total + costs[layer] <= _ALLOWED_DISTANCE**2:
            chosen.append(layer)
            total += costs[layer]
    return chosen
