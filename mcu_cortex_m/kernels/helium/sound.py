"""Spectra, and sums of squares."""

from mcu_core.codegen.c_text import block
from mcu_core.ir.ops.power import Power
from mcu_core.ir.ops.sound import Spectrogram, Stft
from mcu_core.operators.sound import power_kernel
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels import sound
from mcu_cortex_m.kernels.helium import fft, powers

_SHORTEST_VECTOR_SUM = 8
_MOST_UNBANDED_BINS = 512


def transform(op: Stft | Spectrogram, context: KernelContext) -> Kernel | None:
    return sound.transform(op, sound.Steps("helium", context), fft, powers)


def power(op: Power, context: KernelContext) -> Kernel | None:
    """Declines rows so long that their powers would need much scratch memory."""
    if op.bands is None and op.bins > _MOST_UNBANDED_BINS:
        return None
    steps, total = sound.Steps("helium", context), ["uint64_t total = 0;"]
    for index, (x, size) in enumerate(zip(op.inputs, op.sizes, strict=True)):
        if size < _SHORTEST_VECTOR_SUM or (x.dtype == "int16" and x.zero_point):
            total += power_kernel.sum_of_squares(op, index)
            continue
        run = f"input{index} + k * {op.hops[index]}"
        call = steps.statement("squares", powers.sum_squares(x, size), run, "&sum")
        total += block("", ["uint64_t sum;", call, f"total += sum * {op.gains[index]}u;"])
    steps.lines += power_kernel.store_powers(op, total)
    scratch_bytes = sound.ending(steps, powers, op, op.bins)
    return steps.kernel(op, power_kernel.each_row(op, steps.lines, steps.constants, scratch_bytes))
