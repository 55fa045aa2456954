"""The kernels for int16 activations and 4-bit weights, at the limits of their shortcuts."""

from dataclasses import replace

import numpy as np
import pytest

from mcu_core import ir
from mcu_core.ir.ops import wide
from mcu_core.ir.random.draw import Draw
from mcu_core.ir.random.weighted import conv2d_of, depthwise_conv2d_of, linear_of
from mcu_core.ir.random.wide import widened
from mcu_core.testing.kernels import sample_operators
from tests.support.helium import AlignmentChecked, check

SAME = ir.Window((3, 3), padding=(1, 1, 1, 1))


def with_4_bits(op):
    return replace(op, weights=op.weights >> 4, weight_bits=4)


@pytest.mark.parametrize("count", [3, pytest.param(60, marks=pytest.mark.slow)])
def test_packed_weights(count):
    kinds = ("conv2d", "linear", "transpose_conv2d", "wide_conv2d", "wide_linear")
    ops = [with_4_bits(op) for kind in kinds for op in sample_operators(kind, count, seed=8)]
    ops.append(with_4_bits(conv2d_of(Draw(8), (1, 2, 5, 80), 7, SAME)))
    # The sums are a sixteenth of what the rescales were drawn for.
    ops = [replace(op, rescale=replace(op.rescale, shift=op.rescale.shift + 2)) for op in ops]
    assert check(ops, library=AlignmentChecked).checked >= 4 * count


def wide_layer(twin, kind, weights, factor, bias=0):
    op = widened(Draw(0), twin, kind, ("int16", "int16"))
    return replace(
        op,
        weights=np.broadcast_to(weights, op.weights.shape).astype(np.int8),
        bias=np.full(op.bias.shape, bias, np.int64),
        rescale=ir.Rescale.of(factor),
        clamp=(-32768, 32767),
    )


def test_sums_on_both_sides_of_32_bits():
    """512 products of -128 and -32768 are the first that int32 cannot hold."""
    draw = Draw(9)
    ops = [
        wide_layer(linear_of(draw, (rows, depth), 5), wide.WideLinear, -128, 2.0**-12, bias)
        for rows, depth in ((1, 511), (2, 512), (3, 1100))
        for bias in (0, 12345 - depth * 2**22, depth * 128 * 32767)
    ]
    window = ir.Window((1, 3))
    twin = depthwise_conv2d_of(draw, (1, 1, 4, 9), window)
    ops += [wide_layer(twin, wide.WideDepthwiseConv2d, 127, 0.01, b) for b in (2**31 - 1, 2**33)]
    assert not check(ops, library=AlignmentChecked).declined


def test_a_sum_past_32_bits_that_escapes_the_clamp_is_declined():
    op = wide_layer(linear_of(Draw(9), (1, 1100), 4), wide.WideLinear, 127, 2.0**-20)
    assert check([op]).declined == (op,)


def test_depthwise_weights_of_minus_128():
    """Two of their products with -128 add up to 2**15."""
    op = depthwise_conv2d_of(Draw(6), (1, 1, 5, 16), ir.Window((1, 4)))
    bias = np.full(16, -512 * (128 + op.input.zero_point), np.int32)
    weights = np.full_like(op.weights, -128)
    op = replace(op, weights=weights, bias=bias, rescale=ir.Rescale.of(0.5), clamp=(-128, 127))
    assert check([op]).checked == 1


@pytest.mark.parametrize(("kind", "dtype"), [(ir.AvgPool, "int8"), (wide.WideAvgPool, "int16")])
def test_means_of_many_values(kind, dtype):
    """Each size is next to one from which the division takes another form."""
    draw, ops = Draw(10), []
    for taps in (180, 182, 2896, 2898):
        x = draw.tensor((1, 1, taps + 1, 5), dtype)
        y = draw.like(x, (1, 1, 2, 5))
        ops.append(kind(name="op", inputs=(x,), outputs=(y,), window=ir.Window((1, taps))))
    assert check(ops, library=AlignmentChecked).checked == 4


@pytest.mark.parametrize("zero_point", [-128, 0, 5])
def test_matmul_takes_each_kind_of_zero_point(zero_point):
    draw, ops = Draw(11), []
    for depth in (8, 13, 16, 17, 70):
        left, right = draw.tensor((2, 3, depth), zero_point=zero_point), draw.tensor((2, 9, depth))
        rescale = ir.Rescale.of(0.005 / depth)
        outputs = (draw.tensor((2, 3, 9), zero_point=0),)
        ops.append(ir.Matmul(name="op", inputs=(left, right), outputs=outputs, rescale=rescale))
    assert check(ops, library=AlignmentChecked).checked == 5
