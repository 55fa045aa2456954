"""Measures what each rounding costs the outputs, for all of them in one pass with gradients.

A rounding adds a known error to a tensor, and the gradient carries that error to the outputs.
Trying each rounding alone would give the same to first order, but takes a run for each.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mcu_core.fx.builder import is_float
from mcu_core.fx.structure import Structure
from mcu_core.ir.grids import Grid
from mcu_core.quantizer.batching import BatchedGraph, Inputs, Run
from mcu_core.quantizer.judging import Judge
from mcu_core.quantizer.simulation import on_grid

# With fewer samples than this, each is probed several times.
_PROBES = 12


class Sensitivity(Run):
    """A float run. Subclasses `watch` the errors whose costs they want.

    `grids` are the roundings across which the slope of a function is taken.
    """

    def __init__(
        self,
        graph: BatchedGraph,
        constants: Mapping[Node, Tensor],
        structure: Structure,
        grids: Mapping[Node, Grid],
    ) -> None:
        super().__init__(graph, constants)
        self.structure, self.grids = structure, grids
        self._effects: dict[Hashable, Tensor] = {}
        self._scattered: dict[Hashable, float] = defaultdict(float)
        self._chain_inputs: dict[tuple[Node, Node], Tensor] = {}
        self._anchor = torch.zeros((), requires_grad=True)

    def costs(self, judge: Judge) -> dict[Hashable, float]:
        """For each key, the squared distance that its errors alone would put between the outputs.

        One estimate lets a tensor's errors add up, as a bias does, but varies from probe to
        probe. The other takes them for independent, and is steady. This is the mean of the two.
        """
        random = torch.Generator().manual_seed(0)
        repeats = min(-(-_PROBES // (len(judge.samples) * judge.samples.length)), 4)
        costs: dict[Hashable, float] = defaultdict(float)
        for batch in list(range(len(judge.batches))) * repeats:
            with torch.enable_grad():
                probe = judge.probe(self, batch, random)
                if probe.requires_grad:
                    torch.autograd.grad(probe, self._anchor, allow_unused=True)
            for key, effect in self._effects.items():
                costs[key] += (float(effect.square().sum()) + self._scattered[key]) / 2 / repeats
            self._effects.clear()
            self._scattered.clear()
        self._chain_inputs.clear()
        return costs

    def watch(self, key: Hashable, value: Tensor, error: Tensor) -> Tensor:
        """Returns the value to go on with. Both have a batch axis."""
        watched = value.view_as(value) if value.requires_grad else value + self._anchor

        def on_gradient(gradient: Tensor | None) -> Tensor | None:
            if gradient is None:
                return None
            gradient = gradient.nan_to_num(0, 0, 0)
            effects = (gradient * error).nan_to_num_(0, 0, 0).reshape(len(error), -1)
            self._effects[key] = self._effects.get(key, 0) + effects.sum(1).double()
            self._scattered[key] += float(effects.norm()) ** 2
            return gradient

        watched.register_hook(on_gradient)
        return watched

    def reading(self, reader: Node, source: Node, value: Tensor) -> Tensor:
        """The value that a node reads. A chain reads once, as its last node."""
        return value

    def read(self, reader: Node, source: Node, value: Any) -> Any:
        if reader in self.structure.roots or source not in self.grids:
            return value
        return self._reading(reader, source, value)

    def _reading(self, reader: Node, source: Node, value: Tensor) -> Tensor:
        if source in self.graph.varying:
            return self.reading(reader, source, value)
        return self.reading(reader, source, value[None])[0]

    def write(self, node: Node, value: Any) -> Any:
        for reader in self.structure.readers.get(node, ()):
            if reader in self.structure.chains and node in self.graph.varying:
                self._chain_inputs[reader, node] = value
        return value

    def compute(self, node: Node, inputs: Inputs) -> Any:
        chain = self.structure.chains.get(node)
        if chain is None or (node, chain.source) not in self._chain_inputs or not is_float(node):
            return super().compute(node, inputs)
        given = self.reading(node, chain.source, self._chain_inputs.pop((node, chain.source)))
        exact: Tensor = super().compute(node, inputs).detach()
        # The slope across a whole rounding, since a root or a logarithm bends within one step.
        grid, point = self.grids[chain.source], given.detach().clamp(min=-1e30)
        nearest = on_grid(point, grid)
        other = torch.where(
            (nearest - point).abs() < grid.scale / 64, point + grid.scale / 2, nearest
        )
        limits = self.grids[node].range if node in self.grids else (-1e30, 1e30)
        change = chain(other).view_as(exact).clamp(*limits) - exact.clamp(*limits)
        slope = (change / (other - point)).nan_to_num_(0, 0, 0)
        return exact + (slope * (given - point)).nan_to_num(0, 0, 0)
