"""Finds the tensors that share one grid, because values only move between them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch.fx import Node

from mcu_core.fx.builder import arguments_of
from mcu_core.fx.structure import Structure
from mcu_core.ir.grids import Range

# A tensor joins a concatenation's grid, and so needs no conversion, if it loses at most one bit.
_SHARING_LOSS = 2.0


@dataclass(eq=False)
class Group:
    """Tensors with one grid."""

    members: list[Node]
    range: Range
    finest: float = math.inf  # the smallest span that some reader would like


def state_pairs(structure: Structure, count: int) -> list[tuple[Node, Node]]:
    """The nodes that read and write each float state."""
    reads = structure.graph.find_nodes(op="placeholder")
    writes = arguments_of(structure.graph.output_node())[0]
    pairs = zip(reads[len(reads) - count :], writes[len(writes) - count :], strict=True)
    return [(read, write) for read, write in pairs if read in structure.stored]


def group_tensors(
    structure: Structure, needed: Mapping[Node, Range], states: list[tuple[Node, Node]]
) -> dict[Node, Group]:
    groups = {node: Group([node], needed[node]) for node in structure.stored}

    def merge(first: Node, second: Node) -> None:
        small, large = sorted((groups[first], groups[second]), key=lambda g: len(g.members))
        if small is not large:
            large.members += small.members
            large.range = large.range.hull(small.range)
            large.finest = min(large.finest, small.finest)
            groups.update(dict.fromkeys(small.members, large))

    for node in structure.stored:
        if structure.selects(node):
            merge(structure.sources(node)[0], node)
    for node, group in groups.items():
        if not all(map(structure.moves, structure.readers[node])):
            group.finest = min(group.finest, group.range.span or math.inf)
    for read, write in states:
        merge(read, write)
    for node in structure.stored:
        for source in structure.sources(node) if structure.joins(node) else ():
            first, second = groups[source], groups[node]
            affordable = _SHARING_LOSS * min(first.finest, second.finest)
            fixed = any(structure.kind(member) == "softmax" for member in first.members)
            if not fixed and first.range.hull(second.range).span <= affordable:
                merge(source, node)
    return groups
