"""Sums of squares that stay in 64 bits until their root or logarithm is taken."""

from dataclasses import dataclass, field

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mcu_core.base.arrays import Array
from mcu_core.ir.fixed_point import shift_half_up
from mcu_core.ir.ops.base import ACTIVATIONS, Op

LARGEST_ENTRY = 2**30 - 1
LARGEST_WEIGHT = 2**15 - 1
LARGEST_OFFSET = 2**62
# The bits of an output curve that lie below one step of the output.
FRACTION_BITS = 8
MOST_BINS = 4096


def frames_of(samples: Array, length: int, hop: int) -> Array:
    """[..., samples] as [..., frames, length]."""
    return np.asarray(sliding_window_view(samples, length, -1)[..., ::hop, :])


def frame_count(samples: int, length: int, hop: int) -> int:
    return (samples - length) // hop + 1


@dataclass(frozen=True, eq=False)
class Curve:
    """A function of a 64-bit number, as a table with `2**bits` even steps in each doubling.

    `table[0]` is the result below `2**first`, and `table[1]` the result there. Values between
    two entries are interpolated, and those past the last entry take its result.
    """

    table: Array = field(repr=False)  # int32
    first: int
    bits: int

    @property
    def octaves(self) -> int:
        return (len(self.table) - 2) >> self.bits

    def check(self, op: Op) -> None:
        op.require(0 <= self.bits <= 8 and len(self.table) >= 2, "a curve has too few entries")
        op.require_array("curve", self.table, "int32", [(self.octaves << self.bits) + 2])
        op.require(0 <= self.first <= 64 - self.octaves, "a curve must lie within 64 bits")
        op.require(np.abs(self.table.astype(int)).max() <= LARGEST_ENTRY, "a curve is too steep")

    def __call__(self, values: Array) -> Array:
        unsigned = values.astype(np.uint64)
        doublings = np.uint64(1) << np.arange(64, dtype=np.uint64)
        exponent = np.searchsorted(doublings, unsigned, "right") - 1
        normalised = unsigned << (63 - np.maximum(exponent, 0)).astype(np.uint64)
        fraction = (normalised >> np.uint64(31)).astype(np.int64) & (2**32 - 1)
        position = (((exponent - self.first) << 32) + fraction) << self.bits
        index = np.clip(1 + (position >> 32), 0, len(self.table) - 1)
        table = self.table.astype(np.int64)
        slopes = np.concatenate([[0], np.diff(table[1:]), [0]])
        return np.asarray(table[index] + (slopes[index] * ((position & (2**32 - 1)) >> 1) >> 31))


@dataclass(frozen=True, eq=False)
class Bands:
    """Weighted sums of neighbouring bins, such as a mel bank.

    Band `i` starts at `offsets[i]`, and takes `lengths[i]` bins from `starts[i]`. The weights of
    all bands follow one another. With a `root`, that curve turns each power into a magnitude first.
    """

    starts: Array = field(repr=False)  # uint16
    lengths: Array = field(repr=False)  # uint16
    weights: Array = field(repr=False)  # uint16
    offsets: Array = field(repr=False)  # int64
    root: Curve | None = None

    def check(self, op: Op, bins: int, largest_total: int) -> None:
        """`largest_total` bounds the sum of all the powers of a row."""
        count = [len(self.starts)]
        op.require_array("band starts", self.starts, "uint16", count)
        op.require_array("band lengths", self.lengths, "uint16", count)
        op.require_array("band offsets", self.offsets, "int64", count)
        op.require_array("band weights", self.weights, "uint16", [int(self.lengths.sum())])
        ends = self.starts.astype(int) + self.lengths
        op.require(ends.max() <= bins <= MOST_BINS, f"bands take at most {MOST_BINS} given bins")
        if self.root is not None:
            self.root.check(op)
            op.require(self.root.table.min() >= 0, "its magnitudes must not be negative")
            largest_total = bins * LARGEST_ENTRY
        op.require(0 <= self.offsets.min() <= self.offsets.max() <= LARGEST_OFFSET, "bad offsets")
        largest = int(self.weights.max(initial=0)) * largest_total
        op.require(largest < 2**63, "its bands can overflow 64 bits")

    def each(self) -> list[tuple[int, Array]]:
        """The first bin and the weights of each band."""
        weights = np.split(self.weights.astype(np.int64), np.cumsum(self.lengths)[:-1])
        return list(zip(self.starts.tolist(), weights, strict=True))

    def matrix(self, bins: int) -> Array:
        """All the weights, as [bands, bins]."""
        return np.stack([np.pad(x, (start, bins - start - len(x))) for start, x in self.each()])

    def __call__(self, powers: Array) -> Array:
        values = powers if self.root is None else self.root(powers)
        sums = [values[..., start : start + len(band)] @ band for start, band in self.each()]
        return np.asarray(np.stack(sums, -1).astype(np.uint64) + self.offsets.astype(np.uint64))


