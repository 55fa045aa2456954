"""Sums of squares, bands and curves, four 64-bit values at a time."""

from mcu_core.ir import Tensor
from mcu_core.ir.ops.power import FRACTION_BITS, Bands, Curve
from mcu_cortex_m.kernels.assembly import Assembly
from mcu_cortex_m.kernels.helium.vectors import lane_loop

# The values of a band that are read at once.
LANES = 4


def _load_halves(asm: Assembly, pointer: str) -> None:
    """The low words of four values to q0, and their high words to q1."""
    asm(f"vld20.32 {{q0, q1}}, [{pointer}]", f"vld21.32 {{q0, q1}}, [{pointer}]!")


def apply_curve(curve: Curve, count: int, output: Tensor | None) -> Assembly:
    """Without an `output`, the results stay 32-bit. They may overwrite the values."""
    asm = Assembly("const void *values", "void *results", "const int32_t *table")
    following, octaves, thirty_one, upper = map(asm.take, ("next entry", "octaves", "31", "32"))
    first, one = asm.take("the first octave"), asm.take("1")
    asm(f"add {following}, r2, #4")
    for register, value in ((octaves, curve.octaves), (thirty_one, 31), (upper, 32), (one, 1)):
        asm.constant(register, value)
    asm.constant(first, len(curve.table) - 1)
    asm(f"vdup.32 q7, {first}", "vmov.i32 q6, #0")
    asm.constant(first, 31 - curve.first)
    with lane_loop(asm, count, 4, []):
        _load_halves(asm, "r0")
        asm.comment("q1: the word with the leading one, q0: the word after it, q2: the octave")
        asm(f"vdup.32 q2, {first}", "vptte.i32 eq, q1, q6", "vorrt q1, q0, q0", "vorrt q0, q6, q6")
        asm(f"vadde.i32 q2, q2, {upper}", "vclz.i32 q3, q1", "vsub.i32 q2, q2, q3")
        asm.comment("q1: the 32 bits after the leading one")
        asm(f"vadd.i32 q4, q3, {one}", "vshl.u32 q1, q1, q4", f"vsub.i32 q3, q3, {thirty_one}")
        asm("vshl.u32 q0, q0, q3", "vorr q1, q1, q0")
        asm.comment("q3: the entry, q1: the share of the next one")
        asm(f"vshr.u32 q3, q1, #{32 - curve.bits}", f"vsli.32 q3, q2, #{curve.bits}")
        asm(f"vadd.i32 q3, q3, {one}", "vmax.s32 q3, q3, q6", "vmin.s32 q3, q3, q7")
        asm("vldrw.32 q4, [r2, q3, uxtw #2]", f"vshl.i32 q1, q1, #{curve.bits}")
        asm(f"vldrw.32 q5, [{following}, q3, uxtw #2]", "vshr.u32 q1, q1, #1")
        asm("vsub.i32 q5, q5, q4", "vqdmulh.s32 q5, q5, q1")
        asm(f"vpt.u32 cs, q2, {octaves}", "vorrt q5, q6, q6", "vadd.i32 q4, q4, q5")
        if output is None:
            asm("vstrw.32 q4, [r1], #16")
        elif output.dtype == "int16":
            asm(f"vqrshrnb.s32 q4, q4, #{FRACTION_BITS}", "vstrh.32 q4, [r1], #8")
        else:
            asm(
                f"vqrshrnb.s32 q4, q4, #{FRACTION_BITS}",
                "vqmovnb.s16 q4, q4",
                "vstrb.32 q4, [r1], #4",
            )
    return asm


def sum_bands(bands: Bands) -> Assembly:
    """Reads 64-bit powers, or 32-bit magnitudes if the bands have a root."""
    asm = Assembly(
        "const void *values", "void *sums", "const uint16_t *table", "const void *offsets"
    )
    low, high, upper = (asm.take("sum", [register]) for register in ("r4", "r5", "r6"))
    value, _ = asm.take("value"), asm.take("", ["lr"])
    with asm.repeat(len(bands.starts), "bands"):
        asm(f"ldrh {value}, [r2], #2", "ldrh lr, [r2], #2", f"add {value}, {value}, r0")
        if bands.offsets.any():
            asm(f"ldrd {low}, {high}, [r3], #8")
        else:
            asm(f"mov {low}, #0", f"mov {high}, #0")
        asm(f"mov {upper}, #0", "dls lr, lr")
        asm.place(top := asm.label())
        asm("vldrh.u32 q2, [r2], #8")
        if bands.root is None:
            _load_halves(asm, value)
            asm(f"vmlava.u32 {upper}, q1, q2")
        else:
            asm(f"vldrw.32 q0, [{value}], #16")
        asm(f"vmlalva.u32 {low}, {high}, q0, q2", f"le lr, {top}")
        asm(f"add {high}, {high}, {upper}", f"strd {low}, {high}, [r1], #8")
    return asm


def sum_squares(x: Tensor, size: int) -> Assembly:
    asm = Assembly("const void *values", "void *sum")
    low, high = (asm.take("sum", [register]) for register in ("r2", "r3"))
    zero_point = asm.take("zero point")
    asm(f"mov {low}, #0", f"mov {high}, #0")
    asm.constant(zero_point, x.zero_point)
    with lane_loop(asm, size, 8, []):
        if x.dtype == "int8":
            asm("vldrb.s16 q0, [r0], #8", f"vsub.i16 q0, q0, {zero_point}")
        else:
            asm("vldrh.16 q0, [r0], #16")
        asm(f"vmlalva.s16 {low}, {high}, q0, q0")
    asm(f"strd {low}, {high}, [r1]")
    return asm
