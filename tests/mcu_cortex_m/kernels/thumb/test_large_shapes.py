"""Shapes that random operators are too small for: long loops, and offsets past an immediate."""

from mcu_core import ir
from mcu_core.ir.random.weighted import conv2d_of, depthwise_conv2d_of, linear_of
from mcu_core.testing.kernels import Draw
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
