"""Fallbacks for Fourier transforms and powers: float arithmetic, with a matrix for each FFT."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.codegen.pte.builder import Builder, Value
from mcu_core.ir.fft import SPECTRUM_SHIFT, plan_for
from mcu_core.ir.ops import sound
from mcu_core.ir.ops.power import FRACTION_BITS, Curve, OfPowers, Power, frames_of
from mcu_cortex_m.cmsis_nn.pte.conversion import clamp, dequantize, store


def _unary(builder: Builder, name: str, x: Value) -> Value:
    return builder.call(f"aten::{name}.out", x, out=builder.temporary(x.shape))


def _times(builder: Builder, x: Value, matrix: Array) -> Value:
    rows = x.reshape((x.size // len(matrix), len(matrix)))
    out = builder.temporary((rows.shape[0], matrix.shape[1]))
    return builder.call("aten::mm.out", rows, builder.constant(matrix, "float32"), out=out)


def _sums_of_squares(builder: Builder, x: Value, count: int) -> Value:
    squares = builder.binary("mul", x, x, out=x).reshape((x.size // count, count))
    out = builder.temporary(squares.shape[:1])
    return builder.call("aten::sum.IntList_out", squares, (1,), False, None, out=out)


def _frames(builder: Builder, x: Value, length: int, hop: int) -> Value:
    """The frames along the last axis, one after another."""
    samples = x.shape[-1]
    if length == hop and samples % length == 0:
        return x
    places = builder.constant(frames_of(np.arange(samples), length, hop), "int32")
    return builder.take(x.reshape((x.size // samples, samples)), 1, places)


def _look_up(builder: Builder, table: Array, whole: Value) -> Value:
    indices = builder.cast(whole, builder.temporary(whole.shape, "int32"))
    return builder.take(builder.constant(table, "float32"), 0, indices)


def _curve(builder: Builder, curve: Curve, values: Value) -> Value:
    """Finds the octave by a logarithm, and the place within it by a division."""
    x = builder.binary("mul", values.flatten(), 2.0 ** (1 - curve.first))
    clamp(builder, x, 1.0, 2.0 ** (curve.octaves + 1))
    octave = _unary(
        builder, "floor", builder.binary("mul", _unary(builder, "log", x), 1 / math.log(2))
    )
    builder.binary("mul", x, _look_up(builder, 0.5 ** np.arange(curve.octaves + 2), octave), out=x)
    builder.binary("add", builder.binary("sub", x, 2, out=x), octave, out=x)
    builder.binary("add", builder.binary("mul", x, 2**curve.bits, out=x), 1, out=x)
    index = _unary(builder, "floor", clamp(builder, x, 0, len(curve.table) - 1))
    slopes = np.concatenate([[0], np.diff(curve.table[1:].astype(np.int64)), [0]])
    builder.binary(
        "mul", builder.binary("sub", x, index, out=x), _look_up(builder, slopes, index), out=x
    )
    return builder.binary("add", x, _look_up(builder, curve.table, index), out=x)


def _finish(builder: Builder, op: OfPowers, powers: Value, bins: int, out: Value) -> None:
    if (bands := op.bands) is not None:
        matrix = np.zeros((bins, len(bands.starts)))
        for band, (start, weights) in enumerate(bands.each()):
            matrix[start : start + len(weights), band] = weights
        values = _curve(builder, bands.root, powers) if bands.root else powers
        powers = builder.binary("add", _times(builder, values, matrix), bands.offsets)
    fine = _curve(builder, op.curve, powers)
    store(
        builder,
        builder.binary("mul", fine, 2.0**-FRACTION_BITS, out=fine),
        0,
        op.output.limits,
        out,
    )


def _power(builder: Builder, op: Power, inputs: Sequence[Value], out: Value) -> None:
    total = None
    for value, x, size, hop, gain in zip(
        inputs, op.inputs, op.sizes, op.hops, op.gains, strict=True
    ):
        frames = _frames(builder, dequantize(builder, value, 1.0, x.zero_point), size, hop)
        part = builder.binary("mul", _sums_of_squares(builder, frames, size), gain / 2**op.shift)
        total = builder.binary("add", total, part, out=total) if total else part
    assert total is not None
    _finish(builder, op, total, op.bins, out)


def _widened(builder: Builder, op: sound.Framed, x: Value) -> Value:
    return dequantize(builder, x, 2.0 ** sound.widening_shift(op.input), op.input.zero_point)


def _spectra(builder: Builder, op: sound.ForwardTransform, x: Value) -> Value:
    waves = np.fft.rfft(np.diag(op.window), op.size) * plan_for(op.size).gain / 2**SPECTRUM_SHIFT
    frames = _frames(builder, _widened(builder, op, x), len(op.window), op.hop)
    return _times(builder, frames, waves.view(np.float64))


def _stft(builder: Builder, op: sound.Stft, inputs: Sequence[Value], out: Value) -> None:
    bins = builder.binary("mul", _spectra(builder, op, inputs[0]), op.rescale.factor)
    store(builder, bins, op.output.zero_point, op.clamp, out)


def _spectrogram(
    builder: Builder, op: sound.Spectrogram, inputs: Sequence[Value], out: Value
) -> None:
    powers = _sums_of_squares(builder, _spectra(builder, op, inputs[0]), 2)
    _finish(builder, op, powers, op.bins, out)


def _inverse_stft(
    builder: Builder, op: sound.InverseStft, inputs: Sequence[Value], out: Value
) -> None:
    unit = 2.0 ** (sound.INVERSE_SHIFT - op.sum_shift(op.size, op.hop) - op.shift)
    waves = np.fft.irfft(np.eye(2 * op.bins).view(np.complex128)) * op.window
    waves *= unit * plan_for(op.size).gain * op.size / 2
    count, length = op.input.shape[-3], op.output.shape[-1]
    frames = _times(builder, _widened(builder, op, inputs[0]), waves)
    rows = frames.reshape((frames.shape[0] // count, count * op.size))
    times = op.start + np.arange(length)
    gains = np.broadcast_to(op.gains[op.gain_rows], (len(op.gain_rows), op.hop)).ravel()[times]
    total = None
    for earlier in range(-(-op.size // op.hop)):
        frame, place = times // op.hop - earlier, times % op.hop + earlier * op.hop
        reaches = (frame >= 0) & (frame < count) & (place < op.size)
        taps = builder.constant(np.where(reaches, frame * op.size + place, 0), "int32")
        part = builder.binary("mul", builder.take(rows, 1, taps), gains * reaches)
        total = builder.binary("add", total, part, out=total) if total else part
    assert total is not None
    store(builder, total, op.output.zero_point, op.output.limits, out)


def _phase(builder: Builder, op: sound.Phase, inputs: Sequence[Value], out: Value) -> None:
    pairs = dequantize(builder, inputs[0], 1.0, op.input.zero_point).reshape((out.size, 2))
    real, imaginary = (builder.take(pairs, 1, builder.constant([i], "int32")) for i in (0, 1))
    steps = builder.binary("atan2", imaginary, real)
    builder.binary("mul", steps, op.rescale.factor * sound.HALF_TURN / math.pi, out=steps)
    store(builder, steps, op.output.zero_point, op.clamp, out)


EMITTERS: dict[type[ir.Op], Callable[[Builder, Any, Sequence[Value], Value], None]] = {
    Power: _power,
    sound.Phase: _phase,
    sound.Stft: _stft,
    sound.Spectrogram: _spectrogram,
    sound.InverseStft: _inverse_stft,
}
