"""The memory that a compile takes, and what happens when there is too little."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import mcu_core as mcu
from mcu_core.base import limits
from mcu_core.base.errors import ModelError
from mcu_core.cli import run_command
from tests.support.small import normal
from tests.support.stages import Model

SAMPLES = normal(16, 1, 8)
GREEDY = """
import torch

class Greedy(torch.nn.Module):
    def forward(self, x):
        return x.repeat(1 << 50, 1).sum(0)
"""


def test_running_out_of_memory_is_not_blamed_on_the_model():
    greedy = Model(lambda _, x: x.repeat(1 << 50, 1).sum(0))
    with pytest.raises(ModelError, match=r"^This computer ran out of memory with an input of 1x8"):
        mcu.compile(greedy, SAMPLES[0], "cortex-m4", SAMPLES)


def test_nor_on_the_sample_from_which_the_command_takes_its_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("greedy.py").write_text(GREEDY)
    np.save("x.npy", SAMPLES)
    command = "compile greedy.py:Greedy --calibration x.npy --target cortex-m4 -o out"
    assert run_command(command.split()) == 2
    assert "This computer ran out of memory" in capsys.readouterr().err


def test_the_limit_counts_weights_whatever_their_type(monkeypatch):
    monkeypatch.setattr(limits, "MAX_WEIGHT_BYTES", 4 * 70)
    with pytest.raises(ModelError, match="has 72 weights, and the limit is 70"):
        mcu.compile(nn.Linear(8, 8, dtype=torch.float16), SAMPLES[0], "cortex-m4", SAMPLES)


def test_the_limit_holds_for_a_model_file(tmp_path, monkeypatch):
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        layer (float[1,8] x) => (float[1,1] y) <float[8,1] w = {1, 2, 3, 4, 5, 6, 7, 8}>
        { y = MatMul (x, w) }""")
    onnx.save(model, tmp_path / "layer.onnx")
    monkeypatch.setattr(limits, "MAX_WEIGHT_BYTES", 4 * 7)
    with pytest.raises(ModelError, match="has 8 weights, and the limit is 7"):
        mcu.compile(tmp_path / "layer.onnx", target="cortex-m4", calibration=SAMPLES)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read as Linux gives it")
def test_a_weight_takes_at_most_30_bytes():
    """In a process of its own, whose peak no other test has raised."""
    code = "from tests.benchmarks.compile_time import bytes_per_weight; print(bytes_per_weight())"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[3])
    assert 4 < float(printed) <= 30
