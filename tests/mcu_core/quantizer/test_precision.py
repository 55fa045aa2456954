"""int16 activations: by option, by layer name, and where measurement shows that they pay."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mcu_core as mcu
from mcu_core.ir.ops import wide
from tests.support import mlperf, real
from tests.support.stages import Model, draw, results, trial

pytestmark = pytest.mark.filterwarnings("error::mcu_core.base.errors.McuWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def wide_layers(result):
    return [op.name for op in result.graph.ops if isinstance(op, wide.WideRescaling)]


def widened(result):
    return result.pipeline.context.diagnostics.findings.get("Widened to int16", [])


def error_against_variation(result):
    """For each element of the first output."""
    programs = (result.graph, result.pipeline.prepared)
    got, wanted = (results(x, result.pipeline.signature, result.fresh)[0] for x in programs)
    return ((got - wanted) ** 2).mean(0) ** 0.5 / wanted.std(0)


def every_costly_layer(m, x):
    x = F.max_pool2d(m.depthwise(m.stem(x).relu()), 2)
    x = F.avg_pool2d(m.up(x), 2).flatten(2)
    return m.head((x @ x.transpose(1, 2)).softmax(-1) @ x)


def test_int16_reaches_every_kind_of_layer_and_c_gives_the_same_bytes():
    layers = {
        "stem": nn.Conv2d(2, 4, 3),
        "depthwise": nn.Conv2d(4, 4, 3, groups=4),
        "up": nn.ConvTranspose2d(4, 4, 2, 2),
        "head": nn.Linear(4, 3),
    }
    result = trial(Model(every_costly_layer, **layers), (1, 2, 8, 8), activations="int16")
    kinds = "conv2d depthwise_conv2d transpose_conv2d linear matmul max_pool avg_pool softmax"
    assert {f"wide_{kind}" for kind in kinds.split()} <= set(result.counts)
    assert {op.output.dtype for op in result.graph.ops} == {"int16"}
    assert max(result.errors()) < 0.006
    build, sample = result.pipeline.build, result.fresh[0]
    assert torch.equal(
        build.run(*sample, simulator="host"), build.run(*sample, simulator="reference")
    )


@pytest.mark.parametrize(
    "function",
    [lambda x: (x + 1e-4).log(), torch.sqrt, torch.square, lambda x: (x > 0.3).float()],
)
def test_a_function_of_int16_is_close_over_its_whole_range(function):
    def spread(rng):
        return 10 ** (-3 * torch.rand(1, 256, generator=rng))

    result = trial(Model(lambda _, x: function(x)), spread, activations="int16")
    got, wanted = (
        results(x, result.pipeline.signature, result.fresh)[0]
        for x in (result.graph, result.pipeline.prepared)
    )
    assert (abs(got - wanted) > 0.003 * abs(wanted).max()).mean() < 0.002


def some_rows_times(gain):
    def sample(rng):
        gains = torch.where(torch.rand(8, 1, generator=rng) < 0.02, gain, 1.0)
        return gains * torch.randn(8, 16, generator=rng)

    return sample


@pytest.mark.parametrize(
    ("function", "sample"),
    [
        (lambda x: F.cosine_similarity(x, x[:1, :1].tanh()), (2, 4, 30)),
        (lambda x: F.normalize(x, dim=-1), some_rows_times(0.0)),
        (lambda x: x / (x.abs().sum(-1, True) + 1e-9), some_rows_times(0.0)),
        (lambda x: x / x.abs().amax(-1, True), some_rows_times(1e-3)),
        (lambda x: x[0] ** 2 / (x[0] ** 2 + x[1] ** 2 + 1e-6), (2, 200)),
    ],
    ids=["cosine", "silent rows", "silent sums", "quiet rows", "share of power"],
)
def test_a_divisor_that_is_sometimes_tiny_spoils_no_other_quotient(function, sample):
    result = trial(Model(lambda _, x: function(x)), sample, calibration=32, fresh=64)
    assert max(result.errors()) < 0.05


def test_a_sum_of_tables_is_rounded_only_once():
    def spread(rng):
        return 10 ** (-3 * torch.rand(1, 256, generator=rng))

    result = trial(Model(lambda _, x: x.reciprocal()), spread, activations="int16")
    assert result.counts["lookup"] == 3
    loud = [(torch.linspace(0.2, 0.9, 256)[None],)]
    got, wanted = (
        results(x, result.pipeline.signature, loud)[0]
        for x in (result.graph, result.pipeline.quantized)
    )
    assert abs(got - wanted).max() < 1.01 * result.graph.outputs[0].scale


def hidden_signal():
    """The signal rides on a common level, which the first layer takes away."""
    first = nn.Linear(16, 16)
    first.weight.data = torch.eye(16) - torch.eye(16).roll(1, 0)
    model = Model(
        lambda m, x: m.last(m.middle(m.first(x)).relu()),
        first=first,
        middle=nn.Linear(16, 64),
        last=nn.Linear(64, 8),
    )
    return model, lambda rng: 40 * torch.randn(1, generator=rng) + torch.randn(1, 16, generator=rng)


def test_auto_widens_only_what_the_outputs_need_and_says_why():
    narrow, chosen = trial(*hidden_signal(), activations="int8"), trial(*hidden_signal())
    assert error_against_variation(narrow).mean() > 0.15
    assert error_against_variation(chosen).mean() < 0.06
    assert (wide_layers(narrow), wide_layers(chosen)) == ([], ["first"])
    (row,) = widened(chosen)
    assert (row["tensor"], row["added bytes"]) == ("input0", 16)
    assert "loss" in row["why"]
    assert 10 < float(row["added work (estimate)"].rstrip("%")) < 30


def test_a_model_that_is_fine_in_int8_stays_int8():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 4))
    result = trial(model, (1, 3, 4, 4))
    assert {tensor.dtype for tensor in result.graph.tensors()} == {"int8"}
    assert not widened(result)


@pytest.mark.parametrize(
    ("precision", "expected"),
    [
        ({"middle": "int16", "first": "int8"}, ["middle"]),
        ("*=int16,m*=int8", ["first", "last"]),
        ({"*": "int8"}, []),
    ],
)
def test_layers_can_be_fixed_by_name_or_pattern(precision, expected):
    assert wide_layers(trial(*hidden_signal(), precision=precision)) == expected


def test_a_module_stands_for_all_inside_it_and_boundaries_have_names():
    inner = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    model = Model(lambda m, x: {"y": m.head(m.body(x))}, body=inner, head=nn.Linear(4, 2))
    assert wide_layers(trial(model, (1, 4), precision="body=int16")) == ["body.0", "body.2"]
    assert trial(model, (1, 4), precision="y=int16").graph.outputs[0].dtype == "int16"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": {"frist": "int16"}}, "matches nothing.*Did you mean 'first'"),
        ({"precision": {"first": "int12"}}, "Unknown precision 'int12'"),
        ({"precision": "first"}, "Write pairs such as"),
        ({"precision": "input0=int4"}, "no layer that can have it"),
        ({"weight_bits": 2}, "must be 4 or 8"),
        ({"output_ranges": {"out": (0, 1)}}, "Did you mean 'output0'"),
        ({"output_ranges": "output0=5:1"}, "the lower first"),
        ({"output_ranges": "output0=0:inf"}, "two finite numbers"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(mcu.McuError, match=message):
        _ = trial(*hidden_signal(), **options).graph


def test_a_large_offset_keeps_its_variation():
    layer = nn.Linear(8, 1)
    layer.bias.data.fill_(1013)
    assert error_against_variation(trial(layer, (1, 8), fresh=64)).max() < 0.08


def test_scores_beside_boxes_keep_their_precision():
    def decode(m, x):
        raw = m.head(x)
        return torch.cat([300 + 40 * raw[..., :4], raw[..., 4:].sigmoid()], -1)

    result = trial(Model(decode, head=nn.Linear(8, 6)), (1, 20, 8), fresh=64)
    assert error_against_variation(result).max() < 0.08
    assert not wide_layers(result)


def test_boxes_around_fixed_anchors_keep_their_precision():
    anchors = torch.rand(1, 50, 4)
    model = Model(lambda m, x: m.anchors + 0.01 * m.head(x), head=nn.Linear(8, 4), anchors=anchors)
    result = trial(model, (1, 50, 8), fresh=64)
    assert error_against_variation(result).mean() < 0.05
    assert not wide_layers(result)


def test_a_long_matrix_product_does_not_overflow():
    def nearly_one(rng):
        return 0.98 + 0.02 * torch.rand(1, 34000, generator=rng)

    result = trial(
        Model(lambda _, x, y: x @ y.T), nearly_one, nearly_one, calibration=16, activations="int8"
    )
    assert "wide_matmul" in result.counts
    assert max(result.errors()) < 0.01


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("size", [1e-3, 1e-6])
def test_a_faint_input_survives_a_recurrent_layer(kind, size):
    model = Model(lambda m, x: m.rnn(x)[0], rnn=kind(3, 8, bias=False, batch_first=True))
    result = trial(model, lambda rng: size * torch.randn(1, 8, 3, generator=rng))
    assert max(result.errors()) < 0.05


def reconstruction_error():
    """Normal samples lie near a plane, onto which the model projects."""
    plane = torch.linalg.qr(torch.randn(24, 3)).Q
    net = nn.Linear(24, 24, bias=False)
    net.weight.data = plane @ plane.T

    def near(noise):
        def sample(rng):
            on_plane = 3 * torch.randn(1, 3, generator=rng) @ plane.T
            return on_plane + noise * torch.randn(1, 24, generator=rng)

        return sample

    return Model(lambda m, x: (m.net(x) - x).square().mean(1), net=net), near


@pytest.mark.parametrize(
    ("options", "noises"),
    [({}, (0.05, 0.15, 0.35)), ({"output_ranges": {"output0": (0, 2)}}, (0.05, 0.5, 0.8))],
)
def test_an_anomaly_score_follows_anomalies_far_beyond_calibration(options, noises):
    model, near = reconstruction_error()
    result = trial(model, near(0.05), **options)
    for noise in noises:
        result.fresh = draw([near(noise)], 16, 2)
        assert max(result.errors()) < 0.06


def test_an_end_that_the_float_model_has_too_is_not_saturation():
    def ends(m, x):
        y = m.layer(x)
        return y, y.relu(), y.sigmoid(), (9 * y).softmax(1), y.clamp(-0.1, 0.1), -y.exp()

    specs = trial(Model(ends, layer=nn.Linear(4, 4)), (8, 4)).graph.output_specs
    clips = [spec.clips for spec in specs]
    assert clips[:2] == [(True, True), (False, True)]
    assert clips[3:] == [(False, False), (False, False), (True, False)]


@pytest.mark.slow
@pytest.mark.parametrize("name", mlperf.NAMES)
def test_mlperf_tiny_stays_int8(name):
    samples = mlperf.calibration(name)
    graph = mcu.Pipeline(mlperf.model(name), samples[0], calibration=samples).lowered
    assert {tensor.dtype for tensor in graph.tensors()} == {"int8"}


@pytest.mark.slow
@pytest.mark.filterwarnings("default::mcu_core.base.errors.McuWarning")
@pytest.mark.parametrize("name", real.AIMS)
def test_a_pretrained_model_keeps_its_score(name):
    task = real.task(name)
    assert real.AIMS[name].is_met_by(real.score(task, real.compile_task(task, "cortex-m4"), "host"))
