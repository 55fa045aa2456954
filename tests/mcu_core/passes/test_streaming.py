import json

import numpy as np
import pytest
import torch
from torch import nn

import mcu_core as mcu
from mcu_core import ir
from mcu_core.cli import run_command
from mcu_core.compiler.configuration import configure
from mcu_core.passes.streaming import StreamWindow
from mcu_core.pipeline import build_graph
from mcu_core.testing.kernels import check_graph
from tests.support import small
from tests.support.integer_networks import Network


def streamed(graph, hop, axis=1):
    context = configure("cortex-m4", None, "model", None, mcu.Stream(axis, hop))[1]
    result = StreamWindow().run(graph, context)
    result.verify()
    return result


def assert_same_bytes(graph, result):
    """From the first call on, since the stream starts as a window of zeros does."""
    (x,), axis = graph.inputs, result.streaming.axis
    window, stream = np.full(x.shape, x.zero_point, np.int8), ir.Interpreter(result)
    for call in range(2 * result.streaming.calls + 1):
        frames = Network.values(result.inputs[0], call)
        window = np.concatenate([window, frames], axis).take(range(-x.shape[axis], 0), axis)
        expected = ir.Interpreter(graph).run([window])
        assert all(map(np.array_equal, stream.run([frames]), expected)), call


def macs(graph):
    return sum(op.macs for op in graph.ops)


@pytest.mark.parametrize("seed", range(80))
def test_random_networks_stream_the_bytes_of_the_window(seed):
    graph = Network.random(seed, (1, 22, 2, 3))
    for hop in ((1, 3, 2, 5)[seed % 4], 4, 8):
        try:
            result = streamed(graph, hop)
        except mcu.ModelError as error:
            assert "does not fit the model's strides" in str(error) and hop < 8
            continue
        assert_same_bytes(graph, result)
        assert macs(result) <= macs(graph)
        break


def test_the_firmware_gives_those_bytes(qemu):
    for seed in (1, 2, 5):
        check_graph(streamed(Network.random(seed, (1, 22, 2, 3)), 4), "cortex-m4")


def test_without_padding_only_new_rows_are_computed_and_history_stays_in_place(qemu):
    net = Network(0, (1, 20, 4, 4))
    hidden = net.depthwise(net.conv(net.input, 8, size=4, stride=2), size=3)
    result = streamed(net.graph(net.pool(hidden, 7, kind=ir.AvgPool)), 2)
    assert [op.output.shape[1] for op in result.ops if op.macs] == [1, 1]
    assert [state.read.shape[1] for state in result.states[::2]] == [2, 2, 7]
    layers = build_graph(result, "cortex-m4").profile().layers
    assert "store" not in [layer.operator for layer in layers]


