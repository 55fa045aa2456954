"""The generators' shared analysis, against brute force."""

import dataclasses

import numpy as np
import pytest

from mcu_core import ir
from mcu_core.ir.analysis.bounds import Requantization, accumulator_bounds, affine_sum
from mcu_core.ir.analysis.geometry import Axis, Geometry
from mcu_core.ir.fixed_point import wrap32
from mcu_core.ir.random.weighted import linear_of
from mcu_core.testing.kernels import Draw, sample_operators
from mcu_cortex_m.kernels.assembly import Assembly


def small_layers(count):
    return [linear_of(Draw(seed), (1, 2), 3) for seed in range(count)]


def test_bounds_are_reached_and_never_passed():
    pixels = np.stack(np.meshgrid(*[np.arange(-128, 128)] * 2), -1).reshape(-1, 2)
    for op in small_layers(10):
        sums = (pixels - op.input.zero_point) @ op.weights.T.astype(np.int64) + op.bias
        np.testing.assert_array_equal(accumulator_bounds(op), [sums.min(0), sums.max(0)])


def test_a_proof_holds_exactly_where_every_sum_agrees():
    verdicts = []
    for op in small_layers(40):
        by = Requantization(op)
        sums = np.minimum(by.low + np.arange((by.high - by.low).max() + 1)[:, None], by.high)

        def one_rounding(values, op=op):
            return np.floor(values * op.rescale.factor + 0.5) + op.output.zero_point

        equal = (np.clip(one_rounding(sums), *op.clamp) == op.finish(sums)).all(0)
        np.testing.assert_array_equal(by.agrees(one_rounding), equal)
        verdicts += list(equal)
    assert 10 < sum(verdicts) < len(verdicts) - 10


def test_nothing_is_proved_where_the_left_shift_wraps():
    op = dataclasses.replace(small_layers(1)[0], rescale=ir.Rescale.of(2.0**25))
    assert not Requantization(op).agrees(op.finish).any()


def test_an_affine_sum_equals_its_add_in_32_bits():
    found = [(op, form) for op in sample_operators("add", 30, seed=0) if (form := affine_sum(op))]
    a, b = np.ogrid[-128:128, -128:128]
    for op, form in found:
        total = wrap32(a * form.factors[0] + b * form.factors[1] + form.offset)
        np.testing.assert_array_equal(np.clip(total >> form.shift, *op.clamp), op.compute(a, b))
    assert 5 < len(found) < 30


def test_runs_share_their_taps():
    runs = Axis(inputs=6, outputs=6, size=3, before=1).runs()
    assert [(r.first, r.count, r.taps) for r in runs] == [
        (0, 1, (1, 2)),
        (1, 4, (0, 1, 2)),
        (5, 1, (0, 1)),
    ]


def test_a_lead_covers_the_rows_that_are_still_needed():
    axis = Axis(inputs=5, outputs=5, size=3, before=1)
    assert Geometry(1, axis, axis, 8, 8).lead(5, buffered=True) == 5 * 8
    assert Geometry(1, Axis(1, 1), Axis(9, 9), 8, 8).lead(2, buffered=True) == 0
    assert Geometry(1, Axis(1, 1), Axis(9, 9), 8, 8).lead(2) == 2 * 8


def test_functions_are_named_after_their_code():
    def function(value):
        asm = Assembly("int *output")
        asm.constant("r5", value)
        return asm.finish("model_store")

    assert function(1) == function(1)
    assert function(1).name != function(2).name
    assert "push {r5, lr}" in function(1).source


def test_running_out_of_registers_is_an_error():
    with pytest.raises(RuntimeError, match="'second'"):
        Assembly("int *first").take("second", ["r0"])