@dataclass(frozen=True, eq=False, kw_only=True)
class OfPowers(Op):
    """An operator that ends by summing rows of powers in `bands`, if any, and applying `curve`.

    The curve gives 256ths of the output's steps, with the zero point included.
    """

    bands: Bands | None = None
    curve: Curve

    def require_finish(self, bins: int, largest_total: int) -> int:
        """For `check`. Returns the length of a row of the output."""
        self.require_type((*self.inputs, *self.outputs), *ACTIVATIONS)
        self.curve.check(self)
        if self.bands is None:
            return bins
        self.bands.check(self, bins, largest_total)
        return len(self.bands.starts)

    def finish(self, powers: Array) -> Array:
        fine = self.curve(powers if self.bands is None else self.bands(powers))
        return np.asarray(np.clip(shift_half_up(fine, FRACTION_BITS), *self.output.limits))


@dataclass(frozen=True, eq=False, kw_only=True)
class Power(OfPowers):
    """Sums the squares of runs of values along the last axis.

    Power `j` of a row takes `sizes[i]` values of input `i`, from `j * hops[i]`. The sum of their
    squares counts `gains[i]` times, and the total of all inputs is shifted right by `shift`.
    """

    sizes: tuple[int, ...]
    hops: tuple[int, ...]
    gains: tuple[int, ...]
    shift: int = 0

    row_by_row = True

    @property
    def bins(self) -> int:
        return frame_count(self.input.shape[-1], self.sizes[0], self.hops[0])

    @property
    def macs(self) -> int:
        rows = self.output.size // self.output.shape[-1]
        weights = 0 if self.bands is None else len(self.bands.weights)
        return rows * (self.bins * sum(self.sizes) + weights)

    def check(self) -> None:
        self.require_tensors(len(self.sizes))
        self.require(
            len(self.sizes) == len(self.hops) == len(self.gains), "one gain for each input"
        )
        self.require(min(*self.sizes, *self.hops) > 0, "its sizes and hops must be positive")
        self.require(min(self.gains) >= 0 and 0 <= self.shift < 63, "bad gains or shift")
        largest = 0
        for x, size, hop, gain in zip(self.inputs, self.sizes, self.hops, self.gains, strict=True):
            shape = (*x.shape[:-1], frame_count(x.shape[-1], size, hop))
            self.require(shape == (*self.input.shape[:-1], self.bins), "its inputs must match")
            largest += gain * size * max(abs(limit - x.zero_point) for limit in x.limits) ** 2
        self.require(largest < 2**63, "its sums can overflow 64 bits")
        length = self.require_finish(self.bins, self.bins * (largest >> self.shift))
        self.require_output_shape((*self.input.shape[:-1], length))

    def compute(self, *inputs: Array) -> Array:
        parts = zip(inputs, self.inputs, self.sizes, self.hops, self.gains, strict=True)
        sums = [
            gain * frames_of((x - tensor.zero_point) ** 2, size, hop).sum(-1)
            for x, tensor, size, hop, gain in parts
        ]
        return self.finish(np.sum(sums, 0) >> self.shift)
