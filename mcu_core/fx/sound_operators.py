"""The torch operators that stand for Fourier transforms and fused powers in a decomposed graph.

They hold no complex tensors: a spectrum has a last axis of two, with the real part first.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mcu_core.fx.power_function import PowerFunction

_library = torch.library.Library("mcuflow", "FRAGMENT")
# What follows the powers: with a bank, `function(root(powers) @ bank.T + offsets)`.
_ENDING = "Tensor? bank, Tensor? offsets, str root, str function"


def _define(name: str, arguments: str, function: Any) -> Any:
    _library.define(f"{name}({arguments}) -> Tensor")
    # Under these keys, gradients and `torch.vmap` go through the function's own operators.
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
        _library.impl(name, function, key)
    return getattr(torch.ops.mcuflow, name).default


def _frames(x: Tensor, length: int, hop: int) -> Tensor:
    starts = torch.arange(0, x.shape[-1] - length + 1, hop)
    return x[..., starts[:, None] + torch.arange(length)]


def _stft(x: Tensor, window: Tensor, size: int, hop: int) -> Tensor:
    """[..., samples] to [..., frames, bins, 2]. Zeros fill each frame up to `size`."""
    bins = torch.fft.rfft(_frames(x, len(window), hop) * window, size)
    return torch.stack([bins.real, bins.imag], -1)


def _overlap_add(frames: Tensor, hop: int, start: int, length: int) -> Tensor:
    """[..., frames, size] to [..., length]."""
    count, size = frames.shape[-2:]
    places = (hop * torch.arange(count)[:, None] + torch.arange(size)).flatten()
    zeros = frames.new_zeros(*frames.shape[:-2], max(int(places[-1]) + 1, start + length))
    return zeros.index_add(-1, places, frames.flatten(-2))[..., start : start + length]


def overlap_gains(window: Tensor, count: int, hop: int, start: int, length: int) -> Tensor:
    """What undoes the overlap of `count` squared windows. It is 0 where none reaches."""
    envelope = _overlap_add((window.double() ** 2).expand(count, -1), hop, start, length)
    return torch.where(envelope > 0, 1 / envelope, 0).to(window.dtype)


def _istft(spectra: Tensor, window: Tensor, hop: int, start: int, length: int) -> Tensor:
    """[..., frames, bins, 2] to `length` samples from `start`."""
    frames = torch.fft.irfft(torch.complex(spectra[..., 0], spectra[..., 1]), len(window))
    gains = overlap_gains(window, frames.shape[-2], hop, start, length)
    return _overlap_add(frames * window, hop, start, length) * gains


def _angle(pairs: Tensor) -> Tensor:
    """[..., 2] to [..., 1]. Zero has the angle 0, and a finite gradient."""
    real, imaginary = pairs[..., :1], pairs[..., 1:]
    return torch.atan2(imaginary + 0.0, torch.where((real == 0) & (imaginary == 0), 1.0, real))


def _ending(
    powers: Tensor, bank: Tensor | None, offsets: Tensor | None, root: str, function: str
) -> Tensor:
    if bank is not None:
        powers = functional.linear(PowerFunction.parse(root)(powers), bank, offsets)
    return PowerFunction.parse(function)(powers)


def _power(
    terms: list[Tensor], gains: list[float], sizes: list[int], hops: list[int], *ending: Any
) -> Tensor:
    """Each power sums the squares of `sizes[i]` values along the last axis of each term `i`."""
    first, *others = (
        gain * _frames(x * x, size, hop).sum(-1)
        for x, gain, size, hop in zip(terms, gains, sizes, hops, strict=True)
    )
    return _ending(sum(others, first), *ending)


def _spectrogram(x: Tensor, window: Tensor, size: int, hop: int, *ending: Any) -> Tensor:
    """[..., samples] to [..., frames, bins or bands]."""
    spectra = _stft(x, window, size, hop)
    return _ending((spectra * spectra).sum(-1), *ending)


_FRAMING = "Tensor x, Tensor window, int size, int hop"
stft = _define("stft", _FRAMING, _stft)
spectrogram = _define("spectrogram", f"{_FRAMING}, {_ENDING}", _spectrogram)
istft = _define("istft", "Tensor spectra, Tensor window, int hop, int start, int length", _istft)
power = _define(
    "power", f"Tensor[] terms, float[] gains, int[] sizes, int[] hops, {_ENDING}", _power
)
angle = _define("angle", "Tensor pairs", _angle)
