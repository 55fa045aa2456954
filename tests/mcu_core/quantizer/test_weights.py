"""Better weights at no cost at run time, and 4-bit weights."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mcu_core import ir
from mcu_core.frontend.decompose import decompose
from mcu_core.fx.structure import Structure
from mcu_core.quantizer import tuning
from mcu_core.quantizer.batching import BatchedGraph, Run
from mcu_core.quantizer.equalising import equalise
from mcu_core.quantizer.rounding import compensated_steps
from mcu_core.quantizer.weights import nearest_steps
from tests.support import mlperf
from tests.support.stages import Model, trial

pytestmark = pytest.mark.filterwarnings("ignore::mcu_core.base.errors.McuWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def methods(result):
    _ = result.graph
    rows = result.pipeline.context.diagnostics.findings.get("Accuracy methods kept", [])
    return [row["method"] for row in rows]


def bits(result):
    return {op.name: op.weight_bits for op in result.graph.ops if hasattr(op, "weight_bits")}


def correlated(width, rank=6):
    mixing = torch.randn(rank, width)
    return lambda rng: torch.randn(8, rank, generator=rng) @ mixing


def test_compensated_rounding_beats_plain_rounding_on_other_inputs_and_keeps_zeros():
    random = np.random.default_rng(0)
    mixing = random.normal(size=(8, 48))
    fitted, other = (random.normal(size=(1, 512, 8)) @ mixing for _ in range(2))
    rows = (random.normal(size=(1, 16, 48)) * (random.random((16, 48)) > 0.2)).astype(np.float32)
    scales = np.abs(rows[0]).max(1) / 7
    steps = compensated_steps(rows, scales, fitted.astype(np.float32), 4)[0]
    better, plain = (
        np.linalg.norm(other[0] @ (each * scales[:, None] - rows[0]).T)
        for each in (steps, nearest_steps(rows[0], scales, 4))
    )
    assert better < 0.6 * plain
    assert not steps[rows[0] == 0].any()


def test_the_bias_makes_up_for_rounded_weights_on_an_input_with_an_offset():
    layer = nn.Linear(64, 8)
    layer.bias.data = -layer.weight.data.sum(1) * 50
    result = trial(layer, lambda rng: 50 + torch.randn(4, 64, generator=rng), activations="int16")
    assert "bias correction" in methods(result)[0]
    assert max(result.errors()) < 0.01


def test_equalisation_saves_small_channels_beside_a_large_one():
    first, second = nn.Linear(8, 8, bias=False), nn.Linear(8, 4)
    first.weight.data[0] *= 300
    second.weight.data[:, 0] /= 300
    result = trial(nn.Sequential(first, nn.ReLU(), second), (4, 8), activations="int8")
    assert "channel equalisation" in methods(result)
    assert max(result.errors()) < 0.03


def tangled(m, x):
    y = m.first(x).relu()
    kept, worked = y[:, :4], m.depthwise(F.pad(y[:, 4:], (0, 2, 2, 0)))
    y = (
        torch.cat([kept, F.leaky_relu(worked)], 1)
        .unflatten(1, (2, 4))
        .transpose(1, 2)
        .flatten(1, 2)
    )
    z = m.second(F.max_pool2d(y, 2))
    return m.head(z[:, :4].mean((2, 3))), z[:, 4:].sigmoid()


def test_equalisation_follows_channels_through_moves_and_changes_no_output():
    layers = {
        "first": nn.Conv2d(3, 8, 1),
        "depthwise": nn.Conv2d(4, 4, 3, groups=4),
        "second": nn.Conv2d(8, 8, 1, groups=2),
        "head": nn.Linear(4, 3),
    }
    for name in ("first", "depthwise", "second"):
        layers[name].weight.data[1] *= 40
    pipeline = trial(Model(tangled, **layers), (1, 3, 4, 4)).pipeline
    graph = decompose(pipeline.prepared).module.graph
    exact, batch = Run(BatchedGraph(graph)), [torch.randn(32, 1, 3, 4, 4)]
    found = equalise(Structure(graph), exact, batch)
    assert len(found.layers) == 3
    for got, wanted in zip(Run(exact.graph, found.constants)(batch), exact(batch), strict=True):
        torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)


def test_a_method_that_does_harm_is_not_kept(monkeypatch):
    def harmful(structure, exact, batch):
        found = equalise(structure, exact, batch)
        found.constants.update({node: 2 * value for node, value in found.constants.items()})
        return found

    monkeypatch.setattr(tuning, "equalise", harmful)
    first, second = nn.Linear(8, 8, bias=False), nn.Linear(8, 4)
    first.weight.data[0] *= 100
    second.weight.data[:, 0] /= 100
    result = trial(nn.Sequential(first, second), (4, 8), activations="int8")
    assert "channel equalisation" not in methods(result)


def test_layers_that_share_weights_still_do():
    model = Model(lambda m, x: m.layer(m.layer(x).relu()), layer=nn.Linear(32, 32))
    first, second = trial(model, correlated(32)).graph.ops
    assert np.array_equal(first.weights, second.weights)


def wide_network():
    layers = {"first": nn.Linear(64, 128), "middle": nn.Linear(128, 128), "last": nn.Linear(128, 4)}
    return Model(lambda m, x: m.last(m.middle(m.first(x).relu()).relu()), **layers), correlated(64)


def test_large_layers_get_4_bits_and_small_ones_keep_8():
    result = trial(*wide_network(), weight_bits=4)
    assert bits(result) == {"first": 4, "middle": 4, "last": 8}
    assert max(result.errors()) < 0.06
    rows = result.pipeline.context.diagnostics.findings["4-bit weights"]
    assert [row["saved bytes"] for row in rows] == [4096, 8192]


def test_a_sensitive_layer_keeps_8_bits():
    first, second = nn.Linear(64, 64, bias=False), nn.Linear(64, 64)
    first.weight.data[:, 0] *= 40  # an input that is never used takes most of the steps

    def first_is_silent(rng):
        return torch.randn(8, 64, generator=rng) * (torch.arange(64) > 0)

    model = Model(lambda m, x: m.second(m.first(x)), first=first, second=second)
    assert bits(trial(model, first_is_silent, weight_bits=4)) == {"first": 8, "second": 4}


def test_precision_overrides_the_choice_of_4_bits():
    result = trial(*wide_network(), weight_bits=4, precision="first=int8,last=int4")
    assert bits(result) == {"first": 8, "middle": 4, "last": 4}


def test_per_tensor_weights_have_one_scale():
    graph = trial(nn.Conv2d(3, 4, 1), (1, 3, 2, 2), weights="per-tensor").graph
    (op,) = (op for op in graph.ops if isinstance(op, ir.Conv2d))
    assert len(set(op.rescale.factor)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ds_cnn", "resnet8"])
def test_trained_models_lose_at_most_a_point_with_4_bits(qemu, name):
    inputs, labels = mlperf.test_set(name)
    build = mlperf.compile_model(name, "cortex-m55", weight_bits=4)
    with build.runner("host") as runner:
        on_target = np.equal(labels, [int(runner.run(x).argmax()) for x in inputs]).mean()
    in_float = np.equal(labels, mlperf.model(name)(torch.cat(inputs)).argmax(1).numpy()).mean()
    assert on_target >= in_float - 0.01
    if name == "resnet8":
        builds = (build, mlperf.compile_model(name, "cortex-m55"))
        packed, plain = (each.profile("qemu").flash_bytes for each in builds)
        assert packed <= 0.65 * plain
