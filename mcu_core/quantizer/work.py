"""Rough estimates of the work that layers take, for comparing choices.

They are the same for every target, so that one model gives the same integers on all.
"""

import math

from torch.fx import Node

from mcu_core.fx.builder import name_of, shape_of
from mcu_core.fx.structure import RECURRENT, Structure
from mcu_core.quantizer.layers import parameters_of
from mcu_core.quantizer.number_types import prefers_wide
from mcu_core.quantizer.planning import Plan

# In multiply-accumulates: rescaling and storing one value, and only moving one.
_PER_RESULT, _PER_MOVE = 12, 1


def size_of(node: Node) -> int:
    return math.prod(shape_of(node))


def work_of(structure: Structure, node: Node) -> float:
    """That of the layer whose result this is, in int8. int16 is taken to double it."""
    kind, layer = structure.kind(node), structure.producer(node)
    if kind in ("output", "placeholder", "reshape"):
        return 0
    if kind == "get_attr" or structure.moves(node):
        return _PER_MOVE * size_of(node)
    sources = structure.sources(node)
    weights = sum(size_of(weight) for weight, _ in parameters_of(layer))
    products = 0.0
    if kind == "matmul":
        products = size_of(node) * shape_of(layer.all_input_nodes[0])[-1]
    elif kind in ("conv2d", "linear"):
        products = size_of(node) * weights / shape_of(parameters_of(layer)[0][0])[0]
    elif weights:
        given = layer.all_input_nodes[0]
        channels = shape_of(given)[1 if name_of(layer) == "conv_transpose2d" else -1]
        products = size_of(given) * weights / channels / (1 if layer is node else len(layer.users))
    return products + _PER_RESULT * max(size_of(node), *(size_of(x) // 4 for x in sources), 1)


def conversion_work(tensor: Node) -> float:
    return _PER_RESULT * size_of(tensor)


def total_work(structure: Structure) -> float:
    return max(sum(work_of(structure, node) for node in structure.stored), 1)


def added_work(structure: Structure, plan: Plan) -> dict[Node, float]:
    """What int16 adds to each layer that reads or writes it, with the conversions of its result."""
    copied = {source for _, source in plan.narrow_reads}
    added = {}
    for node in structure.stored:
        grids = [
            plan.grid_read(consumer, source)
            for source in structure.sources(node)
            for consumer in structure.consumers(node, source)
        ]
        grids += [] if node in plan.narrow_writes else [plan.grids[node]]
        conversions = (node in copied) + (node in plan.narrow_writes)
        # A recurrent layer has int16 states in any case, and an FFT is wider inside.
        same = structure.kind(node) in RECURRENT or prefers_wide(structure, node)
        wide = not same and any(x.dtype == "int16" for x in grids)
        added[node] = wide * work_of(structure, node) + conversions * conversion_work(node)
    return added
