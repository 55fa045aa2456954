"""Transposes, such as between NCHW and NHWC."""

from mcu_core.ir import Transpose
from mcu_core.ir.analysis.strides import merged_axes, strides_of
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.assembly import Assembly
from mcu_cortex_m.kernels.thumb.emit import (
    Cursor,
    Style,
    item_bytes,
    load_of,
    nested_loops,
    pointers_of,
    store_of,
    temporaries,
    unrolled,
)

_AT_ONCE = 4


def transpose(op: Transpose, style: Style) -> Kernel | None:
    reads = [strides_of(op.input.shape)[axis] for axis in op.permutation]
    axes = merged_axes(op.output.shape, [reads, strides_of(op.output.shape)])
    if not axes or axes[-1][1] == (1, 1):
        return None  # whole stretches move, which portable C does with memcpy
    item = item_bytes(op.input)
    axes = sorted((count, (a * item, b * item)) for count, (a, b) in axes)
    count, steps = axes[-1]
    asm = Assembly(*pointers_of(op))
    cursors = [Cursor(asm, register) for register in asm.arguments]

    def move(values: list[str]) -> None:
        for instruction, cursor, step in zip(
            (load_of(op.input), store_of(op.output)), cursors, steps, strict=True
        ):
            for value in values:
                asm(f"{instruction} {value}, {cursor.at()}")
                cursor.move(step)

    with temporaries(asm, _AT_ONCE) as values, nested_loops(asm, axes, cursors):
        for _ in unrolled(asm, count // _AT_ONCE, style.unroll(6), *cursors):
            move(values)
        move(values[: count % _AT_ONCE])
    function = style.finish(asm, op.kind, f"Transpose of {op.input.shape} by {op.permutation}.")
    return style.kernel(op.kind, [function], function.call("input0", "output0"))
