"""Interleaving rows in place: its portable C and random cases."""

import numpy as np

from mcu_core.codegen.portable.sources import Code, kernel_from
from mcu_core.ir.ops.interleave import InterleaveRows
from mcu_core.ir.random.draw import Draw
from mcu_core.stages.kernels import KernelContext
from mcu_core.stages.operator import Operator


def _cycle_starts(planes: int, rows: int) -> list[int]:
    """One row of each cycle that the rows move in. Place `p` gets the row `source[p]`."""
    source = np.arange(planes * rows).reshape(planes, rows).T.ravel().tolist()
    starts = []
    for start in range(len(source)):
        if source[start] != start:
            starts.append(start)
        place = start
        while source[place] != place:
            source[place], place = place, source[place]
    return starts


def _portable(op: InterleaveRows, context: KernelContext) -> Code:
    """Each cycle's first row waits in the scratch while the others move up."""
    _, planes, rows, width = op.input.shape
    starts, nbytes = _cycle_starts(planes, rows), op.input.nbytes // (planes * rows)
    text = f"""\
if (output0 != input0) {{
    mcu_move(output0, input0, {op.input.nbytes});
}}
for (int32_t cycle = 0; cycle < {len(starts)}; ++cycle) {{
    int32_t place = starts[cycle];
    mcu_move(scratch, output0 + place * {width}, {nbytes});
    for (;;) {{
        const int32_t source = place % {planes} * {rows} + place / {planes};
        if (source == starts[cycle]) {{
            break;
        }}
        mcu_move(output0 + place * {width}, output0 + source * {width}, {nbytes});
        place = source;
    }}
    mcu_move(output0 + place * {width}, scratch, {nbytes});
}}"""
    constants = {"starts": np.array(starts or [0], np.int16)}
    return Code(text.splitlines(), ["move"], constants, {0: 0}, nbytes, own_function=True)


def _draw(draw: Draw) -> InterleaveRows:
    planes, rows, width = draw.between(1, 5), draw.between(1, 12), draw.channels()
    x = draw.tensor((1, planes, rows, width), draw.pick(("int8", "int8", "int16", "uint8")))
    return InterleaveRows(name="op", inputs=(x,), outputs=(draw.like(x, (1, rows, planes, width)),))


OPERATORS = [Operator(InterleaveRows, portable=kernel_from(_portable), draw=_draw)]
