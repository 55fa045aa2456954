"""Faults are planted in real compiles, and must be traced to their layer and cause."""

import csv
import dataclasses
import json
import re
import runpy
import warnings

import numpy as np
import pytest
import torch

import mcu_core as mcu
from mcu_core import ir
from mcu_core.base.origin import read_origin
from mcu_core.quantizer.planning import Planner
from mcu_core.stages.registry import registry
from mcu_core.testing.kernels import PortableKernels
from mcu_cortex_m.backend import CortexMBackend
from tests.support import small
from tests.support.stages import Model

X = small.images(8)
INT8 = {"activations": "int8"}
MARKS = {"kl_divergence": None}


def planted(backend):
    return small.compiled(
        small.Classifier, small.images(128, seed=0), backend=backend, options=INT8
    )


def plant_range(monkeypatch, module, factor):
    """Calibration ends with a range for this module's output that is off by a factor."""
    plan_grids = Planner.plan

    def planted_plan(*arguments):
        plan = plan_grids(*arguments)
        for node, grid in plan.grids.items():
            if module in _modules_fused_into(node):
                plan.grids[node] = dataclasses.replace(grid, scale=grid.scale * factor)
        return plan

    monkeypatch.setattr(Planner, "plan", planted_plan)


def _modules_fused_into(node):
    while node.op == "call_function" and "conv" not in str(node.target):
        if "linear" in str(node.target):
            return ()
        node = node.args[0]
    return read_origin(node.meta).modules


class WrongPass(CortexMBackend):
    def passes(self, program, context):
        graph = super().passes(program, context)
        ops = [
            dataclasses.replace(op, weights=op.weights[:, ::-1].copy())
            if "middle" in op.origin.modules and isinstance(op, ir.Conv2d)
            else op
            for op in graph.ops
        ]
        return dataclasses.replace(graph, ops=tuple(ops))


class WrongKernel(mcu.KernelLibrary):
    name, priority = "wrong", 1000

    def supports(self, target):
        return True

    def select(self, op, context):
        if not isinstance(op, ir.Conv2d) or op.window.stride != (2, 2):
            return None
        kernel = PortableKernels().select(op, context)
        return dataclasses.replace(kernel, call=kernel.call + "\noutput0[5] ^= 0x40;")


def test_a_healthy_build_has_a_row_for_every_layer_and_no_finding(qemu, tmp_path):
    result = mcu.debug_build(small.classifier(), X, options=MARKS)
    assert (result.passed, result.finding, result.simulator) == (True, None, "qemu")
    stem, middle = (row for row in result.rows if row.operator == "conv2d")
    assert {"stem", "norm"} <= set(stem.modules)
    assert 0 < middle.isolated_distance < middle.distance < 0.05
    assert middle.kernel_mismatches == 0
    assert (result.rows[0].operator, result.rows[0].target_only) == ("transpose", True)

    folder = result.save(tmp_path)
    assert result.save(tmp_path) != folder
    rows = list(csv.DictReader((folder / "layers.csv").open()))
    assert [row["name"] for row in rows] == [row.name for row in result.rows]
    assert json.loads((folder / "summary.json").read_text())["passed"]
    model = small.seeded(small.Classifier)
    expected = torch.relu(model.norm(model.stem(torch.from_numpy(X[:1])))).permute(0, 2, 3, 1)
    (saved,) = (folder / "float").glob(f"*_{stem.name}.npy")
    np.testing.assert_allclose(np.load(saved), expected.detach(), atol=1e-5)


@pytest.mark.parametrize("module", ["stem", "middle"])
@pytest.mark.parametrize(("factor", "advice"), [(0.1, "too narrow"), (60, "too wide")])
def test_a_bad_calibration_range_is_quantization_loss(module, factor, advice, monkeypatch):
    plant_range(monkeypatch, module, factor)
    with pytest.warns(mcu.McuWarning, match="mcu debug"):
        build = planted(None)
    result = mcu.debug_build(build, X, "reference", MARKS)
    assert not result.passed
    assert (result.finding.cause, module in result.finding.modules) == ("quantization", True)
    assert advice in result.finding.advice


