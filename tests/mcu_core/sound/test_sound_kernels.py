"""The fixed-point transforms against NumPy's, and their C against the reference."""

import numpy as np
import pytest

from mcu_core.ir import Rescale, Tensor
from mcu_core.ir.fft import SPECTRUM_SHIFT, has_fft, plan_for
from mcu_core.ir.ops.sound import LARGEST_FRAME_POWER, WINDOW_ONE, Phase
from mcu_core.operators.sound.curves import fit_curve
from mcu_core.testing.kernels import PortableKernels, check_kernels, sample_operators
from tests.support.firmware import build_of

KINDS = ("stft", "inverse_stft", "spectrogram", "power", "phase")
SIZES = (16, 18, 30, 50, 256, 320, 400, 480, 512, 1024, 4096)


def loud_frames(size):
    """Noise, and the square waves that put the most into single bins."""
    turns = np.outer([0, 1, 3, size // 8, size // 4, size // 2], np.arange(size) + 0.25) / size
    squares = np.where(np.cos(2 * np.pi * turns) > 0, 32767, -32768)
    noise = np.random.default_rng(size).integers(-32768, 32768, (2, size))
    return np.concatenate([squares, -1 - squares, noise])


@pytest.mark.parametrize("size", SIZES)
def test_the_transform_is_within_a_few_steps_of_24_bits(size):
    plan, frames = plan_for(size), loud_frames(size) * WINDOW_ONE
    bins = plan.forward(frames)
    wanted = np.fft.rfft(frames) * plan.gain / 2**SPECTRUM_SHIFT
    assert np.abs(bins @ [1, 1j] - wanted).max() < 4
    assert (bins**2).sum((1, 2)).max() <= LARGEST_FRAME_POWER


@pytest.mark.parametrize("size", SIZES)
def test_the_inverse_is_within_a_small_part_of_an_input_step(size):
    plan = plan_for(size)
    bins = np.random.default_rng(size).choice([-32768, 32767], (3, size // 2 + 1, 2))
    got = plan.inverse(bins << 14) / (plan.gain * size / 2 * 2**14)
    assert np.abs(got - np.fft.irfft(bins @ [1, 1j])).max() < 0.03


def test_sizes_with_a_large_prime_factor_have_no_fft():
    assert not any(map(has_fft, (8, 44, 441, 882, 8192)))


def test_a_phase_is_within_two_steps_of_16_bits():
    pairs = (
        np.random.default_rng(0).integers(-32768, 32768, (4000, 2)) >> np.arange(4000)[:, None] % 16
    )
    x, y = Tensor("x", pairs.shape, "int16"), Tensor("y", (4000, 1), "int16")
    op = Phase(name="op", inputs=(x,), outputs=(y,), rescale=Rescale.of(1 / 4), clamp=y.limits)
    assert np.abs(op.run([pairs])[0].ravel() - np.angle(pairs @ [1, 1j]) / np.pi * 2**14).max() < 2


def test_a_curve_follows_a_logarithm_over_all_64_bits():
    curve = fit_curve(lambda p: 1e6 * np.log(p + 1), 2**64 - 1, (0, 2**29), (1000, 0))
    values = np.append((2 ** np.linspace(0, 63.99, 5000)).astype(np.uint64), np.uint64(0))
    assert np.abs(curve(values) - 1e6 * np.log(values + 1.0)).max() <= 1001


@pytest.mark.parametrize(
    ("target", "library"),
    [
        ("cortex-m4", PortableKernels()),
        ("cortex-m55", None),
        pytest.param("cortex-m0plus", None, marks=pytest.mark.slow),
    ],
)
def test_kernels_give_the_references_bytes(target, library):
    build_of(target=target)  # skips without the tools
    ops = [op for kind in KINDS for op in sample_operators(kind, 5, seed=len(target))]
    for op in ops:
        op.check()
    assert check_kernels(ops, target, library).checked == len(ops)
