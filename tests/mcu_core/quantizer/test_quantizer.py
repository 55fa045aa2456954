import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mcu_core as mcu
from mcu_core import ir
from mcu_core.base.errors import DataError, McuWarning, ModelError
from mcu_core.testing.models import Input
from tests.support.spellings import wave
from tests.support.stages import Model, Trial, draw, trial

pytestmark = pytest.mark.filterwarnings("error::mcu_core.base.errors.McuWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def only(graph, kind):
    (op,) = (op for op in graph.ops if isinstance(op, kind))
    return op


def test_the_options_do_not_import_torch():
    code = "import sys, mcu_core.quantizer.options; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("per_channel", [False, True])
def test_convolutions_are_per_channel_and_linear_layers_by_option(per_channel):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 5))
    graph = trial(model, (1, 3, 4, 4), per_channel_linear=per_channel).graph
    conv = only(graph, ir.Conv2d)
    assert np.abs(conv.weights).max(axis=(1, 2, 3)).tolist() == [127] * 4
    assert conv.output.zero_point == -128
    assert only(graph, ir.Linear).rescale.per_channel == per_channel


def test_calibration_methods_differ_in_how_much_of_a_tail_they_keep():
    def heavy(rng):
        return torch.randn(1, 1000, generator=rng) * torch.randn(1, 1000, generator=rng)

    scales = {
        method: trial(nn.Identity(), heavy, calibration_method=method).graph.inputs[0].scale
        for method in ("minmax", "percentile", "mse")
    }
    assert 0.4 * scales["minmax"] < scales["percentile"] < 0.9 * scales["minmax"]
    assert 0.4 * scales["minmax"] < scales["mse"] < scales["minmax"]


def test_a_small_tensor_gets_a_margin_and_a_bounded_one_none():
    samples = draw([(1, 4)], 64, 0)
    seen = torch.cat([x for (x,) in samples])
    graph = trial(Model(lambda _, x: x.clamp(0, 1)), (1, 4)).graph
    assert trial(nn.Identity(), (1, 4)).graph.inputs[0].scale * 255 > 1.1 * (
        seen.max() - seen.min()
    )
    assert graph.outputs[0].scale == pytest.approx(1 / 255)


def test_raw_pixels_are_exact():
    (spec,) = trial(nn.Conv2d(3, 2, 1), Input((1, 3, 8, 8), "pixels")).graph.input_specs
    assert (spec.scale, spec.zero_point) == (1, -128)


@pytest.mark.parametrize("repeats", [1, 100])
def test_one_sample_is_too_thin(repeats):
    x = torch.randn(1, 8)
    with pytest.warns(McuWarning, match="only 1 distinct"):
        _ = mcu.Pipeline(nn.Linear(8, 2), (x,), calibration=[x] * repeats).quantized


def test_empty_calibration_is_refused():
    with pytest.raises(DataError, match="empty"):
        _ = mcu.Pipeline(nn.Linear(8, 2), (torch.randn(1, 8),)).quantized


def test_a_token_beyond_the_table_is_refused():
    samples = [torch.tensor([[index]]) for index in range(20)]
    with pytest.raises(DataError, match="sample 10 holds an index"):
        _ = mcu.Pipeline(nn.Embedding(10, 4), (samples[0],), calibration=samples).quantized


def test_a_spoilt_output_gives_a_warning():
    with pytest.warns(McuWarning, match="'output0' is off by"):
        _ = trial(Model(lambda _, x: (300 * x).sin()), (1, 64), activations="int8").pipeline.build


def test_an_infinite_output_is_refused():
    model = Model(lambda _, x: x.masked_fill(wave(8) > 0, -math.inf))
    with pytest.raises(ModelError, match="cannot be computed in integers"):
        _ = trial(model, (1, 8)).graph


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.volume = nn.Conv3d(1, 1, 1)

    def forward(self, x):
        x = x.cumprod(-1).relu()
        x = self.volume(x)
        return x.prod(-1), F.max_pool2d(x[0], 2, return_indices=True)[1]


def test_all_unsupported_operators_are_listed_before_calibration():
    with pytest.raises(ModelError) as caught:
        _ = mcu.Pipeline(Odd(), (torch.randn(1, 1, 2, 4, 4),)).quantized
    lines = str(caught.value).splitlines()[1:-1]
    assert [line.split()[1] for line in lines] == [
        "cumprod",
        "conv3d",
        "prod",
        "max_pool2d_with_indices",
    ]
    assert all("test_quantizer.py:" in line for line in lines)
    assert lines[1].endswith("x = self.volume(x) (module 'volume', of type Conv3d)")


