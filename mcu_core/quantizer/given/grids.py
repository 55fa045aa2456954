"""A grid for every stored tensor: the model's own, and a chosen one where it has none."""

from collections.abc import Mapping, Sequence

from torch.fx import Node

from mcu_core.fx.builder import arguments_of, constant_of, shape_of
from mcu_core.fx.structure import Structure
from mcu_core.ir.grids import SOFTMAX_GRID, WIDE_SOFTMAX_GRID, Grid, Range
from mcu_core.quantizer.given.weights import own_grid
from mcu_core.quantizer.number_types import can_read_wide, can_write_wide, jumps
from mcu_core.quantizer.planning import LONGEST_PLAIN_SOFTMAX, Plan


def spread_grids(structure: Structure, marks: Mapping[Node, Grid]) -> dict[Node, Grid]:
    """Rounding commutes with moving values, so a mark's grid reaches back and on through moves."""
    grids = dict(marks)
    for node in reversed(structure.stored):
        readers = structure.readers[node]
        wishes = {grids.get(reader) if structure.moves(reader) else None for reader in readers}
        if node not in grids and len(wishes) == 1 and (grid := wishes.pop()):
            grids[node] = grid
    for node in structure.stored:
        sources = structure.sources(node)
        if node in grids:
            continue
        if node.op == "get_attr" and (grid := own_grid(constant_of(node).numpy())):
            grids[node] = grid
        elif node.op == "placeholder" and structure.readers[node]:
            if all(reader in marks for reader in structure.readers[node]):
                grids[node] = max(
                    (marks[x] for x in structure.readers[node]), key=lambda x: x.scale
                )
        elif (
            structure.selects(node)
            and sources[0] in grids
            and _fits(node, grids[sources[0]], structure)
        ):
            grids[node] = grids[sources[0]]
    return grids


def _fits(node: Node, grid: Grid, structure: Structure) -> bool:
    """Whether the grid holds the value that the node pads with."""
    if structure.kind(node) != "constant_pad_nd":
        return True
    return bool(grid.range.low <= arguments_of(node)[2] <= grid.range.high)


def complete_plan(
    structure: Structure,
    own: Mapping[Node, Grid],
    ranges: Mapping[Node, Range],
    states: Sequence[tuple[Node, Node]],
    is_wide: bool,
) -> Plan:
    """`ranges` is for all tensors. One that has no grid is int16 if `is_wide`, and that helps."""

    def reads_wide(reader: Node, source: Node) -> bool:
        chain = structure.chains.get(reader)
        is_step = chain is not None and jumps(chain, ranges[source])
        return can_read_wide(structure, reader, source) and not is_step

    grids, narrow = dict(own), {node: Grid.covering(ranges[node]) for node in structure.stored}
    for node in structure.stored:
        if node in grids:
            continue
        sources, is_softmax = structure.sources(node), structure.kind(node) == "softmax"
        is_read = any(reads_wide(reader, node) for reader in structure.readers[node])
        if structure.selects(node) and _fits(node, grids[sources[0]], structure):
            grids[node] = grids[sources[0]]
        elif is_wide and is_read and can_write_wide(structure, node):
            grids[node] = WIDE_SOFTMAX_GRID if is_softmax else Grid.wide(ranges[node].magnitude)
        elif is_softmax and shape_of(node)[arguments_of(node)[1]] <= LONGEST_PLAIN_SOFTMAX:
            grids[node] = SOFTMAX_GRID
        else:
            grids[node] = narrow[node]
    grids |= {write: grids[read] for read, write in states}
    wide = [node for node, grid in grids.items() if grid.dtype == "int16"]
    narrow_reads = {
        (consumer, source)
        for source in wide
        for reader in structure.readers[source]
        if not reads_wide(reader, source)
        for consumer in structure.consumers(reader, source)
    }
    narrow_writes = {node for node in wide if not can_write_wide(structure, node)}
    return Plan(grids, narrow, frozenset(narrow_reads), frozenset(narrow_writes))
