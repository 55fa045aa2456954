import dataclasses
import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mcu_core as mcu
from mcu_core.base import limits
from mcu_core.ir.storage import KIND, load_graph
from mcu_core.report import gather, write_page
from mcu_core.storage import atomic
from tests.support import small
from tests.support.fuzzing import damaged


@pytest.fixture
def saved(tmp_path):
    return small.classifier().save(tmp_path / "my büild")


def test_a_build_loads_whole_and_runs_without_unpickling(saved, monkeypatch):
    x = small.images(1)
    expected = small.classifier().run(x)
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    build = mcu.load(saved)
    assert build == small.classifier()
    np.testing.assert_array_equal(build.run(x), expected)
    (floating,) = mcu.run_samples(build, x, "float")
    original = small.seeded(small.Classifier)(torch.from_numpy(x))
    np.testing.assert_allclose(floating["output0"], original.detach(), atol=1e-5)


def edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "c/model.h").write_text("edited"), "model.h was edited"),
        (lambda folder: (folder / "graphs/integer.npz").unlink(), "integer.npz is missing"),
        (lambda folder: (folder / "manifest.json").write_text('{"format": '), "truncated"),
        (lambda folder: (folder / "manifest.json").unlink(), "no manifest.json"),
        (lambda folder: edit_manifest(folder, name="other"), "was edited"),
        (lambda folder: edit_manifest(folder, format_version=99), "Upgrade mcuflow"),
    ],
)
def test_a_damaged_build_names_the_cause(saved, damage, cause):
    damage(saved)
    with pytest.raises(mcu.McuError, match=cause):
        mcu.load(saved)


def test_an_oversized_build_is_refused(saved, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BUILD_BYTES", 1000)
    with pytest.raises(mcu.McuError, match="the limit is"):
        mcu.load(saved)


@pytest.mark.parametrize("in_one_step", [True, False])
def test_saving_again_replaces_the_build_and_keeps_the_users_files(saved, in_one_step, monkeypatch):
    if not in_one_step:
        monkeypatch.setattr(atomic.sys, "platform", "darwin")
    (saved / "c" / "main.c").write_text("mine")
    smaller = dataclasses.replace(small.streaming(), artifacts=small.streaming().artifacts[1:])
    smaller.save(saved)
    assert mcu.load(saved) == smaller
    assert [path.name for path in (saved / "c").iterdir()] == ["main.c"]
    assert [path.name for path in saved.parent.iterdir()] == [saved.name]


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_a_folder_that_is_not_a_build_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text('{"format_version": 1}')
    for destination in (tmp_path, tmp_path / name):
        with pytest.raises(mcu.McuError, match="left alone"):
            small.classifier().save(destination)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_an_interrupted_save_leaves_the_previous_build(saved, monkeypatch):
    write = Path.write_bytes

    def interrupted(path, data):
        if path.name == "manifest.json":
            raise KeyboardInterrupt
        write(path, data)

    monkeypatch.setattr(Path, "write_bytes", interrupted)
    with pytest.raises(KeyboardInterrupt):
        small.streaming().save(saved)
    assert mcu.load(saved) == small.classifier()
    assert len(list(saved.parent.iterdir())) == 1


def test_parallel_saves_and_loads_always_see_a_whole_build(tmp_path):
    builds = [small.classifier(), small.streaming()]
    with ThreadPoolExecutor(4) as pool:
        loaded = pool.map(lambda build: mcu.load(build.save(tmp_path / "out")), builds * 10)
        assert all(build in builds for build in loaded)


def test_an_artifact_cannot_leave_the_folder(tmp_path):
    escaping = dataclasses.replace(
        small.classifier(), artifacts=(mcu.Artifact("c", {"../x": b""}),)
    )
    with pytest.raises(mcu.McuError, match="outside the build"):
        escaping.save(tmp_path / "out")


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.data())
def test_a_damaged_manifest_never_loads_as_another_build(tmp_path_factory, data):
    folder = small.streaming().save(tmp_path_factory.mktemp("build"))
    path = folder / "manifest.json"
    path.write_bytes(data.draw(damaged(path.read_bytes())))
    try:
        assert mcu.load(folder) == small.streaming()
    except mcu.McuError as error:
        assert "manifest.json" in str(error)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.data())
def test_a_damaged_graph_loads_or_is_refused(data):
    files = dict(small.streaming().artifact(KIND).files)
    path = data.draw(st.sampled_from(sorted(files)))
    files[path] = data.draw(damaged(files[path]))
    try:
        assert load_graph(mcu.Artifact(KIND, files)).ops
    except mcu.McuError as error:
        assert "damaged" in str(error)


@pytest.mark.parametrize("damage", [b"", b'{"format": ', b"[]", b"\xff\x00", None])
def test_a_build_with_a_damaged_manifest_can_be_compiled_again(saved, damage):
    (saved / "manifest.json").unlink()
    if damage is not None:
        (saved / "manifest.json").write_bytes(damage)
    (saved / "notes.txt").write_text("mine")
    (saved / "c" / "main.c").write_text("mine")
    with pytest.warns(mcu.McuWarning, match=r"kept, .*: c/main\.c\. Delete"):
        small.classifier().save(saved)
    assert mcu.load(saved) == small.classifier()
    assert (saved / "notes.txt").read_text() == (saved / "c" / "main.c").read_text() == "mine"


def test_a_newer_releases_build_is_left_alone(saved):
    edit_manifest(saved, format_version=99)
    with pytest.raises(mcu.McuError, match="left alone"):
        small.classifier().save(saved)


HOLD_DRAFTS = """
import pathlib, sys
from mcu_core.storage import atomic
out = pathlib.Path(sys.argv[1])
with atomic.draft_of(out, is_folder=True) as draft, atomic.replacing(out.with_suffix(".json")):
    (draft / "model.c").write_text("half")
    print(flush=True)
    sys.stdin.read()
"""


def test_a_save_removes_the_drafts_of_killed_saves_and_no_others(tmp_path):
    (tmp_path / ".mine.tmp").write_text("mine")
    command = [sys.executable, "-c", HOLD_DRAFTS, tmp_path / "other"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as saving:
        saving.stdout.readline()
        small.classifier().save(tmp_path / "out")
        while_alive = len(list(tmp_path.glob(".other*")))
        saving.kill()
    assert while_alive == 2
    small.classifier().save(tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".mine.tmp", "out"]


@pytest.mark.parametrize(
    "use",
    [
        lambda path: small.classifier().save(path),
        lambda path: small.classifier().save(path / "inner"),
        mcu.load,
        lambda path: mcu.load(path / "manifest.json"),
        mcu.ResultWriter,
        mcu.RunResults().save,
        mcu.RunResults.load,
        mcu.AccuracyResults.load,
        lambda path: mcu.Dataset.open(path, small.classifier().inputs),
        lambda path: mcu.compile(f"{path}.tflite"),
        lambda path: mcu.compile(f"{path}.onnx"),
        lambda path: mcu.compile(f"{path}.pt2"),
        lambda path: write_page(gather(small.classifier(), None, "reference"), path),
    ],
)
def test_a_name_too_long_for_the_file_system_gets_a_clear_error(tmp_path, use):
    with pytest.raises(mcu.McuError, match="name too long"):
        use(tmp_path / ("n" * 300))
    assert not any(tmp_path.iterdir())


def test_the_longest_name_that_the_file_system_takes_can_be_saved(tmp_path):
    assert mcu.load(small.classifier().save(tmp_path / ("😀" * 63))) == small.classifier()
