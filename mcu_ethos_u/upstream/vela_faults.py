"""Steers the TOSA around patterns that Vela 5.2 compiles wrongly, without a word."""

import math
from typing import Any

import torch
from executorch.exir.dialects._ops import ops
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from mcu_core.fx.builder import dtype_of, shape_of
from mcu_ethos_u.upstream.exporting import edge
from mcu_ethos_u.upstream.partitioning import operator_name

# Vela reshapes these operators, and then forgets the offset of a slice that it has folded into
# their input, or of a concatenation that it has folded into their result.
_RESHAPED = ("MATMUL", "amax", "amin", "sum")
_PADDING_ARGUMENT = {"CONV2D": 4, "DEPTHWISE_CONV2D": 4, "MAX_POOL2D": 3}
_FOLDED_AWAY = ("RESCALE", "view_copy")


def shield_reshaped_operators(module: GraphModule) -> PassResult:
    """Puts a copy between each such operator and the slice or concatenation that it would lose."""
    edges: dict[tuple[Node, Node], None] = {}
    for node in module.graph.nodes:
        hazards = _hazards(node)
        for operand in node.all_input_nodes if hazards else ():
            chain = [node, operand]
            while operator_name(chain[-1]) in _FOLDED_AWAY:
                chain.append(chain[-1].all_input_nodes[0])
            if operator_name(chain[-1]) in hazards:
                joins = operator_name(node) == "cat"
                edges[(operand, node) if joins else (chain[-1], chain[-2])] = None
    for source, reader in edges:
        if dtype_of(source) in (torch.int8, torch.int16):
            with module.graph.inserting_before(reader):
                reader.replace_input_with(source, _copy(source))
    return PassResult(module, bool(edges))


def _hazards(node: Node) -> tuple[str, ...]:
    """The operators that must not come straight before this one."""
    name = operator_name(node)
    if name == "cat":
        return _RESHAPED
    if name == "RESCALE" and dtype_of(node) == torch.int32 and _is_split(node):
        return ("slice_copy", "cat")
    padding: Any = node.args[_PADDING_ARGUMENT[name]] if name in _PADDING_ARGUMENT else ()
    padded_batch = any(padding) and shape_of(node)[0] > 1
    return ("slice_copy",) if name in _RESHAPED or padded_batch else ()


def _is_split(rescale: Node) -> bool:
    """On U55 and U65 a rescale to int32 becomes two operations, unless its reader absorbs it."""

    def absorbs(reader: Node) -> bool:
        if operator_name(reader) not in ("add", "sub"):
            return operator_name(reader) == "mul"
        rescales = [x for x in reader.all_input_nodes if operator_name(x) == "RESCALE"]
        return len(rescales) == 2 and rescales[0].args[2] != rescales[1].args[2]

    from_int16 = dtype_of(rescale.all_input_nodes[0]) == torch.int16
    return from_int16 or not all(map(absorbs, rescale.users))


def _copy(source: Node) -> Node:
    """A max pool of one pixel, since Vela removes an identity or a reshape."""
    shape = shape_of(source)
    width, depth = [1, 1, *shape][-2:]
    image = [1, math.prod(shape) // (width * depth), width, depth]

    def call(target: Any, result: list[int], *arguments: Any) -> Node:
        node = source.graph.call_function(target, arguments)
        node.meta = {**source.meta, "val": source.meta["val"].new_empty(result)}
        return node

    pixels = call(edge.view_copy.default, image, source, image)
    pooled = call(ops.backend.tosa.MAX_POOL2D.default, image, pixels, [1, 1], [1, 1], [0] * 4)
    return call(edge.view_copy.default, list(shape), pooled, list(shape))
