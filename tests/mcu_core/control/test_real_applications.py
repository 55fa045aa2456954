"""Pretrained models from the folder that MCU_DATA names."""

import os
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import mcu_core as mcu
from mcu_core.codegen.layout import BundleLayout

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

ROOT = Path(__file__).parents[3]
REAL = Path(os.environ.get("MCU_DATA", ROOT.parent / "shared")) / "real"


@pytest.fixture(scope="module")
def tasks():
    if not (REAL / "tasks.py").is_file():
        pytest.skip(f"the pretrained models are not in {REAL}: set MCU_DATA")
    return runpy.run_path(str(REAL / "tasks.py"))


def test_the_story_teller_keeps_its_perplexity_and_writes_its_caches_in_place(tasks):
    task = tasks["stories"]()
    build = mcu.compile(task.model, task.calibration[0], "cortex-m55", task.calibration)
    with build.runner("qemu") as runner:
        got = tasks["stacked"](runner.run(*sample) for sample in task.test)
    score, profile = task.score(got, task.expected()), build.profile("qemu")
    print(f"perplexity over float's: {score:.3f}", profile.summary())
    assert score <= 1.03
    assert not {"store", "transpose"} & {
        x.operator for x in BundleLayout.of(build.artifact("c")).layers
    }


def with_suppression(path, onnx):
    """The detector, with the faces' rows of scores and boxes as its only outputs."""
    tail = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        tail (float[1,4420,2] all_scores, float[1,4420,4] all_boxes) => (float[1,N,4] faces)
        <int64[1] most = {20}, float[1] iou = {0.3}, float[1] least = {0.7},
         int64[1] face = {1}, int64 box_column = {2}>
        {
            by_class = Transpose <perm = [0, 2, 1]> (all_scores)
            face_scores = Gather <axis = 1> (by_class, face)
            rows = NonMaxSuppression (all_boxes, face_scores, most, iou, least)
            kept = Gather <axis = 1> (rows, box_column)
            faces = Gather <axis = 1> (all_boxes, kept)
        }""")
    links = [("scores", "all_scores"), ("boxes", "all_boxes")]
    return onnx.compose.merge_models(onnx.load(path), tail, links)


def overlaps(first, second):
    """The intersection over union of each box with each."""
    low, high = (
        np.maximum(first[:, None], second)[..., :2],
        np.minimum(first[:, None], second)[..., 2:],
    )
    shared = (high - low).clip(0).prod(2)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (first, second)]
    return shared / (areas[0][:, None] + areas[1] - shared)


def test_the_face_detector_goes_from_pixels_to_final_boxes(tasks, tmp_path):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    task, path = tasks["face_boxes"](), tmp_path / "faces.onnx"
    onnx.save(with_suppression(task.model, onnx), path)
    build = mcu.compile(path, task.calibration[0], "cortex-m55", task.calibration)
    session, best, found = runtime.InferenceSession(path), [], 0
    with build.runner("host") as runner:
        for (image,) in task.test:
            (wanted,) = session.run(None, {"image": image.contiguous().numpy()})
            got = runner.run(image)[0].numpy()
            got = got[got.any(1)]
            best += overlaps(wanted[0], got).max(1, initial=0).tolist()
            found += len(got)
    matched = [overlap for overlap in best if overlap > 0.5]
    print(f"float {len(best)}, build {found}, both {len(matched)}, overlap {np.mean(matched):.3f}")
    print(build.profile("qemu").summary())
    assert len(matched) > 0.9 * max(len(best), found)
    assert np.mean(matched) > 0.9
    assert build.warnings == ()
    on_chip, reference = (build.run(*task.test[0], simulator=x) for x in ("qemu", "reference"))
    assert torch.equal(on_chip, reference)
