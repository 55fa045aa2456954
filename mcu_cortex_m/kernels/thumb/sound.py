"""Spectra, on cores with the DSP extension."""

from mcu_core.ir import Op
from mcu_core.ir.ops.sound import Spectrogram, Stft
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels import sound
from mcu_cortex_m.kernels.thumb import fft, powers
from mcu_cortex_m.kernels.thumb.emit import Style


def transform(op: Op, style: Style, context: KernelContext) -> Kernel | None:
    """Unlike the other generators it needs the context, for the portable C around its steps."""
    if not style.dsp or not isinstance(op, Stft | Spectrogram):
        return None
    return sound.transform(op, sound.Steps("dsp", context, style.ordered), fft, powers)
