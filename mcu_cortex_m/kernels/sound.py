"""Kernels for Fourier transforms and powers: the portable loops, with their steps in assembly.

A library brings the steps for its instruction set, as a module `fft` and a module `powers`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.codegen.portable.sources import Code, as_kernel, with_prefix
from mcu_core.ir import Op, Tensor
from mcu_core.ir.fft import SPECTRUM_SHIFT, Plan, Stage, plan_for
from mcu_core.ir.ops.power import Bands, Curve, OfPowers
from mcu_core.ir.ops.sound import ForwardTransform, Spectrogram, Stft
from mcu_core.operators.sound import fft_kernels, power_kernel
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.assembly import Assembly, Function


class FftSteps(Protocol):
    """Each function that reads a table has another that puts the table in its order."""

    @property
    def RADICES(self) -> tuple[int, ...]: ...

    def can_start(self, plan: Plan) -> bool: ...
    def first_stage(self, plan: Plan) -> tuple[Assembly, Array]: ...
    def window_in_order(self, window: Array, size: int) -> Array: ...
    def later_stage(self, stage: Stage, count: int) -> Assembly: ...
    def stage_twiddles(self, stage: Stage) -> Array: ...
    def split(self, count: int, as_power: bool) -> Assembly: ...
    def split_twiddles(self, plan: Plan) -> Array: ...


class PowerSteps(Protocol):
    """They read the tables of `_curve_table` and `_band_table`."""

    LANES: int

    def apply_curve(self, curve: Curve, count: int, output: Tensor | None) -> Assembly: ...
    def sum_bands(self, bands: Bands) -> Assembly: ...


class Steps:
    """Collects C statements, with the functions and constants that they use.

    `ordered` schedules the lines of each function.
    """

    def __init__(
        self,
        library: str,
        context: KernelContext,
        ordered: Callable[[list[str]], list[str]] = list,
    ) -> None:
        self.library, self.context, self.ordered = library, context, ordered
        self.lines: list[str] = []
        self.constants: dict[str, Array] = {}
        self.functions: list[Function] = []

    def constant(self, name: str, values: Array) -> str:
        self.constants[name] = np.ascontiguousarray(values)
        return name

    def statement(self, name: str, asm: Assembly, *arguments: str) -> str:
        """The function is named as portable C's are, because that text will get the prefix."""
        stem = f"mcu_{self.library}_{name}"
        asm.lines = self.ordered(asm.lines)
        function = asm.finish(with_prefix(stem, self.context.prefix), name.replace("_", " "))
        self.functions.append(function)
        return f"{stem}_{function.name.rpartition('_')[2]}({', '.join(arguments)});"

    def call(self, name: str, asm: Assembly, *arguments: str) -> None:
        self.lines.append(self.statement(name, asm, *arguments))

    def kernel(self, op: Op, code: Code, overread: int = 0) -> Kernel:
        kernel = as_kernel(code, op, self.context)
        declarations = dict.fromkeys(function.declaration for function in self.functions)
        sources = {name: text for each in self.functions for name, text in each.sources.items()}
        return replace(
            kernel,
            name=f"{self.library}_{op.kind}",
            declarations="\n".join(["#include <stdint.h>", *declarations, kernel.declarations]),
            sources={**kernel.sources, **sources},
            overread=overread,
        )


def _spectrum(steps: Steps, fft: FftSteps, op: ForwardTransform, as_power: bool) -> int:
    """From `frame` to the bins in `points`. Returns the bytes that it reads past a frame."""
    plan, count = plan_for(op.size), op.size // 2
    stages, overread = plan.stages, 0
    if op.input.dtype == "int16" and fft.can_start(plan):
        asm, places = fft.first_stage(plan)
        window = steps.constant("window", fft.window_in_order(op.window, op.size))
        steps.call("fft_start", asm, "frame", "points", window, steps.constant("places", places))
        stages, overread = stages[1:], 2 * (op.size - len(op.window))
    else:
        steps.constants |= {"window": op.window, "places": plan.places.astype(np.uint16)}
        steps.lines += fft_kernels.load_frame(op)
    for stage in stages:
        name = f"twiddles{stage.span}"
        if stage.radix in fft.RADICES and stage.span > 1:
            twiddles = steps.constant(name, fft.stage_twiddles(stage))
            steps.call("fft_stage", fft.later_stage(stage, count), "points", twiddles)
        else:
            twiddles = steps.constant(name, stage.twiddles.astype(np.int32))
            steps.lines.append(fft_kernels.stage_statement(stage, count, twiddles))
    steps.lines.append(f"points[{count}] = points[0];")
    twiddles = steps.constant("split", fft.split_twiddles(plan))
    steps.call("fft_split", fft.split(count, as_power), "points", twiddles)
    # The middle bin is its own mirror image. Portable C takes it.
    middle = f"points + {count // 2}, 0, {SPECTRUM_SHIFT}, split + {count}, {int(as_power)}"
    steps.lines.append(f"mcu_fft_split({middle});")
    return overread


def _curve_table(curve: Curve) -> Array:
    """Each entry has a next one to load."""
    return np.append(curve.table, curve.table[-1])


def _band_table(bands: Bands, lanes: int) -> Array:
    """For each band: its first byte, its number of reads, and `lanes` weights for each."""
    value_bytes = 8 if bands.root is None else 4
    table: list[int] = []
    for start, weights in bands.each():
        reads = max(-(-len(weights) // lanes), 1)
        table += [start * value_bytes, reads, *weights, *[0] * (lanes * reads - len(weights))]
    return np.array(table, np.uint16)


def ending(steps: Steps, powers: PowerSteps, op: OfPowers, bins: int) -> int:
    """From the powers in `points` to a row of the output. Returns the scratch bytes of both."""
    values, count, used = "points", bins, bins
    if (bands := op.bands) is not None:
        if bands.root is not None:
            root = steps.constant("root", _curve_table(bands.root))
            steps.call("curve", powers.apply_curve(bands.root, bins, None), values, values, root)
        table = steps.constant("bands", _band_table(bands, powers.LANES))
        offsets = steps.constant("offsets", bands.offsets) if bands.offsets.any() else "0"
        values, count, used = f"points + {bins}", len(bands.starts), bins + len(bands.starts)
        steps.call("bands", powers.sum_bands(bands), "points", values, table, offsets)
    curve = steps.constant("curve", _curve_table(op.curve))
    steps.call("curve", powers.apply_curve(op.curve, count, op.output), values, "output0", curve)
    steps.lines.append(f"output0 += {count};")
    # A read of several values may pass the last one.
    return power_kernel.BIN_BYTES * (used + powers.LANES - 1)


def transform(
    op: Stft | Spectrogram, steps: Steps, fft: FftSteps, powers: PowerSteps
) -> Kernel | None:
    if op.size % 8:
        return None
    overread = _spectrum(steps, fft, op, isinstance(op, Spectrogram))
    if isinstance(op, Spectrogram):
        scratch_bytes = ending(steps, powers, op, op.bins)
    else:
        steps.lines += fft_kernels.store_bins(op)
        scratch_bytes = power_kernel.BIN_BYTES * op.bins
    code = fft_kernels.each_frame(op, steps.lines, steps.constants)
    return steps.kernel(op, replace(code, scratch_bytes=scratch_bytes), overread)
