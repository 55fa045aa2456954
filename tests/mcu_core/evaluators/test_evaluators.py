import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import mcu_core as mcu
from tests.support import small

X = small.images(40)


def float_scores():
    return small.seeded(small.Classifier)(torch.from_numpy(X)).detach().numpy()


def target_scores():
    return np.concatenate([each["output0"] for each in mcu.run_samples(small.classifier(), X)])


def test_numerical_equals_an_independent_measurement():
    (result,) = mcu.evaluate(small.classifier(), X, "numerical")
    error = target_scores() - float_scores()
    figures = result.figures["outputs"]["output0"]
    expected = np.linalg.norm(error) / np.linalg.norm(float_scores())
    assert figures["relative_euclidean_distance"] == pytest.approx(expected, rel=1e-3)
    assert figures["worst_sample"] == abs(error).max(axis=1).argmax()
    assert result.simulator == small.classifier().choose_simulator()


def test_numerical_reports_each_output_and_names_the_marks_missed():
    data = {"b": small.normal(30, 4, seed=8), "a": small.normal(30, 4, seed=9)}
    options = {"snr_db": 90, "kl_divergence": "none", "agreement": 0.5}
    (result,) = mcu.evaluate(small.two_way(), data, "numerical", "reference", options)
    assert list(result.figures["outputs"]) == ["scores", "best", "hidden"]
    assert result.figures["outputs"]["best"]["agreement"] > 0.9
    assert [failure.split(" is ")[0] for failure in result.failures] == [
        "scores: snr_db",
        "hidden: snr_db",
    ]


def test_topk_counts_both_sides():
    labels = np.random.default_rng(0).integers(0, 6, len(X))
    data = {"x": X, "labels": labels}
    (result,) = mcu.evaluate(small.classifier(), data, "topk", options={"min_top1": 0.9})
    for side, scores in (("float", float_scores()), ("target", target_scores())):
        figures, guesses = result.figures[side], scores.argmax(axis=1)
        worst = 5 - scores[:, ::-1].argmin(axis=1)
        assert figures["top1"] == np.mean(guesses == labels)
        assert figures["top5"] == np.mean(worst != labels)
        assert figures["confusion"] == np.histogram2d(labels, guesses, range(7))[0].tolist()
    assert "below min_top1" in result.failures[0]


@pytest.mark.parametrize(
    ("data", "cause"),
    [(None, "--data"), (X, "needs labels"), ({"x": X, "labels": np.full(40, 6)}, r"0\.\.5")],
)
def test_topk_refuses_missing_or_wrong_labels(data, cause):
    with pytest.raises(mcu.McuError, match=cause):
        mcu.evaluate(small.classifier(), data, "topk")


def test_compression_measures_the_tosa_and_the_pte():
    build = small.classifier("ethos-u55-128")
    (result,) = mcu.evaluate(build, evaluators="compression")
    (tosa,) = build.artifact("tosa").files.values()
    assert list(result.figures) == ["pte", "c", "tosa", "npu"]
    assert result.figures["tosa"]["raw_bytes"] == len(tosa)
    assert result.figures["tosa"]["compressed_bytes"] == len(zlib.compress(tosa, 9))


def test_footprint_gates_on_the_exact_figure(qemu):
    build = small.classifier()
    profile = build.profile("qemu")
    budget = {
        "ram": profile.ram_bytes,
        "flash": profile.flash_bytes,
        "instructions": profile.instructions,
    }
    assert all(mcu.evaluate(build, options=budget))
    (over,) = mcu.evaluate(build, options={name: size - 1 for name, size in budget.items()})
    assert [failure.split(":")[0] for failure in over.failures] == list(budget)


def test_a_budget_that_cannot_be_measured_fails():
    (result,) = mcu.evaluate(small.classifier(), simulator="reference", options={"flash": 10**9})
    assert "cannot measure" in result.failures[0]


def test_processes_and_executors_keep_the_order():
    with ThreadPoolExecutor(2) as pool:
        for how in ({"jobs": 2}, {"executor": pool}):
            found = [each["output0"] for each in mcu.run_samples(small.classifier(), X, **how)]
            np.testing.assert_array_equal(np.concatenate(found), target_scores())


def test_a_stateful_model_sees_its_samples_in_sequence():
    x, model = small.normal(40, 4, seed=3).clip(-2, 2), small.seeded(small.Streaming)
    expected = torch.cat([model(sample) for sample in torch.from_numpy(x).split(1)]).detach()
    found = [each["output0"] for each in mcu.run_samples(small.streaming(), x, jobs=4)]
    np.testing.assert_allclose(np.concatenate(found), expected, atol=0.05)


def test_data_on_another_scale_is_pointed_out():
    with pytest.warns(mcu.McuWarning, match="outside its calibrated range"):
        list(mcu.run_samples(small.classifier(), 255 * X[:2], "reference"))


def test_topk_passes_over_a_label_that_comes_before_the_scores():
    class LabelFirst(torch.nn.Module):  # as skl2onnx writes its classifiers
        def forward(self, x):
            return x.argmax(1), x * 2

    x = np.eye(4, dtype="f") + small.normal(16, 4, 4) / 10
    build = small.compiled(LabelFirst, x.reshape(-1, 4))
    (result,) = mcu.evaluate(build, {"x": x[0], "labels": [0, 1, 2, 0]}, "topk", "reference")
    assert result.figures["target"]["top1"] == 0.75
