"""Pins what typical layers cost. Counts repeat exactly, but for the C that calls the kernel."""

from functools import cache

import numpy as np
import pytest

from mcu_core import ir
from mcu_core.compiler.pipeline import build_graph
from mcu_core.ir.random.weighted import conv2d_of, depthwise_conv2d_of, linear_of
from mcu_core.testing.kernels import Draw
from tests.support.firmware import build_of
from tests.support.thumb import like_trained, on_both_cores, pool, renamed, same, transpose

CALL_INSTRUCTIONS = 20
# Instructions on cortex-m4 and cortex-m3.
PINNED = {
    "add": (25_875, 25_875),
    "depthwise_stride_2": (84_941, 100_557),
    "average_pool": (7_034, 17_866),
    "max_pool": (3_898, 15_418),
    "linear_8_rows": (8_421, 12_594),
    "conv_3x3": (1_817_674, 2_918_580),
    "conv_1x1": (403_930, 666_711),
    "depthwise": (104_078, 159_502),
    "linear": (16_717, 26_377),
    "transpose": (6_939, 6_939),
    "conv_1d_odd": (57_973, 91_509),
    "conv_1x1_narrow": (100_243, 156_403),
    "first_1_channel": (300_168, 473_196),
    "first_3_channels": (448_519, 697_487),
}


def layers():
    draw, point = Draw(0), ir.Window((1, 1))
    stem = ir.Window((10, 4), (2, 2), (4, 5, 1, 1))
    weighted = {
        "first_1_channel": conv2d_of(draw, (1, 49, 10, 1), 64, stem),
        "first_3_channels": conv2d_of(draw, (1, 32, 32, 3), 16, same(3)),
        "conv_3x3": conv2d_of(draw, (1, 16, 16, 32), 32, same(3)),
        "conv_1x1": conv2d_of(draw, (1, 25, 5, 64), 64, point),
        "conv_1x1_narrow": conv2d_of(draw, (1, 24, 24, 8), 16, point),
        "conv_1d_odd": conv2d_of(draw, (1, 1, 128, 6), 15, ir.Window((1, 5), padding=(0, 0, 2, 2))),
        "depthwise": depthwise_conv2d_of(draw, (1, 25, 5, 64), same(3)),
        "depthwise_stride_2": depthwise_conv2d_of(draw, (1, 24, 24, 32), same(3, stride=2)),
    }
    ops = {name: like_trained(op) for name, op in weighted.items()}
    ops["linear"] = like_trained(linear_of(draw, (1, 128), 128), per_channel=False)
    ops["linear_8_rows"] = like_trained(linear_of(draw, (8, 33), 32), relu=False, per_channel=False)
    ops["max_pool"] = pool(ir.MaxPool, (1, 16, 16, 16), ir.Window((2, 2), (2, 2)))
    ops["average_pool"] = pool(ir.AvgPool, (1, 25, 5, 64), ir.Window((25, 5)))
    ops["transpose"] = transpose((1, 3, 32, 32), (0, 2, 3, 1))
    x, y, z = (ir.Tensor(name, (4096,), zero_point=-128) for name in "xyz")
    scales = ir.Rescale.of(0.5), ir.Rescale.of(0.31)
    ops["add"] = ir.Add(
        name="add",
        inputs=(x, y),
        outputs=(z,),
        input_rescales=scales,
        rescale=ir.Rescale.of(1.2 / 2**20),
    )
    return [renamed(op, name) for name, op in ops.items()]


@cache
def profile(target, optimize):
    build_of(target=target)  # skips without the tools
    ops = layers()
    graph = ir.Graph.of(ops, [t for op in ops for t in op.inputs], [op.output for op in ops])
    with build_graph(graph, target, options={"optimize": optimize}).runner("qemu") as session:
        return session.runner.profile([np.zeros(t.shape, np.int8) for t in graph.inputs])


@on_both_cores
def test_instructions(target):
    counted = {layer.name: layer.instructions for layer in profile(target, "speed").layers}
    pinned = {name: counts[target == "cortex-m3"] for name, counts in PINNED.items()}
    assert counted == pytest.approx(pinned, abs=CALL_INSTRUCTIONS)


@pytest.mark.parametrize(("target", "most"), [("cortex-m4", 1.2), ("cortex-m3", 2.7)])
def test_few_instructions_are_not_slow_ones(target, most):
    """A bare `mla` takes two cycles on a Cortex-M3."""
    layer = next(x for x in profile(target, "speed").layers if x.name == "conv_1x1")
    assert layer.estimated_cycles / layer.macs < most


@pytest.mark.parametrize(("target", "most"), [("cortex-m0plus", 3.1), ("cortex-m7", 0.6)])
def test_cycles_for_each_product(target, most):
    build_of(target=target)  # skips without the tools
    op = like_trained(conv2d_of(Draw(0), (1, 6, 6, 64), 64, ir.Window((1, 1))))
    profile = build_graph(ir.Graph.of([op], op.inputs, op.outputs), target).profile("qemu")
    assert profile.estimated_cycles / op.macs < most


@on_both_cores
def test_optimizing_for_size_shrinks_code_and_constants(target):
    fast, small = (profile(target, optimize) for optimize in ("speed", "size"))
    constants = [sum(layer.flash_bytes for layer in each.layers) for each in (fast, small)]
    assert constants[1] < constants[0]
    assert small.flash_bytes - constants[1] < 0.5 * (fast.flash_bytes - constants[0])


@on_both_cores
def test_the_stack_stays_small(target):
    assert profile(target, "speed").stack_bytes <= 160
