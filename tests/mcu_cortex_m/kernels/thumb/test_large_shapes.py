"""Shapes that random operators are too small for: long loops, and offsets past an immediate."""

from dataclasses import replace

from mcu_core import ir
from mcu_core.ir.random.weighted import conv2d_of, depthwise_conv2d_of, linear_of
from mcu_core.testing.kernels import Draw, sample_operators
from tests.support.thumb import (
    check,
    for_speed_and_size,
    like_trained,
    on_both_cores,
    on_each_instruction_set,
    pool,
    same,
    transpose,
    with_residual,
)


@on_each_instruction_set
@for_speed_and_size
def test_convolutions(target, optimize):
    draw = Draw(1)
    ops = [
        conv2d_of(draw, (1, 4, 70, 64), 4, same(3)),
        conv2d_of(draw, (1, 3, 1500, 3), 5, same(3, stride=2)),
        conv2d_of(draw, (1, 16, 30, 3), 3, same(7, dilation=2)),
        conv2d_of(draw, (1, 5, 14, 262), 6, same(3, dilation=2), groups=2),
        conv2d_of(draw, (2, 20, 21, 1), 2, same(11)),
        conv2d_of(draw, (1, 1, 4000, 1), 4, ir.Window((1, 80), (1, 16), (0, 0, 40, 40))),
        conv2d_of(draw, (1, 300, 1, 6), 9, ir.Window((5, 1), padding=(4, 0, 0, 0))),
        conv2d_of(draw, (1, 3, 3, 8), 5, ir.Window((3, 3))),
        linear_of(draw, (7, 2100), 3),
        linear_of(draw, (5, 3), 2101),
        linear_of(draw, (1, 4501), 13),
    ]
    ops = [*map(like_trained, ops)]
    ops.append(with_residual(draw, like_trained(conv2d_of(draw, (2, 4, 5, 4), 70, same(3)))))
    assert check(ops, target, optimize).checked == len(ops)


@on_both_cores
@for_speed_and_size
def test_depthwise(target, optimize):
    draw = Draw(2)
    ops = [
        depthwise_conv2d_of(draw, (1, 4, 70, 64), same(3)),
        depthwise_conv2d_of(draw, (1, 3, 7, 1100), same(3, stride=2)),
        depthwise_conv2d_of(draw, (1, 1, 1, 8), same(3)),
        depthwise_conv2d_of(draw, (1, 20, 21, 3), same(7), multiplier=2),
        depthwise_conv2d_of(draw, (1, 300, 2, 2), same(13)),
        depthwise_conv2d_of(draw, (1, 1, 90, 5), ir.Window((1, 31), padding=(0, 0, 15, 15))),
        depthwise_conv2d_of(draw, (2, 50, 1, 5), ir.Window((9, 1), padding=(8, 0, 0, 0))),
    ]
    assert check([*map(like_trained, ops)], target, optimize).checked == len(ops)


@on_both_cores
@for_speed_and_size
def test_pools_and_transposes(target, optimize):
    windows = [
        ((1, 16, 16, 6), ir.Window((16, 16))),  # the most that a halfword can sum
        ((1, 1, 257, 7), ir.Window((1, 257))),
        ((1, 6, 70, 64), same(3, stride=2)),
        ((1, 41, 41, 3), ir.Window((20, 20), (20, 20))),
    ]
    ops = [pool(kind, *case) for kind in (ir.MaxPool, ir.AvgPool) for case in windows]
    ops += [
        transpose((1, 3, 70, 71), (0, 2, 3, 1)),
        transpose((2, 70, 71, 3), (0, 3, 1, 2)),
        transpose((300, 300), (1, 0)),
    ]
    assert check(ops, target, optimize).checked == len(ops)


@for_speed_and_size
def test_long_and_unaligned_copies(optimize):
    draw, ops = Draw(3), []
    for dtype in ("int8", "int16"):
        x = draw.tensor((3, 5, 1500), dtype)
        moves = [
            (ir.Slice, (2, 3, 1301), {"starts": (1, 4, 3), "steps": (1, -2, 1)}),
            (ir.Slice, (3, 2, 1400), {"starts": (0, 1, 8), "steps": (1, 3, 1)}),
            (ir.Slice, (3, 5, 700), {"starts": (0, 0, 1499), "steps": (1, 1, -2)}),
            (ir.Pad, (4, 7, 1544), {"before": (1, 0, 4), "after": (0, 2, 40), "value": -7}),
        ]
        for kind, shape, fields in moves:
            ops.append(kind(name="op", inputs=(x,), outputs=(draw.like(x, shape),), **fields))
        for inner in (1, 2):
            values, picks = draw.tensor((3, 300, inner), dtype), draw.arrays.integers(0, 300, 43)
            indices = replace(draw.tensor((43,), "int32"), data=picks.astype("int32"))
            taken = draw.like(values, (3, 43, inner))
            ops.append(ir.Gather(name="op", inputs=(values, indices), outputs=(taken,), axis=1))
    assert check(ops, "cortex-m4", optimize).checked == len(ops)


def test_layer_norm_at_the_ends_of_its_range():
    """Equal inputs have only epsilon for their spread, so its root runs from 1 to 2**30."""
    (op,) = sample_operators("layer_norm", 1)
    ops = [replace(op, epsilon=epsilon) for epsilon in (1, 3, 4, 2**24, 2**32 - 1, 2**32, 2**60)]
    assert check(ops, "cortex-m4").checked == len(ops)


def test_products_of_the_lowest_int16():
    """Their 2**30 cannot be doubled. The input patterns include the lowest value."""
    x, y, z = (ir.Tensor(name, (9,), "int16") for name in "xyz")
    scales = [ir.Rescale.of(2.0**-16 * factor) for factor in (1, 1.0000153, 1.3, 1.99999)]
    fields = {"name": "op", "inputs": (x, y), "outputs": (z,), "clamp": z.limits}
    assert check([ir.Mul(rescale=scale, **fields) for scale in scales], "cortex-m4").checked == 4
