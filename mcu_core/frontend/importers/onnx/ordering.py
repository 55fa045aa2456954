"""Which nodes of a graph matter, and an order in which to convert them."""

from collections.abc import Iterable, Iterator, Sequence

from onnx import GraphProto, NodeProto


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def names_read(node: NodeProto) -> list[str]:
    """The node's inputs, and what its subgraphs take from the graph around them."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in names_read(inner)]
        names += [name for name in (*read, *(x.name for x in graph.output)) if name not in own]
    return names


def live_nodes(
    nodes: Sequence[NodeProto], outputs: Iterable[str]
) -> tuple[list[NodeProto], set[str]]:
    """The nodes on which the outputs depend, each after those it reads, and the names read.

    The file's own order is kept wherever it is valid. Raises ValueError if there is none.
    """
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    if len(producers) != sum(bool(name) for node in nodes for name in node.output):
        raise ValueError("two nodes write the same tensor")
    used = set(outputs)
    sources: dict[int, list[int]] = {}
    pending = [producers[name] for name in used if name in producers]
    while pending:
        if (index := pending.pop()) not in sources:
            read = names_read(nodes[index])
            used.update(read)
            sources[index] = [producers[name] for name in read if name in producers]
            pending += sources[index]

    done: dict[int, None] = {}
    entered: set[int] = set()
    stack = sorted(sources, reverse=True)
    while stack:
        waiting = [source for source in sources[stack[-1]] if source not in done]
        if not waiting:
            done[stack.pop()] = None
        elif stack[-1] in entered:
            raise ValueError("its nodes form a cycle")
        else:
            entered.add(stack[-1])
            stack += waiting
    return [nodes[index] for index in done], used
