"""Fourier transforms, and sums of squares with their bands, roots and logarithms.

`complex_tensors` rewrites torch's transforms and complex arithmetic before decomposition.
Afterwards `framing` finds the transforms that a model spells as layers, and `fusion` joins each
chain of squares into one operator.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from mcu_core.codegen.portable.sources import kernel_from
from mcu_core.ir.ops.power import Power
from mcu_core.ir.ops.sound import InverseStft, Phase, Spectrogram, Stft
from mcu_core.operators.sound import drawing, fft_kernels, power_kernel
from mcu_core.stages.operator import Lowering, Operator


def _later(module: str, function: str) -> Callable[..., Any]:
    """A function of a module that needs torch, and so is imported at the first call."""
    return lambda *args: getattr(import_module(f"{__name__}.{module}"), function)(*args)


def _lowerings(
    name: str, *parameters: int, transforms: bool = True
) -> Callable[[], list[Lowering]]:
    def lowerings() -> list[Lowering]:
        lowering = Lowering(
            f"mcuflow::{name}",
            getattr(import_module(f"{__name__}.lowering"), name),
            parameters,
            reads_int16=True,
            writes_int16=True,
            prefers_int16=transforms,
        )
        return [lowering]

    return lowerings


OPERATORS = [
    Operator(
        Stft,
        portable=kernel_from(fft_kernels.stft),
        lowerings=_lowerings("stft", 1),
        rewrite=_later("complex_tensors", "without_complex_tensors"),
        draw=drawing.stft,
        cases=_later("cases", "stft"),
    ),
    Operator(
        InverseStft,
        portable=kernel_from(fft_kernels.inverse_stft),
        lowerings=_lowerings("istft", 1),
        draw=drawing.inverse_stft,
        cases=_later("cases", "inverse_stft"),
    ),
    Operator(
        Spectrogram,
        portable=kernel_from(fft_kernels.spectrogram),
        lowerings=_lowerings("spectrogram", 1, 4, 5),
        draw=drawing.spectrogram,
        cases=_later("cases", "spectrogram"),
    ),
    Operator(
        Phase,
        portable=kernel_from(fft_kernels.phase),
        lowerings=_lowerings("angle"),
        rules=_later("complex_arithmetic", "real_rules"),
        draw=drawing.phase,
        cases=_later("cases", "phase"),
    ),
    Operator(
        Power,
        portable=kernel_from(power_kernel.power),
        lowerings=_lowerings("power", 4, 5, transforms=False),
        fuse=_later("fusion", "fuse"),
        draw=drawing.power,
        cases=_later("cases", "power"),
    ),
]
