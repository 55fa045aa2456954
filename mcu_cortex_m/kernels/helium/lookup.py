"""Table lookups by gathers: the same loads as scalar code, without its other work."""

import numpy as np

from mcu_core.ir import Lookup
from mcu_core.ir.analysis.overlap import elementwise_lead
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.assembly import Assembly
from mcu_cortex_m.kernels.helium.vectors import Pointer, lane_loop


def lookup(op: Lookup, context: KernelContext) -> Kernel | None:
    """The tables are in the order of an input's top byte, taken as unsigned."""
    sizes = op.input.itemsize, op.output.itemsize
    entries = op.table.astype(np.int64)
    slopes = np.diff(entries)
    if max(sizes) > 2 or (sizes[0] == 2 and np.abs(slopes).max() >= 2**15):
        return None
    asm = Assembly("const void *input", "void *output", "const void *table")
    source, target, lanes = Pointer(asm, "r0"), Pointer(asm, "r1"), 16 // max(sizes)
    table = np.roll(entries[:256], -128 if op.input.dtype != "uint8" else 0)
    if sizes[0] == 2:
        table = np.concatenate([table, np.roll(slopes, -128)])
        asm.add("r3", "r2", 2 * 256)
    walk = [(source, 0, lanes * sizes[0]), (target, 0, lanes * sizes[1])]
    with lane_loop(asm, op.input.size, lanes, walk):
        source.load("q0", 0, f"b.u{128 // lanes}" if sizes[0] == 1 else "h.u16")
        if sizes[0] == 2:
            asm("vshr.u16 q2, q0, #8", "vldrh.u16 q3, [r3, q2, uxtw #1]", "vshllb.u8 q0, q0, #7")
            asm("vqrdmulh.s16 q0, q0, q3", "vldrh.u16 q1, [r2, q2, uxtw #1]", "vadd.i16 q1, q1, q0")
        else:
            asm("vldrb.u8 q1, [r2, q0]" if lanes == 16 else "vldrh.u16 q1, [r2, q0, uxtw #1]")
        target.store("q1", 0, f"{'b' if sizes[1] == 1 else 'h'}.{128 // lanes}")
    function = asm.finish(f"{context.prefix}helium_lookup", f"lookup: {op.input.size} values")
    return function.kernel(
        "helium_lookup",
        *["input0", "output0", "table"],
        constants={"table": table.astype(op.output.dtype if lanes == 16 else "int16")},
        overlap={0: elementwise_lead(op.input, op.output)},
    )
