import numpy as np
import pytest

from mcu_core import ir
from mcu_core.ir.analysis.bounds import Requantization
from mcu_core.ir.analysis.line_fit import _first_multiple, fit_lines

REACH = 150_000


def requantization(factors, zero_point=-128, clamp=(-128, 127), bounds=(-REACH, REACH)):
    x = ir.Tensor("x", (len(factors),), "int32")
    y = ir.Tensor("y", x.shape, zero_point=zero_point)
    rescale = ir.Rescale.of(factors)
    op = ir.Requantize(name="op", inputs=(x,), outputs=(y,), rescale=rescale, clamp=clamp)
    return Requantization(op, bounds)


def assert_equal_everywhere(exact, lines, bias=0):
    sums = np.arange(exact.low[0], exact.high[0] + 1)[:, None]
    high = ((sums - bias + lines.offset) * lines.multiplier) >> 32
    found = np.clip((high + lines.addend) >> lines.shift, *exact.clamp)
    np.testing.assert_array_equal(found, exact.op.finish(sums))
    assert max(abs(lines.addend).max(), lines.multiplier.max()) < 2**31


@pytest.mark.parametrize(("zero_point", "clamp"), [(-128, (-128, 127)), (5, (5, 90))])
def test_a_relu_layer_shares_one_shift(zero_point, clamp):
    random = np.random.default_rng(0)
    exact = requantization([*2 ** random.uniform(-9, -6, 14), 2**-7, 3 * 2**-9], zero_point, clamp)
    bias = random.integers(-50_000, 50_000, 16)
    lines = fit_lines(exact, bias)
    assert len(set(lines.shift)) == 1
    assert_equal_everywhere(exact, lines, bias)


def test_far_apart_channels_keep_their_own_shifts():
    exact = requantization(
        [0.49, *2 ** np.random.default_rng(1).uniform(-13, -12, 8)], bounds=(0, 10**6)
    )
    lines = fit_lines(exact, max_shift=13)
    assert len(set(lines.shift)) > 1
    assert_equal_everywhere(exact, lines)


def test_a_dead_channel_with_a_huge_bias_has_a_small_offset():
    bias = 2**30
    exact = requantization([1e-8, 1e-20], bounds=(bias - REACH, bias + REACH))
    lines = fit_lines(exact, bias)
    assert abs(lines.offset).max() <= 2**21
    assert_equal_everywhere(exact, lines, bias)


@pytest.mark.parametrize(
    "exact",
    [
        pytest.param(requantization([2**-7], zero_point=0), id="negative halves round down"),
        pytest.param(requantization([0.75]), id="no right shift"),
        pytest.param(requantization([0.01], bounds=(0, 2**31)), id="the sum wraps"),
    ],
)
def test_no_line(exact):
    assert fit_lines(exact) is None


def test_first_multiple_matches_a_search():
    modulus = 32
    for step in range(modulus):
        for low in range(modulus):
            for high in range(low, modulus):
                hits = (n for n in range(modulus) if low <= n * step % modulus <= high)
                assert _first_multiple(step, modulus, low, high) == next(hits, None)
