"""Products of two activations: a row of the left against four rows of the right at a time."""

from mcu_core.ir import Matmul
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.assembly import Assembly
from mcu_cortex_m.kernels.helium.elementwise import is_vectorizable
from mcu_cortex_m.kernels.helium.rescale import Scalars
from mcu_cortex_m.kernels.helium.vectors import Pointer, gather_sums, lane_loop, mask_lanes

_SUMS = ("r4", "r6", "r8", "r10")


def matmul(op: Matmul, context: KernelContext) -> Kernel | None:
    """Both inputs have a zero point, so values are widened and centred, eight to a vector."""
    if any(t.dtype != "int8" for t in (*op.inputs, op.output)) or not is_vectorizable(op):
        return None
    (batch, rows, columns), depth = op.output.shape, op.input.shape[-1]
    asm = Assembly("const int8_t *left", "const int8_t *right", "int8_t *output")
    left, right, output = (Pointer(asm, register, 1) for register in asm.arguments)
    for register in _SUMS:
        asm.take("sum", [register])
    scalars = Scalars(asm)
    centres = [scalars.word(tensor.zero_point) for tensor in op.inputs]
    finish = scalars.finish(op, "q0", "q1")

    def outputs(count: int) -> None:
        asm(*(f"mov {total}, #0" for total in _SUMS))
        with lane_loop(asm, depth, 8, [(left, 0, 8), (right, 0, 8)]):
            left.load("q0", 0, "b.s16")
            asm(f"vsub.i16 q0, q0, {centres[0]}")
            for index, total in enumerate(_SUMS[:count]):
                right.load("q1", index * depth, "b.s16")
                asm(f"vsub.i16 q1, q1, {centres[1]}", f"vmladava.s16 {total}, q0, q1")
        left.advance(0)
        right.advance(count * depth)
        gather_sums(asm, "q0", _SUMS, count)
        asm(*finish)
        if count < 4:
            mask_lanes(asm, count, 32)
        output.store("q0", 0, "b.32", masked=count < 4)
        output.advance(count)

    with asm.repeat(batch, "", spill=True):
        with asm.repeat(rows, "", spill=True):
            if columns >= 4:
                with asm.repeat(columns // 4, "", spill=True):
                    outputs(4)
            if columns % 4:
                outputs(columns % 4)
            left.advance(depth)
            right.advance(-columns * depth)
        if batch > 1:
            left.advance(-rows * depth if op.inputs[0].shape[0] == 1 else 0)
            right.advance(columns * depth if op.inputs[1].shape[0] > 1 else 0)
    summary = f"matmul: {batch} times {rows}x{depth} by {depth}x{columns}"
    function = asm.finish(f"{context.prefix}helium_matmul", summary)
    return function.kernel("helium_matmul", "input0", "input1", "output0")
