"""The Cortex-M0+ kernels, on a board that traps unaligned accesses."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from mcu_core import ir
from mcu_core.ir.analysis.bounds import Requantization, filters_of
from mcu_core.ir.random.elementwise import add_of
from mcu_core.ir.random.weighted import conv2d_of, depthwise_conv2d_of, linear_of
from mcu_core.testing.kernels import Draw, sample_operators
from mcu_cortex_m.kernels.thumb1.addition import Adder
from mcu_cortex_m.kernels.thumb1.assembly import Thumb1Style
from mcu_cortex_m.kernels.thumb1.products import Products
from mcu_cortex_m.kernels.thumb1.requantize import Estimating
from tests.support.thumb import check, for_speed_and_size, like_trained, same, with_residual

CORE = "cortex-m0plus"
STYLE = Thumb1Style("", False, False)
# The share of drawn operators that must get a kernel.
KINDS = {
    "conv2d": 1,
    "depthwise_conv2d": 0.9,
    "linear": 1,
    "conv_add": 0.6,
    "transpose_conv2d": 0.1,
    "add": 0.5,
}


@for_speed_and_size
@pytest.mark.parametrize("count", [8, pytest.param(200, marks=pytest.mark.slow)])
def test_random_operators(count, optimize):
    ops = [op for kind in KINDS for op in sample_operators(kind, count, seed=len(optimize))]
    assert check(ops, CORE, optimize).checked >= sum(KINDS.values()) * count


@pytest.mark.skipif(not shutil.which("clang"), reason="clang is not installed")
def test_built_with_clang_and_interrupted():
    ops = [op for kind in KINDS for op in sample_operators(kind, 2, seed=3)]
    assert check(ops, CORE, compiler="clang", interrupts=True).checked >= 8


def test_offsets_and_branches_beyond_the_short_encodings():
    draw = Draw(2)
    ops = [
        depthwise_conv2d_of(draw, (1, 4, 70, 64), same(3)),
        depthwise_conv2d_of(draw, (1, 3, 7, 1100), same(3, stride=2)),
        depthwise_conv2d_of(draw, (1, 1, 1, 8), same(3)),
        depthwise_conv2d_of(draw, (1, 300, 7, 3), same(7), multiplier=2),
        depthwise_conv2d_of(draw, (1, 1, 90, 5), ir.Window((1, 31), padding=(0, 0, 15, 15))),
        conv2d_of(draw, (1, 3, 4, 600), 15, same(3)),
        conv2d_of(draw, (1, 3, 6, 601), 9, same(3, dilation=2)),
    ]
    ops = [*map(like_trained, ops)]
    ops.append(with_residual(draw, like_trained(conv2d_of(draw, (1, 2, 3, 600), 601, same(1)))))
    ops.append(add_of(draw, draw.tensor((3, 700, 1)), draw.tensor((3, 1, 600)), "int8"))
    assert check(ops, CORE).checked == len(ops)


@pytest.mark.parametrize("relu", [True, False])
def test_an_estimate_is_right_for_every_sum_or_says_that_it_is_unsure(relu):
    op = like_trained(linear_of(Draw(0), (9, 24), 6), relu=relu)
    exact = Requantization(op)
    sums = np.clip(np.arange(exact.low.min(), exact.high.max() + 1)[:, None], exact.low, exact.high)
    span, slope, margin, origin, _ = Estimating(exact, 0 * exact.low).words.T
    counted = sums - origin
    inside = (counted >= 0) & (counted <= span)
    unsure = inside & ((counted * slope << 8) % 2**32 <= margin)
    estimate = np.where(inside, counted * slope >> 24, 255 * (counted > 0)) - 128
    assert ((estimate == op.finish(sums)) | unsure).all()
    assert 0 < unsure.sum() < 0.03 * inside.sum()


def test_exact_halves_and_rescales_that_have_no_estimate():
    op = like_trained(linear_of(Draw(0), (203, 5), 7), relu=False)
    op = replace(op, weights=op.weights // 16, bias=op.bias // 16)
    factors = [1 / 16], [3 / 64, 1 / 8, 1e-9, 1e-20], [0.75, 3.0], [1 / 16, 2.0**20]
    ops = [replace(op, rescale=ir.Rescale.of(np.resize(each, 7))) for each in factors]
    assert check(ops, CORE).checked == len(ops)


def test_sums_at_the_limit_of_24_bits():
    """The input patterns include all 127, which is 255 in scratch."""
    ops = []
    for depth in (259, 260):
        op = linear_of(Draw(0), (4, depth), 12)
        signs = np.array([1, -1, -1, 1, 1, 1, 1, 1, -1, -1, -1, -1], np.int8)
        weights = np.outer(signs, np.full(depth, 127, np.int8))
        scale = ir.Rescale.of(2.0**-17)
        ops.append(replace(op, weights=weights, bias=0 * op.bias, rescale=scale, clamp=(-128, 127)))
    assert [Products(filters_of(op), None, False, STYLE).packed for op in ops] == [True, False]
    assert check(ops, CORE).checked == 2


def test_an_add_that_needs_tables():
    draw = Draw(0)
    op = add_of(draw, draw.tensor((4099,)), draw.tensor((4099,)), "int8")
    scales = ir.Rescale.of(0.5), ir.Rescale.of(-0.137)
    op = replace(op, input_rescales=scales, left_shift=3, rescale=ir.Rescale.of(0.17))
    assert Adder(op, STYLE).form is None
    assert check([op], CORE).checked == 1
