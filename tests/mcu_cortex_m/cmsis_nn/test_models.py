"""Whole models through the `cmsis-nn` backend."""

import functools

import numpy as np
import pytest
import torch

import mcu_core as mcu
from mcu_core.compiler.pipeline import build_graph
from mcu_core.testing.models import CASES, samples
from tests.support import mlperf
from tests.support.cmsis_nn import CORES, require_library

# Stock ExecuTorch 1.5.1 on the M55: the file without its unused constants, and the planned arena.
STOCK = {
    "ds_cnn": (40_800, 20_464),
    "resnet8": (93_100, 49_728),
    "mobilenet": (266_700, 73_728),
    "autoencoder": (278_000, 768),
}
MODELS = [
    pytest.param(name, marks=() if name in ("ds_cnn", "autoencoder") else pytest.mark.slow)
    for name in mlperf.NAMES
]


@functools.cache
def lowered(name, channels_last):
    calibration = mlperf.calibration(name)[:32]
    example = calibration[0]
    if channels_last and example.dim() == 4:
        example = example.contiguous(memory_format=torch.channels_last)
    return mcu.Pipeline(mlperf.model(name), (example,), calibration=calibration).lowered


def assert_same_bytes(build, simulator, inputs):
    with build.runner(simulator) as found, build.runner("reference") as expected:
        for x in inputs:
            np.testing.assert_array_equal(found.run(x.numpy()), expected.run(x.numpy()))


@pytest.mark.parametrize("simulator", ["pte", "qemu"])
@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("name", MODELS)
def test_mlperf_gives_the_references_bytes(name, core, simulator):
    if simulator == "qemu":
        require_library(core)
    build = build_graph(lowered(name, False), core, "cmsis-nn")
    assert build.fallbacks == []
    assert all(x.startswith("cortex_m::") for x in build.artifact("pte").details["operators"])
    assert_same_bytes(build, simulator, mlperf.calibration(name)[-3:])


@pytest.mark.parametrize("name", MODELS)
def test_mlperf_is_no_larger_than_stock(name):
    build = build_graph(lowered(name, True), "cortex-m55", "cmsis-nn", options={"io": "int8"})
    profile, (file_bytes, arena_bytes) = build.profile(simulator="pte"), STOCK[name]
    assert profile.flash_bytes <= 1.05 * file_bytes
    assert profile.arena_bytes <= 1.05 * arena_bytes


def compile_case(name):
    model, examples = CASES[name]()
    return mcu.compile(model, examples, "cortex-m4", samples(name, 64, 1), "cmsis-nn")


def test_a_fallback_names_its_operator_reason_and_line():
    (fallback,) = compile_case("mnist_log_softmax").fallbacks
    assert (fallback.artifact, fallback.operator) == ("pte", "log_softmax")
    assert "no integer log_softmax" in fallback.reason
    assert "log_softmax" in fallback.source


@pytest.mark.slow
def test_most_user_models_need_no_fallback():
    assert sum(not compile_case(name).fallbacks for name in CASES) >= 30


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize(
    ("pool", "shape"),
    [
        (torch.nn.AvgPool2d(8), (1, 3, 16, 16)),
        (torch.nn.AvgPool2d((9, 6), (4, 7)), (2, 5, 19, 23)),
        (torch.nn.AvgPool1d(64, 16), (1, 1, 200)),
        (torch.nn.AdaptiveAvgPool2d((None, 1)), (1, 4, 3, 70)),
    ],
)
def test_an_average_with_its_own_scale_stays_integer(pool, shape, core):
    inputs = torch.randn(32, *shape, generator=torch.Generator().manual_seed(0))
    pipeline = mcu.Pipeline(pool, (inputs[0],), core, inputs, backend="cmsis-nn")
    assert "resample" in pipeline.lowered.operator_counts()
    assert pipeline.build.fallbacks == []
    assert_same_bytes(pipeline.build, "pte", inputs[:3])
