"""Fourier transforms of frames of sound, and their inverse."""

import math
from dataclasses import dataclass, field

import numpy as np

from mcu_core.base.arrays import Array, Shape
from mcu_core.ir.fft import has_fft, plan_for
from mcu_core.ir.fixed_point import shift_half_up
from mcu_core.ir.ops.base import ACTIVATIONS, Op, Rescaling
from mcu_core.ir.ops.power import OfPowers, frame_count, frames_of
from mcu_core.ir.tensor import Tensor

WINDOW_ONE = 2**15 - 1
LARGEST_BIN = 2**24
# By Parseval's theorem, for the sum of all the powers of a frame.
LARGEST_FRAME_POWER = 2**48
# The left shift of 16-bit bins before an inverse transform.
INVERSE_SHIFT = 14
HALF_TURN = 2**16
# For the ratios 0, 1/64, 2/64 and so on, to just past 1.
ARCTANGENTS = np.rint(np.arctan(np.arange(66) / 64) / np.pi * HALF_TURN).astype(np.int16)


def widening_shift(tensor: Tensor) -> int:
    """The left shift that takes values, less their zero point, to the size of int16."""
    return 7 if tensor.dtype == "int8" else 0


def _widened(values: Array, tensor: Tensor) -> Array:
    return np.asarray((values - tensor.zero_point) << widening_shift(tensor))


@dataclass(frozen=True, eq=False, kw_only=True)
class Framed(Op):
    """An operator on frames that lie `hop` samples apart, each under a window.

    A frame is as long as the window. Zeros follow it up to `size`, the length of the transform.
    """

    size: int
    hop: int
    window: Array = field(repr=False)  # int16

    @property
    def bins(self) -> int:
        return self.size // 2 + 1

    def transform_macs(self, frames: int) -> int:
        return frames * round(self.size * math.log2(self.size))

    def require_framing(self) -> None:
        self.require_tensors(1)
        self.require_type((self.input, self.output), *ACTIVATIONS)
        self.require(has_fft(self.size), f"there is no FFT of {self.size} samples")
        self.require(self.hop > 0, "its hop must be positive")
        self.require_array("window", self.window, "int16", [min(len(self.window), self.size)])
        self.require(self.window.size and self.window.min() >= -WINDOW_ONE, "bad window")
        centred = self.input.dtype == "int8" or self.input.zero_point == 0
        self.require(centred, "an int16 input must have the zero point 0")


@dataclass(frozen=True, eq=False, kw_only=True)
class ForwardTransform(Framed):
    """Cuts the input's last axis into frames. The result for each depends on that frame alone."""

    @property
    def framing(self) -> tuple[int, int]:
        """The length of a frame and the hop, with which a stream transforms only new frames."""
        return len(self.window), self.hop

    @property
    def frames_shape(self) -> Shape:
        *rows, samples = self.input.shape
        return (*rows, frame_count(samples, len(self.window), self.hop))

    @property
    def macs(self) -> int:
        return self.transform_macs(math.prod(self.frames_shape))

    def spectrum(self, samples: Array) -> Array:
        frames = frames_of(_widened(samples, self.input), len(self.window), self.hop)
        padded = np.zeros((*frames.shape[:-1], self.size), np.int64)
        padded[..., : len(self.window)] = frames * self.window
        return plan_for(self.size).forward(padded)


@dataclass(frozen=True, eq=False, kw_only=True)
class Stft(ForwardTransform, Rescaling):
    """[..., samples] to [..., frames, bins, 2], with the real part of each bin first."""

    def check(self) -> None:
        self.require_framing()
        self.require_output_shape((*self.frames_shape, self.bins, 2))
        self.require(not self.rescale.per_channel, "a rescale must have one entry")
        self.require_finish(LARGEST_BIN)

    def compute(self, *inputs: Array) -> Array:
        return self.finish(self.spectrum(inputs[0]))


@dataclass(frozen=True, eq=False, kw_only=True)
class Spectrogram(ForwardTransform, OfPowers):
    """[..., samples] to [..., frames, bins or bands], through the power of each bin."""

    def check(self) -> None:
        self.require_framing()
        length = self.require_finish(self.bins, LARGEST_FRAME_POWER)
        self.require_output_shape((*self.frames_shape, length))

    def compute(self, *inputs: Array) -> Array:
        return self.finish((self.spectrum(inputs[0]) ** 2).sum(-1))


