"""However a model spells a transform or a power, the same few operators compute it."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import fft

import mcu_core as mcu
from mcu_core.base.errors import ModelError
from mcu_core.frontend.decompose import decompose
from mcu_core.frontend.preparation import prepare
from mcu_core.fx.builder import name_of
from mcu_core.testing.cases.base import function

HANN = torch.hann_window(64)
BANK = (1 - (torch.arange(33.0) - torch.linspace(1, 30, 12)[:, None]).abs() / 3).clamp(min=0)
ANGLES = 2 * math.pi / 64 * torch.arange(33)[:, None] * torch.arange(64)
COS, SIN = ANGLES.cos() * HANN, ANGLES.sin() * HANN
MASK = torch.linspace(0.2, 1, 33)[:, None]


def stft(x, **options):
    options = {"window": HANN, "center": False, "return_complex": True} | options
    return torch.stft(x, 64, 16, **options)


def conv(x, rows, **options):
    return F.conv1d(x[:, None], rows[:, None], stride=16, **options)


def halves(x, axis=1):
    real, imaginary = x.chunk(2, axis)
    return real**2 + imaginary**2


def log_mel(power):
    return (BANK @ power + 1e-6).log()


def short_basis(x, offset):
    rows = torch.cat([ANGLES.cos(), -ANGLES.sin()])[:, offset : offset + 50]
    return halves(conv(x, rows * torch.hamming_window(50))).sqrt()


SPECTROGRAMS = {
    "abs squared": lambda x: log_mel(stft(x).abs() ** 2),
    "parts": lambda x: log_mel((z := stft(x)).real * z.real + z.imag.square()),
    "conjugate": lambda x: log_mel(((z := stft(x)) * z.conj()).real),
    "view_as_real": lambda x: log_mel(torch.view_as_real(stft(x)).pow(2).sum(-1)),
    "norm": lambda x: log_mel(stft(x, return_complex=False).norm(dim=-1)),
    "hypot": lambda x: torch.hypot((z := stft(x)).real, z.imag).log1p(),
    "stacked": lambda x: torch.stack([(z := stft(x)).real ** 2, z.imag**2]).sum(0).sqrt(),
    "decibels": lambda x: 20 * (stft(x, normalized=True) / 3).abs().clamp(min=1e-5).log10() - 4,
    "no last bin": lambda x: (BANK[:, :-1] @ stft(x)[:, :-1].abs() ** 2 + 1e-6).log(),
    "offset first": lambda x: (BANK @ (stft(x).abs() ** 2 / 64 + 1e-3)).log2(),
    "safe root": lambda x: (
        BANK @ (torch.view_as_real(stft(x)).square().sum(-1) + 1e-9).sqrt()
    ).log(),
    "weighted bins": lambda x: log_mel(stft(x).abs() ** 2 * MASK),
    "loudness curve": lambda x: (stft(x).abs() ** 2 * MASK + 1e-6).log(),
    "einsum": lambda x: torch.einsum("bft,mf->btm", stft(x).abs().square(), BANK).add(1e-6).log(),
    "bank as a layer": lambda x: F.conv1d(stft(x).abs() ** 2, BANK[..., None]).add(1e-6).log(),
    "two banks": lambda x: (stft(x).abs().square().mT @ BANK.T @ BANK[:4, :12].T + 1).log(),
    "energy": lambda x: stft(x).abs().square().mean(1).log(),
    "groups of bins": lambda x: (stft(x)[:, 1:].abs() ** 2).unflatten(1, (4, 8)).sum(2).log(),
    "short window": lambda x: stft(x, win_length=40, window=torch.hann_window(40)).abs(),
    "unfold": lambda x: fft.rfft(x.unfold(-1, 50, 20) * torch.hann_window(50), 64).abs(),
    "unfold and pad": lambda x: fft.rfft(F.pad(x.unfold(-1, 64, 20) * HANN, (0, 16))).abs(),
    "convolution": lambda x: log_mel(halves(conv(x, torch.cat([COS, -SIN])))),
    "positive sines": lambda x: log_mel(halves(conv(x, torch.cat([COS, SIN]), padding=32))),
    "two convolutions": lambda x: log_mel(conv(x, COS) ** 2 + conv(x, SIN) ** 2),
    "interleaved": lambda x: (
        conv(x, torch.stack([COS, SIN], 1).flatten(0, 1)).unflatten(1, (33, 2)).norm(dim=2)
    ),
    "some bins": lambda x: halves(conv(x, torch.cat([COS[2:20], SIN[2:20]]))).sqrt(),
    "short basis": lambda x: short_basis(x, 0),
    "centred short basis": lambda x: short_basis(x, 7),
    "column convolution": lambda x: halves(
        F.conv2d(x[:, None, :, None], torch.cat([COS, SIN])[:, None, :, None], stride=(16, 1))
    ).sqrt(),
    "matrix": lambda x: halves(x.unfold(-1, 64, 16) @ torch.cat([COS, SIN]).T, -1).sqrt(),
}

POWERS = {
    "magnitude": lambda x: (x[:, :100] ** 2 + x[:, 100:] ** 2 + 1e-12).sqrt(),
    "three axes": lambda x: (
        x[:, :5] ** 2 + 0.5 * x[:, 5:10] ** 2 + (3 * x[:, 10:15]) ** 2
    ).rsqrt(),
    "level": lambda x: 10 * (x * x).mean(-1).add(1e-9).log10(),
    "dot product": lambda x: torch.einsum("bi,bi->b", x, x).log(),
    "weighted": lambda x: (x.square() * torch.hann_window(200)).sum(-1).log(),
    "pooled frames": lambda x: F.avg_pool1d(x.square(), 40, 16, 20).mT.log(),
    "unfolded frames": lambda x: x.unfold(-1, 40, 16).square().mean(-1).sqrt(),
    "moved": lambda x: (x.square().T + 1e-6).log(),
    "across rows": lambda x: x.norm(dim=0),
    "sum of magnitudes": lambda x: x.view(2, 100, 2).norm(dim=2).mean(1).log(),
    "given spectra": lambda x: log_mel(halves(x[:, :198].reshape(2, 66, 3))),
}


def masked(x, **options):
    return torch.istft(stft(x, center=True, **options) * MASK, 64, 16, window=HANN, **options)


def pairs(x):
    return torch.complex(x[:, :40], x[:, 40:80])


OTHERS = {
    "centred": lambda x: stft(x, center=True),
    "both sides": lambda x: stft(x, onesided=False),
    "both sides' magnitude": lambda x: stft(x, onesided=False).abs().mT,
    "one row": lambda x: stft(x[0], window=None),
    "no FFT of this size": lambda x: torch.stft(x, 44, window=HANN[:44], return_complex=True),
    "its inverse": lambda x: torch.istft(torch.stft(x, 44, return_complex=True), 44, length=210),
    "mask": masked,
    "normalised mask": lambda x: masked(x, normalized=True),
    "length": lambda x: torch.istft(stft(x), 64, 16, window=HANN, length=100),
    "rfft": lambda x: fft.rfft(x, 128, norm="ortho"),
    "odd rfft": lambda x: fft.irfft(fft.rfft(x, 21), 21),
    "rfft of columns": lambda x: fft.rfft(x.T, dim=0),
    "irfft": lambda x: fft.irfft(pairs(x), 60, norm="forward"),
    "fft": lambda x: fft.fftshift(fft.fft(pairs(x)), -1),
    "ifft": lambda x: fft.ifft(pairs(x), norm="ortho") + fft.ifft(x, 40),
    "two axes": lambda x: fft.irfft2(fft.rfft2(x.view(2, 10, 20)) * 1j),
    "arithmetic": lambda x: (1 - (z := pairs(x)) * z.flip(0) / (z + 9j)) - x[:, :40] * 2j,
    "phase": lambda x: torch.polar((z := stft(x)).abs() * MASK, z.angle()),
    "atan2": lambda x: torch.atan2(x, x[:1].flip(1)) + torch.atan2(x, torch.tensor(2.0)),
    "polar": lambda x: torch.polar(x.abs(), x) + torch.exp(1j * x),
    "movement": lambda x: F.pad(torch.cat(pairs(x).chunk(2, 1)[::-1]).T, (1, 1), value=2.0).sum(0),
    "complex weights": lambda x: pairs(x) @ torch.polar(torch.ones(40, 3), ANGLES[:3, :40].T),
    "spectrum of a layer": lambda x: conv(x, torch.cat([SIN[1:], COS.flip(0)])),
    "mean over frames": lambda x: stft(x).abs().square().mean(-1).log(),
    "argument used twice": lambda x: (p := stft(x).abs() ** 2) / (p + 1),
    "signed layer": lambda x: (BANK - 0.1) @ stft(x).abs(),
    "difference of squares": lambda x: x[:, :100] ** 2 - x[:, 100:] ** 2,
    "product of neighbours": lambda x: (x[:, 1:] * x[:, :-1]).sum(-1),
    "sum of logarithms": lambda x: log_mel(stft(x).abs()).mean(1),
}

EVERY = SPECTROGRAMS | POWERS | OTHERS


def as_model(forward):
    def real(x):
        return torch.view_as_real(y.resolve_conj()) if (y := forward(x)).is_complex() else y

    return function(real)()


def operators_for(forward):
    """The decomposed graph's operators that compute, once its results are seen to be right."""
    x = torch.randn(2, 200, generator=torch.Generator().manual_seed(0))
    program = prepare(as_model(forward), (x,))
    decomposed = decompose(program)
    (wanted,), (got,) = (each.start()([x.numpy()]) for each in (program, decomposed))
    np.testing.assert_allclose(got, wanted, atol=2e-4 * np.abs(wanted).max())
    free = {"", "reshape", "permute", "slice", "constant_pad_nd", "cat"}
    return [name_of(node) for node in decomposed.module.graph.nodes if name_of(node) not in free]


