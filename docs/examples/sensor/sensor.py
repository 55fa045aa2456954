"""A model of eight pressure sensors, whose faint differences ride on a large common level.

Run this file to write its data.
"""

import numpy as np
import torch
from torch import nn


class Sensor(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 32), nn.Linear(32, 4)

    def forward(self, pressures):
        return self.last(self.first(pressures).relu())


def model():
    torch.manual_seed(0)
    sensor = Sensor()
    with torch.no_grad():  # The first layer ignores the common level, as training would teach it.
        weights = sensor.first.weight
        weights.copy_(20 * (weights - weights.mean(1, keepdim=True)))
    return sensor


def readings(count, spread=0.1):
    return (10 * torch.rand(count, 1) + spread * torch.randn(count, 8)).numpy()


if __name__ == "__main__":
    torch.manual_seed(1)
    good = readings(200)
    np.save("good.npy", good)
    good[17, 3] = 4095
    np.save("glitch.npy", good)
    np.save("calm.npy", readings(200, spread=0.02))
    np.save("test.npy", readings(100))
