"""Lifts tensors back to the top of the arena, where a chain of overlaps has reached the bottom."""

from dataclasses import replace

from mcu_core.codegen.plan.schedule import Block, BlockPart, Call, Copy, Schedule, Step
from mcu_core.codegen.plan.steps import copy_step

INSTRUCTIONS_PER_BYTE = 0.625  # of a copy, as measured on 32-bit cores


def with_moves(schedule: Schedule, limit: int) -> Schedule:
    """Adds the moves that an arena of `limit` bytes seems to need."""
    steps: list[Step] = []
    highest: dict[Block, int] = {}  # the room under blocks that cannot be at the top
    for time, step in enumerate(schedule.steps):
        gaps, live = schedule.overlaps(time), schedule.live_bytes[time]
        if gaps and live > limit:
            source = max(gaps, key=lambda block: step.saving({block: gaps[block]}))
            result = step.writes[0].block
            room = limit - (live - source.nbytes - result.nbytes)
            top = room - source.nbytes
            start = min(highest.get(source, top), top)
            if start < gaps[source] <= top:
                moved, start = replace(source, name=f"{source.name} (moved)"), top
                move = copy_step(source.name, "move", BlockPart.of(source), BlockPart.of(moved))
                overhead = round(source.nbytes * INSTRUCTIONS_PER_BYTE)
                steps.append(replace(move, is_move=True, overhead=overhead))
                step = _reading(step, source, moved)
            highest[result] = min(start - gaps[source], room - result.nbytes)
        steps.append(step)
    return replace(schedule, steps=steps) if len(steps) > len(schedule.steps) else schedule


def _reading(step: Step, old: Block, new: Block) -> Step:
    def view(given: BlockPart) -> BlockPart:
        return replace(given, block=new) if given.block is old else given

    def call(given: Call) -> Call:
        before = tuple(Copy(view(copy.source), copy.destination) for copy in given.before)
        return replace(given, inputs=tuple(map(view, given.inputs)), before=before)

    return replace(step, calls=tuple(map(call, step.calls)), reads=tuple(map(view, step.reads)))
