"""What a float tensor never passes whatever the input, such as 0 and 1 for a probability."""

import math
from functools import reduce

import numpy as np
from torch.fx import Node

from mcu_core.fx.builder import constant_of
from mcu_core.fx.structure import AVERAGING, RECURRENT, Chain, Structure, clamp_limits
from mcu_core.ir.grids import Range
from mcu_core.quantizer.ranges import evaluate

POOLING = AVERAGING | {"sum", "amax", "adaptive_avg_pool2d"}

_EVERYTHING = Range(-math.inf, math.inf)
_OF_RESULTS = {"softmax": Range(0.0, 1.0), "log_softmax": Range(-math.inf, 0.0)}
# From -1e17 to 1e17, and dense near zero. The inner ones reach 5e12.
_POINTS, _INNER = np.sinh(np.linspace(-40, 40, 801)), slice(100, -100)


def natural_limits(structure: Structure, node: Node, depth: int = 8) -> Range:
    """Looks back through at most `depth` operators."""
    kind, given = structure.kind(node), _EVERYTHING
    if kind == "get_attr":
        return Range(float(constant_of(node).min()), float(constant_of(node).max()))
    if depth and (kind in POOLING | {"chain"} or structure.moves(node)):
        limits = [natural_limits(structure, x, depth - 1) for x in structure.sources(node)]
        given = reduce(Range.hull, limits or [given])
    if kind == "chain":
        return _of_function(structure.chains[node], given) if structure.sources(node) else given
    if (clamp := clamp_limits(node)) is not None:
        return Range(*clamp)
    if kind == "sum":
        return Range(0 if given.low >= 0 else -math.inf, math.inf)
    if kind in RECURRENT and node.args[1] != 2:  # all but an LSTM's cell
        return Range(-1.0, 1.0)
    return _OF_RESULTS.get(kind, given)


def _of_function(chain: Chain, inputs: Range) -> Range:
    """An end is a limit if the outermost inputs take the function no further than inner ones."""
    table = evaluate(chain, np.clip(_POINTS, *inputs))
    if np.isnan(table[_INNER]).all():
        return _EVERYTHING
    (low, high), (near_low, near_high) = (
        (float(np.nanmin(x)), float(np.nanmax(x))) for x in (table, table[_INNER])
    )
    return Range(
        low if math.isclose(low, near_low, abs_tol=1e-6) else -math.inf,
        high if math.isclose(high, near_high, abs_tol=1e-6) else math.inf,
    )