@dataclass(frozen=True, eq=False, kw_only=True)
class InverseStft(Framed):
    """[..., frames, bins, 2] to [..., samples]: each frame under the window, overlapped and added.

    The output starts at sample `start` of that sum. Samples `i * hop` to `(i + 1) * hop` of the
    sum are multiplied by row `gain_rows[i]` of `gains`, over `2**shift`. That undoes the overlap
    of the windows, which differs only near the ends. A row has `hop` entries, or one for all.
    """

    start: int
    gains: Array = field(repr=False)  # int32
    gain_rows: Array = field(repr=False)  # uint16
    shift: int

    @staticmethod
    def sum_shift(size: int, hop: int) -> int:
        """The right shift that brings a sum of overlapping frames within 32 bits."""
        return 15 + ((size - 1) // hop).bit_length()

    @property
    def macs(self) -> int:
        return self.transform_macs(math.prod(self.input.shape[:-2]))

    def check(self) -> None:
        self.require_framing()
        self.require(self.hop <= self.size == len(self.window), "its frames must leave no gaps")
        spectra = len(self.input.shape) > 2 and self.input.shape[-2:] == (self.bins, 2)
        self.require(spectra, f"its input must be [..., frames, {self.bins}, 2]")
        length = self.output.shape[-1]
        self.require_output_shape((*self.input.shape[:-3], length))
        self.require(self.start >= 0 and 0 < self.shift < 63, "bad start or shift")
        blocks = -(-(self.start + length) // self.hop)
        self.require_array("gain rows", self.gain_rows, "uint16", [blocks])
        width = 1 if self.gains.shape[-1] == 1 else self.hop
        self.require_array("gains", self.gains, "int32", [int(self.gain_rows.max()) + 1, width])

    def compute(self, *inputs: Array) -> Array:
        bins = _widened(inputs[0], self.input) << INVERSE_SHIFT
        frames = plan_for(self.size).inverse(bins) * self.window
        count, blocks = frames.shape[-2], len(self.gain_rows)
        sums = np.zeros((*frames.shape[:-2], max(count, blocks) * self.hop + self.size), np.int64)
        for frame in range(count):
            sums[..., frame * self.hop :][..., : self.size] += frames[..., frame, :]
        kept = slice(self.start, self.start + self.output.shape[-1])
        gains = np.broadcast_to(self.gains[self.gain_rows], (blocks, self.hop)).ravel()
        scaled = (sums[..., kept] >> self.sum_shift(self.size, self.hop)) * gains[kept]
        steps = shift_half_up(scaled, self.shift) + self.output.zero_point
        return np.asarray(np.clip(steps, *self.output.limits))


@dataclass(frozen=True, eq=False, kw_only=True)
class Phase(Rescaling):
    """[..., 2] to [..., 1]: the angle of each complex number, with `HALF_TURN` steps to pi."""

    row_by_row = True

    def check(self) -> None:
        self.require_tensors(1)
        self.require_type((self.input, self.output), *ACTIVATIONS)
        self.require(self.input.shape[-1] == 2, "its input must be [..., 2]")
        self.require_output_shape((*self.input.shape[:-1], 1))
        self.require_finish(HALF_TURN)

    def compute(self, *inputs: Array) -> Array:
        real, imaginary = np.split(inputs[0] - self.input.zero_point, 2, -1)
        across, up = np.abs(real), np.abs(imaginary)
        ratio = (np.minimum(across, up) << 15) // np.maximum(np.maximum(across, up), 1)
        below, above = (ARCTANGENTS[(ratio >> 9) + i].astype(np.int64) for i in (0, 1))
        angle = below + ((above - below) * (ratio & 511) >> 9)
        angle = np.where(up > across, HALF_TURN // 2 - angle, angle)
        angle = np.where(real < 0, HALF_TURN - angle, angle)
        return self.finish(np.where(imaginary < 0, -angle, angle))
