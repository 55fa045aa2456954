"""Instruction counts of typical layers. They repeat exactly, so a change here is a real one."""

import numpy as np
import pytest

from mcu_core import ir
from mcu_core.compiler.pipeline import build_graph
from tests.support.firmware import build_of

# The C around a call differs a little between compilers.
CALL_SLACK = 16
SAME = ir.Window((3, 3), padding=(1, 1, 1, 1))
HALVING = ir.Window((3, 3), (2, 2), (0, 1, 0, 1))
POINT = ir.Window((1, 1))

PINNED = {
    "first_10x4": 63_245,
    "first_3x3": 14_995,
    "conv_3x3_16": 75_730,
    "conv_3x3_64": 267_835,
    "pointwise_8": 33_718,
    "pointwise_64": 68_047,
    "conv1d_odd": 11_143,
    "depthwise_8": 32_374,
    "depthwise_64": 57_036,
    "depthwise_halving": 33_875,
    "linear_640": 11_740,
    "linear_batch": 1_772,
    "add": 8_217,
    "max_pool": 720,
    "global_pool": 2_274,
    "planes": 796,
}


def ends(name, shape, output_shape):
    """Both are like the result of a ReLU."""
    x, y = (
        ir.Tensor(name + end, s, zero_point=-128)
        for end, s in zip("xy", (shape, output_shape), strict=True)
    )
    return {"name": name, "inputs": (x,), "outputs": (y,)}


def values(shape, channels, factors):
    """As after training: weights use their range, and outputs rarely saturate."""
    random = np.random.RandomState(0)
    weights = np.clip(random.normal(0, 45, shape), -127, 127).astype(np.int8)
    spread = 45 * np.sqrt(weights.size / channels)
    return {
        "weights": weights,
        "bias": random.normal(0, 20 * spread, channels).astype(np.int32),
        "rescale": ir.Rescale.of(random.uniform(0.5, 1.5, factors) / spread),
    }


def windowed(kind, name, shape, window, channels=None, **fields):
    output = (1, *window.output_size(*shape[:2]), channels or shape[2])
    return kind(**ends(name, (1, *shape), output), window=window, **fields)


def conv(name, shape, channels, window):
    fields = values((channels, *window.size, shape[2]), channels, channels)
    return windowed(ir.Conv2d, name, shape, window, channels, **fields)


def depthwise(name, shape, window):
    fields = values((*window.size, shape[2]), shape[2], shape[2])
    return windowed(ir.DepthwiseConv2d, name, shape, window, **fields)


def linear(name, rows, inputs, outputs):
    fields = values((outputs, inputs), outputs, 1)
    return ir.Linear(**ends(name, (rows, inputs), (rows, outputs)), **fields)


def add(name, shape):
    fields = ends(name, shape, shape)
    fields["inputs"] += (ir.Tensor(f"{name}z", shape, zero_point=3),)
    rescales = (ir.Rescale.of(0.5), ir.Rescale.of(0.3137))
    return ir.Add(**fields, input_rescales=rescales, rescale=ir.Rescale.of(1.4142 / 2**20))


def layers():
    return [
        conv("first_10x4", (49, 10, 1), 64, ir.Window((10, 4), (2, 2), (4, 5, 1, 1))),
        conv("first_3x3", (32, 32, 3), 8, HALVING),
        conv("conv_3x3_16", (16, 16, 16), 16, SAME),
        conv("conv_3x3_64", (8, 8, 64), 64, SAME),
        conv("pointwise_8", (24, 24, 8), 16, POINT),
        conv("pointwise_64", (25, 5, 64), 64, POINT),
        conv("conv1d_odd", (1, 128, 6), 15, ir.Window((1, 5), padding=(0, 0, 2, 2))),
        depthwise("depthwise_8", (24, 24, 8), SAME),
        depthwise("depthwise_64", (25, 5, 64), SAME),
        depthwise("depthwise_halving", (24, 24, 32), HALVING),
        linear("linear_640", 1, 640, 128),
        linear("linear_batch", 8, 33, 32),
        add("add", (16, 16, 16)),
        windowed(ir.MaxPool, "max_pool", (16, 16, 16), ir.Window((2, 2), (2, 2))),
        windowed(ir.AvgPool, "global_pool", (25, 5, 64), ir.Window((25, 5))),
        ir.Transpose(**ends("planes", (3, 32, 32), (32, 32, 3)), permutation=(1, 2, 0)),
    ]


def profile(optimize):
    build_of(target="cortex-m55")
    ops = layers()
    graph = ir.Graph.of(ops, [x for op in ops for x in op.inputs], [op.output for op in ops])
    return build_graph(graph, "cortex-m55", options={"optimize": optimize}).profile("qemu")


@pytest.fixture(scope="module")
def fast():
    return profile("speed")


def test_instruction_counts_are_as_pinned(fast):
    counts = {layer.name: layer.instructions for layer in fast.layers if layer.name in PINNED}
    assert counts == pytest.approx(PINNED, abs=CALL_SLACK)


def test_optimizing_for_size_saves_code_and_constants(fast):
    small = profile("size")
    constants = [sum(layer.flash_bytes for layer in each.layers) for each in (small, fast)]
    assert constants[0] < constants[1]
    assert small.flash_bytes - constants[0] < 0.7 * (fast.flash_bytes - constants[1])
    assert small.instructions < 1.6 * fast.instructions


def test_the_stack_stays_small(fast):
    assert fast.stack_bytes <= 256
