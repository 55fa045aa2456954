import copy
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import mcu_core as mcu
from mcu_core.base.errors import DataError, ModelError
from mcu_core.quantizer.qat import prepare_qat
from mcu_core.testing.models import CASES, samples
from tests.support.stages import distance

QUICK = ("lenet_view", "gru_cell_explicit_state", "detector_dict", "embedding_tokens")
NAMES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CASES]


def batch(name, count, seed):
    return [torch.cat(column) for column in zip(*samples(name, count, seed), strict=True)]


def leaves(result):
    values = result.values() if isinstance(result, dict) else result
    return [result] if isinstance(result, torch.Tensor) else list(values)


@pytest.mark.parametrize("name", NAMES)
def test_it_takes_batches_and_compiles_to_what_it_simulates(name):
    model, example = CASES[name]()
    trainable = prepare_qat(model, example)
    for seed in range(4):
        outputs = leaves(trainable(*batch(name, 64, seed)))
    sum(y.square().sum() for y in outputs if y.is_floating_point()).backward()
    assert all(weight.grad.abs().max() > 0 for weight in trainable.parameters())
    assert all(weight.grad is None for weight in model.parameters())

    pipeline = mcu.Pipeline(trainable.eval(), example, "cortex-m4")
    trainable.reset_state()
    fresh = samples(name, 8, 9)
    with pipeline.build.runner("reference") as runner, torch.no_grad():
        columns = [
            [torch.cat(column) for column in zip(*(leaves(run(*x)) for x in fresh), strict=True)]
            for run in (runner.run, trainable, model)
        ]
    for got, simulated, original in zip(*columns, strict=True):
        assert distance(got, simulated) < 0.07
        assert distance(got, original) < 0.15


def test_compile_uses_the_trained_weights_and_the_learned_ranges():
    torch.manual_seed(0)
    trainable = prepare_qat(torch.nn.Linear(4, 4), (torch.zeros(1, 4),))
    optimizer = torch.optim.Adam(trainable.parameters(), 0.05)
    for _ in range(400):
        x = 3 * torch.rand(32, 4)
        optimizer.zero_grad()
        F.mse_loss(trainable(x), 2 * x).backward()
        optimizer.step()
    misleading = list(100 * torch.randn(32, 1, 4))
    build = mcu.compile(copy.deepcopy(trainable), (x[:1],), "cortex-m4")
    assert distance(build.run(x[:1], simulator="reference"), 2 * x[:1]) < 0.03
    with pytest.warns(mcu.McuWarning, match="is off by"):
        other = mcu.compile(trainable, (x[:1],), "cortex-m4", misleading)
    for each in (build, other):
        assert each.signature.inputs[0].scale == pytest.approx(3 / 255, rel=0.05)


def test_ranges_are_fixed_in_eval_mode():
    trainable = prepare_qat(torch.nn.ReLU(), (torch.zeros(1, 4),))
    trainable(torch.ones(2, 4))
    for _ in range(3):
        assert trainable.eval()(torch.full((1, 4), 9.0)).max() == pytest.approx(1, abs=0.01)


def test_misuse_is_refused():
    trainable = prepare_qat(torch.nn.Linear(4, 2), (torch.zeros(2, 4),))
    with pytest.raises(ModelError, match="Train it first"):
        mcu.compile(trainable, (torch.zeros(2, 4),))
    with pytest.raises(ModelError, match="the example that prepare_qat had"):
        mcu.compile(trainable, (torch.zeros(1, 4),))
    with pytest.raises(DataError, match="no batch"):
        trainable(torch.zeros(3, 4))


def test_the_example_keeps_its_accuracy():
    example = runpy.run_path(Path(__file__).parents[3] / "docs/examples/qat.py")
    before, after = example["main"]()
    assert before > 0.9
    assert after > before - 0.02
