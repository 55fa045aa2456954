"""The steps of an FFT. A vector holds two complex numbers.

Helium's complex multiplies double their result, so the twiddle factors here are halved.
"""

from collections.abc import Callable, Sequence

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir.fft import SPECTRUM_SHIFT, Plan, Stage
from mcu_cortex_m.kernels.assembly import Assembly
from mcu_cortex_m.kernels.helium.vectors import fast_loop

RADICES = (2, 4)
_POINT_BYTES = 8


def _rotate(asm: Assembly, result: str, value: str, twiddles: str) -> None:
    asm(
        f"vqdmlsdh.s32 {result}, {value}, {twiddles}",
        f"vqdmladhx.s32 {result}, {value}, {twiddles}",
    )


def _butterflies(
    asm: Assembly, radix: int, load: Callable[[int, str], None], store: Callable[[int, str], None]
) -> None:
    """`load` and `store` take a leg and a register. Loading may use q5 and q6."""
    if radix == 2:
        load(0, "q0")
        load(1, "q1")
        asm("vadd.i32 q2, q0, q1")
        store(0, "q2")
        asm("vsub.i32 q2, q0, q1")
        store(1, "q2")
        return
    load(0, "q0")
    load(2, "q1")
    asm("vadd.i32 q2, q0, q1")
    load(1, "q3")
    asm("vsub.i32 q0, q0, q1")
    load(3, "q1")
    asm("vadd.i32 q4, q3, q1", "vadd.i32 q5, q2, q4")
    store(0, "q5")
    asm("vsub.i32 q3, q3, q1", "vsub.i32 q5, q2, q4")
    store(2, "q5")
    asm("vcadd.i32 q5, q0, q3, #270")
    store(1, "q5")
    asm("vcadd.i32 q5, q0, q3, #90")
    store(3, "q5")


def can_start(plan: Plan) -> bool:
    return plan.stages[0].radix == 4 and plan.size % 16 == 0


def first_stage(plan: Plan) -> tuple[Assembly, Array]:
    """Windows int16 samples, and scatters their first butterflies. Returns the places too."""
    quarter = plan.size // 8
    asm = Assembly(
        "const int16_t *frame", "void *points", "const int16_t *window", "const uint16_t *places"
    )
    samples = ["r0", *(asm.take("samples") for _ in range(3))]
    points = ["r1", *(asm.take("points") for _ in range(3))]
    for leg in range(1, 4):
        asm.add(samples[leg], "r0", 4 * leg * quarter)
        asm.add(points[leg], "r1", _POINT_BYTES * leg)

    def load(leg: int, vector: str) -> None:
        asm(f"vldrh.s32 q5, [{samples[leg]}], #8", "vldrh.s32 q6, [r2], #8")
        asm("vmul.i32 q5, q5, q6", f"vshr.s32 {vector}, q5, #2")

    with fast_loop(asm, quarter // 2):
        asm("vldrh.u32 q7, [r3], #8")
        _butterflies(asm, 4, load, lambda leg, q: asm(f"vstrw.32 {q}, [{points[leg]}, q7]"))
    return asm, (_POINT_BYTES * plan.places[:quarter, None] + [0, 4]).astype(np.uint16)


def window_in_order(window: Array, size: int) -> Array:
    """As `first_stage` reads it: four values for each leg in turn."""
    legs = np.pad(window, (0, size - len(window))).reshape(4, -1, 4)
    return np.ascontiguousarray(legs[[0, 2, 1, 3]].swapaxes(0, 1))


def stage_twiddles(stage: Stage) -> Array:
    """As `later_stage` reads them: two factors for each leg in turn."""
    padded = np.pad(stage.twiddles, ((0, stage.span % 2), (0, 0), (0, 0))) // 2
    legs = padded[:, [1, 0, 2] if stage.radix == 4 else [0]]
    return np.asarray(legs.reshape(-1, 2, stage.radix - 1, 2).swapaxes(1, 2), np.int32)


def later_stage(stage: Stage, count: int) -> Assembly:
    asm = Assembly("void *points", "const int32_t *twiddles")
    legs = ["r0", *(asm.take("leg") for _ in range(1, stage.radix))]
    twiddle = asm.take("twiddle")
    for leg in range(1, stage.radix):
        asm.add(legs[leg], "r0", _POINT_BYTES * leg * stage.span)
    if stage.span % 2:
        asm(f"mov {twiddle}, #2", f"vctp.32 {twiddle}")

    def load(leg: int, vector: str) -> None:
        asm(f"vldrw.32 q5, [{legs[leg]}]")
        if leg == 0:
            asm(f"vshr.s32 {vector}, q5, #{stage.radix // 2}")
        else:
            asm(f"vldrw.32 q6, [{twiddle}], #16")
            _rotate(asm, vector, "q5", "q6")

    def store_both(leg: int, vector: str) -> None:
        asm(f"vstrw.32 {vector}, [{legs[leg]}], #16")

    def store_one(leg: int, vector: str) -> None:
        asm("vpst", f"vstrwt.32 {vector}, [{legs[leg]}], #8")

    with asm.repeat(count // (stage.radix * stage.span), "groups"):
        asm(f"mov {twiddle}, r1")
        with fast_loop(asm, stage.span // 2):
            _butterflies(asm, stage.radix, load, store_both)
        if stage.span % 2:
            _butterflies(asm, stage.radix, load, store_one)
        for register in legs:
            asm.add(register, register, _POINT_BYTES * (stage.radix - 1) * stage.span)
    return asm


def _set_lanes(asm: Assembly, vector: str, values: Sequence[int]) -> None:
    with asm.registers("") as (value,):
        for lane, number in enumerate(values):
            asm.constant(value, number)
            asm(f"vmov.32 {vector}[{lane}], {value}")


def split_twiddles(plan: Plan) -> Array:
    """The last one stays whole, since portable C takes the middle bin."""
    twiddles = plan.split_twiddles(SPECTRUM_SHIFT).astype(np.int32)
    twiddles[:-1] //= 2
    return twiddles


def split(count: int, as_power: bool) -> Assembly:
    """All bins but the middle one. `count` is a multiple of four."""
    asm = Assembly("void *points", "const int32_t *twiddles")
    high = asm.take("high")
    asm.add(high, "r0", _POINT_BYTES * (count - 1))
    _set_lanes(asm, "q6", (1, -1, 1, -1))
    _set_lanes(asm, "q7", (8, 12, 0, 4))

    def finished(vector: str) -> None:
        if as_power:  # No carry leaves a 64-bit sum, so one long addition makes both.
            asm(f"vmullb.s32 q4, {vector}, {vector}", f"vmullt.s32 q5, {vector}, {vector}")
            asm(f"vadci.i32 {vector}, q4, q5")

    with fast_loop(asm, count // 4):
        asm(f"vldrw.32 q1, [{high}, q7]", "vmul.i32 q1, q1, q6", "vldrw.32 q0, [r0]")
        asm("vsub.i32 q2, q0, q1", "vldrw.32 q4, [r1], #16", "vadd.i32 q0, q0, q1")
        _rotate(asm, "q3", "q2", "q4")
        asm(f"vshr.s32 q0, q0, #{SPECTRUM_SHIFT + 1}", "vadd.i32 q1, q0, q3")
        finished("q1")
        asm("vstrw.32 q1, [r0], #16", "vsub.i32 q1, q0, q3")
        if not as_power:
            asm("vmul.i32 q1, q1, q6")
        finished("q1")
        asm(f"vstrw.32 q1, [{high}, q7]", f"sub {high}, {high}, #16")
    return asm
