"""Drops unused operators, and marks each tensor that holds a value of the float graph."""

from collections.abc import Mapping
from dataclasses import replace

from mcu_core import ir
from mcu_core.base.arrays import Shape

# A node of the float graph, and the order of its axes.
Source = tuple[str, Shape]


def tidy(graph: ir.Graph, sources: Mapping[ir.Tensor, Source]) -> ir.Graph:
    live = {*graph.outputs, *(state.write for state in graph.states)}
    kept = []
    for op in reversed(graph.ops):
        if not live.isdisjoint(op.outputs):
            kept.append(op)
            live.update(op.inputs)
    marked = {
        tensor: replace(tensor, source=source, source_order=order)
        for tensor, (source, order) in sources.items()
    }

    def mark(*tensors: ir.Tensor) -> tuple[ir.Tensor, ...]:
        return tuple(marked.get(tensor, tensor) for tensor in tensors)

    return replace(
        graph,
        ops=tuple(
            replace(op, inputs=mark(*op.inputs), outputs=mark(*op.outputs)) for op in kept[::-1]
        ),
        inputs=mark(*graph.inputs),
        outputs=mark(*graph.outputs),
        states=tuple(
            replace(state, read=mark(state.read)[0], write=mark(state.write)[0])
            for state in graph.states
        ),
    )
