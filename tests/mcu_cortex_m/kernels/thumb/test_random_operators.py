import shutil

import pytest

from mcu_core.testing.kernels import sample_operators
from tests.support.thumb import check, for_speed_and_size, on_both_cores

# The share of drawn operators that must get a kernel. Others are not int8, for example.
KINDS = {
    "conv2d": 1,
    "depthwise_conv2d": 1,
    "linear": 1,
    "conv_add": 0.6,
    "transpose_conv2d": 0.1,
    "lstm": 1,
    "gru": 1,
    "add": 0.5,
    "mul": 0.5,
    "max_pool": 0.8,
    "avg_pool": 0.8,
    "reduce_sum": 0.3,
    "reduce_max": 0.3,
    "transpose": 0.5,
}


# These run together, in one image for each core.
OTHER_KINDS = {
    "sequence_lstm": 0.2,
    "slice": 0.1,
    "concat": 0.5,
    "pad": 0.4,
    "ring_read": 0.1,
    "ring_push": 0.1,
}
DSP_KINDS = {
    "wide_conv2d": 1,
    "wide_depthwise_conv2d": 0.9,
    "wide_transpose_conv2d": 0.1,
    "wide_linear": 1,
    "wide_matmul": 1,
    "wide_max_pool": 0.8,
    "wide_avg_pool": 0.8,
    "wide_softmax": 1,
    "matmul": 1,
    "softmax": 0,
    "layer_norm": 0.9,
    "lookup": 0.8,
    "requantize": 0.6,
    "prelu": 0.8,
    "minimum": 0.8,
    "svdf": 1,
}


@on_both_cores
@for_speed_and_size
@pytest.mark.parametrize("count", [4, pytest.param(150, marks=pytest.mark.slow)])
def test_other_kinds(count, target, optimize):
    kinds = OTHER_KINDS | (DSP_KINDS if target == "cortex-m4" else {})
    ops = [op for kind in kinds for op in sample_operators(kind, count, seed=len(optimize))]
    assert check(ops, target, optimize).checked >= sum(kinds.values()) * count


def check_kind(kind, count, seed, target, optimize):
    report = check(sample_operators(kind, count, seed=seed), target, optimize)
    assert report.checked >= KINDS[kind] * count


@on_both_cores
@for_speed_and_size
@pytest.mark.parametrize("kind", KINDS)
def test_a_few(kind, target, optimize):
    check_kind(kind, 14, int(optimize == "size"), target, optimize)


@pytest.mark.slow
@on_both_cores
@for_speed_and_size
@pytest.mark.parametrize("kind", KINDS)
def test_many(kind, target, optimize):
    check_kind(kind, 200, 2, target, optimize)


def mixture():
    usual = [op for kind in KINDS for op in sample_operators(kind, 2, seed=3)]
    return usual + [sample_operators(kind, 1, seed=3)[0] for kind in OTHER_KINDS | DSP_KINDS]


@on_both_cores
@pytest.mark.skipif(not shutil.which("clang"), reason="clang is not installed")
def test_built_with_clang_and_interrupted(target):
    assert check(mixture(), target, compiler="clang", interrupts=True).checked >= 16


@pytest.mark.parametrize("target", ["cortex-m7", "cortex-m33", "cortex-m55"])
def test_other_cores_with_the_dsp_extension(target):
    assert check(mixture(), target).checked >= 16
