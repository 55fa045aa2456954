"""Graphs that Vela 5.2.0 compiles wrongly. Each test passes once Vela is fixed."""

import subprocess
import sys
from itertools import product

import pytest

from mcu_simulators.npu.errors import StreamError
from tests.simulators.npu.tosa_cases import weights_from_an_input
from tests.simulators.npu.tosa_graph import MAIN_NPUS, PROPAGATE, assert_matches, build


@pytest.mark.xfail(raises=AssertionError, reason="Vela sets double rounding for the shift")
@pytest.mark.parametrize("npu", ["ethos-u55-128", "ethos-u65-256"])
def test_right_shift_without_rounding(npu):
    def shift(g):
        return g.op(
            "ARITHMETIC_RIGHT_SHIFT", [g.input((32,), "int32"), g.constant([1], "int32")], False
        )

    assert_matches(build(shift), npu)


@pytest.mark.xfail(raises=AssertionError, reason="Vela gives every channel the first one's scale")
def test_per_channel_scales_with_weights_from_an_input():
    assert_matches(build(lambda g: weights_from_an_input(g, per_channel=True)), "ethos-u85-256")


@pytest.mark.xfail(raises=StreamError, reason="Vela merges the transposes and loses the output")
@pytest.mark.parametrize("npu", MAIN_NPUS)
def test_an_output_that_is_also_transposed_back(npu):
    def there_and_back(g):
        there = g.op("TRANSPOSE", [g.input((1, 4, 5, 3))], [0, 3, 1, 2], shape=(1, 3, 4, 5))
        back = g.op("TRANSPOSE", [there], [0, 2, 3, 1], shape=(1, 4, 5, 3))
        return [there, g.pool("MAX_POOL2D", back, (2, 2))]

    assert_matches(build(there_and_back), npu)


@pytest.mark.xfail(raises=AssertionError, reason="Vela replaces the larger factor by 2**19")
def test_add_with_two_different_whole_factors():
    def add(g):
        terms = [g.rescale(g.input((1, 4, 4, 8)), factor, "int32") for factor in (4.0, 1.0)]
        return g.rescale(g.op("ADD", terms), 0.2)

    assert_matches(build(add), "ethos-u55-128")


def sliced(g, *leading):
    """The last four of seven channels."""
    start, shape = [0] * len(leading) + [3], (*leading, 4)
    return g.op("SLICE", [g.input((*leading, 7)), g.sizes(start), g.sizes(shape)], shape=shape)


def maximum_of_a_slice(g):
    return g.op("REDUCE_MAX", [sliced(g, 2, 5)], 2, PROPAGATE, shape=(2, 5, 1))


def sum_of_a_slice(g):
    return g.op("REDUCE_SUM", [g.rescale(sliced(g, 1, 2, 5), 1.0, "int32")], 3, shape=(1, 2, 5, 1))


def padded_convolution_of_a_sliced_batch(g):
    return g.conv(sliced(g, 2, 3, 3), None, pad=(1, 1, 1, 1))


def padded_pool_of_a_sliced_batch(g):
    shape = (2, 6, 7, 8)
    part = g.op("SLICE", [g.input((2, 6, 8, 8)), g.sizes([0] * 4), g.sizes(shape)], shape=shape)
    return g.pool("MAX_POOL2D", part, (2, 2), (3, 3), (1, 1, 1, 0))


def int32_rescale_of_a_slice(g):
    return g.rescale(sliced(g, 2, 5), 5000.7, "int32")


def int32_rescale_of_a_concatenation(g):
    parts = [g.input((1, 4, 5, 1)), g.input((1, 4, 5, 1))]
    return g.rescale(g.op("CONCAT", parts, 3, shape=(1, 4, 5, 2)), 5000.7, "int32")


def int32_rescale_before_padding(g):
    narrow = g.rescale(g.input((2, 4), "int32", (-999, 999)), 0.1)
    return g.op("PAD", [narrow, g.sizes([1, 0, 0, 0]), g.constant([0], "int8")], shape=(3, 4))


def product_of_a_slice(g):
    operands = [sliced(g, 2, 5), g.input((2, 4, 3)), *[g.constant([0], "int8")] * 2]
    return g.op("MATMUL", operands, shape=(2, 5, 3), dtype="int32")


def maximum_in_a_concatenation(g):
    maximum = g.op("REDUCE_MAX", [g.input((1, 3, 5, 4))], 3, PROPAGATE, shape=(1, 3, 5, 1))
    return g.op("CONCAT", [g.input(maximum.shape), maximum], 3, shape=(1, 3, 5, 2))


@pytest.mark.xfail(raises=(AssertionError, StreamError), reason="Vela loses the part's offsets")
@pytest.mark.parametrize(
    ("case", "npu"),
    [
        *product([maximum_of_a_slice, sum_of_a_slice, maximum_in_a_concatenation], MAIN_NPUS),
        *product([padded_convolution_of_a_sliced_batch, padded_pool_of_a_sliced_batch], MAIN_NPUS),
        *product([product_of_a_slice, int32_rescale_of_a_concatenation], MAIN_NPUS[:2]),
        *product([int32_rescale_of_a_slice, int32_rescale_before_padding], MAIN_NPUS[:2]),
    ],
)
def test_part_of_a_larger_tensor(case, npu):
    assert_matches(build(case), npu)


@pytest.mark.xfail(raises=AssertionError, reason="Vela drops the table")
def test_clamp_transpose_and_table():
    def chain(g):
        clamped = g.op("CLAMP", [g.input((1, 2, 6, 9))], [0], [100], PROPAGATE)
        moved = g.op("TRANSPOSE", [clamped], [0, 3, 1, 2], shape=(1, 9, 2, 6))
        return g.op("TABLE", [moved, g.constant(g.random(256), "int8")], shape=moved.shape)

    assert_matches(build(chain), "ethos-u85-256")


@pytest.mark.xfail(raises=subprocess.CalledProcessError, reason="Vela crashes")
def test_large_int16_kernel_on_the_smallest_u85(tmp_path):
    graph = build(lambda g: g.conv(g.input((1, 10, 10, 64), "int16"), 8, (9, 9)))
    (tmp_path / "graph.tosa").write_bytes(graph.tosa)
    vela = [sys.executable, "-m", "ethosu.vela", "graph.tosa", "--output-format=raw"]
    subprocess.run([*vela, "--accelerator-config=ethos-u85-128"], cwd=tmp_path, check=True)
