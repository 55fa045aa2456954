"""Every integer operator from a .pte file, against the reference."""

import dataclasses

import numpy as np
import pytest

from mcu_core import ir
from mcu_core.base.errors import ModelError
from mcu_core.ir.ops import recurrent
from mcu_core.ir.random.weighted import conv2d_of
from mcu_core.testing.kernels import KINDS, Draw
from tests.support.cmsis_nn import EDGES, graph_of, open_pte, random_inputs, sample

ALWAYS_FLOAT = {"lstm", "gru", "log_softmax", "layer_norm", "resample"}
ALWAYS_FLOAT |= {"phase", "power", "stft", "inverse_stft", "spectrogram"}
ALWAYS_FLOAT |= {"wide_conv2d", "wide_depthwise_conv2d", "wide_transpose_conv2d", "wide_linear"}
ALWAYS_FLOAT |= {"wide_matmul", "wide_avg_pool"}
# Only integer .tflite files have these, and float would change such a file's bytes.
ONLY_IN_C = {"difference", "divide", "integer_prelu", "wide_sigmoid", "coarse_log_softmax", "svdf"}
ONLY_IN_C |= {"fine_softmax", "l2_normalize", "sequence_lstm", "wrapping_conv2d"}
ONLY_IN_C |= {"interleave_rows"}  # and only the C bundle's memory plan makes this one
IN_PTE = [kind for kind in (*KINDS, *EDGES) if kind not in ONLY_IN_C]


@pytest.fixture(autouse=True)
def exact_gates(monkeypatch):
    """The reference takes its gates from tables that end at 8, and the float loop does not."""

    def in_q15(function):
        return lambda q12: np.rint(32767 * function(q12 / 4096)).astype(np.int64)

    monkeypatch.setattr(recurrent, "_sigmoid", in_q15(lambda x: (1 + np.tanh(x / 2)) / 2))
    monkeypatch.setattr(recurrent, "_tanh", in_q15(np.tanh))


def may_fall_back(op):
    wide = any(tensor.dtype == "int16" for tensor in op.inputs + op.outputs)
    if op.kind in ("add", "mul", "requantize", "prelu"):
        return wide
    if op.kind == "softmax":
        return op.input.shape[-1] >= 512
    if op.kind == "avg_pool":
        return op.window.padding[::2] != op.window.padding[1::2]
    return op.kind in ALWAYS_FLOAT


def check(kind, instruction_set, count, seed):
    for op in sample(kind, count, seed):
        graph = graph_of([first_steps(op) if isinstance(op, ir.Recurrent) else op])
        runner, inputs = open_pte(graph, instruction_set), random_inputs(graph)
        fallbacks = runner.artifact.fallbacks
        assert may_fall_back(op) or not fallbacks, op
        assert fallbacks or kind not in ALWAYS_FLOAT
        pairs = zip(runner.invoke(inputs), ir.Interpreter(graph).run(inputs), strict=True)
        for found, expected in pairs:
            steps = int(bool(fallbacks))
            if isinstance(op, ir.Recurrent) and expected.dtype == np.int16:
                steps = 128  # half a step of int8: the reference rounds its gates to 12 bits
            if op.kind == "spectrogram":
                steps += steps_of_rounded_spectrum(op, inputs[0])
            assert (np.abs(found.astype(np.int64) - expected) <= steps).all(), op


def steps_of_rounded_spectrum(op, samples):
    """The reference's FFT rounds, and float's does not. On a faint bin, the last bits show."""
    parts = np.abs(op.spectrum(samples.astype(np.int64)))
    exact, moved = (op.finish((x**2).sum(-1)).astype(np.int64) for x in (parts, parts + 2))
    return np.abs(moved - exact)


def first_steps(op):
    """Random recurrent weights amplify any difference, so only two steps can be compared."""
    x, y = (dataclasses.replace(t, shape=(2, *t.shape[1:])) for t in (op.input, op.output))
    return dataclasses.replace(op, inputs=(x, *op.inputs[1:]), outputs=(y, *op.outputs[1:]))


@pytest.mark.parametrize("kind", IN_PTE)
def test_operators(kind):
    for seed, instruction_set in enumerate(("MVE", "DSP", "SCALAR")):
        check(kind, instruction_set, 2 if kind in ALWAYS_FLOAT else 5, seed)


@pytest.mark.slow
@pytest.mark.parametrize("instruction_set", ["MVE", "DSP", "SCALAR"])
@pytest.mark.parametrize("kind", IN_PTE)
def test_many_operators(kind, instruction_set):
    check(kind, instruction_set, 40, seed=7)


@pytest.mark.parametrize("kind", sorted(ONLY_IN_C))
def test_an_operator_that_only_c_runs_is_refused_by_name(kind):
    with pytest.raises(
        ModelError, match=f"cannot go into a .pte file.*{kind.removeprefix('wide_')}"
    ):
        open_pte(graph_of(sample(kind, 1, 0)))


def test_a_dilated_max_pool_stays_integer():
    x, y = ir.Tensor("x", (2, 7, 9, 3)), ir.Tensor("y", (2, 3, 7, 3))
    window = ir.Window((2, 3), (2, 1), (1, 0, 1, 1), (2, 2))
    graph = graph_of([ir.MaxPool(name="op", inputs=(x,), outputs=(y,), window=window)])
    runner, inputs = open_pte(graph), random_inputs(graph)
    assert not runner.artifact.fallbacks
    np.testing.assert_array_equal(runner.invoke(inputs), ir.Interpreter(graph).run(inputs))


def test_a_signal_too_long_for_cmsis_nn_is_convolved_in_parts():
    window = ir.Window((1, 9), (1, 4), (0, 0, 4, 4))
    graph = graph_of([conv2d_of(Draw(0), (1, 1, 70001, 1), 2, window)])
    inputs = random_inputs(graph)
    np.testing.assert_array_equal(open_pte(graph).invoke(inputs), ir.Interpreter(graph).run(inputs))


def test_a_filter_too_large_for_cmsis_nn_is_refused():
    graph = graph_of([conv2d_of(Draw(0), (1, 3, 3, 4000), 1, ir.Window((3, 3)))])
    with pytest.raises(ModelError, match=r"16 bits.*cortex-m backend"):
        open_pte(graph)
