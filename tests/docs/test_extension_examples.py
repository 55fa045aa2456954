"""The examples of an importer, a quantizer, a pass and an operator, by their entry points."""

import importlib
import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch

import mcu_core as mcu
from mcu_core import ir
from mcu_core.cli import run_command
from mcu_core.compiler.configuration import configure
from mcu_core.ir.storage import load_graph
from mcu_core.stages.registry import registry
from mcu_core.testing import Tester
from mcu_core.testing.kernels import check_kernels, sample_operators
from mcu_core.testing.passes import check_exact_passes
from tests.support.small import normal

EXAMPLE = Path(__file__).parents[2] / "docs/examples/extensions"


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    registry.cache_clear()
    for name, module in project["entry-points"]["mcuflow"].items():
        registry().register(importlib.import_module(module), name)
    assert not registry().failures
    yield
    registry.cache_clear()


def test_the_importer_compiles_its_file_from_the_command_line(tmp_path, capsys):
    first, second, samples = normal(6, 4), normal(3, 6, seed=1), normal(64, 4, seed=2)
    layers = [{"weights": w.tolist(), "bias": [0.5] * len(w)} for w in (first, second)]
    (model := tmp_path / "net.dense.json").write_text(json.dumps(layers))
    np.save(data := tmp_path / "samples.npy", samples)
    command = ["compile", model, "--target", "cortex-m4", "--calibration", data, "-o"]
    assert run_command([*map(str, command), str(tmp_path / "out")]) == 0
    expected = np.maximum(samples[:1] @ first.T + 0.5, 0) @ second.T + 0.5
    found = mcu.load(tmp_path / "out").run(samples[:1], simulator="reference")
    np.testing.assert_allclose(found, expected, atol=0.2)

    model.write_text("[{}]")
    assert run_command([*map(str, command), str(tmp_path / "other")]) == 2
    assert "is damaged" in capsys.readouterr().err


def test_the_quantizer_runs_when_it_is_named_and_gets_its_options():
    def input_scale(**options):
        samples = normal(64, 1, 8)
        pipeline = mcu.Pipeline(
            torch.nn.Linear(8, 4), samples[0], "cortex-m4", samples, options=options
        )
        return pipeline.lowered.inputs[0].scale

    assert input_scale(quantizer="headroom", headroom=3) / input_scale() == pytest.approx(
        3, rel=0.1
    )


def test_the_pass_runs_on_every_backend_and_keeps_the_bytes(capsys):
    x, y = ir.Tensor("x", (300,), scale=0.1), ir.Tensor("y", (300,), scale=0.3, zero_point=5)
    op = ir.Requantize(name="op", inputs=(x,), outputs=(y,), rescale=ir.Rescale.of(1 / 3))
    graph, (backend, context) = ir.Graph.of([op], [x], [y]), configure("cortex-m4", None, "m", None)
    assert backend.run_passes(graph, context).operator_counts() == {"lookup": 1}
    every_value = np.resize(np.arange(-128, 128), 300).astype(np.int8)
    check_exact_passes(graph, [registry().passes["tabulate"]], context, [[every_value]])

    assert run_command(["list", "--json"]) == 0
    backends = json.loads(capsys.readouterr().out)["backends"]
    assert all("tabulate" in each["passes"] for each in backends if each["name"] == "cortex-m")


def test_the_operator_saves_loads_and_runs(qemu, tmp_path):
    (case,) = registry().operators["peak_hold"].cases()
    samples = torch.from_numpy(normal(32, *case.inputs[0]))
    tester = Tester(case.model(), samples[0], "cortex-m4", samples)
    tester.run_passes().check_count({"peak_hold": 1}).simulate("qemu").compare()
    assert load_graph(tester.build.artifact("integer-graph")).operator_counts()["peak_hold"] == 1
    assert mcu.evaluate(tester.build, samples.flatten(0, 1), "numerical")[0].passed
    assert check_kernels(sample_operators("peak_hold", 8), "cortex-m4").checked == 8
