"""Builds that are far from float are right or warn, wherever the error tries to hide."""

import json
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import mcu_core as mcu
from mcu_core.cli import run_command
from mcu_core.compiler import accuracy_check
from mcu_core.compiler.accuracy_check import TITLE
from mcu_core.quantizer.stretched_ranges import stretching_samples
from mcu_core.results.distance import distance_of, paired_detections
from mcu_core.testing.cases.base import Net
from tests.support.small import normal, seeded

INT8 = {"activations": "int8"}


def compiled(factory, samples, **options):
    with warnings.catch_warnings(action="ignore", category=mcu.McuWarning):
        return mcu.compile(seeded(factory), samples[0], "cortex-m4", samples, options=options)


@pytest.mark.parametrize(
    ("factory", "samples"),
    [
        (lambda: Net(lambda _, x: x @ x.T), 0.98 + 0.02 * np.abs(normal(16, 1, 34000)) / 5),
        (
            lambda: Net(
                lambda m, x: m.lstm(x)[0], lstm=nn.LSTM(3, 8, bias=False, batch_first=True)
            ),
            1e-3 * normal(18, 1, 8, 3),
        ),
        (lambda: nn.LayerNorm(16), 1e-7 * normal(18, 1, 3, 16)),
        (lambda: nn.LayerNorm(16), 1e-4 * normal(18, 1, 3, 16)),
    ],
    ids=["long matmul", "small recurrent input", "tiny layer norm input", "small layer norm input"],
)
def test_extreme_sizes_come_out_right(factory, samples):
    build, model = compiled(factory, samples), seeded(factory)
    for sample in samples[:4]:
        expected = model(torch.from_numpy(sample)).detach().numpy()
        found = build.run(sample, simulator="reference")
        assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))


@pytest.mark.parametrize("index", [0, 101])
def test_a_glitch_is_named_wherever_it_lies(index):
    samples = normal(200, 1, 8)
    samples[index] = 500
    named, spoilt = compiled(mlp, samples, **INT8).warnings
    assert f"sample {index} alone stretches the range of 'input'" in named and "remove it" in named
    assert "is off by" in spoilt


def test_a_few_glitches_do_not_hide_each_other_but_loud_data_is_no_glitch():
    usual = [(-1.0, 1.0)] * 50
    assert "samples 3, 51 stretch" in stretching_samples(
        "x", [*usual[:3], (0, 90), *usual[3:], (0, 99)]
    )
    assert stretching_samples("x", [*usual, *[(-50.0, 50.0)] * 10]) is None
    assert stretching_samples("x", [*[(0.0, 0.0)] * 50, (-1, 1)]) is None


def test_state_is_followed_through_the_whole_sequence():
    def step(m, x):
        m.phase.copy_((m.phase + 0.1) % 6.2831853)
        return x * m.phase.sin()

    build = compiled(lambda: Net(step, phase=torch.zeros(1)), np.abs(normal(300, 1, 4)))
    (row,) = build.findings[TITLE]
    assert row["samples"] == "300 of 300"
    assert row["distance"] < 0.05 or "is off by" in build.warnings[0]


def test_a_silent_start_is_judged_by_the_whole_sequence_if_time_allows_no_more(monkeypatch):
    def step(m, x):
        before = m.last.clone()
        m.last.copy_(x)
        return x + before

    monkeypatch.setattr(accuracy_check, "_SECONDS_WITH_STATE", 0.0)
    samples = normal(64, 1, 32)
    samples[:8] *= 0.01
    build = compiled(lambda: Net(step, last=torch.zeros(1, 32)), samples, **INT8)
    assert build.findings[TITLE][0]["samples"] == "4 of 64"
    assert build.warnings == ()


WANTED = normal(64, 30, 8)
NOISE = normal(64, 30, 8, seed=1)


def scaled(axis, index, factor):
    factors = np.ones(WANTED.shape, np.float32)
    np.moveaxis(factors, axis, 0)[index] = factor
    return factors


