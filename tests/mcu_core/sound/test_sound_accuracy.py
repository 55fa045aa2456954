"""Whole front ends, on sound that is sometimes loud and often quiet."""

import math

import pytest
import torch
import torch.nn.functional as F

import mcu_core as mcu
from mcu_core.ir.storage import load_graph
from mcu_core.testing.cases.base import function
from tests.support.firmware import build_of


def voices(count, length, seed):
    """Harmonics that fall by 12 dB an octave, and swell from 40 dB down, in a little noise."""
    random, time = torch.Generator().manual_seed(seed), torch.arange(length) / 16000
    pitches = 100 + 200 * torch.rand(count, 1, 1, generator=random)
    harmonics = torch.arange(1, 25)[:, None]
    tones = ((2 * math.pi * pitches * harmonics * time).sin() / harmonics**2).sum(1)
    loud = 0.4 * tones * torch.logspace(-2, 0, length)
    return list((loud + 2e-4 * torch.randn(count, length, generator=random))[:, None])


def mel_bank(bins, bands=40):
    edges = 700 * (10 ** (torch.linspace(31, 2840, bands + 2) / 2595) - 1)
    hertz = torch.linspace(0, 8000, bins)[:, None]
    rising, falling = (
        (hertz - edges[:-2]) / edges.diff()[:-1],
        (edges[2:] - hertz) / edges.diff()[1:],
    )
    return torch.minimum(rising, falling).clamp(min=0)


def spectra(x, size, hop, center=False):
    window = torch.hann_window(size)
    return torch.stft(x, size, hop, window=window, center=center, return_complex=True)


def decibels(power):
    return 10 * (power + 1e-6).log10()


def log_mel(size, hop, center=False):
    return lambda x: decibels(
        (spectra(x, size, hop, center).abs() ** 2).mT @ mel_bank(size // 2 + 1)
    )


def compiled(forward, length=4000, **more):
    samples = voices(16, length, 0)
    return mcu.compile(function(forward)(), samples[0], "cortex-m4", samples, **more)


def errors(forward, build):
    samples = voices(3, build.inputs[0].shape[-1], 1)
    return torch.cat([build.run(x, simulator="reference") - forward(x) for x in samples])


def kinds(build):
    return set(load_graph(build.artifact("integer-graph")).operator_counts()) - {"reshape"}


@pytest.mark.parametrize(
    "size", [400, *(pytest.param(x, marks=pytest.mark.slow) for x in (256, 320, 480, 1024))]
)
def test_log_mel_is_right_in_quiet_bands_too(size):
    forward = log_mel(size, 160, center=True)
    build = compiled(forward)
    assert errors(forward, build).abs().mean() < 0.3
    assert "gather" not in kinds(build)


def test_a_second_of_log_mel_fits_its_budget():
    build_of(target="cortex-m4")  # skips without the tools
    build = compiled(log_mel(512, 320), 16000)
    profile = build.profile("qemu")
    assert kinds(build) == {"spectrogram"}
    assert profile.instructions <= 1_500_000
    assert profile.flash_bytes <= 10_000


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: decibels(F.avg_pool1d(x * x, 400, 160)),
        lambda x: decibels(x[:, 1:] ** 2 + (0.3 * x[:, :-1].tanh()) ** 2),
    ],
    ids=["frames", "two scales"],
)
def test_a_level_without_an_fft_is_right_when_quiet(forward):
    build = compiled(forward, options={"activations": "int16"})
    assert errors(forward, build).abs().mean() < 0.05


@pytest.mark.parametrize("by_phase", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_filter_on_the_spectrum_returns_to_sound(by_phase):
    def forward(x):
        z, gains = spectra(x, 320, 80, center=True), torch.linspace(1, 0.1, 161)[:, None]
        z = torch.polar(z.abs() * gains, z.angle()) if by_phase else z * gains
        return torch.istft(z, 320, 80, window=torch.hann_window(320))

    build = compiled(forward, options={"activations": "int16"})
    size = forward(voices(1, 4000, 1)[0]).std()
    assert 20 * math.log10(size / errors(forward, build).std()) > 55


def test_training_sees_the_front_end_as_it_will_run_and_leaves_it_alone():
    forward, samples = log_mel(256, 160), voices(4, 1000, 0)
    trainable = mcu.prepare_qat(function(forward)(), samples[0])
    assert not list(trainable.parameters())
    assert (trainable(torch.cat(samples)) - forward(torch.cat(samples))).abs().mean() < 0.3


def test_a_stream_transforms_only_the_new_frame():
    forward, (sound,) = log_mel(256, 160), voices(1, 4096, 1)
    build = compiled(forward, 4096, stream=mcu.Stream(1, 160))
    graph = load_graph(build.artifact("integer-graph"))
    assert [op.output.size for op in graph.ops if op.kind == "spectrogram"] == [40]
    with build.runner("reference") as runner:
        *_, last = map(runner.run, F.pad(sound, (64, 0)).split(160, 1))
    assert (last - forward(sound)).abs().mean() < 0.3


def test_16_bit_samples_keep_their_bits_on_the_way_to_the_fft():
    def forward(pcm):
        x = pcm.float() / 32768
        return log_mel(256, 160)(x[:, 1:] - 0.97 * x[:, :-1])

    samples = [(x * 32768).short() for x in voices(16, 1000, 0)]
    build = mcu.compile(function(forward)(), samples[0], "cortex-m4", samples)
    quiet = samples[0] // 10
    assert (build.run(quiet, simulator="reference") - forward(quiet)).abs().mean() < 0.5
