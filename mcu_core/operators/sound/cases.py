"""Small models for conformance."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from mcu_core.stages.operator import OperatorCase


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def _case(name: str, function: Callable[..., Tensor], *shape: int) -> OperatorCase:
    return OperatorCase(name, lambda: _Function(function), (shape,), (-1.0, 1.0))


def _spectra(x: Tensor, size: int, center: bool = False) -> Tensor:
    window = torch.hann_window(size)
    return torch.stft(x, size, size // 4, window=window, center=center, return_complex=True)


def _triangles(bins: int, bands: int) -> Tensor:
    centres = torch.linspace(0, bins - 1, bands + 2)[1:-1, None]
    return (1 - (torch.arange(bins) - centres).abs() * bands / bins).clamp(min=0)


def _mfcc(x: Tensor) -> Tensor:
    decibels = 10 * (_triangles(41, 8) @ _spectra(x, 80).abs() ** 2).clamp(min=1e-10).log10()
    return torch.cos(math.pi / 8 * torch.arange(1, 5)[:, None] * (torch.arange(8) + 0.5)) @ decibels


def _by_convolution(x: Tensor) -> Tensor:
    angles = 2 * math.pi / 64 * torch.arange(33)[:, None] * torch.arange(64)
    basis = torch.cat([angles.cos(), angles.sin()]) * torch.hann_window(64)
    real, imaginary = functional.conv1d(x, basis[:, None], stride=24).chunk(2, 1)
    return (real * real + imaginary * imaginary).sqrt()


def _low_pass(x: Tensor) -> Tensor:
    spectra = functional.pad(_spectra(x, 48, center=True)[:, :16], (0, 0, 0, 9))
    return torch.istft(spectra, 48, 12, window=torch.hann_window(48))


def stft() -> list[OperatorCase]:
    return [
        _case("stft", lambda x: torch.view_as_real(_spectra(x, 64, center=True)), 2, 150),
        _case("rfft", lambda x: torch.view_as_real(torch.fft.rfft(x, 120)), 1, 3, 99),
    ]


def inverse_stft() -> list[OperatorCase]:
    return [
        _case("irfft", lambda x: torch.fft.irfft(torch.view_as_complex(x)), 1, 3, 21, 2),
        _case("istft", _low_pass, 1, 180),
    ]


def spectrogram() -> list[OperatorCase]:
    return [
        _case("log_mel", lambda x: (_triangles(33, 9) @ _spectra(x, 64).abs()).log1p(), 1, 200),
        _case("mfcc", _mfcc, 1, 200),
        _case("magnitude_by_convolution", _by_convolution, 2, 1, 160),
    ]


def power() -> list[OperatorCase]:
    return [
        _case("magnitude", lambda x: torch.hypot(x[:, :3], x[:, 3:].tanh()), 1, 6, 5, 7),
        _case("frame_energy", lambda x: functional.avg_pool1d(x * x, 40, 16).log(), 1, 2, 200),
    ]


def phase() -> list[OperatorCase]:
    # Away from the origin and from the jump at pi, where one step would change the angle much.
    return [_case("phase", lambda x: torch.atan2(x[:, 0] + 1.5, 2 * x[:, 1]), 2, 2, 19)]
