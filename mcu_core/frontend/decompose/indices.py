"""Finds the integer inputs that are indices, and how many values each can take."""

from torch.fx import Graph, Node

from mcu_core.fx.builder import arguments_of, is_float, name_of, shape_of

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
