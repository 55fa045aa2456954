"""Layer norm: a row's sums and its outputs in assembly, and its one square root in C."""

from dataclasses import replace

import numpy as np

from mcu_core.codegen.portable.normalization import each_row
from mcu_core.codegen.portable.sources import as_kernel
from mcu_core.ir import LayerNorm
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.assembly import Assembly, Function
from mcu_cortex_m.kernels.helium.blocks import vector_loop
from mcu_cortex_m.kernels.helium.rescale import Scalars
from mcu_cortex_m.kernels.helium.vectors import VECTOR_BYTES, Pointer, lane_loop


def _sums(length: int, prefix: str) -> Function:
    asm = Assembly("const int8_t *row", "int32_t *total_and_squares")
    row = Pointer(asm, "r0", 1)
    asm("mov r2, #0", "mov r12, #0")
    with lane_loop(asm, length, VECTOR_BYTES, [(row, 0, VECTOR_BYTES)]):
        row.load("q0", 0)
        asm("vaddva.s8 r2, q0", "vmladava.s8 r12, q0, q0")
    asm("strd r2, r12, [r1]")
    return asm.finish(f"{prefix}helium_row_sums", f"The sums of {length} values and their squares")


def _outputs(op: LayerNorm, context: KernelContext) -> Function:
    """The scale has up to 45 bits, of which the product drops 24. So it comes in two parts."""
    length, size = op.input.shape[-1], op.output.itemsize
    asm = Assembly(
        "const int8_t *row", "void *output", "const int32_t *table", "const int32_t *row_terms"
    )
    row, output, table = Pointer(asm, "r0", 1), Pointer(asm, "r1", size), Pointer(asm, "r2")
    minus_total, fraction, whole = map(asm.take, ("-total", "the scale's low 24 bits", "the rest"))
    asm(f"ldm r3, {{{minus_total}, {fraction}, {whole}}}")
    scalars = Scalars(asm)
    count, finish = scalars.vector(length), scalars.finish(op, "q0")

    def four_values() -> None:
        row.load("q1", 0, "b.s32")
        asm(f"vmlas.s32 q1, {count}, {minus_total}", f"vqrdmulh.s32 q0, q1, {fraction}")
        asm(f"vmla.s32 q0, q1, {whole}", "vshl.i32 q0, q0, #12")
        table.load("q1", 0)
        asm("vqrdmulh.s32 q0, q0, q1")
        table.load("q1", VECTOR_BYTES)
        asm("vadd.i32 q0, q0, q1", *finish)
        output.store("q0", 0, "b.32" if size == 1 else "h.32")

    walk = [(row, 4), (output, 4 * size), (table, 2 * VECTOR_BYTES)]
    vector_loop(length, 4, walk, four_values, ("q0", "q1"), compact=context.optimize == "size")
    return asm.finish(f"{context.prefix}helium_layer_norm", f"layer_norm: a row of {length}")


def layer_norm(op: LayerNorm, context: KernelContext) -> Kernel | None:
    """The table has four gains, scaled so that a high multiply drops 4 bits, then four offsets."""
    if op.rescale.per_channel:
        return None
    length = op.input.shape[-1]
    sums, outputs = _sums(length, context.prefix), _outputs(op, context)
    body = [
        "int32_t terms[3];",
        sums.call("input0", "terms"),
        f"const int64_t spread = (int64_t){length} * terms[1] - (int64_t)terms[0] * terms[0];",
        f"const int64_t scale = mcu_inverse_root(((uint64_t)spread << 16) + {op.epsilon}ull);",
        "terms[0] = -terms[0];",
        "terms[1] = (int32_t)(scale & 0xffffff) << 7;",
        "terms[2] = (int32_t)(scale >> 24);",
        outputs.call("input0", "output0", "table", "terms"),
    ]
    columns = np.pad([op.gain.astype(np.int32) << 15, op.offset], ((0, 0), (0, -length % 4)))
    table = columns.reshape(2, -1, 4).transpose(1, 0, 2).ravel().astype(np.int32)
    rows = as_kernel(each_row(op, body, {"table": table}), op, context)
    return replace(
        rows,
        name="helium_layer_norm",
        declarations="\n".join([sums.declaration, outputs.declaration, rows.declarations]),
        sources={**rows.sources, **sums.sources, **outputs.sources},
    )
