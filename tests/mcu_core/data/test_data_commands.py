"""Folders of images and sounds, from the compile to the commands after it."""

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from torch import nn

import mcu_core as mcu
from mcu_core.cli import run_command
from mcu_core.data.example import example_from
from mcu_core.data.recordings import samples_for
from mcu_core.data.sources import open_source

MODELS = """
import torch
from torch import nn

def pictures():
    model = nn.Sequential(nn.Conv2d(3, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return model, (torch.zeros(1, 3, 8, 8),)

def sounds():
    return nn.Linear(50, 2)
"""
RANDOM = np.random.default_rng(0)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "data_models.py").write_text(MODELS)
    for name in ("a", "b"):
        (tmp_path / "data" / name).mkdir(parents=True)

    def run(line, status=0):
        assert run_command(line.split()) == status
        return " ".join("".join(capsys.readouterr()).split())

    return run


def test_a_subset_calibrates_and_its_preprocessing_is_recorded(cli):
    for index in range(20):
        pixels = RANDOM.integers(0, 256, (12, 12, 3), np.uint8)
        Image.fromarray(pixels).save(f"data/{'ab'[index % 2]}/{index}.png")
    compile_ = "compile data_models.py:pictures --target cortex-m4 --calibration data -o out"
    assert "only 3 " in cli(f"{compile_} --preprocess imagenet --subset 3")
    build = mcu.load("out")
    recorded, named = (mcu.Dataset.open("data", build.inputs, x) for x in (None, "imagenet"))
    np.testing.assert_array_equal(next(iter(recorded)).inputs, next(iter(named)).inputs)
    assert "--preprocess" not in cli("run out --inputs data --simulator reference")


def test_sounds_give_the_example_and_their_rate_is_recorded(cli):
    for index in range(20):
        length = 50 if index else 31
        soundfile.write(f"data/{'ab'[index % 2]}/{index}.wav", RANDOM.random(length), 8000)
    cli("compile data_models.py:sounds --target cortex-m4 --calibration data -o out")
    assert mcu.load("out").inputs[0].shape == (1, 50)
    soundfile.write("fast.wav", RANDOM.random(50), 44100)
    assert "calibrated on 8000 Hz" in cli("run out --inputs fast.wav", 2)


@pytest.mark.filterwarnings("ignore")
def test_a_stream_takes_a_sound_of_any_length(tmp_path):
    samples = RANDOM.integers(-99, 99, 643) / 128
    soundfile.write(path := tmp_path / "long.wav", samples, 8000)
    model, window = nn.Conv1d(1, 2, 8, 4), torch.zeros(1, 1, 32)
    build = mcu.compile(model, window, "cortex-m4", path, stream=mcu.Stream(2, 4))
    assert build.inputs[0].sample_rate == 8000
    np.testing.assert_array_equal(
        np.ravel([x.inputs for x in samples_for(build, path)]), samples[:640]
    )


class Greedy(nn.Module):
    def forward(self, x):
        return x + torch.empty(2**60, dtype=torch.uint8)[0]


def test_running_out_of_memory_is_not_blamed_on_the_sample(tmp_path):
    Image.new("RGB", (5, 4)).save(tmp_path / "a.png")
    with pytest.raises(mcu.McuError, match="out of memory with an input of 1x3x4x5"):
        example_from(open_source(tmp_path, print), Greedy(), None)
    with pytest.raises(mcu.McuError, match="out of memory with an input of 1x3x4x5"):
        mcu.compile(Greedy(), torch.zeros(1, 3, 4, 5), calibration=tmp_path)