@pytest.mark.parametrize(
    ("wanted", "error", "finding"),
    [
        (WANTED, 0.02 * NOISE, None),
        (WANTED, 0.12 * NOISE, "is off by 12% of its variation"),
        (WANTED + 1000, NOISE / 2, "is off by 49% of its variation"),
        (WANTED * scaled(0, 0, 1000), NOISE, "of its variation"),
        (WANTED * scaled(0, slice(40), 0), NOISE * scaled(0, slice(40), 0), "of its variation"),
        (WANTED, NOISE * scaled(0, slice(58), 0.01), "for 6 of 64 inputs"),
        (WANTED * scaled(2, slice(4), 300), NOISE, "at index 4, 5, 6, 7 of axis 1"),
        (WANTED + scaled(2, 0, 5000), NOISE, "at index 0, 1, 2, 3, 4, 5, 6, 7 of axis 1"),
        (np.zeros_like(WANTED), 0 * NOISE, None),
    ],
    ids=[
        "fine",
        "noisy",
        "offset",
        "large sample",
        "silence",
        "few",
        "boxes",
        "one offset",
        "constant",
    ],
)
def test_nothing_hides_an_error(wanted, error, finding):
    found = distance_of(wanted + error, wanted).finding
    assert found is None if finding is None else finding in found


def test_a_class_that_is_always_unlikely_is_no_ruined_part():
    logits = torch.from_numpy(normal(64, 10)) * 3 - torch.arange(10.0) * 2
    wanted = logits.softmax(-1).numpy()
    assert distance_of(np.round(wanted * 256) / 256, wanted).finding is None


def test_detections_may_change_places_but_not_move_vanish_or_appear():
    def finding(got, wanted=WANTED):
        return distance_of(*paired_detections(got[:, None], wanted[:, None], 1)).finding

    half_empty = WANTED * scaled(1, slice(15), 0)
    assert finding(WANTED[:, ::-1]) is None
    assert finding(WANTED + 0.3 * NOISE) and finding(half_empty) and finding(WANTED, half_empty)


def test_a_detector_is_not_widened_or_blamed_for_the_order_of_near_ties():
    corners = torch.arange(12.0)[:, None] + torch.tensor([0, 0, 0.5, 0.5])

    def detect(m, x):
        raw = m.head(x)
        return mcu.nms(m.corners + 0.1 * raw[:, :4], raw[:, 4], 12).boxes

    samples = normal(64, 12, 8)
    samples[:, 6:] = samples[:, :6] + 1e-3 * normal(64, 6, 8, seed=1)
    build = compiled(lambda: Net(detect, head=nn.Linear(8, 5), corners=corners), samples)
    assert build.warnings == ()
    assert "input0" not in {row["tensor"] for row in build.findings["Widened to int16"]}


def test_the_check_sees_the_lowered_program_of_any_backend():
    class Negated:
        def __init__(self, program):
            self.program, self.operator_counts = program, program.operator_counts

        def start(self):
            step = self.program.start()
            return lambda inputs: [-x for x in step(inputs)]

    class Faulty(mcu.IntegerBackend):
        name = "faulty"

        def supports(self, target):
            return True

        def passes(self, program, context):
            return Negated(super().passes(program, context))

    samples = normal(64, 1, 8)
    with pytest.raises(mcu.McuError, match="is off by"):
        mcu.compile(mlp(), samples[0], "cortex-m4", samples, Faulty(), options={"strict": True})


def test_the_command_shows_the_distance_dumps_graphs_and_can_be_strict(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    samples = normal(64, 1, 8)
    torch.export.save(torch.export.export(seeded(mlp), (torch.from_numpy(samples[0]),)), "m.pt2")
    np.save("good.npy", samples)
    samples[7] = 900
    np.save("bad.npy", samples)
    command = ["compile", "m.pt2", "--target", "cortex-m4", "--strict", "--calibration"]
    assert run_command([*command, "good.npy", "-o", "out", "--dump-graphs", "graphs"]) == 0
    assert TITLE in capsys.readouterr().out
    (row,) = json.loads((tmp_path / "out/manifest.json").read_text())["findings"][TITLE]
    assert row["output"] == "output0" and 0 < row["distance"] < 0.05
    dumps = sorted((tmp_path / "graphs").iterdir())
    assert [path.name for path in dumps[:3]] == [
        "00-start.txt",
        "01-expand.txt",
        "02-split-state.txt",
    ]
    assert dumps[0].read_text().count(" = linear(") == 2

    assert run_command([*command, "bad.npy", "-o", "refused"]) == 1
    assert "sample 7 alone" in capsys.readouterr().err
    assert not (tmp_path / "refused").exists()
