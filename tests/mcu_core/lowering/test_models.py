"""Whole models, through to the emulated cores."""

import functools

import numpy as np
import pytest
import torch
from torch import nn

import mcu_core as mcu
from mcu_core.testing.models import CASES, STATEFUL, samples
from tests.support import mlperf
from tests.support.stages import Model, Trial, draw

pytestmark = pytest.mark.filterwarnings("error::mcu_core.base.errors.McuWarning")


def compiled(name, target):
    pipeline = mcu.Pipeline(*CASES[name](), target, samples(name, 256, 0))
    return Trial(pipeline, samples(name, 200 if name in STATEFUL else 32, 1))


@pytest.mark.parametrize("name", CASES)
def test_a_model_is_close_to_float(name):
    assert max(compiled(name, "cortex-m4").errors()) < 0.07


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cortex-m55", "cortex-m4", "cortex-m3"])
@pytest.mark.parametrize("name", CASES)
def test_a_model_gives_the_reference_on_qemu(qemu, name, target):
    result = compiled(name, target)
    build, flatten = result.pipeline.build, result.pipeline.signature.result.flatten
    assert not build.fallbacks
    with build.runner("qemu") as core, build.runner("reference") as reference:
        for sample in result.fresh:
            got, wanted = (flatten(runner.run(*sample)) for runner in (core, reference))
            assert all(map(torch.equal, got, wanted))


@pytest.mark.parametrize("kind", [nn.LSTM, pytest.param(nn.GRU, marks=pytest.mark.slow)])
def test_a_recurrent_layer_does_not_grow_with_the_sequence(qemu, kind):
    torch.manual_seed(0)
    model = Model(lambda m, x: m.rnn(x)[0][:, -1], rnn=kind(6, 16, batch_first=True))
    flash = []
    for steps in (8, 128):
        data = draw([(1, steps, 6)], 32, 0)
        result = Trial(mcu.Pipeline(model, data[0], "cortex-m4", data), data[:8])
        assert max(result.errors()) < 0.04
        flash.append(result.pipeline.build.profile("qemu").flash_bytes)
    assert abs(flash[1] - flash[0]) <= 64


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ds_cnn", "resnet8"])
def test_trained_models_lose_at_most_a_point_on_m55(qemu, name):
    inputs, labels = mlperf.test_set(name)
    accuracy = functools.partial(np.equal, labels)
    with mlperf.compile_model(name, "cortex-m55").runner("qemu") as runner:
        on_target = accuracy([int(runner.run(x).argmax()) for x in inputs]).mean()
    in_float = accuracy(mlperf.model(name)(torch.cat(inputs)).argmax(1).numpy()).mean()
    assert on_target >= in_float - 0.01
