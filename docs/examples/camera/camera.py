"""A small image classifier. Its weights are random, since only its costs matter here.

Run this file to write some pictures for calibration.
"""

import numpy as np
import torch
from torch import nn


class Camera(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, stride=2, padding=1)
        self.middle = nn.Conv2d(16, 32, 3, stride=2, padding=1)
        self.last = nn.Conv2d(32, 64, 3, stride=2, padding=1)
        self.head = nn.Linear(64, 4)

    def forward(self, image):
        for layer in (self.stem, self.middle, self.last):
            image = layer(image).relu()
        return self.head(image.mean((2, 3)))


def model():
    torch.manual_seed(0)
    camera = Camera()
    for layer in camera.children():
        nn.init.kaiming_normal_(layer.weight)
    return camera


if __name__ == "__main__":
    torch.manual_seed(0)
    colours = torch.rand(32, 3, 2, 2)
    np.save("pictures.npy", nn.functional.interpolate(colours, size=96, mode="bilinear"))