@pytest.mark.parametrize("name", SPECTROGRAMS)
def test_a_spectrogram_is_one_operator(name):
    assert operators_for(SPECTROGRAMS[name]) == ["mcuflow::spectrogram"]


@pytest.mark.parametrize("name", POWERS)
def test_a_chain_of_squares_is_one_operator(name):
    assert operators_for(POWERS[name]) == ["mcuflow::power"]


@pytest.mark.parametrize("name", OTHERS)
def test_other_spellings_keep_their_values(name):
    assert operators_for(OTHERS[name])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", EVERY)
def test_each_spelling_is_right_in_integers(name):
    model = as_model(EVERY[name])
    samples = list(torch.randn(16, 2, 200, generator=torch.Generator().manual_seed(1)))
    build = mcu.compile(model, samples[0], "cortex-m4", samples, options={"activations": "int16"})
    got, wanted = build.run(samples[1], simulator="reference"), model(samples[1])
    is_fused = name not in OTHERS
    assert (got - wanted).norm() < (0.002 if is_fused else 0.02) * wanted.norm()


def test_a_basis_that_was_trained_further_stays_a_convolution():
    rows = torch.cat([COS, SIN]) + 0.01 * torch.randn(66, 64)
    assert operators_for(lambda x: halves(conv(x, rows)).sqrt()) == ["conv2d", "mcuflow::power"]


def test_an_unknown_complex_operator_is_named_with_its_line():
    with pytest.raises(ModelError, match=r"log \(on complex tensors\) at \w+.py:\d+"):
        operators_for(lambda x: stft(x).log())
