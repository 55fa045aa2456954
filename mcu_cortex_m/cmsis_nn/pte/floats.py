"""Fallbacks: operators in float, between the integer tensors that the graph gives them.

Values count quantization steps from the zero point, so the graph's own rescales apply to them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.codegen.pte.builder import Builder, KernelCall, Value
from mcu_core.ir.ops import wide
from mcu_cortex_m.cmsis_nn.pte import sound
from mcu_cortex_m.cmsis_nn.pte.conversion import dequantize, store
from mcu_cortex_m.cmsis_nn.pte.wide import SUMS


def _centred(builder: Builder, op: ir.Op, inputs: Sequence[Value], *scales: float) -> list[Value]:
    triples = zip(inputs, op.inputs, scales or [1.0] * len(inputs), strict=True)
    return [dequantize(builder, value, scale, t.zero_point) for value, t, scale in triples]


def _finish(builder: Builder, op: ir.Rescaling, total: Value, out: Value, unit: Any = 1.0) -> None:
    """`unit` is how much of the reference's accumulator one unit of `total` stands for."""
    builder.binary("mul", total, op.rescale.factor * unit, out=total)
    store(builder, total, op.output.zero_point, op.clamp, out)


def _add(builder: Builder, op: ir.Add, inputs: Sequence[Value], out: Value) -> None:
    terms = []
    for value, tensor, rescale in zip(inputs, op.inputs, op.input_rescales, strict=True):
        scale = 1.0 if rescale.per_channel else rescale.factor[0]
        term = dequantize(builder, value, scale, tensor.zero_point)
        terms.append(builder.binary("mul", term, rescale.factor) if rescale.per_channel else term)
    _finish(builder, op, builder.binary("add", terms[0], terms[1]), out, 2.0**op.left_shift)


def _mul(builder: Builder, op: ir.Mul, inputs: Sequence[Value], out: Value) -> None:
    left, right = _centred(builder, op, inputs)
    _finish(builder, op, builder.binary("mul", left, right), out)


def _requantize(builder: Builder, op: ir.Requantize, inputs: Sequence[Value], out: Value) -> None:
    _finish(builder, op, _centred(builder, op, inputs)[0], out)


def _prelu(builder: Builder, op: ir.Prelu, inputs: Sequence[Value], out: Value) -> None:
    (x,) = _centred(builder, op, inputs)
    below = builder.binary("minimum", x, 0)
    builder.binary("mul", below, op.negative.factor - op.rescale.factor, out=below)
    builder.binary("mul", x, op.rescale.factor, out=x)
    store(builder, builder.binary("add", x, below, out=x), op.output.zero_point, op.clamp, out)


def _reduce_sum(builder: Builder, op: ir.ReduceSum, inputs: Sequence[Value], out: Value) -> None:
    (x,) = _centred(builder, op, inputs)
    total = builder.temporary(x.shape[::2])
    builder.call("aten::sum.IntList_out", x, (1,), False, None, out=total)
    _finish(builder, op, total, out)


def _wide_sum(
    builder: Builder, op: wide.WideRescaling, inputs: Sequence[Value], out: Value
) -> None:
    total = SUMS[type(op)](builder, op, *_centred(builder, op, inputs))
    if isinstance(op, wide.WideWeighted):
        builder.binary("add", total, op.bias, out=total)
    factor = np.ldexp(wide.reduced_multiplier(op.rescale), op.rescale.shift - 15)
    builder.binary("mul", total, factor, out=total)
    store(builder, total, op.output.zero_point, op.clamp, out)


def _weighted_taps(builder: Builder, image: Value, axis: int, taps: Array, weights: Array) -> Value:
    """Output `i` on the axis sums the inputs `taps[i]` with `weights[i]`."""
    total = None
    for indices, weight in zip(taps.T, weights.T, strict=True):
        term = builder.take(image, axis, builder.constant(indices, "int32"))
        builder.binary("mul", term, weight.reshape(-1, *(1,) * (3 - axis)), out=term)
        total = builder.binary("add", total, term, out=total) if total else term
    assert total is not None
    return total


