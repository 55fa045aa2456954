"""Recognises weights that are a windowed Fourier basis, by their values."""

from dataclasses import dataclass

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir.fft import LARGEST_SIZE, has_fft

_SHORTEST_FRAME = 16
# With fewer rows than this, multiplying by them costs less than an FFT.
_FEWEST_ROWS = 16
# Above the rounding of a basis that was kept in float16, and far below that of int8 weights.
_TOLERANCE = 1e-3
_ROWS_TRIED_FIRST = 4


@dataclass(frozen=True)
class FourierBasis:
    """Row `i` gives `signs[i]` times column `columns[i]` of a spectrum [bins * 2] of `size`.

    The window starts `offset` samples into the frame of the transform.
    """

    size: int
    offset: int
    window: Array
    columns: Array
    signs: Array


def recognise(rows: Array) -> FourierBasis | None:
    """The rows may be any of the sines and cosines, in any order and with either sign."""
    count, length = rows.shape
    if count < _FEWEST_ROWS or not _SHORTEST_FRAME <= length <= LARGEST_SIZE or not rows.any():
        return None
    # A sine and a cosine have squares that sum to 1, so this is about the window's size.
    envelope = np.sqrt(np.einsum("ij,ij->j", rows, rows, dtype=np.float64))
    is_seen = envelope > _TOLERANCE * envelope.max()
    flattening = np.divide(1, envelope, np.zeros(length), where=is_seen)
    next_power = 1 << (length - 1).bit_length()
    sizes = dict.fromkeys((length, next_power, 2 * next_power, count - 2, count))
    for size in (size for size in sizes if size >= length and has_fft(size)):
        for offset in dict.fromkeys((0, (size - length) // 2)):
            sample = rows[:: -(-count // _ROWS_TRIED_FIRST)] * flattening
            if _nearest_waves(sample, is_seen, size, offset)[2].min() < 0.7:
                continue
            columns, signs, _ = _nearest_waves(rows * flattening, is_seen, size, offset)
            if basis := _fitted(rows, size, offset, columns, signs):
                return basis
    return None


def _nearest_waves(rows: Array, is_seen: Array, size: int, offset: int) -> tuple[Array, ...]:
    """For each row: the most similar column, its sign, and the cosine of the angle between them."""
    spectra = np.fft.rfft(np.pad(rows, ((0, 0), (offset, 0))), size)
    products = np.stack([spectra.real, spectra.imag], -1).reshape(len(rows), -1)
    # The squares of a cosine and of a sine are (1 + cos 2x) / 2 and (1 - cos 2x) / 2.
    doubled = np.fft.fft(np.pad(is_seen, (offset, 0)), size).real[
        2 * np.arange(size // 2 + 1) % size
    ]
    squares = (is_seen.sum() + np.outer(doubled, [1, -1]).ravel()) / 2
    matches = products / np.sqrt(np.where(squares > 1e-6, squares, np.inf))
    columns = np.abs(matches).argmax(1)
    best, norms = matches[np.arange(len(rows)), columns], np.linalg.norm(rows, axis=1)
    is_zero = norms <= _TOLERANCE * norms.max()
    # The sines of the first and the last bin are zero. They belong with those bins' cosines.
    ends = [column + 1 for column in (0, size) if column in columns[~is_zero]] or [1]
    columns[is_zero] = np.resize(ends, is_zero.sum())
    signs = np.where(is_zero | (best >= 0), 1.0, -1.0)
    return columns, signs, np.where(is_zero, 1, np.abs(best) / np.maximum(norms, 1e-30))


def _fitted(
    rows: Array, size: int, offset: int, columns: Array, signs: Array
) -> FourierBasis | None:
    angles = -2 * np.pi / size * np.outer(columns // 2, offset + np.arange(rows.shape[1]))
    waves = signs[:, None] * np.where(columns[:, None] % 2, np.sin(angles), np.cos(angles))
    window = (rows * waves).sum(0) / np.maximum((waves**2).sum(0), 1e-9)
    if np.abs(waves * window - rows).max() > _TOLERANCE * np.abs(rows).max():
        return None
    return FourierBasis(size, offset, window, columns, signs)
