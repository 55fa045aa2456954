import numpy as np
import pytest
import torch

import mcu_core as mcu
from mcu_core.frontend.detection import selected_indices
from mcu_core.testing.kernels import PortableKernels, check_kernels, sample_operators
from tests.support.stages import Model, draw

KINDS = ("integer_arithmetic", "checked_index", "select", "scatter", "top_k", "non_max_suppression")


@pytest.mark.parametrize("simulator", ["host", pytest.param("qemu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_the_c_gives_the_references_bytes(kind, simulator):
    ops = sample_operators(kind, 48 if kind == "integer_arithmetic" else 10)
    check_kernels(ops, "cortex-m0plus", PortableKernels(), simulator=simulator)


def boxes(rng):
    corner = torch.randint(40, (2, 30, 2), generator=rng)
    return torch.cat(
        [corner, corner + torch.randint(-20, 30, (2, 30, 2), generator=rng)], 2
    ).float()


def scores(rng):
    return torch.randint(50, (2, 3, 30), generator=rng).float()


@pytest.mark.parametrize("centred", [False, True])
def test_suppression_agrees_with_onnx_runtime(centred):
    runtime, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        nms (float[2,30,4] b, float[2,3,30] s) => (int64[N,3] rows)
        <int64[1] most = {{12}}, float[1] iou = {{0.25}}, float[1] low = {{30}}>
        {{ rows = NonMaxSuppression <center_point_box = {centred:d}> (b, s, most, iou, low) }}""")
    session = runtime.InferenceSession(model.SerializeToString())
    for b, s in draw([boxes, scores], 8, 0):
        b = b.abs() if centred else b
        (wanted,) = session.run(None, {"b": b.numpy(), "s": s.numpy()})
        rows = selected_indices(b, s, 12, 0.25, 30, centred).numpy()
        np.testing.assert_array_equal(rows[: len(wanted)], wanted)
        assert 0 < len(wanted) < len(rows) and (rows[len(wanted) :] == -1).all()


def test_nms_keeps_the_best_of_each_class_and_fills_up():
    corners = torch.tensor([[0.0, 0, 10, 10], [1, 1, 11, 11], [20, 20, 30, 30]])
    by_class = torch.tensor([[0.5, 0.1], [0.9, 0.9], [0.5, 0.3]])
    found = mcu.nms(corners, by_class, 5, iou_threshold=0.5, score_threshold=0.3)
    assert found.indices.tolist() == [1, 1, 2, -1, -1]
    assert found.classes.tolist() == [0, 1, 0, -1, -1]
    assert found.scores.tolist() == pytest.approx([0.9, 0.9, 0.5, 0, 0])
    assert found.boxes.tolist() == [*corners[[1, 1, 2]].tolist(), [0] * 4, [0] * 4]


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_detector_picks_the_models_boxes(compiled):
    model = Model(lambda _, b, s: mcu.nms(b, s.transpose(1, 2) - 40, 24, 0.25, -4))
    with compiled(model, boxes, scores).runner("qemu") as runner:
        for sample in draw([boxes, scores], 4, 1):
            got, wanted = runner.run(*sample), model(*sample)
            torch.testing.assert_close(tuple(got), tuple(wanted), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(5, 3), torch.ones(5), 2), r"got \[5, 3\] and \[5\]"),
        ((torch.ones(5, 4), torch.ones(3, 5), 2), "takes boxes"),
        ((torch.ones(5, 4), torch.ones(5), 0), "max_boxes of at least 1"),
        ((torch.ones(5, 4), torch.ones(5), 2, 50), "within 0..1"),
        ((torch.ones(5, 4).long(), torch.ones(5), 2), "float boxes"),
    ],
)
def test_nms_refuses_wrong_arguments(arguments, message):
    with pytest.raises(mcu.ModelError, match=message):
        mcu.nms(*arguments)
