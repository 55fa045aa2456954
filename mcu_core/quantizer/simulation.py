"""Runs the decomposed graph with the roundings of a plan, as the quantized graph will."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.fx import Node

from mcu_core.fx.builder import name_of
from mcu_core.ir.grids import Grid
from mcu_core.quantizer.batching import BatchedGraph, Run
from mcu_core.quantizer.planning import Plan

# Their values are on the grid already.
_ONLY_MOVING = frozenset({"reshape", "permute", "expand", "slice", "max_pool2d"})


def on_grid(values: Tensor, grid: Grid) -> Tensor:
    low, high = (limit - grid.zero_point for limit in grid.limits)
    return (values * (1 / grid.scale)).round_().clamp_(low, high).nan_to_num_(0).mul_(grid.scale)


class Simulation(Run):
    def __init__(self, graph: BatchedGraph, constants: Mapping[Node, Tensor], plan: Plan) -> None:
        super().__init__(graph, constants)
        self.plan = plan

    def read(self, reader: Node, source: Node, value: Any) -> Any:
        if (reader, source) in self.plan.narrow_reads:
            return on_grid(value, self.plan.narrow[source])
        return value

    def write(self, node: Node, value: Any) -> Any:
        if node not in self.plan.grids or name_of(node) in _ONLY_MOVING:
            return value
        if node in self.plan.narrow_writes:
            value = on_grid(value, self.plan.narrow[node])
        return on_grid(value, self.plan.grids[node])
