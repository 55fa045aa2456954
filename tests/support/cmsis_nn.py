"""Operators at the edges of CMSIS-NN's kernels, and the library itself where it is installed."""

import dataclasses

import numpy as np
import pytest

from mcu_core import ir
from mcu_core.base.errors import MissingToolError
from mcu_core.ir.random.weighted import conv2d_of, depthwise_conv2d_of
from mcu_core.stages.registry import registry
from mcu_core.testing.kernels import Draw, sample_operators
from mcu_cortex_m.cmsis_nn.calls import InstructionSet
from mcu_cortex_m.cmsis_nn.pte import serialize_pte
from mcu_simulators.firmware.cmsis_nn import find_cmsis_nn
from mcu_simulators.pte.runner import PteRunner

CORES = ("cortex-m55", "cortex-m4", "cortex-m3")


def require_library(core):
    try:
        find_cmsis_nn(None, registry().targets[core])
    except MissingToolError:
        pytest.skip(f"CMSIS-NN for {core} was not found: set MCU_CMSIS_NN")


def transposed_of(draw, shape, channels, size, stride, padding=(0, 0), extra=(0, 0)):
    """Takes the drawn values of a convolution with the same weights."""
    conv = conv2d_of(draw, (1, *size, shape[3]), channels, ir.Window(size))
    axes = zip(shape[1:3], size, stride, padding, extra, strict=True)
    sizes = [(n - 1) * s + k - 2 * p + e for n, k, s, p, e in axes]
    changes = {
        "inputs": (dataclasses.replace(conv.input, shape=shape),),
        "outputs": (dataclasses.replace(conv.output, shape=(shape[0], *sizes, channels)),),
        "window": ir.Window(size, stride, (padding[0], padding[0], padding[1], padding[1])),
    }
    return ir.TransposeConv2d(**vars(conv) | changes)


def softmax_of(length):
    x, y = ir.Tensor("x", (2, length), scale=0.05), ir.Tensor("y", (2, length), zero_point=-128)
    return ir.Softmax(name="op", inputs=(x,), outputs=(y,), **ir.Softmax.parameters(x.scale))


def _one_row(draw):
    size, stride = draw.between(1, 7), draw.pick((1, 1, 1, 2, 3, 4))
    left = draw.between(0, size)
    right = draw.pick((left, left, left + 1, draw.between(0, size)))
    top = draw.pick((0,) * 7 + (1,))
    window = ir.Window((1, size), (draw.pick((1, 2)), stride), (top, 0, left, right))
    groups = draw.pick((1, 1, 1, 2))
    width = max(size - left - right, 1) + draw.between(0, 9)
    shape = (draw.batch(), 1, width, groups * draw.pick((1, 2, 4, 4, 8, 20)))
    return conv2d_of(draw, shape, groups * draw.between(1, 9), window, groups)


def _narrow_depthwise(draw):
    size = draw.pick(((3, 3), (3, 3), (1, 3), (2, 2), (5, 1)))
    padding = tuple(draw.between(0, 3) for _ in range(4))
    window = ir.Window(size, (draw.between(1, 3), draw.between(1, 3)), padding)
    height, width = (
        max(size[axis] - sum(padding[2 * axis : 2 * axis + 2]), 1) + draw.between(0, 3)
        for axis in (0, 1)
    )
    shape = (draw.pick((1, 1, 1, 2)), height, width, draw.pick((1, 1, 3, 4, 7, 130)))
    return depthwise_conv2d_of(draw, shape, window, draw.pick((1, 1, 1, 2, 4)))


def _transposed(draw):
    size, stride, image = ([draw.between(1, most) for _ in "yx"] for most in (5, 3, 4))
    padding = [
        draw.between(0, ((n - 1) * s + k - 1) // 2)
        for n, s, k in zip(image, stride, size, strict=True)
    ]
    extra = [draw.between(0, step - 1) for step in stride]
    shape = (draw.batch(), *image, draw.pick((1, 3, 8, 16, 17, 21)))
    return transposed_of(
        draw, shape, draw.between(1, 6), tuple(size), tuple(stride), padding, extra
    )


EDGES = {"one_row": _one_row, "narrow_depthwise": _narrow_depthwise, "transposed": _transposed}


def sample(kind, count, seed=0):
    """`kind` is an operator's, or a key of EDGES."""
    if kind not in EDGES:
        return sample_operators(kind, count, seed=seed)
    return [EDGES[kind](Draw(seed * 100_000 + index)) for index in range(count)]


def graph_of(ops):
    """Unrelated operators side by side, under unique names."""
    renamed = []
    for index, op in enumerate(ops):
        tensors = {
            tensor: dataclasses.replace(tensor, name=f"op{index}_{number}")
            for number, tensor in enumerate(dict.fromkeys(op.inputs + op.outputs))
        }
        inputs, outputs = (tuple(map(tensors.get, side)) for side in (op.inputs, op.outputs))
        renamed.append(dataclasses.replace(op, name=f"op{index}", inputs=inputs, outputs=outputs))
    inputs = dict.fromkeys(t for op in renamed for t in op.inputs if t.data is None)
    return ir.Graph.of(renamed, list(inputs), [t for op in renamed for t in op.outputs])


def open_pte(graph, instruction_set="MVE", float_io=False):
    artifact = serialize_pte(graph, InstructionSet(instruction_set), float_io=float_io)
    return PteRunner(artifact, "pte", instruction_set=instruction_set)


def random_inputs(graph, seed=0):
    random = np.random.default_rng(seed)
    limits = {t: np.iinfo(t.dtype) for t in graph.inputs}
    ranges = {t: (limit.min, limit.max + 1) for t, limit in limits.items()}
    for op in graph.ops:
        if isinstance(op, ir.Gather):
            ranges[op.inputs[1]] = (0, op.input.shape[op.axis])
    return [np.asarray(random.integers(*ranges[t], t.shape), t.dtype) for t in graph.inputs]
