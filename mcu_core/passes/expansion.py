"""Replaces operators that have no C of their own by the simpler ones that they expand to."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from mcu_core.ir import Graph, Op
from mcu_core.stages.context import Context
from mcu_core.stages.passes import Pass
from mcu_core.stages.registry import registry


@dataclass(frozen=True)
class ExpandOperators(Pass):
    name = "expand"
    description = "Replaces operators that have no portable C by simpler ones"
    # The other passes then see operators that they know.
    priority = 100

    def run(self, graph: Graph, context: Context) -> Graph:
        ops = tuple(simple for op in graph.ops for simple in _expanded(op))
        return graph if ops == graph.ops else replace(graph, ops=ops)


def _expanded(op: Op) -> Iterator[Op]:
    operator = registry().operators.get(op.kind)
    simpler = None if operator and operator.portable else op.expand()
    if simpler is None:
        yield op
    for each in simpler or ():
        yield from _expanded(each)
