"""Bands run through pads, pools on a residual and the input's transposition."""

import pytest

from mcu_core import ir
from mcu_core.codegen.layout import BundleLayout
from mcu_core.pipeline import build_graph
from mcu_core.testing.kernels import check_graph
from tests.support.integer_networks import Network


def banded(graph, **options):
    layout = BundleLayout.of(build_graph(graph, "cortex-m4", options=options).artifact("c"))
    check_graph(graph, "cortex-m4", backend_options=options)
    return layout.arena_bytes, {layer.operator for layer in layout.layers if "[" in layer.name}


def test_a_block_with_a_pooled_and_padded_residual(qemu):
    net = Network(0, (1, 48, 16, 4))
    wide = net.conv(net.input, 24)
    main = net.conv(net.depthwise(net.pad(wide, 1, 0, 2), size=3, stride=2), 28)
    skip = net.pad(net.pool(wide, 2, stride=2), 3, 0, 4)
    graph = net.graph(net.conv(net.add(main, skip), 4))
    arena_bytes, operators = banded(graph, ram=wide.nbytes // 2)
    assert arena_bytes <= wide.nbytes // 2
    assert {"pad", "max_pool"} <= operators


@pytest.mark.parametrize("reshaped", [False, True])
def test_planar_input_is_transposed_where_it_lies(qemu, reshaped):
    net = Network(0, (1, 3, 40, 32))
    if reshaped:
        planes = net.emit(ir.Reshape, [net.input], (3, 1280))
        pixels = net.emit(ir.Transpose, [planes], (1280, 3), permutation=(1, 0))
        image = net.emit(ir.Reshape, [pixels], (1, 40, 32, 3))
    else:
        image = net.emit(ir.Transpose, [net.input], (1, 40, 32, 3), permutation=(0, 2, 3, 1))
    arena_bytes, _ = banded(net.graph(net.conv(image, 2, size=3, stride=2)), ram=5200)
    assert arena_bytes < 1.4 * net.input.nbytes
