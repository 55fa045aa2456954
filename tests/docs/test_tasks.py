"""Follows each task page as its reader would, in a copy of the example that it names."""

import contextlib
import os
import runpy
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import mcu_core as mcu
from tests.docs.transcripts import Transcript, with_present_numbers
from tests.support.boards import emulated_board, needs_gdb

DOCS = Path(__file__).parents[2] / "docs"

pytestmark = pytest.mark.usefixtures("qemu")


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def copy_example(name, to="."):
    shutil.copytree(DOCS / "examples" / name, to, dirs_exist_ok=True)


def follow(page, stand_ins=None):
    Transcript(bool(os.environ.get("REFRESH")), stand_ins).follow(DOCS / "tasks" / page)


def train_digits():
    copy_example("tutorial")
    assert Transcript().run("python digits.py")[0] == 0


def test_every_task_page_is_followed():
    here = Path(__file__).read_text()
    assert [x.name for x in DOCS.glob("tasks/*.md") if f'follow("{x.name}"' not in here] == []


@pytest.mark.parametrize(
    ("shown", "present"),
    [
        ("...\n  RAM 5 bytes\n...\n", "...\n  RAM  1,024 bytes\n...\n"),
        ("int8 input\n...\n", "int8 input\n...\n"),
        ("int16 input\n...\n", None),
        ("int8 input\nPASS\n", None),
        ("...\nFAIL\n", None),
    ],
)
def test_a_page_must_have_the_words_that_are_printed(shown, present):
    assert with_present_numbers(shown, "int8 input\n\n  RAM  1,024 bytes \nPASS\n") == present


def test_pytorch():
    if not shutil.which("cmake"):
        pytest.skip("cmake is not installed")
    copy_example("tutorial")
    follow("pytorch.md")


def test_tflite():
    from tests.support.tflite_cases import write_classifier
    from tests.support.tflite_files import File

    file = File()
    scores = write_classifier(file, "conv")
    for tensor in file.main.tensors:
        tensor.name = tensor.name.replace("t", "tensor_")
    file.main.tensors[file.main.inputs[0]].name, file.main.tensors[scores].name = "image", "scores"
    file.save(scores, Path())
    np.save("images.npy", file.values((20, 8, 8, 3)))
    follow("tflite.md")


def test_onnx():
    from tests.support.onnx_models import Net, weights, x

    train_digits()
    model = runpy.run_path("digits.py")["trained"]()
    names = {"input_names": ["image"], "output_names": ["scores"]}
    with warnings.catch_warnings(action="ignore"):
        example = (torch.zeros(1, 1, 8, 8),)
        torch.onnx.export(model, example, "digits.onnx", dynamo=False, **names)

    net = Net()
    frame, state = net.input(x(1, 16), "frame"), net.input(x(1, 8), "state")
    gain = net.Div(net.Cast(net.input(x(dtype="int64"), "rate"), to=1), 16000.0)
    heard = net.Mul(net.MatMul(frame, weights(16, 8)), gain)
    following = net.Tanh(net.Add(heard, net.Mul(state, 0.5)))
    speech = net.Sigmoid(net.MatMul(following, weights(8, 1)))
    for name, source in (("speech", speech), ("next_state", following)):
        net.nodes.append(onnx.helper.make_node("Identity", [source], [name]))
    onnx.save(net.model("speech", "next_state"), "voice.onnx")
    np.save("frames.npy", np.random.default_rng(0).normal(size=(200, 16)))
    follow("onnx.md")


def test_accuracy():
    copy_example("sensor")
    follow("accuracy.md")


def test_memory():
    copy_example("camera")
    follow("memory.md")


def test_speed():
    copy_example("camera")
    follow("speed.md")


def test_streams():
    copy_example("sound")
    follow("streams.md")
    window, hop = (mcu.load(name).profile().instructions for name in ("window", "stream"))
    assert window > 10 * hop
    assert mcu.load("stream").inputs[0].storage == "int16"


def test_caches_detectors_and_branches():
    follow("applications.md")


def test_board():
    needs_gdb()
    train_digits()
    copy_example("board", "board")

    @contextlib.contextmanager
    def address(firmware=None):
        with emulated_board("stm32f405", firmware) as options:
            yield options["serial" if firmware else "gdb"]

    follow("board.md", {"127.0.0.1:3333": address, "/dev/ttyACM0": lambda: address("firmware.elf")})


def test_extending(monkeypatch):
    """The plugins are installed into a folder, where `mcu conformance` finds them too."""
    if not all(map(shutil.which, ("riscv64-unknown-elf-gcc", "qemu-system-riscv32"))):
        pytest.skip("needs riscv64-unknown-elf-gcc and qemu-system-riscv32")
    for name in ("extensions", "riscv"):
        copy_example(name, name)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index"]
    flags = ["--no-build-isolation", "--target", "site"]
    subprocess.run([*pip, *flags, "./extensions", "./riscv"], check=True)
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()), prepend=os.pathsep)
    # In a process of its own, since this one has already listed the plugins and the cases.
    script = 'from tests.docs.test_tasks import follow; follow("extending.md")'
    monkeypatch.setenv("PYTHONPATH", str(DOCS.parent), prepend=os.pathsep)
    subprocess.run([sys.executable, "-c", script], check=True)
