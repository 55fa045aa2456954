"""From the torch operators of `fx.sound_operators` to integer operators."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mcu_core import ir
from mcu_core.base.arrays import Array, Shape
from mcu_core.fx.power_function import PowerFunction
from mcu_core.fx.sound_operators import overlap_gains
from mcu_core.ir.fft import SPECTRUM_SHIFT, plan_for
from mcu_core.ir.ops import sound
from mcu_core.ir.ops.power import LARGEST_WEIGHT, Power
from mcu_core.lowering.call import Call
from mcu_core.lowering.emitter import reach_of, safe_rescale
from mcu_core.lowering.views import View, permuted
from mcu_core.operators.sound.curves import Function, ending_fields

# Where the bank, its offsets and the two functions start among the arguments.
ENDING = 4
_GAIN_BITS = 24


def _function(text: str) -> Function:
    function = PowerFunction.parse(text)
    return lambda values: function(torch.from_numpy(values)).numpy()


def _ending(call: Call, unit: float, largest: int) -> dict[str, Any]:
    weights, _, root, function = call.args[ENDING:]
    bank = None if weights is None else (call.constant(ENDING), call.constant(ENDING + 1))
    inner = _function(root) if root else None
    return ending_fields(unit, largest, bank, inner, _function(function), call.grid)


def _leading_order(call: Call, views: Sequence[View], count: int) -> Shape:
    """The order of the first `count` axes that moves the fewest bytes."""
    return tuple(axis for axis in call.out.common_order(views) if axis < count)


def _rows(call: Call, inner_axes: int) -> tuple[ir.Tensor, Shape, Shape]:
    """The input with its last axes innermost, and the order and shape that the result then has."""
    rank = len(call.input.shape)
    leading = _leading_order(call, [call.input], rank - inner_axes)
    x = call.out.arrange(call.input, (*leading, *range(len(leading), rank)))
    order = (*leading, *range(len(leading), len(call.shape)))
    return x, order, permuted(call.shape, order)


def _window(call: Call, x: ir.Tensor) -> tuple[Array, float]:
    """The integer window, and the value of one step of its product with a widened input."""
    window = call.constant(1).astype(np.float64)
    step = float(np.abs(window).max()) / sound.WINDOW_ONE or 1.0
    return np.rint(window / step).astype(np.int16), step * x.scale / 2 ** sound.widening_shift(x)


def _framing(call: Call, x: ir.Tensor) -> tuple[dict[str, Any], float]:
    """The fields of a forward transform, and the value of one step of its bins."""
    size, hop = call.args[2:4]
    window, unit = _window(call, x)
    fields = {"size": size, "hop": hop, "window": window}
    return fields, unit * 2**SPECTRUM_SHIFT / plan_for(size).gain


def stft(call: Call) -> View:
    x, order, shape = _rows(call, 1)
    fields, unit = _framing(call, x)
    rescale = safe_rescale(unit / call.grid.scale, sound.LARGEST_BIN)
    result = call.out.emit(
        sound.Stft, [x], shape, call.grid, rescale=rescale, clamp=call.clamp, **fields
    )
    return View.of(result, call.shape, order)


def spectrogram(call: Call) -> View:
    x, order, shape = _rows(call, 1)
    fields, unit = _framing(call, x)
    fields |= _ending(call, unit**2, sound.LARGEST_FRAME_POWER)
    result = call.out.emit(sound.Spectrogram, [x], shape, call.grid, **fields)
    return View.of(result, call.shape, order)


def istft(call: Call) -> View:
    x, order, shape = _rows(call, 3)
    hop, start, length = call.args[2:]
    window, unit = _window(call, x)
    size = len(window)
    unit *= 2.0 ** (sound.InverseStft.sum_shift(size, hop) - sound.INVERSE_SHIFT)
    unit /= plan_for(size).gain * size / 2
    exact = torch.from_numpy(call.constant(1)).double()
    factors = overlap_gains(exact, x.shape[-3], hop, start, length).numpy() * unit / call.grid.scale
    blocks = np.pad(factors, (start, -(start + length) % hop), "edge").reshape(-1, hop)
    if np.allclose(blocks, blocks[:, :1], rtol=1e-6, atol=0):
        blocks = blocks[:, :1]
    shift = min(max(30 - math.frexp(blocks.max())[1], 1), 62)
    steps = np.rint(np.minimum(blocks * 2.0**shift, 2**31 - 1)).astype(np.int32)
    gains, gain_rows = np.unique(steps, axis=0, return_inverse=True)
    result = call.out.emit(
        sound.InverseStft,
        [x],
        shape,
        call.grid,
        size=size,
        hop=hop,
        window=window,
        start=start,
        gains=gains,
        gain_rows=gain_rows.ravel().astype(np.uint16),
        shift=shift,
    )
    return View.of(result, call.shape, order)


def angle(call: Call) -> View:
    x, order, shape = _rows(call, 1)
    rescale = safe_rescale(math.pi / sound.HALF_TURN / call.grid.scale, sound.HALF_TURN)
    result = call.out.emit(sound.Phase, [x], shape, call.grid, rescale=rescale, clamp=call.clamp)
    return View.of(result, call.shape, order)


def _power_inputs(call: Call) -> tuple[list[ir.Tensor], Shape]:
    """The inputs, and the order of the result's axes."""
    terms, _, sizes, hops, bank = call.args[: ENDING + 1]
    views, rank = [call.view(term) for term in terms], len(call.shape)
    if bank is not None or sizes != hops:
        order = (*_leading_order(call, views, rank - 1), rank - 1)
        return [call.out.arrange(view, order) for view in views], order
    # Each result is on its own, so any of the axes may be the last.
    views = [view.reshaped((*call.shape, size)) for view, size in zip(views, sizes, strict=True)]
    order = _leading_order(call, views, rank)
    *rows, count = permuted(call.shape, order)
    return [call.out.arrange(x, (*order, rank), (*rows, count * x.shape[-1])) for x in views], order


def power(call: Call) -> View:
    _, gains, sizes, hops, bank, _, root, _ = call.args
    inputs, order = _power_inputs(call)
    units = [gain * x.scale**2 for gain, x in zip(gains, inputs, strict=True)]
    reaches = [size * reach_of(x) ** 2 for size, x in zip(sizes, inputs, strict=True)]
    # Inputs on different scales get whole-number gains, as fine as 64 bits allow.
    bits = 0 if len(set(units)) == 1 else min(_GAIN_BITS, 62 - sum(reaches).bit_length())
    unit = max(units) / 2**bits
    steps = [round(each / unit) for each in units]
    largest = sum(step * reach for step, reach in zip(steps, reaches, strict=True))
    shift = 0
    if bank is not None and not root:
        bins = call.constant(ENDING).shape[1]
        shift = max((largest * bins * LARGEST_WEIGHT).bit_length() - 63, 0)
    result = call.out.emit(
        Power,
        inputs,
        permuted(call.shape, order),
        call.grid,
        sizes=tuple(sizes),
        hops=tuple(hops),
        gains=tuple(steps),
        shift=shift,
        **_ending(call, unit * 2**shift, largest >> shift),
    )
    return View.of(result, call.shape, order)
