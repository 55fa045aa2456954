import pytest
import torch

import mcu_core as mcu
from tests.support.stages import draw


@pytest.fixture(scope="session")
def compiled():
    """A build for the Cortex-M4, calibrated on samples of these inputs."""

    def build(model, *inputs, count=48, **more):
        samples = draw(inputs, count, 0)
        return mcu.compile(model, samples[0], "cortex-m4", samples, **more)

    return build


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
