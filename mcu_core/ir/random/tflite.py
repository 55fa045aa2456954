"""Random operators of the kinds that only .tflite files have."""

import dataclasses
from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.ir.ops.tflite_elementwise import Difference, Divide, IntegerPrelu, WideSigmoid
from mcu_core.ir.ops.tflite_rows import CoarseLogSoftmax, FineSoftmax, L2Normalize
from mcu_core.ir.ops.tflite_weighted import SequenceLstm, Svdf, WrappingConv2d
from mcu_core.ir.random import weighted
from mcu_core.ir.random.draw import Draw

_TYPES = ("int8", "int8", "int16")


def _pair(draw: Draw, dtype: str, second_dtype: str) -> dict[str, Any]:
    """The wiring of an operator whose second input may broadcast."""
    shape = draw.shape()
    second = draw.tensor([1 if draw.one_in(4) else size for size in shape], second_dtype)
    x, y = draw.tensor(shape, dtype), draw.tensor(shape, dtype)
    return {"name": "op", "inputs": (x, second), "outputs": (y,), "clamp": draw.clamp(y)}


def _factor(draw: Draw, typical: float, count: int = 1) -> ir.Rescale:
    return ir.Rescale.of(typical * draw.arrays.uniform(0.3, 2, count))


def difference(draw: Draw) -> Difference:
    dtype, squared = draw.pick(_TYPES), draw.one_in(2)
    shift = {"int8": (20, 7), "int16": (15, 0)}[dtype][squared]
    sides = (ir.Rescale.of(0.5), _factor(draw, 0.25))
    return Difference(
        input_rescales=sides[::-1] if draw.one_in(2) else sides,
        left_shift=shift,
        squared=squared,
        rescale=_factor(draw, np.iinfo(dtype).max / 2**28 if squared else 2.0**-shift),
        **_pair(draw, dtype, dtype),
    )


def integer_prelu(draw: Draw) -> IntegerPrelu:
    wiring = _pair(draw, draw.pick(_TYPES), "int8")
    return IntegerPrelu(rescale=_factor(draw, 1), negative=_factor(draw, 1 / 200), **wiring)


def divide(draw: Draw) -> Divide:
    return Divide(rescale=_factor(draw, 2.0 ** draw.between(-4, 8)), **_pair(draw, "int8", "int8"))


def _same_shape(draw: Draw, dtype: str, output_dtype: str) -> dict[str, Any]:
    shape = draw.pick((draw.shape(), draw.shape(), (2, 700)))
    x, y = draw.tensor(shape, dtype), draw.tensor(shape, output_dtype)
    return {"name": "op", "inputs": (x,), "outputs": (y,)}


def wide_sigmoid(draw: Draw) -> WideSigmoid:
    multiplier, shift = draw.pick(((3, 0), (draw.between(16384, 32767), draw.between(8, 16))))
    wiring = _same_shape(draw, "int16", "int16")
    return WideSigmoid(multiplier=multiplier, shift=shift, tanh=draw.one_in(2), **wiring)


def _exponentials(draw: Draw, output_dtype: str) -> dict[str, Any]:
    parameters = ir.Softmax.parameters(2.0 ** draw.arrays.uniform(-9, 1))
    return {**parameters, **_same_shape(draw, "int8", output_dtype)}


def fine_softmax(draw: Draw) -> FineSoftmax:
    return FineSoftmax(**_exponentials(draw, "int16"))


def coarse_log_softmax(draw: Draw) -> CoarseLogSoftmax:
    return CoarseLogSoftmax(**_exponentials(draw, "int8"))


def l2_normalize(draw: Draw) -> L2Normalize:
    return L2Normalize(**_same_shape(draw, "int8", "int8"))


def wrapping_conv2d(draw: Draw) -> WrappingConv2d:
    transposed = draw.one_in(3)
    twin = weighted.transpose_conv2d(draw) if transposed else weighted.conv2d(draw)
    fields = {
        field.name: getattr(twin, field.name) for field in dataclasses.fields(WrappingConv2d)[:-1]
    }
    op = WrappingConv2d(transposed=transposed, **fields)
    if draw.one_in(2):
        x, y = (draw.tensor(tensor.shape, "int16") for tensor in (op.input, op.output))
        return dataclasses.replace(op, inputs=(x,), outputs=(y,), clamp=draw.clamp(y))
    near_the_end = np.int32(2**31 - 1000)
    return dataclasses.replace(op, bias=np.where(op.bias % 3 == 0, near_the_end, op.bias))


def svdf(draw: Draw) -> Svdf:
    batch, depth, units, rank = draw.batch(), draw.channels(), draw.channels(17), draw.between(1, 3)
    dtype, memory = draw.pick(("int16", "int8")), draw.between(1, 9)
    state = draw.tensor((batch, units * rank, memory), dtype)
    y = draw.tensor((batch, units))
    return Svdf(
        name="op",
        inputs=(draw.tensor((batch, depth)), state),
        outputs=(y, draw.like(state, state.shape)),
        feature_weights=draw.integers((units * rank, depth), "int8"),
        time_weights=draw.integers(state.shape[1:], dtype),
        bias=draw.integers((units,), "int16").astype(np.int32),
        to_state=_factor(draw, state.reach / 20000 / depth**0.5),
        rescale=_factor(draw, 100 / state.reach**2),
        clamp=draw.clamp(y),
    )


def sequence_lstm(draw: Draw) -> SequenceLstm:
    steps, batch, depth, size = draw.between(1, 5), draw.batch(), draw.channels(), draw.channels(17)
    dtype, cell_shift = draw.pick(_TYPES), draw.between(-3, 3)
    x, hidden = draw.tensor((steps, batch, depth), dtype), draw.tensor((batch, size), dtype)
    cell, clip = draw.tensor((batch, size), "int16"), draw.between(1000, 32767)
    outputs = [(hidden, (steps, batch, size)), (hidden, hidden.shape), (cell, cell.shape)]
    return SequenceLstm(
        name="op",
        inputs=(x, hidden, cell),
        outputs=tuple(draw.like(*output) for output in outputs),
        input_weights=draw.integers((4, size, depth), "int8"),
        hidden_weights=draw.integers((4, size, size), "int8"),
        bias=draw.arrays.integers(-50 * x.reach, 50 * x.reach, (4, size)),
        from_input=_factor(draw, 200 / x.reach / depth**0.5, 4),
        from_hidden=_factor(draw, 200 / x.reach / size**0.5, 4),
        keep_cell=ir.Rescale.of(2.0**-15),
        to_cell=ir.Rescale.of(2.0 ** (-18 - cell_shift)),
        cell_shift=cell_shift,
        cell_clamp=draw.pick(((-32768, 32767), (-clip, clip))),
        rescale=_factor(draw, hidden.limits[1] / 2**30),
        clamp=hidden.limits,
    )
