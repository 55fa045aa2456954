"""Puts tensors where an accelerator expects them: at fixed offsets in its kernel's scratch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mcu_core.codegen.plan.schedule import CACHE_LINE, Block, BlockPart, Copy, Step
from mcu_core.ir import Graph, Tensor


def pin_tensors(
    graph: Graph, steps: Sequence[Step], views: Mapping[Tensor, BlockPart]
) -> list[Step]:
    """`steps` has one for each operator. A tensor that cannot lie in the scratch is copied.

    That is a part of a larger tensor, state, an input that must outlast the kernel, or a tensor
    that already lies in another kernel's scratch.
    """
    earlier: dict[Tensor, int] = {}  # a bit for each step that must have run
    users: dict[Block, int] = {}
    for time, step in enumerate(steps):
        for block in step.blocks:
            users[block] = users.get(block, 0) | 1 << time
    kept = {views[t].block for t in (*graph.outputs, *(state.write for state in graph.states))}
    pinned: set[Block] = set()
    result = []
    for time, (op, step) in enumerate(zip(graph.ops, steps, strict=True)):
        done = 1 << time
        for tensor in op.inputs:
            done |= earlier.get(tensor, 0)
        earlier |= dict.fromkeys(op.outputs, done)
        choice = step.calls[0].choice
        if choice and (offsets := choice.preferred.scratch_offsets):
            reads = {view.block for view in step.reads}
            outlasting = {b for b in reads if b in kept or users.get(b, 0) & ~done}
            step = _pinned(step, offsets, pinned | outlasting)
            pinned.update(step.pins)
        result.append(step)
    return result


def _pinned(step: Step, offsets: Sequence[int], elsewhere: set[Block]) -> Step:
    (call,) = step.calls
    assert call.scratch is not None
    scratch = replace(call.scratch, alignment=CACHE_LINE)
    pins: dict[Block, int] = {}
    before, after = [], []
    for index, (view, at) in enumerate(zip((*step.reads, *step.writes), offsets, strict=True)):
        block, inside = view.block, BlockPart(scratch, at, view.nbytes)
        is_free = block.region == "arena" and block not in elsewhere and block not in pins
        if is_free and view.nbytes == block.nbytes:
            pins[block] = at
        elif index < len(step.reads):
            before.append(Copy(view, inside))
        else:
            after.append(Copy(inside, view))
    call = replace(call, scratch=scratch, before=tuple(before), after=tuple(after))
    return replace(step, calls=(call,), temporaries=(scratch,), pins=pins)
