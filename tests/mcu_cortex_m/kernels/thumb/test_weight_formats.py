"""Each way in which the DSP kernels store weights and hold sums, on both sides of its limit."""

from dataclasses import replace

import numpy as np
import pytest

from mcu_core import ir
from mcu_core.compiler.pipeline import build_graph
from mcu_core.ir.ops import wide
from mcu_core.ir.ops.wide_softmax import WideSoftmax
from mcu_core.ir.random.weighted import conv2d_of, depthwise_conv2d_of, linear_of
from mcu_core.ir.random.wide import widened
from mcu_core.testing.kernels import Draw, sample_operators
from mcu_cortex_m.kernels.thumb.emit import Style
from mcu_cortex_m.kernels.thumb.products import Products
from mcu_cortex_m.kernels.thumb.wide import for_layer, twin_of
from tests.support.firmware import build_of
from tests.support.thumb import check, like_trained, on_each_instruction_set, pool, renamed, same

WIDE = {
    ir.Conv2d: wide.WideConv2d,
    ir.DepthwiseConv2d: wide.WideDepthwiseConv2d,
    ir.Linear: wide.WideLinear,
}


def in_four_bits(op):
    scale = ir.Rescale(op.rescale.multiplier, np.minimum(op.rescale.shift + 4, 4))
    return replace(op, weights=op.weights >> 4, bias=op.bias >> 4, rescale=scale, weight_bits=4)


def in_int16(op):
    """The same layer, on and to int16."""
    result = widened(Draw(0), op, WIDE[type(op)], ("int16", "int16"))
    bias = op.bias.astype(np.int64) * 256
    return replace(result, weights=op.weights, bias=bias, rescale=op.rescale, clamp=(0, 32767))


def products_of(op):
    is_wide = isinstance(op, wide.WideWeighted)
    op = twin_of(op) if is_wide else op
    return Products(op, for_layer(op, Style("", True, False, wide=is_wide)))


@pytest.mark.parametrize(("target", "optimize"), [("cortex-m4", "size"), ("cortex-m7", "speed")])
def test_random_layers_with_4_bit_weights(target, optimize):
    kinds = ("conv2d", "linear", "transpose_conv2d", "wide_conv2d", "wide_linear")
    ops = [in_four_bits(op) for kind in kinds for op in sample_operators(kind, 6, seed=4)]
    assert check(ops, target, optimize).checked >= 24


def test_sums_at_the_limit_of_32_bits():
    """The input patterns include the lowest and the highest value, which reach these bounds."""
    ops = []
    for rows in (1, 4):
        for depth, weight in ((511, -128), (512, -128), (511, -8), (512, -8)):
            op = like_trained(linear_of(Draw(0), (rows, depth), 5), relu=False)
            weights, scale = np.full((5, depth), weight, np.int8), ir.Rescale.of(2.0**-17)
            op = replace(op, weights=weights, bias=0 * op.bias, rescale=scale)
            small = replace(op, weight_bits=4, rescale=ir.Rescale.of(2.0**-14))
            ops.append(small if weight == -8 else in_int16(op))
    assert [products_of(op).long for op in ops] == [False, True] * 4
    assert check(ops, "cortex-m4").checked == len(ops)


@on_each_instruction_set
def test_weights_of_minus_128(target):
    kinds = ("conv2d", "linear", "depthwise_conv2d")
    ops = [op for kind in kinds for op in sample_operators(kind, 4, seed=2)]
    ops = [replace(op, weights=np.where(op.weights < -60, np.int8(-128), op.weights)) for op in ops]
    assert check(ops, target).checked == len(ops)


def variants():
    """For each layer: its int8 form, its int16 one, and perhaps one with 4-bit weights."""
    draw, halving = Draw(0), ir.Window((2, 2), (2, 2))
    layers = {
        "3x3": conv2d_of(draw, (1, 8, 8, 32), 32, same(3)),
        "first": conv2d_of(draw, (1, 12, 12, 3), 8, same(3, stride=2)),
        "1x1": conv2d_of(draw, (1, 6, 6, 64), 64, same(1)),
        "linear": linear_of(draw, (1, 256), 64),
        "depthwise": depthwise_conv2d_of(draw, (1, 12, 12, 16), same(3)),
        "winograd": conv2d_of(draw, (1, 16, 32, 16), 16, same(3)),
    }
    for name, op in layers.items():
        yield name, [op := like_trained(op), in_int16(op), in_four_bits(op)]

    def twin(op, kind, **fields):
        inputs, outputs = (
            tuple(replace(x, dtype="int16", zero_point=0) for x in side)
            for side in (op.inputs, op.outputs)
        )
        return [op, kind(name="op", inputs=inputs, outputs=outputs, **fields)]

    for narrow, kind in ((ir.MaxPool, wide.WideMaxPool), (ir.AvgPool, wide.WideAvgPool)):
        yield narrow.kind, twin(pool(narrow, (1, 16, 16, 16), halving), kind, window=halving)
    x, y = (ir.Tensor("x", (2, rows, 32), zero_point=3) for rows in (16, 24))
    z = ir.Tensor("z", (2, 16, 24))
    op = ir.Matmul(name="op", inputs=(x, y), outputs=(z,), rescale=ir.Rescale.of(0.0013))
    yield "matmul", twin(op, wide.WideMatmul, rescale=ir.Rescale.of(5e-6), clamp=(-32768, 32767))
    shares = replace(x, zero_point=-128)
    op = ir.Softmax(name="op", inputs=(x,), outputs=(shares,), **ir.Softmax.parameters(0.1))
    yield "softmax", twin(op, WideSoftmax, **WideSoftmax.parameters(0.0004))


def test_what_int16_and_4_bits_cost_beside_int8():
    build_of(target="cortex-m4")  # skips without the tools
    groups = {
        name: [renamed(op, f"{name} {index}") for index, op in enumerate(forms)]
        for name, forms in variants()
    }
    ops = [op for forms in groups.values() for op in forms]
    graph = ir.Graph.of(ops, [x for op in ops for x in op.inputs], [op.output for op in ops])
    profile = build_graph(graph, "cortex-m4").profile("qemu", {"cycles": False})
    costs = {layer.name: layer for layer in profile.layers}
    for name, (int8, *others) in groups.items():
        ratios = [costs[op.name].instructions / costs[int8.name].instructions for op in others]
        print(name, *(f"{ratio:.2f}" for ratio in ratios))
        assert ratios[0] <= 2.2
        # Winograd's transformed weights do not fit 4 bits.
        assert all(ratio <= (1.8 if name == "winograd" else 1.4) for ratio in ratios[1:])
    assert costs["3x3 2"].flash_bytes < 0.55 * costs["3x3 0"].flash_bytes
