"""Finds tensors for which int8 is too coarse, from their neighbours alone.

These rules need no run of the model, and only pick tensors that cheap operators write and read.
"""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch.fx import Node

from mcu_core.base.arrays import Array
from mcu_core.fx.builder import constant_of, shape_of
from mcu_core.fx.structure import JOINING, RECURRENT, SELECTING, Chain, Structure
from mcu_core.ir.grids import Grid, fill_undefined
from mcu_core.quantizer.number_types import COSTLY, can_read_wide, can_write_wide
from mcu_core.quantizer.ranges import evaluate

# The share of a result's spread that the rounding of one operand may cost.
_TOO_NOISY = 0.04
_MOVING = (SELECTING | JOINING) - {"max_pool2d"}


def _magnitude(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))


def spread(values: Array) -> float:
    """The size against which noise is judged: a constant part carries little information."""
    return max(float(np.std(values, dtype=np.float64)), 0.1 * _magnitude(values), 1e-30)


def relative_error(got: Array, wanted: Array) -> float:
    return _magnitude(got - wanted) / spread(wanted)


def _reads_cheaply(structure: Structure, reader: Node, source: Node) -> bool:
    cheap = structure.kind(reader) not in COSTLY | {"max_pool2d"}
    return cheap and can_read_wide(structure, reader, source)


def writes_cheaply(structure: Structure, node: Node) -> bool:
    cheap = structure.kind(node) not in (COSTLY | {"max_pool2d"}) - {"softmax"}
    return cheap and can_write_wide(structure, node)


def feedback_paths(structure: Structure, states: Iterable[tuple[Node, Node]]) -> set[Node]:
    """Where a state is updated by arithmetic, so that its rounding errors add up over time."""
    found: set[Node] = set()
    for read, write in states:
        reached = {read}
        for node in structure.stored:
            sources = reached.intersection(structure.sources(node))
            carried = any(_reads_cheaply(structure, node, x) for x in sources)
            if carried and writes_cheaply(structure, node):
                reached.add(node)
        path = reached & {write}
        for node in reversed(structure.stored):
            if node in path:
                path.update(reached.intersection(structure.sources(node)))
        if any(structure.kind(node) not in _MOVING for node in path - {read}):
            found |= path
    return found


def too_coarse(
    structure: Structure, samples: Mapping[Node, Array], grids: Mapping[Node, Grid]
) -> set[Node]:
    """The tensors whose int8 grid spoils the result of a reader that could take int16."""
    found: set[Node] = set()
    for node in reversed(structure.stored):
        for reader in structure.readers[node]:
            kind = structure.kind(reader)
            if not _reads_cheaply(structure, reader, node):
                continue
            # What is summed or moved into a fine tensor must be fine too.
            passes_on = reader in found and kind in {"sum", "mean", "cat"}
            # So must a state that goes from one recurrent step to the next.
            passes_on |= kind in RECURRENT and _is_last_state(structure, node)
            if passes_on or _noise(structure, node, reader, samples, grids[node]) > _TOO_NOISY:
                found.add(node)
    return found


def spoils_a_reader(
    structure: Structure, node: Node, samples: Mapping[Node, Array], grid: Grid
) -> bool:
    return any(
        _noise(structure, node, x, samples, grid) > _TOO_NOISY for x in structure.readers[node]
    )


def _is_last_state(structure: Structure, node: Node) -> bool:
    return structure.kind(structure.before_moves(node)) in RECURRENT


def _noise(
    structure: Structure, node: Node, reader: Node, samples: Mapping[Node, Array], grid: Grid
) -> float:
    kind, values = structure.kind(reader), samples[node]
    if kind == "chain":
        return _chain_noise(structure.chains[reader], values, grid, samples.get(reader))
    error = grid.round(values) - values
    if kind == "output":
        return _magnitude(error) / max(_magnitude(values), 1e-30)
    if kind in ("sum", "mean"):
        # Random errors average out, but a bias does not: small squares all round to zero.
        count = math.prod(shape_of(node)) // math.prod(shape_of(structure.producer(reader)))
        mean_error = math.hypot(float(error.mean()), _magnitude(error) / math.sqrt(count))
        return mean_error * (count if kind == "sum" else 1) / spread(samples[reader])
    if kind in ("add", "sub"):
        gain = 1.0
    elif kind == "mul":
        gain = max(_magnitude(samples[x]) for x in structure.sources(reader) if x is not node)
    elif kind == "addcmul":
        gain = _magnitude(constant_of(structure.producer(reader).all_input_nodes[2]).numpy())
    else:
        return 0.0
    return gain * _magnitude(error) / spread(samples[reader])


def _chain_noise(chain: Chain, values: Array, grid: Grid, results: Array | None) -> float:
    """The error of an int8 table, or 0 if interpolating an int16 table is not much better."""
    limits = (-np.inf, np.inf) if results is None else (results.min(), results.max())

    def function(points: Array) -> Array:
        with torch.no_grad():
            return np.nan_to_num(np.clip(fill_undefined(evaluate(chain, points)), *limits))

    exact = function(values)
    narrow = relative_error(function(grid.round(values)), exact)
    if narrow <= _TOO_NOISY:
        return narrow
    finer = Grid.wide(grid.range.magnitude)
    points = np.union1d(finer.table_points(), finer.zoomed().table_points())
    wide = relative_error(np.interp(values, points, function(points)), exact)
    return narrow if wide < 0.5 * narrow else 0.0