@pytest.mark.parametrize(
    ("weight", "bias"), [(1e-9, 1.0), (0.0, 1.0), (1.0, 1e9), (1e-30, 0.0), (1e12, 1e12)]
)
@pytest.mark.parametrize("kind", ["linear", "conv"])
def test_extreme_channels_overflow_nothing(kind, weight, bias):
    layer = nn.Linear(6, 3) if kind == "linear" else nn.Conv1d(6, 3, 1)
    layer.weight.data[0] *= weight
    layer.bias.data[0] = bias
    result = trial(layer, (1, 6, 6))
    op = only(result.graph, ir.Weighted)
    worst = np.abs(op.weights.astype(int)).reshape(3, -1).sum(1) * 255 + np.abs(op.bias.astype(int))
    assert (worst << np.maximum(op.rescale.shift, 0)).max() < 2**31
    assert max(result.errors()) < 0.03


def test_a_sum_of_very_many_products_fits_int32():
    layer = nn.Linear(70000, 1, bias=False)
    nn.init.ones_(layer.weight)
    result = trial(layer, lambda rng: torch.rand(1, generator=rng).expand(1, 70000).clone())
    assert only(result.graph, ir.Linear).weights.sum() * 255 < 2**31
    assert max(result.errors()) < 0.02


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_the_unit_of_the_input_does_not_matter(scale):
    model = Model(lambda m, x: (y := m.f(x).relu()) + y.mean(1, True), f=nn.Linear(8, 8, False))
    assert max(trial(model, lambda rng: scale * torch.randn(4, 8, generator=rng)).errors()) < 0.04


def test_a_dead_branch_does_no_harm():
    dead = nn.Linear(8, 8)
    dead.bias.data.fill_(-100)
    model = Model(
        lambda m, x: (y := m.dead(x).relu(), m.after(y), y + x, torch.cat([y, x]), y.softmax(1)),
        dead=dead,
        after=nn.Linear(8, 3),
    )
    assert max(trial(model, (4, 8)).errors()) < 0.02


def test_sensors_of_very_different_sizes_come_in_as_int16():
    mean, std = torch.tensor([1013.0, 0, 20, 0]), torch.tensor([5.0, 250, 2, 1])
    model = Model(lambda m, x: m.f((x - m.mean) / m.std), f=nn.Linear(4, 4), mean=mean, std=std)
    result = trial(model, lambda rng: mean + std * torch.randn(8, 4, generator=rng))
    assert result.graph.input_specs[0].storage == "int16"
    assert max(result.errors()) < 0.04


def test_an_average_shares_its_scale_unless_it_is_much_smaller():
    mean = Model(lambda _, x: x.mean(1))
    assert trial(mean, (8, 4)).counts == {"avg_pool": 1}
    result = trial(mean, (8, 4000))
    assert "reduce_sum" in result.counts
    assert max(result.errors()) < 0.03


def test_a_slow_filter_does_not_stall():
    model = Model(lambda m, x: m.level.mul_(0.99).add_(0.01 * x).clone(), level=torch.zeros(1, 8))
    result = trial(
        model, lambda rng: 1 + torch.randn(1, 8, generator=rng), calibration=256, fresh=400
    )
    assert result.graph.states[0].read.dtype == "int16"
    assert max(result.errors()) < 0.02


def running_mean(m, x):
    m.count += 1
    m.mean += (x - m.mean) / m.count
    m.peak = torch.maximum(m.peak, x)
    return x - m.mean, m.peak


def test_running_statistics_hold():
    state = {
        "count": torch.zeros(1),
        "mean": torch.zeros(3, 8),
        "peak": torch.full((3, 8), -math.inf),
    }
    result = trial(Model(running_mean, **state), (3, 8), calibration=256, fresh=200)
    assert max(result.errors()) < 0.05


def step_lstm(m, x):
    m.hidden, m.cell = m.rnn(x, (m.hidden, m.cell))
    return m.head(m.hidden)


def test_a_streaming_lstm_holds_over_many_calls():
    state = {"hidden": torch.zeros(1, 8), "cell": torch.zeros(1, 8)}
    model = Model(step_lstm, rnn=nn.LSTMCell(4, 8), head=nn.Linear(8, 4, False), **state)
    result = trial(model, (1, 4), calibration=256, fresh=200)
    assert {state.read.dtype for state in result.graph.states} == {"int16"}
    assert max(result.errors()) < 0.03


def test_a_mask_works_even_if_calibration_never_applied_it():
    model = Model(lambda _, x, mask: x.masked_fill(mask, -math.inf).softmax(1))
    seen = trial(model, (4, 8), lambda rng: torch.zeros(4, 8, dtype=torch.bool))
    fresh = [(x, wave(4, 8) > 0) for x, _ in seen.fresh]
    assert max(Trial(seen.pipeline, fresh).errors()) < 0.04


def test_a_sigmoid_gets_the_resolution_where_it_needs_it():
    result = trial(Model(lambda m, x: m.f(50 * x).sigmoid(), f=nn.Linear(1, 8)), (64, 1))
    assert only(result.graph, ir.Linear).output.scale < 20 / 255


def test_a_warning_points_at_the_callers_line():
    x = torch.randn(1, 4)
    with pytest.warns(mcu.McuWarning, match="too few") as caught:
        mcu.compile(torch.nn.Linear(4, 2), (x,), calibration=[x])
    assert {warning.filename for warning in caught} == {__file__}
