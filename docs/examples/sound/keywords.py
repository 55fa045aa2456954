"""A classifier of one second of sound, with its front end. Run this file to write some clips."""

from pathlib import Path

import soundfile
import torch
from torch import nn

RATE = 16000


def mel_bank(bins: int, bands: int) -> torch.Tensor:
    edges = 700 * (10 ** (torch.linspace(31, 2840, bands + 2) / 2595) - 1)
    hertz, widths = torch.linspace(0, RATE / 2, bins), edges.diff()[:, None]
    rising, falling = hertz - edges[:-2, None], edges[2:, None] - hertz
    return torch.minimum(rising / widths[:-1], falling / widths[1:]).clamp(min=0)


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(512))
        self.register_buffer("bank", mel_bank(257, 40))
        self.conv, self.classes = nn.Conv1d(40, 16, 3), nn.Linear(16, 2)

    def forward(self, sound):
        spectra = torch.stft(sound, 512, 320, window=self.window, center=False, return_complex=True)
        features = (self.bank @ spectra.abs() ** 2 + 1e-6).log()
        return self.classes(self.conv(features).relu().mean(-1))


def model():
    """Load your trained weights here."""
    torch.manual_seed(0)
    return Keywords()


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, pitch in (("high", 1500), ("low", 200)):
        Path("clips", name).mkdir(parents=True, exist_ok=True)
        for index in range(20):
            turns = pitch * (1 + torch.rand(1)) * torch.arange(RATE) / RATE
            tone = 0.5 * torch.rand(1) * (2 * torch.pi * turns).sin() + 0.001 * torch.randn(RATE)
            soundfile.write(f"clips/{name}/{index}.wav", tone.numpy(), RATE)
