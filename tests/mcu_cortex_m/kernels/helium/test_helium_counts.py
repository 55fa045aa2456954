"""What typical layers cost. The figures repeat exactly, so a change here is a real one."""

from dataclasses import replace

import numpy as np
import pytest

from mcu_core import ir
from mcu_core.compiler.pipeline import build_graph
from mcu_core.ir.ops import wide
from mcu_core.ir.ops.wide_softmax import WideSoftmax
from tests.support.firmware import build_of

# The C around a call differs a little between compilers.
CALL_SLACK = 24
SAME = ir.Window((3, 3), padding=(1, 1, 1, 1))
HALVING = ir.Window((3, 3), (2, 2), (0, 1, 0, 1))
POINT = ir.Window((1, 1))

# Estimated cycles.
PINNED = {
    "add": 7_984,
    "depthwise_halving": 41_373,
    "global_pool": 2_201,
    "matmul_64": 11_901,
    "max_pool": 884,
    "matmul_8": 2_741,
    "first_3x3": 18_066,
    "linear_640": 12_989,
    "linear_batch": 2_113,
    "conv_3x3_16": 82_534,
    "conv_3x3_64": 305_963,
    "pointwise_64": 75_077,
    "depthwise_8": 38_634,
    "depthwise_64": 67_772,
    "softmax": 2_753,
    "planes": 1_955,
    "conv1d_odd": 11_282,
    "pointwise_8": 35_779,
    "first_10x4": 71_975,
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


def matmul(name, batch, rows, columns, depth):
    fields = ends(name, (batch, rows, depth), (batch, rows, columns))
    fields["inputs"] += (ir.Tensor(f"{name}z", (batch, columns, depth), zero_point=3),)
    return ir.Matmul(**fields, rescale=ir.Rescale.of(0.01 / depth))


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
        ir.Softmax(**ends("softmax", (8, 64), (8, 64)), **ir.Softmax.parameters(0.1)),
        matmul("matmul_8", 4, 2, 64, 8),
        matmul("matmul_64", 2, 16, 16, 64),
        ir.Transpose(**ends("planes", (3, 32, 32), (32, 32, 3)), permutation=(1, 2, 0)),
    ]


def profile(optimize, ops=None, **options):
    build_of(target="cortex-m55")
    ops = ops or layers()
    graph = ir.Graph.of(ops, [x for op in ops for x in op.inputs], [op.output for op in ops])
    return build_graph(graph, "cortex-m55", options={"optimize": optimize}).profile("qemu", options)


@pytest.fixture(scope="module")
def fast():
    return profile("speed")


def test_estimated_cycles_are_as_pinned(fast):
    counts = {layer.name: layer.estimated_cycles for layer in fast.layers if layer.name in PINNED}
    assert counts == pytest.approx(PINNED, abs=CALL_SLACK)


def test_optimizing_for_size_saves_code_and_constants(fast):
    small = profile("size", cycles=False)
    constants = [sum(layer.flash_bytes for layer in each.layers) for each in (small, fast)]
    assert constants[0] < constants[1]
    assert small.flash_bytes - constants[0] < 0.7 * (fast.flash_bytes - constants[1])
    assert small.instructions < 1.6 * fast.instructions


def test_the_stack_stays_small(fast):
    assert fast.stack_bytes <= 256


def with_int16(op):
    """The wide twin of a layer."""
    fields = vars(op) | {
        side: tuple(replace(x, dtype="int16", zero_point=0) for x in getattr(op, side))
        for side in ("inputs", "outputs")
    }
    if isinstance(op, ir.Softmax):
        kept = {key: fields[key] for key in ("name", "inputs", "outputs")}
        return WideSoftmax(**kept, **WideSoftmax.parameters(0.001))
    if isinstance(op, ir.Weighted):
        fields["bias"] = op.bias.astype(np.int64)
    if isinstance(op, ir.Matmul):
        fields["rescale"] = ir.Rescale.of(op.rescale.factor / 256)
    return getattr(wide, f"Wide{type(op).__name__}")(**fields | {"clamp": (-32768, 32767)})


def with_4_bits(op):
    return replace(op, weights=op.weights >> 4, weight_bits=4)


@pytest.mark.parametrize(
    ("change", "kinds", "most"),
    [
        (with_int16, ir.Weighted | ir.Matmul | ir.Pool | ir.Softmax, 2.2),
        (with_4_bits, ir.Conv2d | ir.Linear, 1.4),
    ],
)
def test_other_precisions_take_few_more_instructions(fast, change, kinds, most):
    usual = {layer.name: layer.instructions for layer in fast.layers}
    changed = profile(
        "speed", [change(op) for op in layers() if isinstance(op, kinds)], cycles=False
    )
    assert all(layer.kernel.startswith("helium") for layer in changed.layers)
    ratios = {layer.name: layer.instructions / usual[layer.name] for layer in changed.layers}
    assert {name: ratio for name, ratio in ratios.items() if ratio > most} == {}
