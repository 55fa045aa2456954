"""Sensor readings in their own units: inputs whose features differ too much for one scale."""

import numpy as np
import pytest
import torch
from torch import nn

from mcu_core.testing.cases.base import Net
from tests.support import small

pytestmark = pytest.mark.filterwarnings("error::mcu_core.McuWarning")

# Pressure in pascals, temperature in degrees, and a concentration.
MEAN, SPREAD = torch.tensor([101325, 20, 0.004]), torch.tensor([300, 5, 0.001])


def readings(count, *steps, seed=0, mean=MEAN):
    """Features are on axis 1."""
    shape = (3, *(1,) * len(steps))
    noise = small.normal(count, 3, *steps, seed=seed)
    return noise * SPREAD.numpy().reshape(shape) + mean.numpy().reshape(shape)


def standardised():
    return Net(lambda m, x: m.head((x - MEAN) / SPREAD), head=nn.Linear(3, 4))


def batch_norm_first():
    norm = nn.BatchNorm1d(3, eps=1e-12)
    norm.running_mean[:], norm.running_var[:] = MEAN, SPREAD**2
    return nn.Sequential(norm, nn.Conv1d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv1d(8, 2, 3))


def trained_on_raw(layer, mean=MEAN):
    """With weights that undo the units."""
    with torch.no_grad():
        filters = layer.weight.view(len(layer.weight), 3, -1)
        filters /= SPREAD[:, None]
        layer.bias -= (filters * mean[:, None]).sum((1, 2))
    return layer


def by_column():
    return Net(lambda m, x: torch.stack([1 - x[:, 1] / 5, (x[:, 2] * 500).exp() / 9], 1))


CASES = {
    "standardised": (standardised, ()),
    "batch norm first": (batch_norm_first, (12,)),
    "raw linear": (lambda: trained_on_raw(nn.Linear(3, 4)), ()),
    "raw convolution": (lambda: trained_on_raw(nn.Conv1d(3, 4, 3)), (12,)),
    "by column": (by_column, ()),
}


def distance(build, model, samples, simulator="reference"):
    with build.runner(simulator) as runner:
        found = np.concatenate([runner.run(x[None]) for x in samples])
    expected = model(torch.from_numpy(samples)).detach().numpy()
    return np.linalg.norm(found - expected) / np.linalg.norm(expected - expected.mean(0))


@pytest.mark.parametrize("name", CASES)
def test_each_feature_keeps_its_own_precision(name):
    factory, steps = CASES[name]
    build = small.compiled(factory, readings(256, *steps))
    assert build.inputs[0].storage == "int32"
    assert build.findings["Accuracy methods kept"][0]["method"] == "a scale for each input feature"
    assert distance(build, small.seeded(factory), readings(16, *steps, seed=1), "host") < 0.05


def test_padding_stays_zero():
    def padded():
        return trained_on_raw(nn.Conv1d(3, 4, 3, padding=1), SPREAD)

    build = small.compiled(padded, readings(256, 6, mean=SPREAD))
    assert distance(build, small.seeded(padded), readings(16, 6, seed=1, mean=SPREAD)) < 0.05


@pytest.mark.filterwarnings("ignore")
def test_a_reading_far_beyond_calibration_saturates_and_does_not_wrap(qemu):
    build = small.compiled(standardised, readings(256))
    far, farther = (np.array([[101325, 20, level]], "f") for level in (1, 1e9))
    np.testing.assert_array_equal(build.run(far), build.run(farther, simulator="reference"))


def test_a_model_that_is_fine_is_left_alone():
    build = small.compiled(lambda: nn.Linear(3, 4), readings(256, mean=0 * MEAN))
    assert build.inputs[0].storage != "int32"


def test_a_branch_that_gives_zeros_is_not_called_saturated():
    def guarded(m, x):
        return torch.cond(x.sum() > 0, lambda x: m.head(x).relu(), torch.zeros_like, (x,))

    build = small.compiled(lambda: Net(guarded, head=nn.Linear(4, 4)), small.normal(128, 4))
    assert not build.run(-np.ones((1, 4), "f"), simulator="reference").any()
