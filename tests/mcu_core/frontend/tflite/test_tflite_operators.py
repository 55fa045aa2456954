"""Each operator, in seeded random files, against TFLite Micro."""

import numpy as np
import pytest

import mcu_core as mcu
from mcu_core import ir
from mcu_core.compiler.pipeline import build_graph
from tests.support.cmsis_nn import require_library
from tests.support.tflite_cases import CASES, write_case, write_detector
from tests.support.tflite_files import File, assert_same, load, on_tflite_micro, run_build

INTEGER = [key for key in CASES if key[1] != "float32"]
FLOAT = [kind for kind, dtype in CASES if dtype == "float32"]


def both_results(path, samples):
    step = load(path).start()
    return [step(sample) for sample in samples], on_tflite_micro(path, samples)


def check_integer(kind, dtype, seeds, folder):
    for seed in seeds:
        f, path = write_case(kind, dtype, seed, folder)
        assert_same(*both_results(path, f.samples()), f"seed {seed}")


def check_float(kind, seeds, folder):
    for seed in seeds:
        f, path = write_case(kind, "float32", seed, folder)
        for found, expected in zip(*both_results(path, f.samples()), strict=True):
            for array, wanted in zip(found, expected, strict=True):
                np.testing.assert_allclose(
                    array, wanted, 1e-4, 1e-4, err_msg=str(seed), strict=True
                )


@pytest.mark.parametrize(("kind", "dtype"), INTEGER)
def test_integer_operators_give_tflite_micros_bytes(kind, dtype, tmp_path):
    check_integer(kind, dtype, range(4), tmp_path)


@pytest.mark.parametrize("kind", FLOAT)
def test_float_operators_match_tflite_micro(kind, tmp_path):
    check_float(kind, range(2), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "dtype"), INTEGER)
def test_many_integer_files(kind, dtype, tmp_path):
    check_integer(kind, dtype, range(4, 100), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FLOAT)
def test_many_float_files(kind, tmp_path):
    check_float(kind, range(2, 30), tmp_path)


def side_by_side(graphs):
    """One graph, so that one firmware image runs them all. Each file has its own names."""
    parts = ("ops", "inputs", "outputs", "input_specs", "output_specs", "states")
    return ir.Graph(*(sum((getattr(graph, part) for graph in graphs), ()) for part in parts))


@pytest.mark.slow
@pytest.mark.parametrize("core", ["cortex-m55", "cortex-m4", "cortex-m3", "cortex-m0plus"])
@pytest.mark.parametrize("backend", ["cortex-m", "cmsis-nn"])
def test_every_operator_gives_those_bytes_on_every_core(backend, core, qemu, tmp_path):
    if backend == "cmsis-nn":
        require_library(core)
    for start in range(0, len(INTEGER), 50):
        graphs, samples, expected = [], [[], [], []], [[], [], []]
        for key in INTEGER[start : start + 50]:
            f, path = write_case(*key, len(core), tmp_path, f"{key} ")
            graphs.append(load(path))
            own = f.samples()
            for call, outputs in enumerate(on_tflite_micro(path, own)):
                samples[call] += own[call]
                expected[call] += outputs
        build = build_graph(side_by_side(graphs), core, backend)
        for found, wanted in zip(run_build(build, samples, "qemu"), expected, strict=True):
            for spec, ours, theirs in zip(build.outputs, found, wanted, strict=True):
                np.testing.assert_array_equal(ours, theirs, spec.name, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FLOAT)
def test_float_operators_compile(kind, tmp_path):
    f, path = write_case(kind, "float32", 1, tmp_path)
    samples = list(map(tuple, f.samples(16)))
    build = mcu.compile(path, calibration=samples, target="cortex-m4")
    found, expected = (
        np.concatenate([x.ravel() for outputs in side for x in outputs]).astype(float)
        for side in (run_build(build, samples, "reference"), on_tflite_micro(path, samples))
    )
    assert np.linalg.norm(found - expected) <= 0.25 * np.linalg.norm(expected)


@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize("regular", [False, True])
def test_detection_keeps_tflite_micros_boxes(regular, dtype, tmp_path):
    for seed in range(5):
        f = File(seed, dtype)
        path = f.save(write_detector(f, regular), tmp_path)
        for found, expected in zip(*both_results(path, f.samples()), strict=True):
            # TFLite Micro leaves the rows after the last box as they were.
            count = int(expected[3][0])
            (boxes, *exact), (wanted, *rest) = (
                [x[0, :count] for x in each[:3]] for each in (found, expected)
            )
            assert_same([[*exact, found[3]]], [[*rest, expected[3]]], f"seed {seed}")
            np.testing.assert_allclose(boxes, wanted, atol=2e-3)
            assert not any(x[0, count:].any() for x in found[:3])


@pytest.mark.parametrize("dtype", ["int8", pytest.param("float32", marks=pytest.mark.slow)])
@pytest.mark.parametrize("regular", [False, True])
def test_a_compiled_detector_finds_the_best_score(regular, dtype, tmp_path):
    f = File(0, dtype)
    path, samples = f.save(write_detector(f, regular), tmp_path), list(map(tuple, f.samples(8)))
    build = mcu.compile(path, calibration=samples if dtype == "float32" else None)
    found, expected = run_build(build, samples, "host"), on_tflite_micro(path, samples)
    assert_same(found, run_build(build, samples, "reference"))
    best = [[outputs[2][0, 0] for outputs in side] for side in (found, expected)]
    np.testing.assert_allclose(*best, atol=0.1 if dtype == "float32" else 0)


@pytest.mark.filterwarnings("ignore:.*quantized again")
def test_a_cast_to_float_takes_the_stored_integers(tmp_path):
    f = File()
    y = f.add("CAST", [f.input([2, 50])], f.tensor([2, 50], "float32"))
    assert_same(*both_results(f.save(y, tmp_path), f.samples()))


def test_space_to_batch_pads_with_the_zero_point(tmp_path):
    f = File()
    x = f.feed(f.tensor([1, 2, 1], "int8", 0.1, -7))
    y = f.add("SPACE_TO_BATCH_ND", [x, f.integers([2]), f.integers([[1, 1]])], f.like(x, [2, 2, 1]))
    (found,) = load(f.save(y, tmp_path)).start()([np.int8([[[1], [2]]])])
    assert found.ravel().tolist() == [-7, 2, 1, -7]


def test_a_strided_slice_takes_an_ellipsis_and_a_new_axis(tmp_path):
    f = File()
    x = f.input([2, 3, 4])
    inputs = [x, *map(f.integers, ([0, 0, 1], [0, 0, 4], [1, 1, 2]))]
    y = f.add(
        "STRIDED_SLICE",
        inputs,
        f.like(x, [2, 3, 1, 2]),
        "StridedSlice",
        ellipsisMask=1,
        newAxisMask=2,
    )
    (sample,) = f.samples(1)
    assert_same([load(f.save(y, tmp_path)).start()(sample)], [[sample[0][..., None, 1:4:2]]])


def test_the_expansion_of_a_prelu_has_its_bytes(tmp_path):
    for dtype in ("int8", "int16"):
        f, path = write_case("PRELU", dtype, 0, tmp_path)
        graph, samples = load(path), f.samples()
        ops = [part for op in graph.ops for part in op.expand() or [op]]
        expanded = ir.Graph.of(ops, graph.inputs, graph.outputs)
        expanded.verify()
        assert len(ops) == len(graph.ops) + 3
        assert_same(list(map(expanded.start(), samples)), on_tflite_micro(path, samples))
