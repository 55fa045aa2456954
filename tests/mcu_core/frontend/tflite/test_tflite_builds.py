"""Whole files through the pipeline, and the commands on their builds."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mcu_core as mcu
from mcu_core.cli import run_command
from mcu_core.stages.registry import registry
from tests.support.tflite_cases import write_case, write_classifier
from tests.support.tflite_files import File, assert_same, load, on_tflite_micro, run_build

HOSTILE = '=1+1 */ <script>alert("x")</script> ??/'
INTEGER_FILES = [
    *("arm_ds_cnn_16x8", "arm_rnnoise_int8", "emza_ssd_slim", "esphome_okay_nabu_v2"),
    *(f"mlperf_{name}_int8" for name in ("ad", "ic", "kws", "sww", "vww")),
    *("silabs_rock_paper_scissors", "tflm_dtln", "tflm_hello_world_int8", "tflm_micro_speech"),
    *("tflm_keyword_scrambled", "tflm_mnist_lstm_int8", "tflm_person_detect"),
]
FLOAT_FILES = [
    "mlperf_ic_float",
    *(f"tflm_{x}_float" for x in ("hello_world", "magic_wand", "mnist_lstm")),
]


def from_corpus(name):
    """A file, and the inputs and outputs of four calls."""
    folder = Path(os.environ.get("MCU_DATA", Path(__file__).parents[5] / "shared")) / "corpus"
    if not (path := folder / f"{name}.tflite").is_file():
        pytest.skip(f"{path} is missing: set MCU_DATA")
    arrays = np.load(path.with_suffix(".expected.npz"))
    sides = ([arrays[key] for key in sorted(arrays) if key.startswith(x)] for x in ("in", "out"))
    return path, *(list(zip(*side, strict=True)) for side in sides)


@pytest.fixture
def classifier(tmp_path):
    f = File()
    return f, f.save(write_classifier(f, HOSTILE), tmp_path)


@pytest.mark.parametrize("name", INTEGER_FILES)
def test_integer_files_of_the_corpus(name):
    path, inputs, outputs = from_corpus(name)
    assert_same(list(map(load(path).start(), inputs)), outputs)


@pytest.mark.slow
@pytest.mark.parametrize("core", ["cortex-m55", "cortex-m4", "cortex-m3", "cortex-m0plus"])
@pytest.mark.parametrize("name", INTEGER_FILES)
def test_integer_files_of_the_corpus_on_every_core(name, core, qemu):
    path, inputs, outputs = from_corpus(name)
    assert_same(run_build(mcu.compile(path, target=core), inputs, "qemu"), outputs)


@pytest.mark.parametrize("name", [*FLOAT_FILES, "mlperf_kws_hybrid"])
def test_float_files_of_the_corpus(name):
    """LiteRT also quantizes a hybrid layer's input, on each call."""
    path, inputs, outputs = from_corpus(name)
    found = list(map(load(path).start(), inputs))
    np.testing.assert_allclose(found, outputs, atol=1e-4 if name in FLOAT_FILES else 0.03)


@pytest.mark.parametrize("core", ["cortex-m55", "cortex-m4"])
def test_an_integer_file_needs_nothing_else(core, classifier, qemu):
    f, path = classifier
    build, samples = mcu.compile(str(path), target=core), f.samples()
    assert_same(run_build(build, samples, "qemu"), on_tflite_micro(path, samples))
    assert (build.inputs[0].name, build.inputs[0].scale) == ("t0", f.scale(0))
    assert HOSTILE in [layer.name for layer in build.profile("qemu").layers]


