"""Finds what depends on a non-maximum suppression: lists of detections, whose order says little."""

from torch.fx import Graph, Node

from mcu_core.fx.builder import name_of, shape_of


def after_suppression(graph: Graph) -> dict[Node, int]:
    """Each such node, with the number of images whose detections it holds."""
    images: dict[Node, int] = {}
    for node in graph.nodes:
        earlier = [images[x] for x in node.all_input_nodes if x in images]
        if name_of(node) == "mcuflow::nms":
            images[node] = shape_of(node)[0]
        elif earlier and node.op != "output":
            images[node] = earlier[0]
    return images
