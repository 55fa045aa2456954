"""An SVDF layer: new features, a shift of the whole memory, and each unit's weighted sum of it."""

import numpy as np

from mcu_core.ir import Projection
from mcu_core.ir.analysis.copies import StridedCopy
from mcu_core.ir.analysis.geometry import round_up
from mcu_core.ir.fixed_point import wrap32
from mcu_core.ir.ops.tflite_weighted import Svdf
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.assembly import Assembly, Function, kernel_of
from mcu_cortex_m.kernels.helium.copies import copy_function
from mcu_cortex_m.kernels.helium.projection import project
from mcu_cortex_m.kernels.helium.rescale import Scalars
from mcu_cortex_m.kernels.helium.vectors import (
    OVERRUN,
    VECTOR_BYTES,
    Pointer,
    lane_loop,
    strided_loop,
)


def _remember_and_sum(op: Svdf, prefix: str) -> Function:
    """Puts each feature last in its row of the memory. The sums then replace the features."""
    state, units = op.inputs[1], op.output.shape[1]
    (_, filters, length), size = state.shape, state.itemsize
    asm = Assembly(
        "int32_t *features",
        "void *memory",
        "const void *times",
        "void *output",
        "const int32_t *bias",
    )
    features, memory, times = Pointer(asm, "r0"), Pointer(asm, "r1", size), Pointer(asm, "r2", size)
    output, bias = Pointer(asm, "r3", 1), Pointer(asm, asm.take("bias"))
    total, scalars = asm.take("sum", ["r6"]), Scalars(asm)
    asm.load_argument(bias.register, 4)
    finish, zero_point = scalars.finish(op, "q0"), scalars.word(state.zero_point)

    asm(f"mov {total}, #0", f"vidup.u32 q1, {total}, #1")
    asm(f"vmul.i32 q1, q1, {scalars.word(length * size)}")
    last_column = (memory, (length - 1) * size, 4 * length * size)
    with lane_loop(asm, filters, 4, [(features, 0, VECTOR_BYTES), last_column]):
        features.load("q0", 0)
        asm("vqmovnb.s32 q0, q0", *["vqmovnb.s16 q0, q0"] * (size == 1))
        asm(f"vadd.i32 q0, q0, {zero_point}", f"vstr{'b' if size == 1 else 'h'}.32 q0, [r1, q1]")

    span = filters // units * length
    rows = [(memory, 0, span * size), (times, 0, span * size), (features, 0, 4)]
    with strided_loop(asm, units, rows):
        asm(f"mov {total}, #0")
        with lane_loop(asm, span, 16 // size, [(memory, 0, 16), (times, 0, 16)]):
            memory.load("q0", 0)
            times.load("q1", 0)
            asm(f"vmladava.s{8 * size} {total}, q0, q1")
        asm(f"str {total}, [r0]")

    with lane_loop(asm, units, 4, [(features, 0, 16), (bias, 0, 16), (output, 0, 4)]):
        features.load("q0", 0)
        bias.load("q1", 0)
        asm("vadd.i32 q0, q0, q1", *finish)
        output.store("q0", 0, "b.32")
    return asm.finish(f"{prefix}helium_svdf", f"svdf: {filters} memories of {length}")


def svdf(op: Svdf, context: KernelContext) -> Kernel | None:
    state, (batch, depth), units = op.inputs[1], op.input.shape, op.output.shape[1]
    if op.output.dtype != "int8" or op.rescale.per_channel:
        return None
    filters, item = state.shape[1], state.size // batch
    projection = Projection(op.feature_weights, np.zeros(filters, np.int32), op.to_state)
    features, table = project(projection, op.input, context.prefix)
    older = StridedCopy((), state.nbytes - state.itemsize, source_start=state.itemsize)
    shift = copy_function(older, context)
    rest = _remember_and_sum(op, context.prefix)
    memory, output = f"output1 + item * {item}", f"output0 + item * {units}"
    lines = [
        "int32_t *sums = (int32_t *)scratch;",
        shift.call("input1 + 1", "output1"),
        f"for (int item = 0; item < {batch}; ++item) {{",
        "    " + features.call(f"input0 + item * {depth}", "sums", "table"),
        "    " + rest.call("sums", memory, "times", output, "bias"),
        "}",
    ]
    totals = op.time_weights.reshape(units, -1).sum(axis=1, dtype=np.int64)
    bias = wrap32(op.bias - state.zero_point * totals).astype(np.int32)
    return kernel_of(
        "helium_svdf",
        "\n".join(lines),
        [shift, features, rest],
        constants={"table": table, "times": op.time_weights, "bias": bias},
        scratch_bytes=4 * round_up(filters, 4),
        overread=OVERRUN,
    )
