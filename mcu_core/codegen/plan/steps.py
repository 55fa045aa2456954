"""From a graph to a schedule with one step for each operator."""

from dataclasses import replace

from mcu_core.codegen.plan.aliasing import assign_views, part_offsets, start_in_input
from mcu_core.codegen.plan.ordering import order_steps
from mcu_core.codegen.plan.pinning import pin_tensors
from mcu_core.codegen.plan.schedule import (
    SCRATCH_ALIGNMENT,
    Block,
    BlockPart,
    Call,
    Copy,
    Schedule,
    Step,
)
from mcu_core.codegen.plan.updates import find_updates
from mcu_core.codegen.selection import Selector
from mcu_core.ir import Graph, Op, Tensor
from mcu_core.ir.analysis.branches import guards
from mcu_core.ir.analysis.failures import fallible_ops


def schedule_graph(graph: Graph, selector: Selector, share_parts: bool) -> Schedule:
    in_place, guarded = find_updates(graph), guards(graph)
    graph = in_place.graph
    views = assign_views(graph, share_parts, in_place.overwrites)
    steps = [_operator_step(op, views, selector) for op in graph.ops]
    steps = pin_tensors(graph, steps, views)
    makers = {t: step for op, step in zip(graph.ops, steps, strict=True) for t in op.outputs}
    follows = {
        step: [makers[tensor] for tensor in op.inputs if tensor in makers]
        + [makers[other.output] for other in in_place.waits.get(op, ())]
        for op, step in zip(graph.ops, steps, strict=True)
    }
    # As in the reference, an inference that fails leaves the state as it was.
    fallible = [makers[op.output] for op in fallible_ops(graph)]

    def add(step: Step, earlier: list[Step], source: Tensor) -> Step:
        follows[step] = [*earlier, *([makers[source]] if source in makers else [])]
        return step

    # Outputs must be in the arena. So must a new state that is part of an old one, which may be
    # replaced first.
    updates = [state for state in graph.states if views[state.write] != views[state.read]]
    staged = [state.write for state in updates if views[state.write].block.region == "state"]
    results = {tensor: views[tensor] for tensor in graph.outputs}
    sources = {state.write: views[state.write] for state in updates}
    copiers: dict[Tensor, Step] = {}
    for tensor in dict.fromkeys([*graph.outputs, *staged]):
        if views[tensor].block.region != "arena":
            copy = BlockPart.of(Block(f"{tensor.name} (copy)", tensor.nbytes))
            copiers[tensor] = add(copy_step(tensor.name, "copy", views[tensor], copy), [], tensor)
            results[tensor] = sources[tensor] = copy
    steps += copiers.values()

    for state in updates:
        target = views[state.read]
        readers = [step for step in steps if any(v.block is target.block for v in step.reads)]
        earlier = readers + fallible + ([copiers[state.write]] if state.write in copiers else [])
        store = copy_step(state.read.name, "store", sources[state.write], target)
        add(store, earlier, state.write)
        steps.insert(max(map(steps.index, follows[store]), default=-1) + 1, store)

    schedule = Schedule(
        steps,
        tuple(views[tensor] for tensor in graph.inputs),
        tuple(results[tensor] for tensor in graph.outputs),
        tuple(views[state.read].block for state in graph.states),
        {
            op.output.name: tuple((views[condition], side) for condition, side in guard)
            for op, guard in guarded.items()
        },
    )
    reordered = replace(schedule, steps=order_steps(schedule, follows))
    return reordered if reordered.peak < schedule.peak else schedule


def copy_step(tensor: str, verb: str, source: BlockPart, destination: BlockPart) -> Step:
    call = Call(f"{verb} {tensor}", verb, before=(Copy(source, destination),))
    return Step((call,), (source,), (destination,))


def scratch_block(name: str, nbytes: int) -> Block | None:
    return Block(f"{name} (scratch)", nbytes, alignment=SCRATCH_ALIGNMENT) if nbytes else None


def _operator_step(op: Op, views: dict[Tensor, BlockPart], selector: Selector) -> Step:
    reads, writes = (tuple(views[t] for t in tensors) for tensors in (op.inputs, op.outputs))
    results = tuple(tensor.name for tensor in op.outputs)
    call = Call(op.name, op.kind, op, inputs=reads, outputs=writes, results=results)
    start = start_in_input(op)
    if start is not None and writes[0] == reads[0].part(start, writes[0].nbytes):
        return Step((call,), reads, writes)
    parts = [Copy(views[t], writes[0].part(at, t.nbytes)) for t, at in part_offsets(op)]
    elsewhere = tuple(copy for copy in parts if copy.source != copy.destination)
    if len(elsewhere) < len(parts):
        return Step((replace(call, before=elsewhere),), reads, writes)
    choice = selector.choose(op)
    scratch = scratch_block(op.name, choice.scratch_bytes)
    call = replace(call, choice=choice, scratch=scratch)
    return Step((call,), reads, writes, (scratch,) if scratch else (), choice.overlap)
