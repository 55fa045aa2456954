"""Whole models: the example networks, MLPerf Tiny and a full MobileNetV2."""

import numpy as np
import pytest
import torch

import mcu_core as mcu
from mcu_core.testing.models import CASES, STATEFUL, Input, samples
from tests.support import mlperf, real
from tests.support.ethos_u import (
    FOUR_BIT_CYCLES,
    TFLITE,
    U55,
    U65,
    U85,
    assert_same_bytes,
    errors,
    mobilenet_v2,
    partitions,
)
from tests.support.stages import draw

QUICK = {("argmax", U55), ("embedding_tokens", U55), ("gru_cell_explicit_state", U65)}


def matrix(names, targets):
    return [
        pytest.param(name, target, marks=() if (name, target) in QUICK else pytest.mark.slow)
        for name in names
        for target in targets
    ]


@pytest.mark.parametrize(("name", "target"), matrix(CASES, [U55, U65, U85]))
def test_example_network_is_right_and_on_the_npu(name, target, qemu):
    model, example = CASES[name]()
    build = mcu.compile(model, example, target, samples(name, 256, 1))
    fresh = samples(name, 200 if name in STATEFUL else 32, 2)
    assert max(errors(build, model, fresh)) <= 0.1
    assert [x.operator for x in build.fallbacks] == ["gather"] * (name == "embedding_tokens")
    assert len(partitions(build)) == 1
    assert_same_bytes(build, fresh[:3])


@pytest.mark.parametrize(("name", "target"), matrix(mlperf.NAMES, TFLITE))
def test_mlperf_tiny_costs_what_its_tflite_file_does(name, target):
    build = mlperf.compile_model(name, target)
    (partition,), (cycles, sram) = partitions(build), TFLITE[target][name]
    assert not build.fallbacks
    assert build.profile("tosa").estimated_cycles <= 1.05 * cycles
    assert partition["sram_bytes"] <= 1.05 * sram


@pytest.mark.slow
@pytest.mark.parametrize(("name", "most"), FOUR_BIT_CYCLES.items())
def test_four_bit_weights_save_cycles(name, most):
    assert mlperf.compile_model(name, U55, weight_bits=4).profile().estimated_cycles <= most


@pytest.mark.parametrize(("name", "target"), matrix(["ds_cnn", "resnet8"], TFLITE))
def test_mlperf_tiny_keeps_its_accuracy(name, target):
    inputs, labels = mlperf.test_set(name)
    with mlperf.compile_model(name, target).runner("tosa") as runner, torch.no_grad():
        results = torch.cat([runner.run(x) for x in inputs]), mlperf.model(name)(torch.cat(inputs))
    got, wanted = (np.mean(result.argmax(1).numpy() == labels) for result in results)
    assert got >= wanted - 0.01


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::mcu_core.base.errors.McuWarning")
def test_full_mobilenet_v2():
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1)]
    model = mobilenet_v2([*stages, (6, 160, 3, 2), (6, 320, 1, 1)])
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 and name.endswith("1.bias"):  # untrained, it would be chaotic
            torch.nn.init.constant_(parameter, 0.0 if ".body.2." in name else 2.0)
    calibration = draw([Input((1, 3, 224, 224))], 16, 1)
    for layer in model.modules():
        layer.momentum = None
    with torch.no_grad():
        model(torch.cat([x for (x,) in calibration[:8]]))
    build = mcu.compile(model.eval(), calibration[0], U55, calibration)
    assert (build.fallbacks, len(partitions(build))) == ([], 1)
    assert max(errors(build, model, calibration[:2], "npu")) < 0.15
    assert torch.equal(*(build.run(*calibration[0], simulator=name) for name in ("npu", "tosa")))


@pytest.mark.slow
def test_a_log_mel_front_end_of_convolutions_is_right_and_on_the_npu():
    task = real.task("log_mel_by_convolution")
    build = real.compile_task(task, U55)
    assert (build.fallbacks, len(partitions(build))) == ([], 1)
    assert real.AIMS["log_mel_by_convolution"].is_met_by(real.score(task, build, "reference"))
