"""Outputs at the end of their range are reported by `build.run`, `mcu run` and `mcu evaluate`."""

import warnings

import numpy as np
import pytest
from torch import nn

import mcu_core as mcu
from mcu_core.cli import run_command
from tests.support.small import normal, seeded

USUAL, ANOMALIES = normal(64, 1, 8), 30 * np.abs(normal(4, 1, 8, seed=1))


def total():
    layer = nn.Linear(8, 1)
    nn.init.ones_(layer.weight)
    return nn.Sequential(layer, nn.ReLU())


def compiled(**options):
    return mcu.compile(seeded(total), USUAL[0], "cortex-m4", USUAL, options=options)


@pytest.fixture(scope="module")
def build():
    return compiled()


def warnings_of(build, samples):
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        build.runner("reference") as runner,
    ):
        for sample in samples:
            runner.run(sample)
    return [str(warning.message) for warning in caught]


def test_a_runner_warns_once_and_names_the_option(build):
    (message,) = warnings_of(build, ANOMALIES)
    assert "'output0' saturates" in message and "output_ranges=output0=LOW:HIGH" in message


def test_usual_values_and_the_zeros_of_a_relu_are_not_reported(build):
    assert warnings_of(build, USUAL) == []


def test_the_advised_option_ends_the_warning():
    assert warnings_of(compiled(output_ranges="output0=0:50"), ANOMALIES) == []


@pytest.mark.parametrize("command", ["run out --inputs", "evaluate out --data"])
def test_the_commands_count_the_samples(build, command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    build.save("out")
    np.save("x.npy", np.concatenate([USUAL[:6], ANOMALIES]))
    run_command([*command.split(), "x.npy", "--simulator", "reference"])
    shown = " ".join("".join(capsys.readouterr()).split())
    assert shown.count("'output0' saturates on 4 of 10 sample(s)") == 1
    assert "evaluate" not in command or "40.00% saturated" in shown
