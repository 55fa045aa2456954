"""Portable C for sums of squares, and for the bands and curves that follow them."""

import math

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.codegen.c_text import block
from mcu_core.codegen.portable.rescaling import centred
from mcu_core.codegen.portable.sources import Code
from mcu_core.ir.ops.power import FRACTION_BITS, Curve, OfPowers, Power
from mcu_core.stages.kernels import KernelContext

POINTS = "mcu_bin *const points = (mcu_bin *)scratch;"
BIN_BYTES = 8


def repeat(name: str, count: int, body: list[str], step: str = "") -> list[str]:
    steps = f"++{name}, {step}" if step else f"++{name}"
    return block(f"for (int32_t {name} = 0; {name} < {count}; {steps})", body)


def _through(curve: Curve, value: str, table: str) -> str:
    return f"mcu_curve({value}, {table}, {curve.first}, {curve.octaves}, {curve.bits})"


def store_result(op: OfPowers, value: str) -> list[str]:
    """Statements that store the result for one power or band, and move `output0` on."""
    low, high = op.output.limits
    rounded = f"(fine + {1 << (FRACTION_BITS - 1)}) >> {FRACTION_BITS}"
    return [
        f"const int32_t fine = {_through(op.curve, value, 'curve')};",
        f"*output0++ = ({op.output.dtype}_t)mcu_clamp({rounded}, {low}, {high});",
    ]


def ending(op: OfPowers, bins: int) -> list[str]:
    """Statements from one row of `points`, which hold powers, to the output."""
    if op.bands is None:
        return repeat("k", bins, store_result(op, "points[k].power"))
    lines, power = [], "bin->power"
    if op.bands.root is not None:
        root = _through(op.bands.root, "points[k].power", "root")
        lines, power = (
            repeat("k", bins, [f"points[k].value.re = {root};"]),
            "(uint32_t)bin->value.re",
        )
    band = [
        f"uint64_t sum = {'(uint64_t)offsets[band]' if op.bands.offsets.any() else 0};",
        "const mcu_bin *bin = points + spans[2 * band];",
        *block(
            "for (const uint16_t *const end = weight + spans[2 * band + 1]; weight != end; ++bin)",
            [f"sum += {power} * (uint64_t)*weight++;"],
        ),
        *store_result(op, "sum"),
    ]
    return [
        *lines,
        "const uint16_t *weight = weights;",
        *repeat("band", len(op.bands.starts), band),
    ]


def ending_constants(op: OfPowers) -> dict[str, Array]:
    constants = {"curve": op.curve.table}
    if (bands := op.bands) is not None:
        constants["spans"] = np.stack([bands.starts, bands.lengths], -1)
        constants["weights"] = np.resize(bands.weights, max(bands.weights.size, 1))
        constants |= {"offsets": bands.offsets} if bands.offsets.any() else {}
        constants |= {"root": bands.root.table} if bands.root is not None else {}
    return constants


def sum_of_squares(op: Power, index: int) -> list[str]:
    x, size, hop, gain = op.inputs[index], op.sizes[index], op.hops[index], op.gains[index]
    value = f"const int32_t value = {centred(x, f'input{index}[k * {hop} + i]')};"
    fits = size * max(abs(limit - x.zero_point) for limit in x.limits) ** 2 < 2**32
    square = "(uint32_t)(value * value)" if fits else "(uint64_t)((int64_t)value * value)"
    body = [
        f"uint{32 if fits else 64}_t sum = 0;",
        *repeat("i", size, [value, f"sum += {square};"]),
        f"total += (uint64_t)sum * {gain}u;",
    ]
    return block("", body)


def store_powers(op: Power, total: list[str]) -> list[str]:
    """Statements that fill `points`, given those that leave power `k` in `total`."""
    return [POINTS, *repeat("k", op.bins, [*total, f"points[k].power = total >> {op.shift};"])]


def each_row(op: Power, row: list[str], constants: dict[str, Array], scratch_bytes: int) -> Code:
    step = ", ".join(f"input{index} += {x.shape[-1]}" for index, x in enumerate(op.inputs))
    lines = repeat("row", math.prod(op.input.shape[:-1]), row, step)
    return Code(lines, ["arithmetic", "power"], constants, {}, scratch_bytes, own_function=True)


def power(op: Power, context: KernelContext) -> Code:
    total = ["uint64_t total = 0;"]
    for index in range(len(op.inputs)):
        total += sum_of_squares(op, index)
    if op.bands is None:
        row = repeat("k", op.bins, [*total, *store_result(op, f"total >> {op.shift}")])
        return each_row(op, row, ending_constants(op), 0)
    row = [*store_powers(op, total), *ending(op, op.bins)]
    return each_row(op, row, ending_constants(op), BIN_BYTES * op.bins)
