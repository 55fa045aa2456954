"""Fourier transforms of real tensors, where a spectrum has a last axis of real and imaginary part.

A size that has no FFT becomes a convolution with the transform's basis.
"""

import math
from typing import Any

import torch
from torch import Tensor

from mcu_core.fx import sound_operators
from mcu_core.fx.builder import Builder, Operand, aten, shape_of
from mcu_core.ir.fft import has_fft


def fourier_basis(size: int) -> Tensor:
    """[2 * bins, size]: the real and the imaginary row of each bin in turn."""
    turns = torch.outer(torch.arange(size // 2 + 1), torch.arange(size)) % size
    angles = -2 * math.pi / size * turns.double()
    return torch.stack([angles.cos(), angles.sin()], 1).flatten(0, 1)


def forward(b: Builder, x: Operand, window: Tensor, size: int, hop: int) -> Any:
    """[..., samples] to [..., frames, bins, 2]."""
    if has_fft(size):
        return b.call(sound_operators.stft, x, window, size, hop)
    *rows, samples = shape_of(x)
    weight = (fourier_basis(size)[:, : len(window)] * window).float()[:, None]
    spectra = b.call(aten.conv1d.default, b.reshape(x, (-1, 1, samples)), weight, None, [hop])
    return b.reshape(b.permute(spectra, (0, 2, 1)), (*rows, -1, size // 2 + 1, 2))


def inverse(b: Builder, spectra: Operand, window: Tensor, hop: int, start: int, length: int) -> Any:
    """[..., frames, bins, 2] to [..., length]."""
    size = len(window)
    if has_fft(size):
        return b.call(sound_operators.istft, spectra, window, hop, start, length)
    *rows, count, bins, _ = shape_of(spectra)
    # Every bin but the first, and the last of an even size, also stands for its mirror image.
    copies = torch.where(2 * torch.arange(bins) % size == 0, 1, 2).repeat_interleave(2)
    weight = (fourier_basis(size) * copies[:, None] * window / size).float()[:, None]
    channels = b.permute(b.reshape(spectra, (-1, count, 2 * bins)), (0, 2, 1))
    sums = b.call(aten.conv_transpose1d.default, channels, weight, None, [hop])
    kept = resized(b, b.slice(sums, -1, start, None), -1, length)
    gains = sound_operators.overlap_gains(window, count, hop, start, length)
    return b.reshape(b.call(aten.mul.Tensor, kept, gains), (*rows, length))


def resized(b: Builder, x: Operand, axis: int, length: int) -> Any:
    """Cuts an axis, counted from the end, or fills it up with zeros."""
    missing = length - shape_of(x)[axis]
    if missing <= 0:
        return b.slice(x, axis, 0, length)
    return b.call(aten.constant_pad_nd.default, x, [0, 0] * (-1 - axis) + [0, missing])


def both_sides(b: Builder, spectra: Operand, size: int) -> Any:
    """[..., bins, 2] to [..., size, 2]. The bins above the middle mirror those below."""
    if size < 3:
        return spectra
    mirrored = b.call(aten.flip.default, b.slice(spectra, -2, 1, (size + 1) // 2), [-2])
    return b.cat([spectra, b.call(aten.mul.Tensor, mirrored, torch.tensor([1.0, -1.0]))], -2)


def forward_gain(norm: str | None, size: int) -> float:
    """The factor of a forward transform under torch's `norm`. An inverse divides by it."""
    return {"forward": 1 / size, "ortho": 1 / math.sqrt(size)}.get(norm or "backward", 1.0)
