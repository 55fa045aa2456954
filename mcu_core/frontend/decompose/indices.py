"""Tensors of indices: making them, checking them, and knowing how many values each can take."""

from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from mcu_core.frontend.decompose.decomposer import Decomposer, UnsupportedError
from mcu_core.fx.builder import Operand, arguments_of, is_float, name_of, nodes_in, shape_of
from mcu_core.fx.control import mcuflow
from mcu_core.fx.structure import INDEX_BOUND, SELECTING

# They keep every value. What a slice leaves out need not be an index.
_MOVES = {"reshape", "permute", "transpose", "t", "expand", "to", "cat", "stack", "flip", "roll"}


def index_bounds(graph: Graph) -> dict[Node, int]:
    """For each node whose values go on to index a table, the length of the longest such table.

    Only operators that refuse a negative index count.
    """
    bounds: dict[Node, int] = {}

    def note(indices: object, count: int) -> None:
        if isinstance(indices, Node) and not is_float(indices):
            bounds[indices] = max(bounds.get(indices, 0), count)

    for node in reversed(graph.nodes):
        name, arguments = name_of(node), arguments_of(node)
        if name in ("embedding", "embedding_bag", "_embedding_bag_forward_only"):
            note(arguments[1], shape_of(arguments[0])[0])
        elif name == "one_hot":
            note(arguments[0], arguments[1])
        elif name == "index_select":
            note(arguments[2], shape_of(arguments[0])[arguments[1]])
        elif name == "sub" and node in bounds and type(arguments[1]) is int and arguments[1] > 0:
            note(arguments[0], bounds[node] + arguments[1] * arguments[2])
        elif name in _MOVES and node in bounds:
            for source in node.all_input_nodes:
                note(source, bounds[node])
    return bounds


def best_indices(b: Decomposer, x: Any, axis: int, count: int, largest: bool) -> Any:
    for earlier in x.users:
        if name_of(earlier) == "mcuflow::top_k" and earlier.args[1:] == (axis, count, largest):
            return earlier
    indices = b.keep(mcuflow.top_k.default, x, axis, count, largest)
    indices.meta[INDEX_BOUND] = shape_of(x)[axis]
    return indices


def checked_index(b: Decomposer, indices: Operand, count: int, from_end: bool) -> Any:
    """Indices in `0..count - 1`. With `from_end`, negative ones count from the end."""
    if isinstance(indices, Tensor):
        return mcuflow.checked_index(indices, count, from_end)
    if name_of(indices) == "mcuflow::top_k" and indices.meta[INDEX_BOUND] <= count:
        return indices
    require_exact(b, indices)
    for earlier in indices.users:
        if name_of(earlier) == "mcuflow::checked_index" and earlier.args[1:] == (count, from_end):
            return earlier
    checked = b.keep(mcuflow.checked_index.default, indices, count, from_end)
    checked.meta[INDEX_BOUND] = count
    return checked


def is_exact(b: Decomposer, integers: Operand) -> bool:
    """False for integers that were rounded to a grid on their way from other integers."""
    pending, seen = set(nodes_in([integers])), set()
    while pending:
        seen.add(node := pending.pop())
        if name_of(node) == "_to_copy":
            return False
        if node in b.roots:
            pending |= {b.roots[node]} - seen
        elif name_of(node) in SELECTING or not any(map(is_float, [node, *node.all_input_nodes])):
            pending |= set(node.all_input_nodes) - seen
    return True


def require_exact(b: Decomposer, indices: Operand) -> None:
    if not is_exact(b, indices):
        raise UnsupportedError("with indices computed from an integer input through floats")
