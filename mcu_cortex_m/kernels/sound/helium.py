"""Joins the steps in assembly into kernels."""

from dataclasses import replace

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.codegen.c_text import block
from mcu_core.codegen.portable.sources import Code, as_kernel, with_prefix
from mcu_core.ir import Op
from mcu_core.ir.fft import SPECTRUM_SHIFT, plan_for
from mcu_core.ir.ops.power import OfPowers, Power
from mcu_core.ir.ops.sound import ForwardTransform, Spectrogram, Stft
from mcu_core.operators.sound import fft_kernels, power_kernel
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.assembly import Assembly, Function
from mcu_cortex_m.kernels.sound import fft, powers

_SHORTEST_VECTOR_SUM = 8
_MOST_UNBANDED_BINS = 512


class _Steps:
    """Collects C statements, with the functions and constants that they use."""

    def __init__(self, context: KernelContext) -> None:
        self.context = context
        self.lines: list[str] = []
        self.constants: dict[str, Array] = {}
        self.functions: list[Function] = []

    def constant(self, name: str, values: Array) -> str:
        self.constants[name] = np.ascontiguousarray(values)
        return name

    def statement(self, name: str, asm: Assembly, *arguments: str) -> str:
        """The function is named as portable C's are, because that text will get the prefix."""
        stem = f"mcu_helium_{name}"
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
            name=f"helium_{op.kind}",
            declarations="\n".join(["#include <stdint.h>", *declarations, kernel.declarations]),
            sources={**kernel.sources, **sources},
            overread=overread,
        )


def _transform(steps: _Steps, op: ForwardTransform, as_power: bool) -> int:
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
    # The middle bin is its own mirror image. Portable C takes it, with a whole twiddle factor.
    twiddles_of_split = plan.split_twiddles(SPECTRUM_SHIFT).astype(np.int32)
    twiddles_of_split[:-1] //= 2
    steps.lines.append(f"points[{count}] = points[0];")
    steps.call(
        "fft_split",
        fft.split(count, as_power),
        "points",
        steps.constant("split", twiddles_of_split),
    )
    middle = f"points + {count // 2}, 0, {SPECTRUM_SHIFT}, split + {count}, {int(as_power)}"
    steps.lines.append(f"mcu_fft_split({middle});")
    return overread


def _ending(steps: _Steps, op: OfPowers, bins: int) -> int:
    """From the powers in `points` to a row of the output. Returns the scratch bytes of both."""
    values, count, used = "points", bins, bins
    if (bands := op.bands) is not None:
        if bands.root is not None:
            root = steps.constant("root", powers.curve_table(bands.root))
            steps.call("curve", powers.apply_curve(bands.root, bins, None), values, values, root)
        table = steps.constant("bands", powers.band_table(bands))
        offsets = steps.constant("offsets", bands.offsets) if bands.offsets.any() else "0"
        values, count, used = f"points + {bins}", len(bands.starts), bins + len(bands.starts)
        steps.call("bands", powers.sum_bands(bands), "points", values, table, offsets)
    curve = steps.constant("curve", powers.curve_table(op.curve))
    steps.call("curve", powers.apply_curve(op.curve, count, op.output), values, "output0", curve)
    steps.lines.append(f"output0 += {count};")
    return power_kernel.BIN_BYTES * used + powers.OVERREAD


def transform(op: Stft | Spectrogram, context: KernelContext) -> Kernel | None:
    if op.size % 8:
        return None
    steps = _Steps(context)
    overread = _transform(steps, op, isinstance(op, Spectrogram))
    if isinstance(op, Spectrogram):
        scratch_bytes = _ending(steps, op, op.bins)
    else:
        steps.lines += fft_kernels.store_bins(op)
        scratch_bytes = power_kernel.BIN_BYTES * op.bins
    code = fft_kernels.each_frame(op, steps.lines, steps.constants)
    return steps.kernel(op, replace(code, scratch_bytes=scratch_bytes), overread)


def power(op: Power, context: KernelContext) -> Kernel | None:
    """Declines rows so long that their powers would need much scratch memory."""
    if op.bands is None and op.bins > _MOST_UNBANDED_BINS:
        return None
    steps, total = _Steps(context), ["uint64_t total = 0;"]
    for index, (x, size) in enumerate(zip(op.inputs, op.sizes, strict=True)):
        if size < _SHORTEST_VECTOR_SUM or (x.dtype == "int16" and x.zero_point):
            total += power_kernel.sum_of_squares(op, index)
            continue
        run = f"input{index} + k * {op.hops[index]}"
        call = steps.statement("squares", powers.sum_squares(x, size), run, "&sum")
        total += block("", ["uint64_t sum;", call, f"total += sum * {op.gains[index]}u;"])
    steps.lines += power_kernel.store_powers(op, total)
    scratch_bytes = _ending(steps, op, op.bins)
    return steps.kernel(op, power_kernel.each_row(op, steps.lines, steps.constants, scratch_bytes))
