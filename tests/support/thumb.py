"""Operators with chosen values, and a check of them, for the DSP, Thumb-2 and Thumb-1 kernels."""

from dataclasses import replace

import numpy as np
import pytest

from mcu_core import ir
from mcu_core.ir.random.elementwise import add_of
from mcu_core.testing.kernels import check_kernels
from mcu_cortex_m.kernels.thumb.plugin import DspKernels, Thumb1Kernels, Thumb2Kernels
from tests.support.firmware import build_of

LIBRARIES = {
    "cortex-m4": DspKernels(),
    "cortex-m3": Thumb2Kernels(),
    "cortex-m0plus": Thumb1Kernels(),
}
on_both_cores = pytest.mark.parametrize("target", ["cortex-m4", "cortex-m3"])
on_each_instruction_set = pytest.mark.parametrize("target", LIBRARIES)
for_speed_and_size = pytest.mark.parametrize("optimize", ["speed", "size"])


def check(ops, target, optimize="speed", **options):
    build_of(target=target)  # skips without the tools
    library = LIBRARIES.get(target, DspKernels())
    return check_kernels(ops, target, library, optimize=optimize, options=options)


def like_trained(op, seed=0, relu=True, per_channel=True):
    """The operator's shapes, with bell-shaped weights and scales that fit them."""
    random = np.random.default_rng(seed)
    weights = np.clip(random.normal(0, 36, op.weights.shape), -127, 127).astype(np.int8)
    channels = op.output.shape[-1]
    spread = 36 * 100 * np.sqrt(weights.size / channels)
    factors = 48 / spread * 2 ** random.uniform(-0.7, 0.7, channels if per_channel else 1)
    return replace(
        op,
        inputs=(replace(op.input, zero_point=-128),),
        outputs=(replace(op.output, zero_point=-128 if relu else 3),),
        weights=weights,
        bias=random.normal(0, spread / 2, channels).astype(np.int32),
        rescale=ir.Rescale.of(factors),
        clamp=(-128, 127),
    )


def renamed(op, name):
    inputs = tuple(replace(t, name=f"{name}_{index}") for index, t in enumerate(op.inputs))
    return replace(op, name=name, inputs=inputs, outputs=(replace(op.output, name=f"{name}_out"),))


def same(size, stride=1, dilation=1):
    return ir.Window((size, size), (stride, stride), (size // 2 * dilation,) * 4, (dilation,) * 2)


def with_residual(draw, conv):
    add = add_of(draw, conv.output, draw.tensor(conv.output.shape))
    inputs = conv.input, add.inputs[1]
    return ir.ConvAdd(name="op", inputs=inputs, outputs=add.outputs, conv=conv, add=add)


def pool(kind, shape, window):
    x = ir.Tensor("x", shape)
    y = ir.Tensor("y", (shape[0], *window.output_size(*shape[1:3]), shape[3]))
    return kind(name="op", inputs=(x,), outputs=(y,), window=window)


def transpose(shape, permutation):
    x, y = ir.Tensor("x", shape), ir.Tensor("y", tuple(shape[axis] for axis in permutation))
    return ir.Transpose(name="op", inputs=(x,), outputs=(y,), permutation=permutation)
