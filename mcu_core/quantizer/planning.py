"""Chooses a grid for every stored tensor. The lowering is right for any choice made here."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from torch.fx import Node

from mcu_core.base.arrays import Array
from mcu_core.fx.builder import arguments_of, shape_of
from mcu_core.fx.structure import AVERAGING, JOINING, SELECTING, Structure
from mcu_core.ir.grids import SOFTMAX_GRID, Grid, Range
from mcu_core.quantizer import widening
from mcu_core.quantizer.observers import Statistics, is_whole, thinned
from mcu_core.quantizer.ranges import needed_ranges, pure_gain

LONGEST_PLAIN_SOFTMAX = 4095
# A tensor joins a concatenation's grid, and so needs no conversion, if it loses at most one bit.
_SHARING_LOSS = 2.0
# The rounding noise, against the spread of the values, that a cheaper operator may add.
_TOLERATED_NOISE = 0.04
_STATE_HEADROOM = 4.0


@dataclass(eq=False)
class _Group:
    """Tensors with one grid."""

    members: list[Node]
    range: Range
    finest: float = field(default=np.inf)  # the smallest span that some reader would like


@dataclass(frozen=True)
class Plan:
    """`narrow` has int8 grids, for the operators that cannot read an int16 tensor."""

    grids: dict[Node, Grid]
    narrow: dict[Node, Grid]
    clipped: list[Node]  # no longer hold the float graph's values, as their readers do not mind


def state_pairs(structure: Structure, count: int) -> list[tuple[Node, Node]]:
    """The nodes that read and write each float state."""
    reads = structure.graph.find_nodes(op="placeholder")
    writes = arguments_of(structure.graph.output_node())[0]
    pairs = zip(reads[len(reads) - count :], writes[len(writes) - count :], strict=True)
    return [(read, write) for read, write in pairs if read in structure.stored]


def plan_grids(
    structure: Structure,
    statistics: Mapping[Node, Statistics],
    state_count: int,
    learned: bool,
) -> Plan:
    """With `learned` ranges, an average keeps the resolution that it had in training."""
    needed = needed_ranges(structure, statistics)
    states = state_pairs(structure, state_count)
    groups = _group(structure, needed, states)
    samples = {node: np.clip(thinned(statistics[node].sample), *needed[node]) for node in needed}
    narrow = {node: _plain_grid(groups[node].range, samples[node]) for node in needed}
    feedback = widening.feedback_paths(structure, states)
    coarse = feedback | widening.too_coarse(structure, samples, narrow)

    grids: dict[Node, Grid] = {}
    for node in structure.stored:
        if node in grids:
            continue
        group = groups[node]
        if not coarse.isdisjoint(group.members) and all(
            widening.can_write_wide(structure, member) for member in group.members
        ):
            headroom = 1 if feedback.isdisjoint(group.members) else _STATE_HEADROOM
            grid = Grid.wide(group.range.magnitude * headroom)
        else:
            pooled = np.concatenate([samples[member] for member in group.members])
            grid = _cheaper_grid(structure, group, samples, grids, learned) or _plain_grid(
                group.range, pooled
            )
        grids.update(dict.fromkeys(group.members, grid))
    # What the calibration method clips is a loss that a comparison should show.
    trimmed = [n for n in needed if needed[n] != statistics[n].range]
    clipped = [node for node in trimmed if _is_clipped(statistics[node], grids[node])]
    return Plan(grids, {node: Grid.covering(needed[node]) for node in needed}, clipped)


def _plain_grid(values: Range, sample: Array) -> Grid:
    """Whole numbers, such as counts and raw pixels, stay exact if they fit."""
    whole = is_whole(sample) and all(end == round(end) for end in values)
    if not whole or not 0 < values.span <= 255:
        return Grid.covering(values)
    stretch = 255 // values.span
    scale = float(np.float32(1 / 2 ** int(np.log2(stretch))))
    slack = 0 if values.low >= 0 else (255 - values.span / scale) // 2
    return Grid(scale, int(-128 - min(values.low, 0) / scale + slack))


def _is_clipped(seen: Statistics, grid: Grid) -> bool:
    kept = np.clip(seen.sample, *grid.range)
    return widening.relative_error(kept, seen.sample) > _TOLERATED_NOISE


def _group(
    structure: Structure, needed: Mapping[Node, Range], states: list[tuple[Node, Node]]
) -> dict[Node, _Group]:
    groups = {node: _Group([node], needed[node]) for node in structure.stored}

    def merge(first: Node, second: Node) -> None:
        small, large = sorted((groups[first], groups[second]), key=lambda g: len(g.members))
        if small is not large:
            large.members += small.members
            large.range, large.finest = (
                large.range.hull(small.range),
                min(large.finest, small.finest),
            )
            groups.update(dict.fromkeys(small.members, large))

    for node in structure.stored:
        if structure.kind(node) in SELECTING:
            merge(structure.sources(node)[0], node)
    for node, group in groups.items():
        if any(structure.kind(x) not in SELECTING | JOINING for x in structure.readers[node]):
            group.finest = min(group.finest, group.range.span or np.inf)
    for read, write in states:
        merge(read, write)
    for node in structure.stored:
        for source in structure.sources(node) if structure.kind(node) in JOINING else ():
            first, second = groups[source], groups[node]
            affordable = _SHARING_LOSS * min(first.finest, second.finest)
            fixed = any(structure.kind(member) == "softmax" for member in first.members)
            if not fixed and first.range.hull(second.range).span <= affordable:
                merge(source, node)
    return groups


def _cheaper_grid(
    structure: Structure,
    group: _Group,
    samples: Mapping[Node, Array],
    grids: Mapping[Node, Grid],
    learned: bool,
) -> Grid | None:
    """The grid with which the group's one producer is simplest, if that is fine enough."""
    producers = [node for node in group.members if structure.kind(node) not in SELECTING]
    if len(producers) != 1:
        return None
    node, kind = producers[0], structure.kind(producers[0])
    given = [grids[source] for source in structure.sources(node)]
    if kind == "softmax" and shape_of(node)[arguments_of(node)[1]] <= LONGEST_PLAIN_SOFTMAX:
        grid = SOFTMAX_GRID
    elif kind in AVERAGING and not learned and given[0].dtype == "int8":
        grid = given[0]
    elif (
        kind == "chain" and (gain := pure_gain(structure.chains[node])) and given[0].dtype == "int8"
    ):
        grid = Grid(float(np.float32(given[0].scale * gain)), given[0].zero_point)
    else:
        return None
    pads = [x for x in group.members if structure.kind(x) == "constant_pad_nd"]
    if any(not grid.range.low <= arguments_of(pad)[2] <= grid.range.high for pad in pads):
        return None
    if grid.scale <= 1.5 * Grid.covering(group.range).scale:
        return grid
    noisy = widening.relative_error(grid.round(samples[node]), samples[node]) > _TOLERATED_NOISE
    spoils = (widening.spoils_a_reader(structure, x, samples, grid) for x in group.members)
    return None if noisy or any(spoils) else grid
