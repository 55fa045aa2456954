"""Chooses a grid for every stored tensor. The lowering is right for any choice made here."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

import numpy as np
from torch.fx import Node

from mcu_core.base.arrays import Array
from mcu_core.fx.builder import arguments_of, shape_of
from mcu_core.fx.structure import AVERAGING, Structure
from mcu_core.ir.grids import SOFTMAX_GRID, WIDE_SOFTMAX_GRID, Grid, Range
from mcu_core.quantizer import widening
from mcu_core.quantizer.grouping import Group, group_tensors, state_pairs
from mcu_core.quantizer.number_types import COSTLY, can_read_wide, can_write_wide, jumps
from mcu_core.quantizer.ranges import needed_ranges, pure_gain
from mcu_core.quantizer.statistics import Statistics, is_whole

LONGEST_PLAIN_SOFTMAX = 4095
# The rounding noise, against the spread of the values, that a cheaper operator may add.
_TOLERATED_NOISE = 0.04
_STATE_HEADROOM = 4.0


@dataclass(frozen=True)
class Choices:
    """What is to be int16. A layer is named by the node that holds its result."""

    wide: Mapping[Node, str] = field(default_factory=dict)  # tensors, each with the reason
    wide_readers: frozenset[Node] = frozenset()  # costly layers that read int16 as it is
    narrow: frozenset[Node] = frozenset()  # layers that must read and write int8
    insisted: frozenset[Node] = frozenset()  # tensors that are int16 even if that gains nothing
    roomy: frozenset[Node] = frozenset()  # tensors whose int16 grid is twice their range

    def widening(
        self, tensors: Iterable[Node], why: str, readers: Iterable[Node] = ()
    ) -> "Choices":
        wide = {**dict.fromkeys(tensors, why), **self.wide}
        return replace(self, wide=wide, wide_readers=self.wide_readers.union(readers))


@dataclass(frozen=True)
class Plan:
    """An int16 tensor also has a grid in `narrow`, for the operators that work in int8."""

    grids: dict[Node, Grid]
    narrow: Mapping[Node, Grid]
    narrow_reads: frozenset[tuple[Node, Node]]  # a node, and an input that it reads a copy of
    narrow_writes: frozenset[Node]  # computed in int8, and then converted

    def grid_read(self, node: Node, source: Node) -> Grid:
        return (self.narrow if (node, source) in self.narrow_reads else self.grids)[source]


class Planner:
    """With `learned` ranges, an average keeps the resolution that it had in training."""

    def __init__(
        self,
        structure: Structure,
        statistics: Mapping[Node, Statistics],
        state_count: int,
        learned: bool,
    ) -> None:
        self.structure, self.statistics, self._learned = structure, statistics, learned
        self.needed = needed = needed_ranges(structure, statistics)
        self._states = state_pairs(structure, state_count)
        self.groups = group_tensors(structure, needed, self._states)
        self.samples = {node: np.clip(statistics[node].sample, *needed[node]) for node in needed}
        self.narrow = {node: _plain_grid(needed[node], self.samples[node]) for node in needed}
        self.feedback = widening.feedback_paths(structure, self._states)
        self._int8_grids: dict[tuple[Group, tuple[Grid, ...]], Grid] = {}
        self._jumps: dict[Node, bool] = {}

    def too_coarse(self) -> set[Node]:
        grids = {x: _plain_grid(self.groups[x].range, self.samples[x]) for x in self.needed}
        return self.cheaply_widened(widening.too_coarse(self.structure, self.samples, grids))

    def cheaply_widened(self, tensors: Iterable[Node]) -> set[Node]:
        """Those of the tensors that can be int16 with no costly operator writing int16."""
        return {
            node
            for node in tensors
            if all(widening.writes_cheaply(self.structure, x) for x in self.groups[node].members)
        }

    def may_read_wide(self, reader: Node, source: Node, choices: Choices) -> bool:
        """Whether it does, or for a costly layer, whether it could be chosen to."""
        if not can_read_wide(self.structure, reader, source):
            return False
        if reader in self.feedback and source in self.feedback:
            return True
        if reader in choices.narrow:
            return False
        if reader in self.structure.chains and reader not in self._jumps:
            self._jumps[reader] = jumps(self.structure.chains[reader], self.needed[source])
        return not self._jumps.get(reader, False)

    def may_write_wide(self, node: Node, choices: Choices) -> bool:
        allowed = node not in choices.narrow or node in self.feedback
        return allowed and can_write_wide(self.structure, node)

    def writers(self, group: Group) -> list[Node]:
        """The members whose values are new to the group."""
        structure = self.structure
        return [
            node
            for node in group.members
            if not structure.selects(node)
            and not (
                structure.joins(node)
                and all(self.groups[x] is group for x in structure.sources(node))
            )
        ]

    def reads(self, group: Group) -> list[tuple[Node, Node]]:
        """Each reader that does more than move values within the group, with what it reads."""
        return [
            (reader, source)
            for source in group.members
            for reader in self.structure.readers[source]
            if not (self.structure.moves(reader) and self.groups.get(reader) is group)
        ]

    def plan(self, choices: Choices) -> Plan:
        wide = {x for x in {self.groups[x] for x in choices.wide} if self._gains(x, choices)}
        grids: dict[Node, Grid] = {}
        narrow_reads, narrow_writes = set(), set()
        for group in dict.fromkeys(self.groups[node] for node in self.structure.stored):
            if group not in wide:
                grids.update(dict.fromkeys(group.members, self._int8_grid(group, grids)))
                continue
            grids.update(dict.fromkeys(group.members, self.wide_grid(group, choices)))
            narrow_writes |= {x for x in self.writers(group) if not self.may_write_wide(x, choices)}
            for reader, source in self.reads(group):
                if not self._reads_wide(reader, source, choices):
                    narrow_reads |= {(x, source) for x in self.structure.consumers(reader, source)}
        return Plan(grids, self.narrow, frozenset(narrow_reads), frozenset(narrow_writes))

    def clipped(self, plan: Plan) -> set[Node]:
        """The tensors that no longer hold the float graph's values, as their readers do not mind.

        What the calibration method clips is not among them: that is a loss for `debug` to show.
        """
        found = set()
        for node, seen in self.statistics.items():
            if self.needed[node] != seen.range:
                kept = np.clip(seen.sample, *plan.grids[node].range)
                if widening.relative_error(kept, seen.sample) > _TOLERATED_NOISE:
                    found.add(node)
        return found

    def wide_grid(self, group: Group, choices: Choices) -> Grid:
        writers = [self.structure.kind(x) for x in self.writers(group)]
        if writers == ["softmax"] and group.range.low >= 0 and 0.25 < group.range.high <= 1.25:
            return WIDE_SOFTMAX_GRID
        values = reduce(Range.hull, (self._needed_in_int16[x] for x in group.members))
        headroom = 1.0 if choices.roomy.isdisjoint(group.members) else 2.0
        if not self.feedback.isdisjoint(group.members):
            headroom = _STATE_HEADROOM
        grid = Grid.wide(values.magnitude * headroom)
        if grid.scale <= 1 <= values.magnitude and all(
            is_whole(self.samples[x]) for x in group.members
        ):
            return Grid(2.0 ** math.ceil(math.log2(grid.scale)), 0, "int16")  # counts stay exact
        return grid

    @cached_property
    def _needed_in_int16(self) -> dict[Node, Range]:
        return needed_ranges(self.structure, self.statistics, 1 << 14)

    def _reads_wide(self, reader: Node, source: Node, choices: Choices) -> bool:
        if reader.op == "output":  # a state goes out on the grid on which it comes in
            return source not in choices.narrow or any(source is x for _, x in self._states)
        chosen = self.structure.kind(reader) not in COSTLY or reader in choices.wide_readers
        return chosen and self.may_read_wide(reader, source, choices)

    def _gains(self, group: Group, choices: Choices) -> bool:
        """int16 is of no use where all writers, or all readers, work in int8."""
        if not choices.insisted.isdisjoint(group.members):
            return True
        computed = [x for x in self.writers(group) if not any(x is y for y, _ in self._states)]
        written = any(self.may_write_wide(x, choices) for x in computed)
        return written and any(self._reads_wide(*pair, choices) for pair in self.reads(group))

    def _int8_grid(self, group: Group, grids: Mapping[Node, Grid]) -> Grid:
        producers = [node for node in group.members if not self.structure.selects(node)]
        sources = self.structure.sources(producers[0]) if len(producers) == 1 else []
        key = (group, tuple(grids[source] for source in sources[:1]))
        if key not in self._int8_grids:
            cheaper = self._cheaper_grid(group, producers[0], *key[1]) if sources else None
            self._int8_grids[key] = cheaper or _plain_grid(
                group.range, np.concatenate([self.samples[member] for member in group.members])
            )
        return self._int8_grids[key]

    def _cheaper_grid(self, group: Group, node: Node, given: Grid) -> Grid | None:
        """The grid with which the group's one producer is simplest, if that is fine enough."""
        structure, samples, kind = self.structure, self.samples, self.structure.kind(node)
        if kind == "softmax" and shape_of(node)[arguments_of(node)[1]] <= LONGEST_PLAIN_SOFTMAX:
            grid = SOFTMAX_GRID
        elif given.dtype != "int8":
            return None
        elif kind in AVERAGING and not self._learned:
            grid = given
        elif kind == "chain" and (gain := pure_gain(structure.chains[node])):
            grid = Grid(float(np.float32(given.scale * gain)), given.zero_point)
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


def _plain_grid(values: Range, sample: Array) -> Grid:
    """Whole numbers, such as counts and raw pixels, stay exact if they fit."""
    whole = all(end == round(end) for end in values) and is_whole(sample)
    if not whole or not 0 < values.span <= 255:
        return Grid.covering(values)
    stretch = 255 // values.span
    scale = float(np.float32(1 / 2 ** int(np.log2(stretch))))
    slack = 0 if values.low >= 0 else (255 - values.span / scale) // 2
    return Grid(scale, int(-128 - min(values.low, 0) / scale + slack))
