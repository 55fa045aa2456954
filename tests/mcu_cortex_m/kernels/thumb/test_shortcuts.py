"""Each shortcut is taken where it is proved, and the general path is right beside it."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from mcu_core import ir
from mcu_core.ir.random.elementwise import add_of
from mcu_core.ir.random.weighted import depthwise_conv2d_of, linear_of
from mcu_core.testing.kernels import Draw
from mcu_cortex_m.kernels.thumb.elementwise import (
    AffineAdder,
    ComputedAdder,
    TableAdder,
    combiner_for,
)
from mcu_cortex_m.kernels.thumb.emit import Style
from mcu_cortex_m.kernels.thumb.requantize import General, OneRounding, TwoRoundings, for_weighted
from tests.support.thumb import check, for_speed_and_size, like_trained, on_both_cores


def templates():
    """One for each generator that requantizes. Small weights make exact halves common."""
    draw, window = Draw(0), ir.Window((3, 3), padding=(1, 1, 1, 1))
    ops = [
        linear_of(draw, (203, 5), 7),
        linear_of(draw, (1, 5), 301),
        depthwise_conv2d_of(draw, (1, 9, 13, 7), window),
    ]
    return [
        replace(op, weights=op.weights // 16, bias=op.bias // 16) for op in map(like_trained, ops)
    ]


def requantizing(op, factors, zero_point, clamp=(-128, 127), bias=0):
    factors = np.resize(factors, op.output.shape[-1])
    output = replace(op.output, zero_point=zero_point)
    return replace(
        op,
        rescale=ir.Rescale.of(factors),
        outputs=(output,),
        clamp=clamp,
        bias=op.bias + np.int32(bias),
    )


@on_both_cores
@pytest.mark.parametrize(
    ("form", "cases"),
    [
        (OneRounding, [([1 / 16], -128), ([0.03, 0.11, 1 / 8], -128), ([0.05], 9, (9, 70))]),
        (
            TwoRoundings,
            [([1 / 16], 0), ([3 / 64, 1 / 8, 1e-9, 1e-20], -7), ([1 / 8], 20, (-90, 60))],
        ),
        (
            General,
            [
                ([0.75, 1 / 16], 0),
                ([3.0], 5),
                ([1 / 16, 2.0**20], -128),
                ([2**-24], 0, (-128, 127), 2**31 - 900),
            ],
        ),
    ],
)
def test_forms_of_requantization(form, cases, target):
    ops = [requantizing(op, *case) for op in templates() for case in cases]
    assert {type(for_weighted(op, dsp=True)) for op in ops} == {form}
    assert check(ops, target).checked == len(ops)


@on_both_cores
@for_speed_and_size
def test_sums_at_the_limit_of_24_bits(target, optimize):
    """The input patterns include all -128 and all 127, which reach these weights' bounds."""
    ops = []
    for rows, depth in product((1, 9), (516, 517, 2000)):
        op = linear_of(Draw(0), (rows, depth), 10)
        signs = np.array([1, -1, -1, 1, 1, 1, -1, -1, -1, 1], np.int8)
        op = replace(
            op,
            inputs=(replace(op.input, zero_point=0),),
            weights=np.outer(signs, np.full(depth, 127, np.int8)),
            bias=np.zeros(10, np.int32),
        )
        ops.append(requantizing(op, [2.0**-16 * 400 / depth], 0))
    assert [for_weighted(op, dsp=True).packable for op in ops] == [True, False, False] * 2
    assert check(ops, target, optimize).checked == 6


@on_both_cores
@for_speed_and_size
def test_forms_of_add(target, optimize):
    draw = Draw(0)
    op = add_of(draw, draw.tensor((4099,), zero_point=-3), draw.tensor((4099,), zero_point=8))
    op = replace(op, outputs=(replace(op.output, zero_point=0),), clamp=(-128, 127))
    half = ir.Rescale.of(0.5)
    ops = [
        replace(op, input_rescales=(half, ir.Rescale.of(0.25)), rescale=ir.Rescale.of(2.0**-18)),
        # With so few extra bits, the rounding of each input shows in the result.
        replace(
            op,
            input_rescales=(half, ir.Rescale.of(-0.137)),
            left_shift=3,
            rescale=ir.Rescale.of(0.17),
        ),
    ]
    forms = [type(combiner_for(op, Style("", True, optimize == "size"))) for op in ops]
    assert forms == [AffineAdder, ComputedAdder if optimize == "size" else TableAdder]
    assert check(ops, target, optimize).checked == 2
