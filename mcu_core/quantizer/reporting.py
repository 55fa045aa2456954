"""The tables that tell users what the quantizer chose, why, and at what cost."""

import math
from collections.abc import Mapping
from typing import Any

from torch.fx import Node

from mcu_core.quantizer.draft import Draft
from mcu_core.quantizer.layers import parameters_of
from mcu_core.quantizer.naming import Names
from mcu_core.quantizer.statistics import Statistics
from mcu_core.quantizer.stretched_ranges import stretching_samples
from mcu_core.quantizer.work import added_work, size_of, total_work
from mcu_core.stages.context import Diagnostics

WIDENED, METHODS, PACKED = "Widened to int16", "Accuracy methods kept", "4-bit weights"


def record(draft: Draft, names: Names, diagnostics: Diagnostics) -> None:
    diagnostics.record(WIDENED, _widened(draft, names))
    methods = draft.notes.items()
    diagnostics.record(METHODS, ({"method": x, "distance from float": y} for x, y in methods))
    diagnostics.record(PACKED, _packed(draft, names))


def _widened(draft: Draft, names: Names) -> list[dict[str, Any]]:
    """A row for each group of tensors with one grid, the costliest first. No work counts twice."""
    planner, plan, structure = draft.planner, draft.plan, draft.planner.structure
    unbilled, whole = added_work(structure, plan), total_work(structure)
    rows = []
    for group in dict.fromkeys(planner.groups[node] for node in structure.stored):
        if plan.grids[group.members[0]].dtype != "int16":
            continue
        readers = [
            reader
            for reader, source in planner.reads(group)
            if (structure.consumers(reader, source)[0], source) not in plan.narrow_reads
        ]
        work = sum(unbilled.pop(node, 0) for node in (*group.members, *readers))
        first = min(planner.writers(group))
        reasons = (draft.choices.wide[x] for x in group.members if x in draft.choices.wide)
        row = {"tensor": names[first], "why": next(reasons), "added bytes": size_of(first)}
        rows.append((work, row | {"added work (estimate)": f"{work / whole:.1%}"}))
    return [row for _, row in sorted(rows, key=lambda pair: -pair[0])]


def _packed(draft: Draft, names: Names) -> list[dict[str, Any]]:
    structure, rows = draft.planner.structure, []
    for node in structure.stored:
        layer = structure.producer(node)
        if layer in draft.four_bit_costs:
            weights = draft.weights[parameters_of(layer)[0][0]]
            rows.append(
                {
                    "layer": names[node],
                    "bits": weights.bits,
                    "distance at 4 bits": f"{math.sqrt(draft.four_bit_costs[layer]):.1%}",
                    "saved bytes": weights.steps.size // 2 if weights.bits == 4 else 0,
                }
            )
    return rows


def warn_of_stretched_ranges(
    statistics: Mapping[Node, Statistics], names: Names, diagnostics: Diagnostics
) -> None:
    """Of the first inner tensor, unless an input has the same: inputs are checked later."""
    for node, seen in statistics.items():
        if seen.extremes is None or seen.range.is_masked:
            continue
        if problem := stretching_samples(names[node], seen.extremes.tolist()):
            if node.op != "placeholder":
                diagnostics.warn(problem)
            return