def test_compiling_an_integer_file_does_not_import_torch(classifier, tmp_path):
    arguments = [
        "compile",
        str(classifier[1]),
        "--target",
        "cortex-m4",
        "-o",
        str(tmp_path / "out"),
    ]
    script = (
        f"import sys, mcu_core.cli as c; print(c.run_command({arguments}), 'torch' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert done.stdout.split()[-2:] == ["0", "False"]


def test_an_example_sets_a_dynamic_batch(tmp_path):
    _, path = write_case("RESHAPE_BY_COMPUTED_SHAPE", "int8", 0, tmp_path)
    x = np.arange(72, dtype=np.int8).reshape(3, 4, 6)
    assert_same([[mcu.compile(path, x).run(x, simulator="reference")]], [[x.reshape(3, 24)]])
    with pytest.raises(mcu.ModelError, match=r"takes 't0' \[1, 4, 6\].*has \[3, 24\]"):
        mcu.compile(path, x.reshape(3, 24))


def test_an_output_may_feed_an_input(tmp_path):
    f = File()
    x, h = f.input([1, 5]), f.input([1, 5], name="h")
    total = f.add("ADD", [x, h], f.like(h, [1, 5], name="h_out"), "Add")
    path = f.save([f.add("RELU", [total], f.like(h, [1, 5])), total], tmp_path)
    state, expected = np.full((1, 5), f.main.tensors[h].quantization.zeroPoint[0], np.int8), []
    for sample, _ in (samples := f.samples()):
        ((result, state),) = on_tflite_micro(path, [[sample, state]])
        expected.append([result])
    build = mcu.compile(path, state={"h": "h_out"})
    assert_same(run_build(build, [each[:1] for each in samples], "reference"), expected)


def test_a_float_file_is_calibrated_like_any_model(tmp_path):
    f = File(dtype="float32")
    path = f.save(write_classifier(f, "stem"), tmp_path)
    samples = list(map(tuple, f.samples(32)))
    build = mcu.compile(path, calibration=samples, target="cortex-m4")
    expected = on_tflite_micro(path, samples)
    np.testing.assert_allclose(run_build(build, samples, "reference"), expected, atol=0.03)
    assert ("stem",) in [layer.modules for layer in build.profile("reference").layers]


def test_float_arithmetic_between_integer_layers_is_quantized_again(tmp_path):
    f = File()
    x = f.input([2, 9], dtype="float32")
    stored = f.add("QUANTIZE", [x], f.tensor([2, 9], "int8", 0.01, -128))
    real = f.add("DEQUANTIZE", [stored], f.like(x, [2, 9]))
    path, samples = (
        f.save(f.add("MUL", [real, real], f.like(x, [2, 9]), "Mul"), tmp_path),
        f.samples(),
    )
    with pytest.warns(mcu.McuWarning, match="MUL in float.*not give TFLite Micro's bytes"):
        step = load(path).start()
    np.testing.assert_allclose(list(map(step, samples)), on_tflite_micro(path, samples), atol=0.03)


def test_cmsis_nn_gives_its_c_where_a_pte_would_change_the_bytes(tmp_path):
    _, path = write_case("UNIDIRECTIONAL_SEQUENCE_LSTM", "int8", 0, tmp_path)
    with pytest.warns(mcu.McuWarning, match=r"has its C, but no model\.pte"):
        build = mcu.compile(path, target="cortex-m4", backend="cmsis-nn")
    assert build.artifact("c") and not build.artifact("pte")


@pytest.fixture
def checked(classifier, tmp_path):
    """A saved build, and data whose labels are TFLite Micro's answers."""
    f, path = classifier
    samples = f.samples(8)
    labels = [outputs[0].argmax() for outputs in on_tflite_micro(path, samples)]
    np.savez(tmp_path / "data.npz", t0=np.concatenate([x for (x,) in samples]), labels=labels)
    mcu.compile(path, target="cortex-m4").save(tmp_path / "out")
    return str(tmp_path / "out"), str(tmp_path / "data.npz")


def test_the_commands_compare_with_the_reference(checked, capsys, tmp_path):
    (folder, data), host = checked, ["--simulator", "host"]
    assert run_command(["evaluate", folder, "--data", data, "--json", *host]) == 0
    results = json.loads(capsys.readouterr().out)["evaluations"]
    assert results["numerical"]["figures"]["compared_with"] == "reference"
    assert results["topk"]["figures"]["target"]["top1"] == 1
    assert run_command(["debug", folder, "--inputs", data, *host]) == 0
    assert "Compared with the integer reference" in capsys.readouterr().out
    assert f"'{HOSTILE[:4]}" in next(Path(folder).glob("debug/*/layers.csv")).read_text()
    assert run_command(["report", folder, "--data", data, *host]) == 0
    page = Path(folder, "report.html").read_text()
    assert "Compared with the integer reference" in page and "<script>" not in page
    saved, both = str(tmp_path / "runs.json"), [*host, "--simulator", "reference"]
    assert run_command(["run", folder, "--inputs", data, "--save", saved, *both]) == 0
    assert run_command(["compare", saved]) == 0


def test_folders_of_images_score_an_int8_input(classifier, tmp_path):
    f, path = classifier
    samples = f.samples(6)
    for label in range(12):
        (tmp_path / f"images/{label:02}").mkdir(parents=True)
    for index, ((x,), (scores,)) in enumerate(
        zip(samples, on_tflite_micro(path, samples), strict=True)
    ):
        picture = Image.fromarray((x[0].astype(int) + 128).astype(np.uint8))
        picture.save(tmp_path / f"images/{scores.argmax():02}/{index}.png")
    with pytest.warns(mcu.McuWarning, match="less 128"):
        (result,) = mcu.evaluate(mcu.compile(path), tmp_path / "images", "topk", "host")
    assert result.figures["target"]["top1"] == 1


def test_one_wrong_value_fails_an_integer_files_build(checked, monkeypatch):
    host = registry().simulators["host"]
    opened = host.open

    def with_a_fault(*arguments):
        runner = opened(*arguments)
        invoke = runner.invoke
        runner.invoke = lambda inputs: [invoke(inputs)[0] ^ np.eye(1, 12, dtype=np.int8)]
        return runner

    monkeypatch.setattr(host, "open", with_a_fault)
    (result,) = mcu.evaluate(mcu.load(checked[0]), checked[1], "numerical", "host")
    assert "host differs from reference" in result.failures[0]
    assert not mcu.debug_build(mcu.load(checked[0]), checked[1], "host").passed