def test_an_outlier_in_the_calibration_data_is_traced_to_the_input():
    samples = small.images(128, seed=0)
    samples[0, 0, 0, 0] = 900
    build = small.compiled(small.Classifier, samples, options=INT8)
    finding = mcu.debug_build(build, X, "reference", MARKS).finding
    assert (finding.cause, finding.layer) == ("quantization", "image")


def test_a_wrong_pass_is_a_lowering_error():
    result = mcu.debug_build(planted(WrongPass()), X, options=MARKS)
    assert not result.passed
    assert (result.finding.cause, "middle" in result.finding.modules) == ("lowering", True)


def test_a_wrong_kernel_is_a_kernel_error_with_a_test_that_shows_it(qemu, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(registry().kernel_libraries._items, "wrong", WrongKernel())
        result = mcu.debug_build(planted(None), X, "qemu", MARKS)
        script = runpy.run_path(str(result.save(tmp_path) / "reproducer" / "test_kernel.py"))
        reproduce = script["test_kernel_gives_the_bytes_of_the_reference"]
        with pytest.raises(AssertionError, match="not equal"):
            reproduce()
    assert not result.passed
    assert (result.finding.cause, "middle" in result.finding.modules) == ("kernel", True)
    assert [row.kernel_mismatches for row in result.rows if row.kernel_mismatches] == [len(X)]
    reproduce()  # passes once the kernel is mended


def test_state_is_followed_on_every_side():
    result = mcu.debug_build(small.streaming(), small.normal(12, 4, seed=2), options=MARKS)
    assert (result.passed, result.finding) == (True, None)


def test_ethos_u_reports_layers_and_partition_outputs():
    result = mcu.debug_build(small.classifier("ethos-u55-128"), X, options=MARKS)
    assert (result.passed, result.finding, result.simulator) == (True, None, "npu")
    inner = next(row for row in result.rows if "middle" in row.modules)
    assert 0 < inner.distance < 0.05
    assert "does not show" in inner.reason
    partition = result.rows[-1]
    assert (partition.kernel_mismatches, partition.dtype) == (0, "int8")
    assert 0 < partition.distance < 0.05


def debugged(model, samples, **options):
    with warnings.catch_warnings(action="ignore"):
        build = mcu.compile(model, samples[:1], "cortex-m4", samples, options=options)
        return mcu.debug_build(build, samples.numpy(), "reference", MARKS, samples=32)


def test_the_cause_is_what_costs_the_outputs_most_and_its_advice_helps():
    """Every layer is within 2% on its own, but the last takes away all except a faint signal."""
    torch.manual_seed(0)
    lift, tell_apart = torch.nn.Linear(8, 8, bias=False), torch.nn.Linear(8, 8, bias=False)
    lift.weight.data = torch.eye(8) / 127 + torch.ones(8, 8) * 126 / 127
    tell_apart.weight.data = torch.eye(8) - torch.eye(8).roll(1, 0)
    model = Model(lambda m, x: m.tell_apart(m.lift(x).abs()), lift=lift, tell_apart=tell_apart)
    samples = torch.randn(64, 8)
    result = debugged(model, samples, activations="int8", precision="lift=int16")
    assert (result.finding.layer, result.causes[0].share > 0.8) == ("abs_1", True)
    assert "per-channel" not in result.finding.advice
    advised = re.search(r"precision=(\S+),", result.finding.advice)[1]
    assert debugged(model, samples, activations="int8", precision=f"lift=int16,{advised}").passed


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"weights": "per-tensor"}, "weights=per-channel"),
        ({"precision": "layer=int4"}, "precision=layer=int8"),
    ],
)
def test_weights_are_ranked_beside_tensors(options, advice):
    torch.manual_seed(0)
    layer = torch.nn.Linear(16, 16)
    layer.weight.data[0] *= 200
    model = Model(lambda m, x: m.layer(x).tanh(), layer=layer)
    worst = debugged(model, torch.randn(64, 16), **options).causes[0]
    assert (worst.layer, "weights" in worst.what, advice in worst.advice) == ("layer", True, True)
