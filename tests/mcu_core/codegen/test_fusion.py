import numpy as np
import pytest

from mcu_core import ir
from mcu_core.codegen.fusion import fuse
from mcu_core.stages.kernels import Kernel, KernelLibrary
from tests.mcu_core.codegen.graphs import Net, selector


class Taking(KernelLibrary):
    name = "taking"

    def __init__(self, *kinds):
        self.kinds = kinds

    def supports(self, target):
        return True

    def select(self, op, context):
        return Kernel("taken", "") if op.kind in self.kinds else None


def kinds(graph, *libraries):
    return [op.kind for op in fuse(graph, selector(libraries)).ops]


def residual(swapped=False):
    net = Net()
    x = net.input(1, 4, 4, 8)
    y = net.conv(x, 8)
    return net, y, net.add(x, y) if swapped else net.add(y, x)


@pytest.mark.parametrize("swapped", [False, True])
def test_a_residual_add_joins_its_convolution_with_the_same_bytes(swapped):
    net, _, total = residual(swapped)
    graph, inputs = net.graph(total), [net.values((1, 4, 4, 8))]
    fused = fuse(graph, selector())
    assert kinds(graph) == ["conv_add"] and fused.ops[0].origin.modules == ("body.0", "body.1")
    np.testing.assert_array_equal(*(ir.Interpreter(g).run(inputs)[0] for g in (graph, fused)))


def test_a_result_that_is_used_elsewhere_is_not_fused_away():
    net, y, total = residual()
    assert kinds(net.graph(total, y)) == ["conv2d", "add"]
    net.keep(net.tensor(y.shape), y)
    assert kinds(net.graph(total)) == ["conv2d", "add"]


def test_a_broadcast_or_doubled_operand_is_not_a_residual():
    net = Net()
    y = net.conv(net.add(net.conv(net.input(1, 4, 4, 8), 8), net.constant(1, 1, 1, 8)), 8)
    assert "conv_add" not in kinds(net.graph(net.add(y, y)))


@pytest.mark.parametrize(
    ("taken", "expected"),
    [
        (("conv2d", "conv_add"), ["conv_add"]),
        (("conv2d",), ["conv2d", "add"]),
        (("add",), ["conv2d", "add"]),
    ],
)
def test_fusion_never_costs_a_tuned_kernel(taken, expected):
    net, _, total = residual()
    assert kinds(net.graph(total), Taking(*taken)) == expected
