import pytest

from mcu_core import ir
from mcu_core.compiler.configuration import configure
from mcu_core.passes.dead_channels import RemoveDeadChannels
from mcu_core.testing.cases import CASES
from mcu_core.testing.passes import check_exact_passes
from tests.support import mlperf
from tests.support.integer_networks import Network

CONTEXT = configure("cortex-m4", None, "model", None)[1]


def channels(graph):
    return [op.output.shape[-1] for op in graph.ops if isinstance(op, ir.Weighted)]


def pruned(graph, multiple=1):
    inputs = [[Network.values(x, seed) for x in graph.inputs] for seed in range(4)]
    check_exact_passes(graph, [RemoveDeadChannels(multiple)], CONTEXT, inputs)
    return RemoveDeadChannels(multiple).run(graph, CONTEXT)


def test_a_constant_channel_moves_into_the_next_bias():
    net = Network(0, (1, 6, 6, 3))
    hidden = net.conv(net.input, 8, dead=[1, 2, 5])
    assert channels(pruned(net.graph(net.conv(hidden, 4)))) == [5, 4]


def test_a_constant_channel_stays_where_padding_would_differ_from_it():
    net = Network(0, (1, 6, 6, 3))
    hidden = net.conv(net.input, 8, dead=[1, 2, 5], dead_value=40)
    assert channels(pruned(net.graph(net.conv(hidden, 4, size=3, padding=1)))) == [8, 4]


def test_a_channel_that_nothing_reads_goes_with_all_that_feeds_it():
    net = Network(0, (1, 6, 6, 3))
    hidden = net.pool(net.depthwise(net.conv(net.input, 8), size=3, padding=1))
    graph = net.graph(net.conv(hidden, 4, unread=[0, 7]))
    assert channels(pruned(graph)) == [6, 6, 4]
    assert channels(pruned(graph, multiple=4)) == [8, 8, 4]


def test_a_residual_loses_only_what_is_dead_on_both_sides():
    net = Network(0, (1, 6, 6, 3))
    total = net.add(net.conv(net.input, 8, dead=[0, 1, 2]), net.conv(net.input, 8, dead=[2, 3]))
    assert channels(pruned(net.graph(net.conv(total, 4)))) == [7, 7, 4]


def test_outputs_keep_their_constant_channels():
    net = Network(0, (1, 6, 6, 3))
    graph = net.graph(net.conv(net.input, 8, dead=[1]))
    assert pruned(graph) is graph


@pytest.mark.parametrize("seed", range(60))
def test_random_pruned_networks_keep_their_bytes(seed):
    graph = Network.random(seed, (1, 9, 7, 3), pruned=True)
    smaller = pruned(graph, multiple=1 + seed % 4)
    assert sum(op.macs for op in smaller.ops) <= sum(op.macs for op in graph.ops)


def test_the_conformance_case_has_channels_to_lose():
    pipeline = CASES["pass.dead_channels"].tester("cortex-m4").run_passes().pipeline
    assert channels(pipeline.lowered) == [4, 4, 4, 6]


def test_the_pass_can_be_skipped():
    net = Network(0, (1, 6, 6, 3))
    graph = net.graph(net.conv(net.conv(net.input, 8, dead=[0, 1, 2, 3]), 4))
    backend, context = configure("cortex-m4", None, "model", {"skip_passes": "dead-channels"})
    assert channels(backend.run_passes(graph, context)) == [8, 4]
    assert channels(backend.run_passes(graph, CONTEXT)) == [4, 4]


@pytest.mark.slow
def test_it_halves_the_work_of_mlperfs_mobilenet():
    (row,) = mlperf.compile_model("mobilenet", "cortex-m4").findings["Dead channels"]
    assert row["MACs after"] < 0.52 * row["MACs before"]
