"""Room in outputs for values that calibration did not show, as anomalies have."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce

import numpy as np
from torch.fx import Node

from mcu_core.base.errors import McuError, unknown_name
from mcu_core.fx.builder import name_of
from mcu_core.fx.structure import AVERAGING, RECURRENT, Chain, Structure, clamp_limits
from mcu_core.ir.grids import Range
from mcu_core.quantizer.ranges import evaluate
from mcu_core.quantizer.statistics import Statistics

# How many times its calibrated values a distance may reach. int16 then has int8's old step.
_DISTANCE_ROOM = 128.0
_SMALL_RESIDUAL = 2.0
_EVERYTHING = Range(-math.inf, math.inf)
_POOLING = AVERAGING | {"sum", "amax", "adaptive_avg_pool2d"}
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
        pooled |= kind in _POOLING or _is_sum_of_squares(node)
        measures = _is_sum_of_squares(node) or (
            kind == "chain" and _is_size(structure.chains[node])
        )
        if measures and pooled and all(_is_residual(structure, seen, x) for x in sources):
            return path
        if kind not in _POOLING | {"chain"} and not structure.selects(node):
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
        i for i, x in enumerate(path) if structure.kind(x) in _POOLING or _is_sum_of_squares(x)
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
        reaches = [_results(structure.chains[node], _scaled(own, x)) for x in _FACTORS]
        shortfalls = [max(wanted.high - x.high, 0) + max(x.low - wanted.low, 0) for x in reaches]
        good = min(shortfalls) + 0.01 * wanted.span
        needed = _scaled(
            own, next(x for x, y in zip(_FACTORS, shortfalls, strict=True) if y <= good)
        )
    elif structure.moves(node):
        needed = own.hull(wanted)
    elif kind in _POOLING | {"addcmul"}:
        needed = _scaled(own, stretch)
    elif _is_sum_of_squares(node):
        needed = _scaled(own, min(stretch, math.sqrt(stretch) * 2))
    elif kind in ("add", "sub"):
        needed = own.hull(
            Range(*(end + x for end, x in zip(own, _growth(seen[node], wanted), strict=True)))
        )
        needed = own if own.magnitude >= wanted.magnitude else needed
    elif kind == "mul":
        needed = _scaled(own, math.sqrt(stretch))
    else:
        return own
    return own.hull(needed.within(_possible(structure, seen, source)))


def _growth(before: Range, after: Range) -> Range:
    """In both directions, since an operand may be subtracted."""
    most = max(after.high - before.high, before.low - after.low)
    return Range(-most, most)


def _possible(structure: Structure, seen: Mapping[Node, Range], node: Node) -> Range:
    """What a tensor can hold at most, as far as its own operator shows."""
    if structure.kind(node) == "sub" and len(sources := structure.sources(node)) == 2:
        reach = sum(seen[x].magnitude for x in sources)
        return Range(-reach, reach).within(natural_limits(structure, node, 1))
    return natural_limits(structure, node, 1)


def natural_limits(structure: Structure, node: Node, depth: int = 12) -> Range:
    """What the float model's value never passes, such as 0 and 1 for a probability."""
    kind, sources = structure.kind(node), structure.sources(node)
    given = (
        [natural_limits(structure, x, depth - 1) for x in sources]
        if depth and (kind == "chain" or kind in _POOLING or structure.moves(node))
        else []
    )
    if kind == "chain":
        if not sources:
            return _EVERYTHING
        inputs = given[0] if given else _EVERYTHING
        points = np.sinh(np.linspace(-40, 40, 801))
        near, far = (
            np.nan_to_num(evaluate(structure.chains[node], np.clip(x, *inputs)), nan=np.nan)
            for x in (points[100:-100], points)
        )
        if np.isnan(near).all():
            return _EVERYTHING
        low, high = float(np.nanmin(far)), float(np.nanmax(far))
        slack = 1e-3 * min(float(np.nanmax(near)) - float(np.nanmin(near)), 1e3)
        return Range(
            low if low >= np.nanmin(near) - slack and abs(low) < 1e12 else -math.inf,
            high if high <= np.nanmax(near) + slack and abs(high) < 1e12 else math.inf,
        )
    if (limits := clamp_limits(node)) is not None:
        return Range(*limits)
    if kind == "sum" and given:
        return Range(0 if given[0].low >= 0 else -math.inf, math.inf)
    if given:
        return reduce(Range.hull, given)
    if kind in RECURRENT and node.args[1] != 2:
        return Range(-1.0, 1.0)
    return {"softmax": Range(0.0, 1.0), "log_softmax": Range(-math.inf, 0.0)}.get(kind, _EVERYTHING)