def _resample(builder: Builder, op: ir.Resample, inputs: Sequence[Value], out: Value) -> None:
    tall = _weighted_taps(builder, _centred(builder, op, inputs)[0], 1, op.rows, op.row_weights)
    _finish(builder, op, _weighted_taps(builder, tall, 2, op.columns, op.column_weights), out)


def _average_pool(builder: Builder, op: ir.AvgPool, inputs: Sequence[Value], out: Value) -> None:
    image, window = dequantize(builder, inputs[0], 1.0, 0), op.window
    for axis in (0, 1):
        size = op.input.shape[1 + axis]
        taps = window.places(axis, out.shape[1 + axis])
        inside = (taps >= 0) & (taps < size)
        weights = inside / inside.sum(axis=1, keepdims=True)
        image = _weighted_taps(builder, image, 1 + axis, taps.clip(0, size - 1), weights)
    store(builder, image, 0, op.clamp, out)


def _along_rows(builder: Builder, operator: str, x: Value) -> Value:
    return builder.call(operator, x, len(x.shape) - 1, False, out=builder.temporary(x.shape))


def _softmax(builder: Builder, op: ir.Softmax, inputs: Sequence[Value], out: Value) -> None:
    (x,) = _centred(builder, op, inputs, math.ldexp(op.multiplier, op.shift - 31 - 26))
    shares = _along_rows(builder, "aten::_softmax.out", x)
    store(builder, builder.binary("mul", shares, 256, out=shares), -128, (-128, 127), out)


def _log_softmax(builder: Builder, op: ir.LogSoftmax, inputs: Sequence[Value], out: Value) -> None:
    one = 2**16 / math.log(2)  # a natural logarithm of 1, in base 2 and Q16
    (x,) = _centred(builder, op, inputs, op.step / one)
    _finish(builder, op, _along_rows(builder, "aten::_log_softmax.out", x), out, one)


def _layer_norm(builder: Builder, op: ir.LayerNorm, inputs: Sequence[Value], out: Value) -> None:
    (x,) = _centred(builder, op, inputs)
    count, factor = x.shape[-1], op.rescale.factor
    gain, offset = (
        builder.constant(np.broadcast_to(values * factor, count), "float32")
        for values in (op.gain * 2.0 ** (12 - 4), op.offset)
    )
    statistics = (*x.shape[:-1], 1)
    # The portable kernel takes the variance from squares, which cancel unless the mean is small.
    mean = builder.temporary(statistics)
    builder.call("aten::sum.IntList_out", x, (len(x.shape) - 1,), True, None, out=mean)
    builder.binary("sub", x, builder.binary("mul", mean, 1 / count, out=mean), out=x)
    results = tuple(map(builder.temporary, (x.shape, statistics, statistics)))
    arguments = (x, (count,), gain, offset, op.epsilon / 2**16 / count**2, *results, results)
    builder.instructions.append(KernelCall("aten::native_layer_norm.out", arguments))
    store(builder, results[0], op.output.zero_point, op.clamp, out)


EMITTERS: dict[type[ir.Op], Callable[[Builder, Any, Sequence[Value], Value], None]] = {
    ir.Add: _add,
    ir.Mul: _mul,
    ir.Requantize: _requantize,
    ir.Prelu: _prelu,
    ir.ReduceSum: _reduce_sum,
    ir.Resample: _resample,
    ir.AvgPool: _average_pool,
    ir.Softmax: _softmax,
    ir.LogSoftmax: _log_softmax,
    ir.LayerNorm: _layer_norm,
    wide.WideAvgPool: _average_pool,
    **dict.fromkeys(SUMS, _wide_sum),
    **sound.EMITTERS,
}
