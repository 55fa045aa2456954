"""Finds the operators that may change a state where it lies, instead of making a new one.

That is safe once all that reads the old value has run, and all that could fail the inference,
since a failure must leave the state as it was.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter

from mcu_core.codegen.plan.aliasing import start_in_input
from mcu_core.ir import Graph, Op, State, Tensor
from mcu_core.ir.analysis.branches import guards
from mcu_core.ir.analysis.failures import fallible_ops


@dataclass(frozen=True)
class Updates:
    """`graph` has its operators in an order that respects `waits`."""

    graph: Graph
    overwrites: dict[Tensor, Tensor] = field(default_factory=dict)  # a result, and its old value
    waits: dict[Op, list[Op]] = field(default_factory=dict)  # besides the makers of its inputs


def find_updates(graph: Graph) -> Updates:
    makers = {tensor: op for op in graph.ops for tensor in op.outputs}
    # An operator in a branch waits for the branch's condition.
    conditions = {op: [x for x, _ in guard if x in makers] for op, guard in guards(graph).items()}
    found = Updates(graph, waits={op: [makers[x] for x in each] for op, each in conditions.items()})
    if not any(op.updates for op in graph.ops):
        return found
    readers: dict[Tensor, list[Op]] = defaultdict(list)
    for op in graph.ops:
        for tensor in op.inputs:
            readers[tensor].append(op)
    kept = {*graph.outputs, *(state.write for state in graph.states)}
    fallible = fallible_ops(graph)
    for state in graph.states:
        overwrites, waits = dict(found.overwrites), dict(found.waits)
        for op, new, old in _chain(state, makers):
            aliases = _aliases(_source(old, makers), readers)
            if not kept.isdisjoint(aliases) or not aliases.isdisjoint(overwrites.values()):
                break
            earlier = {*fallible, *(other for alias in aliases for other in readers[alias])} - {op}
            waits[op] = [*waits.get(op, ()), *(other for other in graph.ops if other in earlier)]
            overwrites[new] = old
        else:
            if overwrites != found.overwrites and (ops := _ordered(graph, makers, waits)):
                found = Updates(replace(graph, ops=ops), overwrites, waits)
    return found


def _source(tensor: Tensor, makers: dict[Tensor, Op]) -> Tensor:
    """The tensor of which this one is only a reshape."""
    while (op := makers.get(tensor)) and start_in_input(op) == 0 and op.input.size == tensor.size:
        tensor = op.input
    return tensor


def _chain(state: State, makers: dict[Tensor, Op]) -> Iterator[tuple[Op, Tensor, Tensor]]:
    """Each update with its new and old value, if nothing else lies between read and write."""
    links, tensor = [], _source(state.write, makers)
    while (op := makers.get(tensor)) and (index := op.outputs.index(tensor)) in op.updates:
        links.append((op, tensor, op.inputs[op.updates[index]]))
        tensor = _source(links[-1][2], makers)
    if tensor is state.read:
        yield from links


def _aliases(tensor: Tensor, readers: dict[Tensor, list[Op]]) -> set[Tensor]:
    """The tensor, and those that may share its bytes."""
    sharing = (op.output for op in readers[tensor] if start_in_input(op) is not None)
    return {tensor}.union(*(_aliases(alias, readers) for alias in sharing))


def _ordered(
    graph: Graph, makers: dict[Tensor, Op], waits: dict[Op, list[Op]]
) -> tuple[Op, ...] | None:
    """As near to the graph's own order as the waits allow. None if they contradict each other."""
    earlier = {
        op: [*(makers[x] for x in op.inputs if x in makers), *waits.get(op, ())] for op in graph.ops
    }
    position = {op: index for index, op in enumerate(graph.ops)}
    sorter = TopologicalSorter(earlier)
    try:
        sorter.prepare()
    except CycleError:
        return None
    ready: list[Op] = []
    order = []
    while sorter.is_active():
        ready = sorted([*ready, *sorter.get_ready()], key=position.__getitem__)
        order.append(ready.pop(0))
        sorter.done(order[-1])
    return tuple(order)
