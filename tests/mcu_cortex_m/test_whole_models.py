"""Real networks give the reference's bytes on every core."""

import numpy as np
import pytest
import torch

import mcu_core as mcu
from mcu_core.compiler.pipeline import build_graph
from mcu_core.ir.storage import KIND, load_graph
from mcu_core.testing.models.cases import fit
from mcu_cortex_m.targets import TARGETS
from tests.benchmarks.compile_time import mobilenet_v2
from tests.support import mlperf
from tests.support.stages import draw

IN_CI = {("ds_cnn", "cortex-m55"), ("resnet8", "cortex-m4")}


def assert_same_on_qemu(build, samples):
    with build.runner("qemu") as target, build.runner("reference") as reference:
        stored = [target.encode([sample]) for sample in samples]
        expected = [reference.run_stored(inputs) for inputs in stored]
        np.testing.assert_equal([target.run_stored(inputs) for inputs in stored], expected)
    assert len(np.unique(expected)) > 2


@pytest.mark.parametrize("channels_last", [False, True], ids=["contiguous", "channels-last"])
@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, t.name, marks=() if (name, t.name) in IN_CI else pytest.mark.slow)
        for name in mlperf.NAMES
        for t in TARGETS
    ],
)
def test_mlperf_tiny(qemu, name, target, channels_last):
    # The integer graph is the same for every core, so a model is quantized once.
    quantized = mlperf.compile_model(name, "cortex-m0plus", channels_last=channels_last)
    graph = load_graph(quantized.artifact(KIND))
    samples = [x.numpy() for x in mlperf.calibration(name)[:3]]
    assert_same_on_qemu(build_graph(graph, target), samples)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::mcu_core.base.errors.McuWarning")  # untrained, so it is noisy
def test_full_mobilenet_v2(qemu):
    torch.manual_seed(0)
    model, shape = mobilenet_v2()
    samples = draw([shape], 16, 0)
    fit(model.eval(), [torch.cat([x for (x,) in samples[:4]])])
    build = mcu.compile(model, samples[0], "cortex-m55", samples)
    assert_same_on_qemu(build, [samples[0][0].numpy()])
