"""Fourier transforms. ONNX keeps a complex number as two values on the last axis."""

from typing import Any

import torch

from mcu_core.frontend.importers.onnx.call import (
    BoundedBuilder,
    Call,
    Converters,
    axis_of,
    constant,
    require_small,
)
from mcu_core.fx.builder import Operand, aten, rank_of, shape_of
from mcu_core.ir.fft import has_fft

converters = Converters()


def _signal(b: BoundedBuilder, x: Operand) -> Any:
    """A real or a complex tensor, without the last axis."""
    parts = [b.select(x, -1, index) for index in range({1: 1, 2: 2}[shape_of(x)[-1]])]
    return parts[0] if len(parts) == 1 else b.call(aten.complex.default, *parts)


def _require_affordable(size: int) -> None:
    """A size without an FFT is a product with a square matrix."""
    if not has_fft(size):
        require_small([size, size])


@converters.on("DFT")
def _transform(call: Call, x: Operand, length: Any = None, given_axis: Any = None) -> Any:
    b, signal = call.b, _signal(call.b, x)
    axis = call.get("axis", -2) if given_axis is None else int(constant(given_axis, "axis"))
    axis = axis_of(axis, rank_of(x))
    size = None if length is None else int(constant(length, "length"))
    require_small([*shape_of(x)[:axis], size or 1, *shape_of(x)[axis + 1 :]])
    is_half = call["inverse"] and call["onesided"]
    _require_affordable(size or (2 * shape_of(x)[axis] - 2 if is_half else shape_of(x)[axis]))
    if is_half:
        return b.insert_axis(b.call(aten.fft_irfft.default, signal, size, axis), -1)
    forward = aten.fft_rfft.default if call["onesided"] else aten.fft_fft.default
    spectrum = b.call(aten.fft_ifft.default if call["inverse"] else forward, signal, size, axis)
    return b.call(aten.view_as_real.default, spectrum)


@converters.on("STFT")
def _short_time(
    call: Call, x: Operand, step: Operand, window: Any = None, length: Any = None
) -> Any:
    # PyTorch's exporters leave out the last axis of a real signal.
    b, signal = call.b, _signal(call.b, x) if rank_of(x) == 3 else x
    hop = int(constant(step, "frame step"))
    size = shape_of(window)[0] if length is None else int(constant(length, "frame length"))
    require_small([shape_of(x)[0], shape_of(x)[1] // hop, size])
    _require_affordable(size)
    taper = torch.ones(size) if window is None else constant(window, "window")
    settings = (size, hop, size, taper, False, bool(call["onesided"]), True)
    pairs = b.call(aten.view_as_real.default, b.call(aten.stft.default, signal, *settings))
    return b.permute(pairs, (0, 2, 1, 3))
