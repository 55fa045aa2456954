"""The DSP library's Fourier transforms, bands and curves, against the reference."""

import numpy as np
import pytest

from mcu_core.ir import Rescale, Tensor
from mcu_core.ir.ops.power import LARGEST_ENTRY, Bands, Curve
from mcu_core.ir.ops.sound import WINDOW_ONE, Spectrogram, Stft
from mcu_core.testing.kernels import sample_operators
from tests.support.thumb import check


def framing(size, length):
    """Two frames, of which the second starts between two words."""
    window = np.random.default_rng(size).choice([-WINDOW_ONE, 1234, WINDOW_ONE], length)
    fields = {"size": size, "hop": 3, "window": window.astype(np.int16)}
    return {"name": "op", "inputs": (Tensor("x", (1, length + 3), "int16"),), **fields}


def jagged(first, octaves, bits, low, high):
    """Neighbouring entries are far apart, so that a wrong entry or share shows."""
    table = np.random.default_rng(bits).integers(low, high + 1, (octaves << bits) + 2)
    return Curve(table.astype(np.int32), first, bits)


@pytest.mark.parametrize("target", ["cortex-m4", pytest.param("cortex-m7", marks=pytest.mark.slow)])
def test_random_transforms(target):
    ops = [op for kind in ("stft", "spectrogram") for op in sample_operators(kind, 12, seed=1)]
    fitting = [op for op in ops if op.size % 8 == 0][:12]
    assert set(check(fitting, target).kernels) == {"dsp_stft", "dsp_spectrogram"}


@pytest.mark.slow
def test_sizes_on_both_sides_of_the_reach_of_an_offset():
    ops = []
    for size, length in ((16, 1), (24, 23), (1024, 1024), (2048, 2047), (4000, 9), (4096, 4096)):
        y = Tensor("y", (1, 2, size // 2 + 1, 2), "int16")
        fields = {"outputs": (y,), "rescale": Rescale.of(1 / 16), "clamp": y.limits}
        ops.append(Stft(**framing(size, length), **fields))
    assert check(ops, "cortex-m4").checked == len(ops)


def test_curves_and_bands_at_their_limits():
    spans = {
        "starts": np.array([0, 16, 3, 5], np.uint16),
        "lengths": np.array([17, 1, 0, 2], np.uint16),
        "weights": np.linspace(1, 2**15 - 1, 20).astype(np.uint16),
        "offsets": np.array([0, 2**32 - 1, 2**62, 1], np.int64),
    }
    rooted = Bands(**spans, root=jagged(20, 24, 2, 0, LARGEST_ENTRY))
    ops = []
    for bands in (None, Bands(**spans), rooted):
        for first, octaves, bits in ((0, 64, 0), (0, 64, 8), (38, 6, 3), (40, 0, 1)):
            y = Tensor("y", (1, 2, 4 if bands else 17), "int16")
            curve = jagged(first, octaves, bits, -(2**23), 2**23)
            ops.append(Spectrogram(**framing(32, 32), outputs=(y,), bands=bands, curve=curve))
            ops[-1].check()
    assert check(ops, "cortex-m4").checked == len(ops)
