"""Files that cannot be compiled get one clear error."""

import contextlib
import tracemalloc

import numpy as np
import pytest

import mcu_core as mcu
from tests.support.tflite_cases import CASES, write_case, write_classifier, write_detector
from tests.support.tflite_files import File, load

pytestmark = pytest.mark.filterwarnings("ignore:.*quantized again")


def refusal(path):
    with pytest.raises(mcu.ModelError) as caught:
        mcu.compile(path)
    return str(caught.value)


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_one_error_lists_every_unsupported_operator(dtype, tmp_path):
    f = File(dtype=dtype)
    x = f.input([1, 4])
    for kind, name in [("Mine", "a"), ("RELU", "b"), ("UNIQUE", "c"), ("Mine", "d")]:
        x = f.add(kind, [x], f.like(x, [1, 4], name=name))
    lines = refusal(f.save(x, tmp_path)).splitlines()
    assert lines[1:-1] == ["  custom operator Mine at 'a', 'd'", "  UNIQUE at 'c'"]


def test_float_arithmetic_inside_an_integer_model_is_named(tmp_path):
    f = File()
    real = f.add("DEQUANTIZE", [f.input([1, 4])], f.tensor([1, 4], "float32"))
    square = f.add("MUL", [real, real], f.like(real, [1, 4], name="square"), "Mul")
    path = f.save(f.add("QUANTIZE", [square], f.activation([1, 4])), tmp_path)
    assert "MUL at 'square' (it computes in float)" in refusal(path)


def test_a_model_with_uint8_layers_is_told_to_use_int8(tmp_path):
    f = File(dtype="uint8")
    path = f.save(f.add("ADD", [f.input([4]), f.input([4])], f.activation([4]), "Add"), tmp_path)
    assert "with int8 activations" in refusal(path)


def test_a_file_from_vela_is_recognised(tmp_path):
    f = File()
    path = f.save(f.add("ethos-u", [f.input([4])], f.activation([4])), tmp_path)
    assert "already compiled by Vela" in refusal(path)


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04" + bytes(60), b"unsigned char model[] = {"])
def test_another_format_is_refused(content, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(content)
    assert "is not a TFLite model" in refusal(path)


def test_a_huge_tensor_is_refused_before_it_is_made(tmp_path):
    f = File()
    x, shape = f.input([1, 1]), [1 << 20, 1 << 20]
    path = f.save(f.add("BROADCAST_TO", [x, f.integers(shape)], f.like(x, shape)), tmp_path)
    assert "more than 16,777,216 values" in refusal(path)


def test_an_endless_loop_is_refused(tmp_path):
    f = File()
    outputs = CASES["COUNTED_LOOP", "int8"](f, "")
    body = f.model.subgraphs[2]
    body.operators, body.outputs = [], body.inputs
    assert "more than 20,000 operators" in refusal(f.save(outputs, tmp_path))


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    f = File()
    content, path = f.to_bytes(write_classifier(f, "stem")), tmp_path / "model.tflite"
    for length in [*range(8, len(content) - 4, 37), len(content) - 4]:
        path.write_bytes(content[:length])
        assert "cut short or damaged" in refusal(path)


def mutated(content, random):
    words = np.frombuffer(content, np.int32).copy()
    for _ in range(random.integers(1, 4)):
        at = random.integers(2, len(words))
        flipped = int(words[at]) ^ 1 << int(random.integers(31))
        words[at] = random.choice([0, 1, -1, 2**31 - 1, 70_000, int(words[at]) // 2 + 1, flipped])
    return words.tobytes()


def check_mutations(files, count, folder):
    """Each either compiles, as a change of a weight does, or raises ModelError."""
    random, path, refused = np.random.default_rng(count), folder / "changed.tflite", 0
    for content in files:
        for _ in range(count):
            path.write_bytes(mutated(content, random))
            refused += 1
            with contextlib.suppress(mcu.ModelError):
                getattr(load(path), "verify", lambda: None)()
                refused -= 1
    assert refused > len(files) * count // 4


def test_mutated_files_fail_cleanly_in_bounded_memory(tmp_path):
    f, detector = File(), File()
    files = [
        f.to_bytes(write_classifier(f, "stem")),
        detector.to_bytes(write_detector(detector, True)),
    ]
    kinds = ("UNIDIRECTIONAL_SEQUENCE_LSTM", "RESOURCE_VARIABLES", "TRANSPOSE_CONV", "PAD")
    files += [write_case(kind, "int8", 0, tmp_path)[1].read_bytes() for kind in kinds]
    tracemalloc.start()
    try:
        check_mutations(files, 25, tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 200 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "int16", "float32"])
def test_mutations_of_every_operator(dtype, tmp_path):
    files = [write_case(*key, 0, tmp_path)[1].read_bytes() for key in CASES if key[1] == dtype]
    check_mutations(files, 60, tmp_path)
