"""Random operators, on which every kernel is compared with the reference."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Rescale, Tensor
from mcu_core.ir.fft import SPECTRUM_SHIFT, plan_for
from mcu_core.ir.grids import Grid
from mcu_core.ir.ops import sound
from mcu_core.ir.ops.power import Power
from mcu_core.ir.random.draw import Draw
from mcu_core.operators.sound.curves import Function, ending_fields

# Every radix comes first, and later, in some of these.
_SIZES = (16, 18, 24, 30, 32, 40, 50, 64, 72, 128, 256, 320, 400, 480, 512, 1024)
_FUNCTIONS: tuple[Function, ...] = (
    np.sqrt,
    lambda power: np.log(power + 1e-9) / 4,
    lambda power: power,
    lambda power: 1 / (power + 0.1),
)


def _activation(draw: Draw, shape: Sequence[int]) -> Tensor:
    return draw.tensor(shape, draw.pick(("int16", "int8")))


def _window(draw: Draw, length: int) -> Array:
    hann = np.sin(np.pi * (np.arange(length) + 0.5) / length) ** 2
    shape = draw.pick((hann, np.ones(length), draw.arrays.uniform(-1, 1, length)))
    return np.asarray(np.rint(shape * sound.WINDOW_ONE), np.int16)


def _ending(
    draw: Draw, rows: Sequence[int], bins: int, usual: float, largest: int
) -> dict[str, Any]:
    """The output and what leads to it, for powers that are often about `usual`."""
    bank, root, count = None, None, bins
    if draw.one_in(2):
        count = draw.between(1, 12)
        distances = np.abs(np.arange(bins) - draw.arrays.uniform(0, bins, (count, 1)))
        weights = np.maximum(1 - distances / draw.between(1, 9), 0)
        bank = (weights, draw.arrays.random(count) * draw.between(0, 1))
        root = np.sqrt if draw.one_in(2) else None
    y = _activation(draw, (*rows, count))
    function = draw.pick(_FUNCTIONS)
    grid = Grid(6 / y.limits[1], y.zero_point, y.dtype)
    return {"outputs": (y,), **ending_fields(1 / usual, largest, bank, root, function, grid)}


def power(draw: Draw) -> Power:
    *rows, bins = draw.shape()
    sizes = [draw.pick((1, 2, 3, 5, 64)) for _ in range(draw.between(1, 3))]
    hops = [draw.pick((size, size, draw.between(1, 7))) for size in sizes]
    lengths = [(bins - 1) * hop + size for size, hop in zip(sizes, hops, strict=True)]
    inputs = tuple(_activation(draw, (*rows, length)) for length in lengths)
    gains = tuple(draw.pick((1, draw.between(1, 2**20))) for _ in sizes)
    parts = zip(gains, sizes, inputs, strict=True)
    largest = sum(gain * size * (2 * x.limits[1] + 1) ** 2 for gain, size, x in parts)
    shift = max(largest.bit_length() - 40, 0)
    largest >>= shift
    return Power(
        name="op",
        inputs=inputs,
        sizes=tuple(sizes),
        hops=tuple(hops),
        gains=gains,
        shift=shift,
        **_ending(draw, rows, bins, largest / 16, largest),
    )


def _framing(draw: Draw) -> tuple[dict[str, Any], tuple[int, int], float]:
    """The fields, the rows and frames, and the usual size of a bin for loud noise."""
    size, rows, frames = draw.pick(_SIZES), draw.batch(), draw.between(1, 3)
    length = draw.pick((size, size, draw.between(1, size)))
    hop = draw.pick((size // 2, draw.between(1, 2 * size)))
    x = _activation(draw, (rows, length + (frames - 1) * hop + draw.between(0, hop - 1)))
    fields = {"inputs": (x,), "size": size, "hop": hop, "window": _window(draw, length)}
    return fields, (rows, frames), 2.0 ** (29 - SPECTRUM_SHIFT) * plan_for(size).gain * length**0.5


def stft(draw: Draw) -> sound.Stft:
    fields, rows, usual = _framing(draw)
    y = _activation(draw, (*rows, fields["size"] // 2 + 1, 2))
    rescale = Rescale.of(min(y.limits[1] / usual / 2, 32))
    return sound.Stft(name="op", outputs=(y,), rescale=rescale, clamp=y.limits, **fields)


def spectrogram(draw: Draw) -> sound.Spectrogram:
    fields, rows, usual = _framing(draw)
    ending = _ending(draw, rows, fields["size"] // 2 + 1, usual**2, sound.LARGEST_FRAME_POWER)
    return sound.Spectrogram(name="op", **fields, **ending)


def inverse_stft(draw: Draw) -> sound.InverseStft:
    size, rows, frames = draw.pick(_SIZES), draw.batch(), draw.between(1, 5)
    hop = draw.pick((size // 2, size, draw.between(size // 8, size)))
    start = draw.pick((0, size // 2))
    length = draw.between(1, (frames + 1) * hop + size - start)
    x, y = _activation(draw, (rows, frames, size // 2 + 1, 2)), _activation(draw, (rows, length))
    choices = draw.arrays.integers(0, 3, -(-(start + length) // hop))
    gains = draw.arrays.integers(2**29, 2**30, (choices.max() + 1, draw.pick((1, hop))))
    return sound.InverseStft(
        name="op",
        inputs=(x,),
        outputs=(y,),
        size=size,
        hop=hop,
        window=_window(draw, size),
        start=start,
        gains=gains.astype(np.int32),
        gain_rows=choices.astype(np.uint16),
        shift=54 - y.limits[1].bit_length(),
    )


def phase(draw: Draw) -> sound.Phase:
    shape = draw.shape()
    x, y = _activation(draw, (*shape, 2)), _activation(draw, (*shape, 1))
    rescale = Rescale.of(y.limits[1] / sound.HALF_TURN)
    return sound.Phase(name="op", inputs=(x,), outputs=(y,), rescale=rescale, clamp=draw.clamp(y))