def over_all_pixels(kind, shape, padding=0):
    net = Network(3, shape)
    x = net.conv(net.input, 6, size=1 + 2 * padding, padding=padding)
    if issubclass(kind, ir.Pool):
        return net.graph(net.emit(kind, [x], (1, 1, 1, 6), window=ir.Window(x.shape[1:3])))
    x = net.emit(ir.Reshape, [x], (1, x.size // 6, 6))
    fields = {"rescale": ir.Rescale.of(np.linspace(1, 3, 6) / x.shape[1]), "zero_point": 9}
    return net.graph(net.emit(kind, [x], (1, 6), **(fields if kind is ir.ReduceSum else {})))


@pytest.mark.parametrize("kind", [ir.AvgPool, ir.MaxPool, ir.ReduceSum, ir.ReduceMax])
@pytest.mark.parametrize(
    ("shape", "axis", "hop", "padding", "kept_pixels"),
    [
        ((1, 6, 3, 2), 1, 1, 0, 6),
        ((1, 12, 1, 2), 1, 4, 0, 3),
        ((1, 10, 2, 2), 1, 4, 0, 5),
        ((1, 3, 8, 2), 2, 1, 0, 8),
        ((1, 3, 8, 2), 2, 2, 0, 4),
        ((1, 12, 4, 2), 1, 1, 1, 9),
        ((1, 12, 2, 2), 1, 1, 0, 24),
    ],
)
def test_a_reduction_over_the_window_keeps_subtotals(kind, shape, axis, hop, padding, kept_pixels):
    graph = over_all_pixels(kind, shape, padding)
    result = streamed(graph, hop, axis)
    assert result.states[-2].read.size == 6 * kept_pixels
    assert_same_bytes(graph, result)


def test_subtotals_too_large_for_int16_are_not_taken():
    graph = over_all_pixels(ir.AvgPool, (1, 4, 129, 1))
    assert streamed(graph, 1).states[0].read.dtype == "int8"


@pytest.mark.parametrize("core", ["cortex-m4", "cortex-m55"])
def test_the_firmware_adds_up_subtotals(core, qemu):
    check_graph(streamed(over_all_pixels(ir.AvgPool, (1, 3, 8, 2)), 2, axis=2), core)


def test_an_output_of_the_last_step_needs_only_the_taps_of_a_dilated_layer():
    net = Network(0, (1, 40, 1, 4))
    hidden = net.conv(net.conv(net.input, 8), 8, size=3, padding=(16, 0), dilation=8)
    graph = net.graph(net.slice(hidden, 1, 39, 1))
    result = streamed(graph, 1)
    assert macs(result) == macs(graph) // 40
    assert [op.input.shape[1] for op in result.ops if op.macs] == [1, 3]
    assert_same_bytes(graph, result)


def test_a_hop_that_does_not_fit_gives_those_that_do():
    net = Network(0, (1, 40, 1, 4))
    graph = net.graph(net.pool(net.conv(net.input, 8, size=3, stride=2), 3, stride=3))
    with pytest.raises(mcu.ModelError, match=r"multiple of 6: 6, 12, 18, 24\."):
        streamed(graph, 4)
    with pytest.raises(mcu.ModelError, match="more than the 40 frame"):
        streamed(graph, 42)
    with pytest.raises(mcu.ModelError, match="no axis 4"):
        streamed(graph, 6, axis=4)


class Gestures(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Conv1d(3, 8, 3, padding=1)
        self.lstm, self.head = nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.lstm(self.front(x).relu().transpose(1, 2))[0][:, -1])


@pytest.fixture(scope="module")
def gestures(tmp_path_factory):
    build = small.compiled(Gestures, small.normal(64, 3, 16), stream=mcu.Stream(2, 4))
    return mcu.load(build.save(tmp_path_factory.mktemp("stream") / "out"))


def test_the_build_says_what_it_recomputes_and_when_it_is_warm(gestures):
    again = {
        row["layer"]: row["because"] for row in gestures.findings["Computed again in each call"]
    }
    assert again == {"front": "padding in time", "lstm": "it reads the whole window"}
    assert b"#define MODEL_STREAM_WARMUP_CALLS 4\n" in gestures.artifact("c").files["c/model.h"]
    assert gestures.inputs[0].shape == (1, 3, 4)
    assert not gestures.warnings


@pytest.mark.parametrize("form", ["batch", "plain", "table", "hops"])
def test_run_and_evaluate_take_a_long_recording(gestures, form, tmp_path, capsys):
    recording, path = small.normal(1, 3, 48, seed=3), tmp_path / "recording.npy"
    if form == "table":
        np.savetxt(path := tmp_path / "recording.csv", recording[0].T, delimiter=",")
    else:
        hops = np.stack(np.split(recording, 12, 2))
        np.save(path, {"batch": recording, "plain": recording[0], "hops": hops}[form])
    results = list(mcu.run_samples(gestures, path, "reference"))
    expected = small.seeded(Gestures)(torch.from_numpy(recording[..., -16:])).detach()
    assert len(results) == 12
    np.testing.assert_allclose(results[-1]["output0"], expected, atol=0.02)
    folder = str(gestures.save(tmp_path / "out"))
    assert run_command(["evaluate", folder, "--data", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["passed"]


def test_windows_are_not_taken_for_a_recording(gestures):
    with pytest.raises(mcu.McuError, match=r"one recording of shape \(1, 3, frames\)"):
        list(mcu.run_samples(gestures, small.normal(5, 3, 16)))
