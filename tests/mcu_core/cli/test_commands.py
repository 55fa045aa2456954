import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import mcu_core as mcu
from mcu_core.cli import run_command
from tests.support import small

MODEL = """
import torch
from tests.support import small

print("noise from the user's file")

def plain():
    return small.seeded(small.Classifier)

def with_example():
    return plain(), (torch.zeros(1, 3, 8, 10),)

def two_way():
    return small.seeded(small.TwoWay)

def broken():
    return 1 / 0
"""
COMPILE = "compile model.py:plain --target cortex-m4 --calibration calibration.npy -o new"


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that has a model, data and a build."""
    folder = tmp_path / "my prøject"
    small.classifier().save(folder / "out")
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (folder / "model.py").write_text(MODEL)
    np.save("calibration.npy", small.images(128, seed=0))
    np.savez("test.npz", x=small.images(6), labels=np.arange(6))

    def run(line, status=0):
        found = run_command(line.split())
        out, err = capsys.readouterr()
        assert found == status, out + err
        assert "Traceback" not in err
        return json.loads(out) if "--json" in line else out + err

    return run


def test_help_does_not_import_torch():
    code = (
        "import sys; from mcu_core.cli import run_command;"
        "run_command(['--help']); run_command(['list']); assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "compile" in done.stdout
    assert done.stderr == ""


def test_a_real_compile_prints_no_upstream_noise(cli):
    command = [sys.executable, "-m", "mcu_core", *COMPILE.split(), "--json"]
    path = {"PYTHONPATH": str(Path(small.__file__).parents[2])}
    done = subprocess.run(
        command, capture_output=True, text=True, check=True, env=os.environ | path
    )
    assert done.stderr == "noise from the user's file\n"
    assert json.loads(done.stdout)["fallbacks"] == []
    assert mcu.load("new") == small.classifier()


@pytest.mark.parametrize("function", ["plain", "with_example"])
def test_nhwc_float64_data_compiles_to_the_same_code(cli, function):
    np.save("calibration.npy", small.images(128, seed=0).transpose(0, 2, 3, 1).astype(">f8"))
    assert "taken as channels" in cli(COMPILE.replace("plain", function))
    assert mcu.load("new").artifacts == small.classifier().artifacts


def test_flags_reach_the_manifest(cli):
    cli(f"{COMPILE} --channels-last --name kws --option optimize=size")
    build = mcu.load("new")
    assert (build.name, build.options["optimize"]) == ("kws", "size")
    assert build.inputs[0].dim_order == (0, 2, 3, 1)


def test_npz_keys_in_another_order(cli):
    np.savez("two.npz", b=small.normal(256, 4, seed=1), a=small.normal(256, 4))
    cli("compile model.py:two_way --target cortex-m4 --calibration two.npz -o new")
    assert mcu.load("new") == small.two_way()


def test_an_exported_program_with_a_dynamic_batch(cli):
    model, x = small.seeded(small.Classifier), torch.from_numpy(small.images(2))
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("n")},))
    torch.export.save(program, "model.pt2")
    cli(COMPILE.replace("model.py:plain", "model.pt2"))
    torch.testing.assert_close(mcu.load("new").run(x), model(x), atol=0.02, rtol=0)


def test_a_folder_of_images_calibrates(cli, tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("images")
    for index, pixels in enumerate(
        np.random.default_rng(0).integers(0, 256, (4, 8, 10, 3), np.uint8)
    ):
        Image.fromarray(pixels).save(tmp_path / f"{index}.PNG")
    assert "scaled to 0..1" in cli(COMPILE.replace("calibration.npy", str(tmp_path)))
    assert mcu.load("new").inputs[0].value_range == pytest.approx((0, 1), abs=0.01)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda model, path: torch.save(model.state_dict(), path), "state dict"),
        (lambda model, path: torch.jit.script(model).save(path), "TorchScript"),
        (lambda model, path: path.write_bytes(b"\x08\x07\x12\x07pytorch"), "ONNX"),
        (lambda model, path: path.write_bytes(b"\x1c\0\0\0TFL3"), "cut short or damaged"),
        (lambda model, path: path.write_bytes(b"PK\x03\x04"), "truncated"),
    ],
)
def test_other_model_files_are_named(cli, tmp_path, write, cause):
    write(small.seeded(small.Classifier), tmp_path / "model.pt2")
    assert cause in cli(COMPILE.replace("model.py:plain", str(tmp_path / "model.pt2")), 2)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (COMPILE.replace("cortex-m4", "cortex_m4"), "Did you mean 'cortex-m4'"),
        (COMPILE.replace("plain", "plane"), "Did you mean 'plain'"),
        (COMPILE.replace("plain", "broken"), "line 17 failed: ZeroDivisionError"),
        (COMPILE.replace(":plain", ""), "Name the function"),
        (COMPILE.replace("calibration.npy", "nothing.npy"), "does not exist"),
        (COMPILE.replace("-o new", "-o model.py"), "left alone"),
        (COMPILE.replace("-o new", "-o ."), "current folder"),
        (COMPILE.replace("-o new", "-o out --option ram=16"), "16"),
        (f"{COMPILE} --option fast", "KEY=VALUE"),
        ("run out --inputs test.npz --simulator qemo", "Did you mean 'qemu'"),
        ("run out --inputs test.npz --save model.py", "Choose another name"),
        ("run . --inputs test.npz", "no manifest.json"),
        ("evaluate out --evaluator topp", "Did you mean 'topk'"),
        ("evaluate out --option rum=1", "Did you mean 'ram'"),
        ("compare test.npz model.py", "not a file of run results"),
        ("report out -o model.py", "not a report"),
        ("disassemble out --simulator reference", "cannot list"),
    ],
)
def test_bad_input_gets_one_error_and_loses_nothing(cli, line, cause):
    printed = cli(line, 2)
    assert printed.count("error:") == 1
    assert cause in printed
    assert mcu.load("out") == small.classifier()


def test_run_saves_what_compare_reads(cli, qemu):
    printed = cli("run out --inputs test.npz --simulator qemu --simulator host --save both.json")
    assert "host gives the same bytes as qemu" in printed
    cli("run out --inputs test.npz --simulator float --save float/")
    assert cli("compare both.json --json")["passed"]
    assert "would pass with atol=" in cli("compare both.json float --save figures.json", 1)
    cli("compare both.json float --build out --steps 6 --metric output0:cosine_similarity=0.99")
    cli("compare figures.json --reevaluate --atol 0.1")


def test_compare_reads_arrays_and_dumps_from_a_board(cli):
    cli("run out --inputs test.npz --save results.json")
    (spec,) = small.classifier().outputs
    outputs = np.concatenate(
        [each["output0"] for each in mcu.RunResults.load("results.json")[0][1]]
    )
    np.save("joined.npy", outputs)
    np.savez("stacked.npz", output0=outputs[:, None])
    stored = spec.encode(outputs)
    stored.tofile("board.bin")
    for other in ("joined.npy", "stacked.npz", "board.bin --build out"):
        assert cli(f"compare results.json {other} --json")["comparisons"][0]["matched"] == 6
    assert "--build" in cli("compare results.json board.bin", 2)
    stored[4, 0] ^= 1
    stored.tofile("board.bin")
    assert "5 of 6" in cli("compare board.bin joined.npy --build out --steps 0", 1)
    stored.ravel()[:-1].tofile("board.bin")
    assert "35 bytes" in cli("compare board.bin joined.npy --build out", 2)


def test_profile_and_evaluate(cli, qemu):
    profile = cli("profile out --json")
    assert profile["instructions"] == small.classifier().profile().instructions
    assert f"{profile['instructions']:,}" in cli("profile out")
    found = cli(
        "evaluate out --data test.npz --evaluator topk compression --evaluator footprint --json"
    )
    assert set(found["evaluations"]) == {"topk", "compression", "footprint"}
    assert "over the budget" in cli("evaluate out --option flash=10", 1)


def test_debug_writes_its_folder(cli):
    found = cli("debug out --inputs test.npz --option kl_divergence=none --json")
    assert (Path(found["folder"]) / "layers.csv").is_file()
    assert "Quantization loss at" in cli("debug out --inputs test.npz --option snr_db=80", 1)


def test_list_shows_options(cli):
    assert "optimize=speed" in cli("list")
    names = {t["name"] for t in cli("list --json")["targets"] if "cortex-m" in t["backends"]}
    assert len([name for name in names if name.startswith("cortex-m")]) == 7
    assert "stm32f405" in names


def test_doctor_says_what_is_missing(cli, monkeypatch):
    monkeypatch.setenv("PATH", "")
    tools = {tool["name"]: tool for tool in cli("doctor --json", 2)["tools"]}
    assert tools["qemu-system-arm"]["found"] is None
    assert tools["torch"]["found"].startswith("2.13")


def test_demo(cli, qemu):
    found = cli("demo --json")
    assert found["top1"]["target"] > 0.95
    assert found["profile"]["simulator"] == "qemu"
