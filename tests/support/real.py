"""The pretrained models and their tasks, from the folder that MCU_DATA names."""

import functools
import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

import mcu_core as mcu

_DEFAULT = Path(__file__).resolve().parents[3] / "shared"


@dataclass(frozen=True)
class Aim:
    score: float
    lower_is_better: bool = False

    def is_met_by(self, score):
        return score <= self.score if self.lower_is_better else score >= self.score

    def __str__(self):
        return f"at {'most' if self.lower_is_better else 'least'} {self.score}"


AIMS = {
    "voice": Aim(0.99),
    "quiet_voice": Aim(0.97),
    "log_mel": Aim(0.5, lower_is_better=True),
    "log_mel_by_convolution": Aim(0.5, lower_is_better=True),
    "denoiser": Aim(22),
    "face_boxes": Aim(0.97),
    "objects": Aim(18),
    "stories": Aim(1.03, lower_is_better=True),
}


@functools.cache
def _tasks():
    path = Path(os.environ.get("MCU_DATA", _DEFAULT)) / "real" / "tasks.py"
    if not path.is_file():
        pytest.skip(f"the pretrained models are not in {path.parent}: set MCU_DATA")
    spec = importlib.util.spec_from_file_location("real_tasks", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def task(name):
    return _tasks().TASKS[name]()


def compile_task(task, target, **options):
    samples = task.calibration
    return mcu.compile(task.model, samples[0], target, samples, options=options, state=task.state)


def score(task, build, simulator):
    with build.runner(simulator) as runner:
        got = _tasks().stacked(runner.run(*sample) for sample in task.test)
    return task.score(got, task.expected())
