"""The part of each tensor's range that can affect a result. The rest may saturate."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce

import numpy as np
import torch
from torch.fx import Node

from mcu_core.base.arrays import Array
from mcu_core.fx.builder import arguments_of, dtype_of, name_of
from mcu_core.fx.structure import INDEX_BOUND, SELECTING, Chain, Structure
from mcu_core.ir.grids import MASKED, Range, fill_undefined
from mcu_core.quantizer.statistics import Statistics, is_whole

# A value this far below its row's maximum adds nothing to a softmax, with a margin for new data.
_SOFTMAX_DEPTH = 12.0
_PASSING_MASKS = (SELECTING | {"add"}) - {"amax", "max_pool2d"}
_EIGHT_BIT = {torch.uint8: (0, 256), torch.int8: (-128, 128), torch.bool: (0, 2)}


def softmax_axes(node: Node) -> tuple[int, ...]:
    return tuple(arguments_of(user)[1] for user in node.users if name_of(user) == "softmax")


def evaluate(chain: Chain, values: Array) -> Array:
    return chain(torch.from_numpy(np.asarray(values, np.float32))).double().numpy()


def pure_gain(chain: Chain) -> float | None:
    """The factor, if the chain only multiplies by a positive number."""
    if not dtype_of(chain.source).is_floating_point:
        return None
    for member in chain.members:
        operands = arguments_of(member)
        if name_of(member) not in ("mul", "div") or operands[2:] not in ([], [None]):
            return None
        if isinstance(operands[1], Node) and operands[1].op != "get_attr":
            return None
    gain = float(evaluate(chain, np.ones(1))[0])
    return gain if 1e-12 < gain < 1e12 else None


def needed_ranges(
    structure: Structure, statistics: Mapping[Node, Statistics], steps: int = 256
) -> dict[Node, Range]:
    """`steps` is how finely the results of functions are told apart."""
    possible: dict[Node, Statistics] = {}
    unseen_masks: set[Node] = set()
    for node in structure.stored:
        seen = statistics[node].range
        values = _with_unseen_values(structure, node, seen)
        if structure.kind(node) in _PASSING_MASKS and unseen_masks & {*structure.sources(node)}:
            values = values.hull(Range(MASKED, values.high))
        if values.is_masked and not seen.is_masked:
            unseen_masks.add(node)
        possible[node] = replace(statistics[node], range=values)
    needed: dict[Node, Range] = {}
    for node in reversed(structure.stored):
        readers = structure.readers[node]
        wishes = [_needed_by(structure, x, node, possible, needed.get(x), steps) for x in readers]
        needed[node] = reduce(Range.hull, wishes or [possible[node].range])
    return needed


def _with_unseen_values(structure: Structure, node: Node, seen: Range) -> Range:
    """Every pixel value and token is valid, and any mask may apply, whatever calibration held."""
    chain = structure.chains.get(node)
    if chain is None:
        return seen
    dtype, bound = dtype_of(chain.source), chain.source.meta.get(INDEX_BOUND)
    if dtype not in _EIGHT_BIT and bound is None:
        return seen
    table = chain(torch.arange(*_EIGHT_BIT.get(dtype, (0, bound))).to(dtype)).clamp(min=MASKED)
    whole = Range(float(table.min()), float(table.max()))
    exact = len(table.unique()) <= 2 or (len(chain.members) == 1 and name_of(node) == "to")
    return whole if math.isfinite(whole.span) and (exact or whole.span <= 4 * seen.span) else seen


def _needed_by(
    structure: Structure,
    reader: Node,
    node: Node,
    statistics: Mapping[Node, Statistics],
    result: Range | None,
    steps: int,
) -> Range:
    kind = structure.kind(reader)
    seen, sample = statistics[node].range, statistics[node].sample
    if kind == "chain":
        chain = structure.chains[reader]
        if result is not None and (gain := pure_gain(chain)):
            return seen.within(Range(result.low / gain, result.high / gain))
        if seen.span <= 255 and sample.any() and is_whole(sample):
            return seen  # already exact
        trimmed = _without_flat_ends(chain, seen, result, steps)
        return _without_flat_ends(chain, trimmed, result, steps) if seen.is_masked else trimmed
    if kind == "mul":
        limit = statistics[node].factor_limits.get(structure.producer(reader), math.inf)
        return seen.within(Range(-limit, limit))
    if kind == "softmax":
        return seen.within(Range(statistics[node].softmax_floor - _SOFTMAX_DEPTH, math.inf))
    if kind in ("amax", "argmax", "max_pool2d", "maximum") and seen.is_masked:
        lowest = float(sample[sample > 0.9 * MASKED].min(initial=seen.high))
        return Range(lowest - 0.25 * Range(lowest, seen.high).span, seen.high)
    if result is None:
        return seen
    if structure.moves(reader):
        # Only what the reader gave up. Its own extremes are those of fewer values than ours.
        full = statistics[reader].range
        low = result.low if result.low > full.low else -math.inf
        return seen.within(Range(low, result.high if result.high < full.high else math.inf))
    if kind == "add" and seen.is_masked and not result.is_masked:
        others = [statistics[x].range.high for x in structure.sources(reader) if x is not node]
        return seen.within(Range(min(result.low - max(others, default=0), 0), math.inf))
    return seen


def _without_flat_ends(chain: Chain, seen: Range, result: Range | None, steps: int) -> Range:
    """Drops the inputs for which the function has saturated, as a sigmoid does."""
    if seen.high <= seen.low:
        return seen
    points = np.union1d(np.linspace(*seen, 1025), np.clip([0.0], *seen))
    table = fill_undefined(evaluate(chain, points))
    table = np.nan_to_num(table if result is None else np.clip(table, *result))
    # A quarter of a step, and less than one for a result that is a whole number.
    tolerance = 0.5 if result is None else result.span / steps / 4
    rising, falling = (np.flatnonzero(np.abs(table - table[end]) > tolerance) for end in (0, -1))
    if not rising.size or not falling.size:
        return seen
    low, high = float(points[rising[0] - 1]), float(points[falling[-1] + 1])
    # The ends of the grid must lie in the flat parts. Zero is always on the grid.
    margin = max(0.02 * Range(low, high).span, seen.span / 256)
    low, high = (max(low - margin, 0) if low >= 0 else low - margin), high + margin
    return Range(min(low, high), high).within(seen)
