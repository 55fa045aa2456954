"""Bands and curves of 64-bit powers."""

import numpy as np

from mcu_core.ir import Tensor
from mcu_core.ir.ops.power import FRACTION_BITS, Bands, Curve
from mcu_cortex_m.kernels.assembly import Assembly
from mcu_cortex_m.kernels.thumb.emit import store_of, temporaries, transfer

# The values of a band that are read at once.
LANES = 2


def apply_curve(curve: Curve, count: int, output: Tensor | None) -> Assembly:
    """Without an `output`, the results stay 32-bit. They may overwrite the values."""
    asm = Assembly("const void *values", "void *results", "const int32_t *table")
    values, results, table = asm.arguments
    outside, found, end = asm.label(), asm.label(), asm.label()
    with (
        asm.repeat(count),
        asm.registers("low word", "high word", "octave", "result") as (low, high, octave, result),
        temporaries(asm, 2) as (zeros, slope),
    ):
        asm(f"ldrd {low}, {high}, [{values}], #8")
        asm.constant(octave, 63 - curve.first)
        asm(f"cmp {high}, #0", "ittt eq", f"moveq {high}, {low}", f"moveq {low}, #0")
        asm(f"subeq {octave}, {octave}, #32", f"clz {zeros}, {high}")
        asm(f"sub {octave}, {octave}, {zeros}", f"cmp {octave}, #{curve.octaves}", f"bhs {outside}")
        asm.comment(f"{high}: the 32 bits after the leading one")
        asm(f"lsl {high}, {high}, {zeros}", f"rsb {zeros}, {zeros}, #31")
        asm(f"lsr {low}, {low}, {zeros}", f"orr {high}, {low}, {high}, lsl #1")
        asm(f"add {result}, {table}, {octave}, lsl #{curve.bits + 2}")
        if curve.bits:
            asm(f"lsr {low}, {high}, #{32 - curve.bits}", f"add {result}, {result}, {low}, lsl #2")
            asm(f"lsl {high}, {high}, #{curve.bits}")
        asm(f"ldrd {result}, {slope}, [{result}, #4]", f"sub {slope}, {slope}, {result}")
        asm(f"lsr {high}, {high}, #1", f"smull {low}, {high}, {slope}, {high}")
        asm(f"add {result}, {result}, {high}, lsl #1", f"add {result}, {result}, {low}, lsr #31")
        asm.place(found)
        if output is None:
            asm(f"str {result}, [{results}], #4")
        else:
            asm(f"add {result}, {result}, #{1 << FRACTION_BITS - 1}")
            asm(f"ssat {result}, #{8 * output.itemsize}, {result}, asr #{FRACTION_BITS}")
            asm(f"{store_of(output)} {result}, [{results}], #{output.itemsize}")
    asm(f"b {end}")
    asm.place(outside)
    asm.comment("Below the first octave, or above the last")
    asm.constant(result, 4 * (len(curve.table) - 1))
    asm(f"bic {result}, {result}, {octave}, asr #31", f"ldr {result}, [{table}, {result}]")
    asm(f"b {found}")
    asm.place(end)
    return asm


def sum_bands(bands: Bands) -> Assembly:
    """Reads 64-bit powers, or 32-bit magnitudes if the bands have a root."""
    asm = Assembly(
        "const void *values", "void *sums", "const uint16_t *table", "const void *offsets"
    )
    values, sums, table, offsets = asm.arguments
    words = 2 if bands.root is None else 1
    with (
        asm.repeat(len(bands.starts), "bands"),
        asm.registers("sum", "its high word", "value", "left") as (low, high, value, left),
        temporaries(asm, 1 + LANES * words) as (weight, *loaded),
    ):
        asm(f"ldrh {value}, [{table}], #2", f"ldrh {left}, [{table}], #2")
        asm(f"add {value}, {value}, {values}")
        if bands.offsets.any():
            asm(f"ldrd {low}, {high}, [{offsets}], #8")
        else:
            asm(f"mov {low}, #0", f"mov {high}, #0")
        asm.place(top := asm.label())
        asm(transfer("ld", value, loaded))
        for lower, *upper in np.reshape(loaded, (LANES, words)):
            asm(f"ldrh {weight}, [{table}], #2", f"umlal {low}, {high}, {lower}, {weight}")
            asm(*(f"mla {high}, {word}, {weight}, {high}" for word in upper))
        asm(f"subs {left}, {left}, #1", f"bne {top}", f"strd {low}, {high}, [{sums}], #8")
    return asm
