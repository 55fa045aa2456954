"""One way to quantize a model, which can be run on samples before it is written out."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch.fx import Node

from mcu_core.quantizer.batching import Run
from mcu_core.quantizer.judging import Judge
from mcu_core.quantizer.layers import Weights, as_constants, nearest_weights, parameters_of
from mcu_core.quantizer.planning import Choices, Plan, Planner
from mcu_core.quantizer.simulation import Simulation


@dataclass(frozen=True)
class Draft:
    exact: Run  # the float model, perhaps with equalised weights
    planner: Planner
    choices: Choices
    per_tensor: Collection[Node]  # layers with one weight scale
    weights: Weights = field(default_factory=dict)
    changed: Collection[Node] = ()  # nodes whose values equalisation has scaled
    notes: Mapping[str, str] = field(default_factory=dict)  # what each method kept has brought
    four_bit_costs: Mapping[Node, float] = field(default_factory=dict)  # as squared distances
    # The distances found with these weights, which drafts with other choices share.
    _measured: dict[Hashable, list[float]] = field(default_factory=dict)

    @cached_property
    def plan(self) -> Plan:
        return self.planner.plan(self.choices)

    def with_nearest_weights(self) -> "Draft":
        """Their sums fit int32 on each int8 grid that a layer's input may get."""
        structure, scales = self.planner.structure, {}
        for layer in filter(parameters_of, structure.graph.nodes):
            source = structure.sources(layer)[0]
            grids = (self.planner.narrow[source], self.plan.grids[source])
            scales[layer] = min(grid.scale for grid in grids if grid.dtype == "int8")
        return self.with_weights(nearest_weights(self.exact.constants, scales, self.per_tensor))

    def with_weights(self, weights: Weights) -> "Draft":
        return replace(self, weights=weights, _measured={})

    def distances(self, judge: Judge) -> list[float]:
        """From float, for each part of the outputs."""
        choices, graph = self.choices, self.exact.graph
        key = (frozenset(choices.wide), choices.wide_readers, choices.narrow, choices.roomy)
        if key not in self._measured:
            constants = self.exact.constants | as_constants(graph.graph, self.weights)
            self._measured[key] = judge.measure(Simulation(graph, constants, self.plan))
        return [x * factor for x, factor in zip(self._measured[key], judge.factors, strict=True)]

    def distance(self, judge: Judge) -> float:
        """That of the worst part."""
        return max(self.distances(judge), default=0.0)
