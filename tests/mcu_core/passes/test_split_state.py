import dataclasses

import numpy as np
import pytest

from mcu_core import ir
from mcu_core.compiler.configuration import configure
from mcu_core.passes.split_state import SplitState
from mcu_core.testing.kernels import check_graph
from mcu_core.testing.passes import check_exact_passes
from tests.support.integer_networks import Network

CONTEXT = configure("cortex-m4", None, "model", None)[1]


def with_shared_cache(history, delay=0):
    """Layers whose histories lie in one cache [1, channels, rows, width], as an exporter has it."""
    net = Network(0, (1, 1, 5, 4))
    cache = dataclasses.replace(net.input, name="cache", shape=(1, 4, sum(history), 5))
    x, start, kept = net.input, 0, []
    for rows in history:
        planes = net.emit(ir.Transpose, [x], (1, 4, 1, 5), permutation=(0, 3, 1, 2))
        joined = net.concat([net.slice(cache, 2, start, rows), planes], 2)
        kept.append(net.slice(joined, 2, 1, rows))
        read = net.slice(joined, 2, 0, rows + 1 - delay)
        image = net.emit(
            ir.Transpose, [read], (1, rows + 1 - delay, 5, 4), permutation=(0, 2, 3, 1)
        )
        x, start = net.conv(image, 4, size=image.shape[1]), start + rows
    state = ir.State(cache, net.concat(kept, 2), Network.values(cache, 1))
    graph = dataclasses.replace(ir.Graph.of(net.ops, [net.input], [x]), states=(state,))
    graph.verify()
    return graph


def split(graph):
    inputs = [[Network.values(graph.inputs[0], seed)] for seed in range(12)]
    check_exact_passes(graph, [SplitState()], CONTEXT, inputs)
    return SplitState().run(graph, CONTEXT)


def test_each_layer_keeps_its_own_history_as_it_reads_it(qemu):
    result = split(with_shared_cache([2, 4, 3]))
    assert [state.read.shape for state in result.states] == [(1, n, 5, 4) for n in (2, 4, 3)]
    assert "transpose" not in result.operator_counts()
    check_graph(result, "cortex-m4")


@pytest.mark.parametrize("delay", [1, 2])
def test_a_cache_with_rows_that_no_layer_reads_yet_keeps_its_bytes(delay):
    graph = with_shared_cache([3, 4], delay)
    assert (
        sum(np.prod(state.read.shape) for state in split(graph).states) == graph.states[0].read.size
    )
