"""Trains a small keyword model on synthetic sound, and streams a recording through it on an M4."""

import math

import torch
from torch import nn

import mcu_core as mcu

RATE, FRAME, HOP, FRAMES, BANDS = 8000, 256, 128, 30, 16
WINDOW = FRAME + (FRAMES - 1) * HOP  # about half a second
WORDS = ("silence", "up", "down", "trill")


def say(word: str) -> torch.Tensor:
    """One window of noise with a whistled word in it, at a random pitch, level and time."""
    progress = torch.linspace(0, 1, 2400)
    tunes = {"up": progress, "down": 1 - progress, "trill": 0.5 + 0.3 * (30 * progress).sin()}
    sound = 0.01 * torch.randn(WINDOW)
    if word in tunes:
        hertz = (400 + 200 * torch.rand(())) * 3 ** tunes[word]
        whistle = (2 * math.pi * hertz.cumsum(0) / RATE).sin() * (math.pi * progress).sin()
        start = int(torch.randint(WINDOW - len(whistle), ()))
        sound[start : start + len(whistle)] += (0.1 + 0.5 * torch.rand(())) * whistle
    return sound


class Keywords(nn.Module):
    """From raw samples to a score for each word. Nothing in it knows about streaming."""

    def __init__(self) -> None:
        super().__init__()
        edges = 700 * (torch.linspace(0.2, 1.9, BANDS + 2).exp() - 1)  # even on the mel scale
        hertz = torch.linspace(0, RATE / 2, FRAME // 2 + 1)[:, None]
        rising = (hertz - edges[:-2]) / (edges[1:-1] - edges[:-2])
        falling = (edges[2:] - hertz) / (edges[2:] - edges[1:-1])
        self.register_buffer("bands", torch.minimum(rising, falling).clamp(min=0).T)
        self.register_buffer("window", torch.hann_window(FRAME))
        # Without padding in time, old rows never change, so a stream computes only the new ones.
        self.layers = nn.Sequential(
            *(nn.Conv1d(BANDS, 24, 5), nn.BatchNorm1d(24), nn.ReLU()),
            *(nn.Conv1d(24, 24, 5), nn.BatchNorm1d(24), nn.ReLU()),
        )
        self.head = nn.Linear(24, len(WORDS))

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        spectrum = torch.stft(
            samples, FRAME, HOP, window=self.window, center=False, return_complex=True
        )
        log_mel = (self.bands @ spectrum.abs() ** 2 + 1e-3).log()
        return self.head(self.layers(log_mel).mean(2))


def trained(sounds: torch.Tensor, labels: torch.Tensor) -> Keywords:
    model = Keywords()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for batch in torch.randint(len(sounds), (100, 32)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(sounds[batch]), labels[batch]).backward()
        optimizer.step()
    return model.eval()


def main() -> None:
    torch.manual_seed(0)
    labels = torch.arange(400) % len(WORDS)
    sounds = torch.stack([say(WORDS[label]) for label in labels])
    model = trained(sounds, labels)

    # The example and the calibration data are whole windows. Each call then takes one hop.
    windows = sounds[:64].split(1)
    stream = mcu.Stream(axis=1, hop=HOP)
    build = mcu.compile(model, windows[0], "cortex-m4", windows, stream=stream)
    build.save("keywords")

    spoken = ["down", "silence", "up", "trill", "silence", "up"]
    with build.runner("qemu") as chip:
        for word in spoken:
            for hop in say(word).view(-1, 1, HOP):
                scores = chip.run(hop)
            print(f"said {word:8} heard {WORDS[scores.argmax()]}")

    whole = mcu.compile(model, windows[0], "cortex-m4", windows)
    for name, each in (("a whole window", whole), ("one hop", build)):
        profile = each.profile("qemu")
        print(f"{name}: {profile.instructions:,} instructions, {profile.ram_bytes:,} bytes of RAM")


if __name__ == "__main__":
    main()
