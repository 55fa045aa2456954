"""A small keyword model with its log-mel front end. Run this to train it on synthetic sound."""

import math
from pathlib import Path

import soundfile
import torch
from torch import nn

RATE, FRAME, HOP, FRAMES, BANDS = 8000, 256, 128, 30, 16
WINDOW = FRAME + (FRAMES - 1) * HOP  # about half a second
WORDS = ("down", "silence", "trill", "up")  # in alphabetical order, as class folders are numbered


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


def trained() -> Keywords:
    """What `mcu compile keywords.py:trained` calls."""
    model = Keywords()
    model.load_state_dict(torch.load("keywords.pt", weights_only=True))
    return model


if __name__ == "__main__":
    torch.manual_seed(0)
    labels = torch.arange(400) % len(WORDS)
    sounds = torch.stack([say(WORDS[label]) for label in labels])

    model = Keywords()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for batch in torch.randint(len(sounds), (100, 32)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(sounds[batch]), labels[batch]).backward()
        optimizer.step()
    torch.save(model.state_dict(), "keywords.pt")

    for folder, count in (("clips", 16), ("test", 5)):
        for word in WORDS:
            Path(folder, word).mkdir(parents=True, exist_ok=True)
            for index in range(count):
                soundfile.write(f"{folder}/{word}/{index}.wav", say(word).numpy(), RATE)
    spoken = torch.cat([say(word) for word in ("up", "silence", "trill", "down")])
    soundfile.write("recording.wav", spoken.numpy(), RATE)
