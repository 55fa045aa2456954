"""Room in outputs for values that calibration did not show, as anomalies have."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from torch.fx import Node

from mcu_core.base.errors import McuError, unknown_name
from mcu_core.fx.builder import name_of
from mcu_core.fx.structure import Chain, Structure
from mcu_core.ir.grids import Range
from mcu_core.quantizer.natural_limits import POOLING, natural_limits
from mcu_core.quantizer.ranges import evaluate
from mcu_core.quantizer.statistics import Statistics

# How many times its calibrated values a distance may reach. int16 then has int8's old step.
_DISTANCE_ROOM = 128.0
_SMALL_RESIDUAL = 2.0
_FACTORS = (2 ** (np.arange(81) / 4)).tolist()


def stretched_ranges(
    structure: Structure,
    statistics: Mapping[Node, Statistics],
    outputs: Mapping[str, Node],
    given: Mapping[str, tuple[float, float]],
    for_distances: bool,
) -> dict[Node, Range]:
    """New ranges for outputs, and for the arithmetic between them and the last weights."""
    seen = {node: each.range for node, each in statistics.items()}
    wanted: dict[Node, Range] = {}
    for name, node in outputs.items():
        if (
            for_distances
            and name not in given
            and (distance := _distance_behind(structure, seen, node))
        ):
            wanted |= _room_for_distance(structure, seen, distance)
    for name, ends in given.items():
        if name not in outputs:
            raise McuError(
                f"The option output_ranges is wrong. {unknown_name('output', name, outputs)}"
            )
        if outputs[name] not in seen:
            raise McuError(
                f"The output '{name}' holds integers, so output_ranges cannot apply to it."
            )
        wanted[outputs[name]] = seen[outputs[name]].hull(Range(*ends))
    for node in reversed(structure.stored):
        for source in structure.sources(node) if node in wanted else ():
            needed = _needed_for(structure, seen, node, wanted[node], source)
            if source.op == "call_function" and needed != seen[source]:
                wanted[source] = needed.hull(wanted.get(source, needed))
    return wanted


def with_ranges(
    statistics: Mapping[Node, Statistics], ranges: Mapping[Node, Range]
) -> dict[Node, Statistics]:
    return {x: replace(each, range=ranges.get(x, each.range)) for x, each in statistics.items()}


def _distance_behind(structure: Structure, seen: Mapping[Node, Range], output: Node) -> list[Node]:
    """The path to the output from the pooled size of a residual, if it is such a distance."""
    path, pooled = [output], False
    while path[0] in structure.stored and (sources := structure.sources(path[0])):
        node, kind = path[0], structure.kind(path[0])
        pooled |= kind in POOLING or _is_sum_of_squares(node)
        measures = _is_sum_of_squares(node) or (
            kind == "chain" and _is_size(structure.chains[node])
        )
        if measures and pooled and all(_is_residual(structure, seen, x) for x in sources):
            return path
        if kind not in POOLING | {"chain"} and not structure.selects(node):
            break
        path.insert(0, sources[0])
    return []


def _is_sum_of_squares(node: Node) -> bool:
    return name_of(node) == "mcuflow::power"


def _is_residual(structure: Structure, seen: Mapping[Node, Range], node: Node) -> bool:
    """A difference that calibration shows far smaller than what it is the difference of."""
    node = structure.before_moves(node)
    operands = [seen[x].span for x in structure.sources(node)]
    return structure.kind(node) == "sub" and max(operands) > _SMALL_RESIDUAL * seen[node].span


def _is_size(chain: Chain) -> bool:
    """Whether it is even and grows without end, as a square and an absolute value do."""
    low, high, mirrored = evaluate(chain, np.array([1e2, 1e4, -1e4]))
    return bool(high == mirrored and high > 50 * low > 0)


def _room_for_distance(
    structure: Structure, seen: Mapping[Node, Range], path: list[Node]
) -> dict[Node, Range]:
    """Stretches the last sum on the path, and follows that through any function after it."""
    last = max(
        i for i, x in enumerate(path) if structure.kind(x) in POOLING or _is_sum_of_squares(x)
    )
    reach = seen[path[last]].hull(Range(0, _DISTANCE_ROOM * seen[path[last]].high))
    found = {path[last]: reach}
    for before, node in zip(path[last:], path[last + 1 :], strict=False):
        if node in structure.chains:
            reach = _results(structure.chains[node], Range(seen[before].high, reach.high))
        found[node] = reach = reach.hull(seen[node])
    return found


def _results(chain: Chain, values: Range) -> Range:
    table = evaluate(chain, np.linspace(*values, 257))
    table = table[np.isfinite(table)]
    return Range(float(table.min()), float(table.max())) if table.size else Range(0.0, 0.0)


def _scaled(values: Range, factor: float) -> Range:
    return values.hull(Range(values.low * factor, values.high * factor))


def _needed_for(
    structure: Structure, seen: Mapping[Node, Range], node: Node, wanted: Range, source: Node
) -> Range:
    """The range of a source with which the node can reach `wanted`."""
    kind, own = structure.kind(node), seen[source]
    stretch = wanted.magnitude / max(seen[node].magnitude, 1e-30)
    if kind == "chain":
        needed = _inputs_reaching(structure.chains[node], own, wanted)
    elif structure.moves(node):
        needed = own.hull(wanted)
    elif kind in POOLING | {"addcmul"}:
        needed = _scaled(own, stretch)
    elif _is_sum_of_squares(node):
        needed = _scaled(own, min(stretch, math.sqrt(stretch) * 2))
    elif kind in ("add", "sub"):
        # It grows both ways, since it may be subtracted.
        growth = max(wanted.high - seen[node].high, seen[node].low - wanted.low)
        is_ample = own.magnitude >= wanted.magnitude
        needed = own if is_ample else Range(own.low - growth, own.high + growth)
    elif kind == "mul":
        needed = _scaled(own, math.sqrt(stretch))
    else:
        return own
    return own.hull(needed.within(_possible(structure, seen, source)))


def _inputs_reaching(chain: Chain, own: Range, wanted: Range) -> Range:
    """The least stretch of `own` that takes the results about as near to `wanted` as any does."""
    candidates = [_scaled(own, factor) for factor in _FACTORS]
    reaches = [_results(chain, each) for each in candidates]
    shortfalls = np.array(
        [max(wanted.high - x.high, 0) + max(x.low - wanted.low, 0) for x in reaches]
    )
    return candidates[int(np.argmax(shortfalls <= shortfalls.min() + 0.01 * wanted.span))]


def _possible(structure: Structure, seen: Mapping[Node, Range], node: Node) -> Range:
    """What a tensor can hold at most, as far as its own operator shows."""
    if structure.kind(node) == "sub":
        reach = sum(seen[x].magnitude for x in structure.sources(node))
        return Range(-reach, reach).within(natural_limits(structure, node))
    return natural_limits(structure, node)
