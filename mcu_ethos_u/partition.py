"""Orders the operators so that those for the NPU form few jobs."""

from collections.abc import Collection, Sequence

from mcu_core import ir
from mcu_core.ir.analysis.branches import guards

MOVES = (ir.Reshape, ir.Transpose, ir.Slice, ir.Concat, ir.Pad)


def partition(graph: ir.Graph, on_host: Collection[ir.Op]) -> list[ir.Op | tuple[ir.Op, ...]]:
    """In execution order: operators for the host core, and a tuple of operators for each job.

    The two sides take turns, and each runs all that it can. A job lies within one side of a branch.
    """
    conditions = guards(graph)
    pending = {tensor for op in graph.ops for tensor in op.outputs}

    def is_ready(op: ir.Op) -> bool:
        predicates = (tensor for tensor, _ in conditions.get(op, ()))
        return pending.isdisjoint(op.inputs) and pending.isdisjoint(predicates)

    steps: list[ir.Op | tuple[ir.Op, ...]] = []
    waiting = list(graph.ops)
    while waiting:
        job: list[ir.Op] = []
        for op in waiting:
            if op in on_host and is_ready(op):
                steps.append(op)
                pending.difference_update(op.outputs)
        waiting = [op for op in waiting if op.output in pending]
        for op in waiting:
            same_branch = not job or conditions.get(op) == conditions.get(job[0])
            if op not in on_host and same_branch and is_ready(op):
                job.append(op)
                pending.difference_update(op.outputs)
        waiting = [op for op in waiting if op.output in pending]
        # Between layers on the host core, moving values is not worth a call of the driver.
        if on_host and all(isinstance(op, MOVES) for op in job):
            steps += job
        else:
            steps += _without_idle_reshapes(job, needed_outside(job, graph))
    return steps


def needed_outside(ops: Sequence[ir.Op], graph: ir.Graph) -> set[ir.Tensor]:
    inside = set(ops)
    read = {tensor for op in graph.ops if op not in inside for tensor in op.inputs}
    return read | {*graph.outputs, *(state.write for state in graph.states)}


def _without_idle_reshapes(
    job: Sequence[ir.Op], outside: set[ir.Tensor]
) -> list[ir.Op | tuple[ir.Op, ...]]:
    """A second shape for a job's input or output is free on the host, and a copy on the NPU."""
    written = {op.output for op in job}
    read: set[ir.Tensor] = set()
    kept, after = [], []
    for op in reversed(job):
        is_last_shape = isinstance(op, ir.Reshape) and op.output not in read
        if is_last_shape and (op.input in outside or op.input not in written):
            after.append(op)
        else:
            kept.append(op)
            read.update(op.inputs)
    return [*([tuple(reversed(kept))] if kept else []), *reversed(after)]
