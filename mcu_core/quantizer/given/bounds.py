"""Bounds the tensors that a quantized model leaves in float, so that they need no calibration."""

import itertools
import math
from collections.abc import Mapping
from functools import reduce

import numpy as np
from torch.fx import Node

from mcu_core.fx.builder import arguments_of, constant_of, is_float, shape_of
from mcu_core.fx.structure import AVERAGING, RECURRENT, WEIGHTED, Structure
from mcu_core.ir.grids import MASKED, Grid, Range, fill_undefined
from mcu_core.quantizer.ranges import evaluate
from mcu_core.quantizer.weights import transposed_rows

# The worst case of a long sum lies far outside its usual values. int16 has room for one such sum.
_SUMS = WEIGHTED | {"matmul", "sum", "layer_norm"}
_ZERO = Range(0.0, 0.0)


class Bounds:
    """`ranges` holds every value that a tensor can take, for those where that is of use.

    The range of a `loose` tensor is too wide for int8.
    """

    def __init__(self, structure: Structure, grids: Mapping[Node, Grid]) -> None:
        self._structure = structure
        self.ranges = {node: grid.range for node, grid in grids.items()}
        self.loose: set[Node] = set()
        for node in structure.stored:
            sources, kind = structure.sources(node), structure.kind(node)
            is_inherited = not self.loose.isdisjoint(sources)
            if node in grids or any(x not in self.ranges for x in sources):
                continue
            if kind in _SUMS and is_inherited:
                continue
            found = self._of(node, [self.ranges[x] for x in sources])
            if found is not None and math.isfinite(found.span):
                self.ranges[node] = found
                is_squashed = kind == "softmax" or (kind == "chain" and found.span <= 6)
                if kind in _SUMS or (is_inherited and not is_squashed):
                    self.loose.add(node)

    def _of(self, node: Node, given: list[Range]) -> Range | None:
        structure = self._structure
        kind, layer = structure.kind(node), structure.producer(node)
        if kind == "get_attr":
            return _extremes(np.maximum(constant_of(node).numpy(), MASKED))
        if not given:
            return None
        if kind == "chain":
            chain = structure.chains[node]
            points = np.append(np.linspace(*given[0], 4097), 0)
            is_table = is_float(chain.source)
            return _extremes(fill_undefined(evaluate(chain, points))) if is_table else None
        if kind == "constant_pad_nd":
            return given[0].hull(_extremes([max(arguments_of(node)[2], MASKED)]))
        if structure.moves(node) or kind in AVERAGING | {
            "upsample_bilinear2d",
            "adaptive_avg_pool2d",
        }:
            return reduce(Range.hull, given)
        if kind in RECURRENT:  # a cell gains at most 1 in each step
            is_cell = node.args[1] == 2
            reach = shape_of(arguments_of(layer)[0])[0] + given[-1].magnitude if is_cell else 1.0
            return Range(-reach, reach).hull(given[1])
        if kind == "softmax":
            return Range(0.0, 1.0)
        if kind == "log_softmax":
            return Range(
                -min(given[0].span + math.log(shape_of(node)[arguments_of(node)[1]]), 100), 0.0
            )
        return _of_arithmetic(kind, layer, given)


def _extremes(values: object) -> Range:
    return Range(float(np.min(values)), float(np.max(values)))  # type: ignore[call-overload]


def _of_arithmetic(kind: str, layer: Node, given: list[Range]) -> Range | None:
    first, last, arguments = given[0], given[-1], arguments_of(layer)
    corners = list(itertools.product(first, last))
    if kind in ("add", "sub"):
        return _extremes([x + y if kind == "add" else x - y for x, y in corners])
    if kind in ("mul", "matmul"):
        terms = shape_of(arguments[0])[-1] if kind == "matmul" else 1
        return _extremes([terms * x * y for x, y in corners])
    if kind == "sum":
        terms = math.prod(shape_of(arguments[0])) // math.prod(shape_of(layer))
        return _extremes([terms * x for x in first])
    constants = [constant_of(x).numpy() for x in layer.all_input_nodes if x.op == "get_attr"]
    if kind == "addcmul":
        return _extremes([constants[0] + constants[1] * x for x in first])
    if kind == "prelu":
        return first.hull(_extremes(constants[0] * min(first.low, 0)))
    if kind == "layer_norm":
        reach = math.sqrt(constants[0].size) * np.abs(constants[0])
        return _extremes([constants[1] - reach, constants[1] + reach])
    if kind in WEIGHTED:
        weights, bias = constants[-2:]
        rows = transposed_rows(weights, arguments[6]) if "transpose" in kind else weights
        products = [rows.reshape(len(rows), -1) * x for x in first.hull(_ZERO)]
        return _extremes([bias + extreme(*products).sum(1) for extreme in (np.minimum, np.maximum)])
    return None
