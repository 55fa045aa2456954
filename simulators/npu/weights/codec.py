"""Decoders of the two weight formats. Each gives a flat array, in the order of the hardware.

Vela's own decoder ends the process on corrupt data and lacks the fast format, hence these.
"""

from dataclasses import dataclass, field

import numpy as np

from mcu_core.base.arrays import Array
from mcu_simulators.npu.errors import StreamError
from mcu_simulators.npu.isa import signed

_NO_ZERO_RUNS, _END = 6, 7  # in place of the divisor of zero runs
_UNCOMPRESSED = 7  # in place of the divisor of weights
_CHUNK = 12
_LEAD = 8  # how far weights may run ahead of zero runs
_FAST_HEADER_BYTES = 32


def _corrupt(reason: str) -> StreamError:
    return StreamError(f"its weights are corrupt: {reason}")


class _Bits:
    """Reads fields of up to 16 bits, low bit first."""

    def __init__(self, data: bytes) -> None:
        octets = np.frombuffer(data + bytes(3), np.uint8).astype(np.int64)
        self._windows = octets[:-2] | octets[1:-1] << 8 | octets[2:] << 16
        self._window_list: list[int] = self._windows.tolist()
        self.position = 0
        self.length = 8 * len(data)

    def take(self, width: int) -> int:
        start = self.position
        self.position += width
        if self.position > self.length:
            raise _corrupt("the stream ends within a slice")
        return self._window_list[start >> 3] >> (start & 7) & ((1 << width) - 1)

    def gather(self, runs: "_Runs") -> Array:
        counts = np.array(runs.counts, np.int64)
        firsts = np.array(runs.starts, np.int64) - runs.width * (counts.cumsum() - counts)
        positions = firsts.repeat(counts) + runs.width * np.arange(counts.sum())
        return np.asarray(self._windows[positions >> 3] >> (positions & 7) & (1 << runs.width) - 1)


@dataclass
class _Runs:
    """Where fields of one width lie, so that they can all be read at once later."""

    width: int
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)

    def skip(self, bits: _Bits, count: int) -> None:
        self.starts.append(bits.position)
        self.counts.append(count)
        bits.position += count * self.width


@dataclass(frozen=True)
class _Palette:
    """Small indices name an entry. The others count on from `offset`."""

    entries: list[int]
    offset: int
    entry_bits: int

    @classmethod
    def read(cls, bits: _Bits) -> "_Palette":
        offset, size, entry_bits = bits.take(5), bits.take(5), bits.take(3) + 2
        return cls([bits.take(entry_bits) for _ in range(size and size + 1)], offset, entry_bits)

    @property
    def index_bits(self) -> int:
        return (len(self.entries) - 1).bit_length() if self.entries else self.entry_bits

    def weights(self, indices: Array) -> Array:
        if indices.max() >= 512:
            raise _corrupt("a weight has more than nine bits")
        codes = np.concatenate([np.array(self.entries, np.int64), self.offset + np.arange(512)])
        return _unfold(codes[indices])


def _unfold(codes: Array) -> Array:
    """The sign is in the lowest bit, below the magnitude."""
    return np.where(codes & 1, -(codes >> 1), codes >> 1)


def decode_standard(data: bytes, count: int) -> Array:
    """Slices of Golomb-Rice codes for palette indices, and perhaps for the zeros between them."""
    bits = _Bits(data)
    decoded = np.zeros(count, np.int16)
    filled = 0
    palette = None
    while bits.length - bits.position >= 3:
        zero_divisor = bits.take(3)
        if zero_divisor == _END:
            bits.position += -bits.position % 8
            continue
        length, divisor, truncated = bits.take(15) + 1, bits.take(3), bits.take(1)
        new_palette = bits.take(1)
        if new_palette:
            palette = _Palette.read(bits)
        if palette is None or zero_divisor in (4, 5) or divisor == 6:
            raise _corrupt("a slice has an invalid header")
        # A new palette puts a run of zeros before the first weight, too.
        runs = 0 if zero_divisor == _NO_ZERO_RUNS else length + new_palette
        plain = divisor == _UNCOMPRESSED
        header = _Slice(
            length, palette.index_bits if plain else divisor, plain, truncated, runs, zero_divisor
        )
        indices, zeros = header.read(bits)
        gaps = np.zeros(length + 1, np.int64)
        gaps[length + 1 - runs :] = zeros
        positions = filled + gaps.cumsum() + np.arange(length + 1)
        filled = int(positions[-1])
        if filled > count:
            raise _corrupt(f"the stream holds more than the {count} that the operation takes")
        decoded[positions[:-1]] = palette.weights(indices)
    if filled < count:
        raise _corrupt(f"the stream holds {filled}, and the operation takes {count}")
    return decoded


@dataclass(frozen=True)
class _Slice:
    """Quotients come in chunks, each followed by the remainders of the chunk before."""

    weights: int
    divisor: int
    plain: bool  # indices have a remainder and no quotient
    truncated: int  # no quotient is above 2
    runs: int
    zero_divisor: int

    def read(self, bits: _Bits) -> tuple[Array, Array]:
        """The palette indices, and the lengths of the zero runs."""
        symbols = 8 if self.plain and self.divisor > 5 else _CHUNK
        zero_symbols = _CHUNK if self.zero_divisor < 3 else 8
        first_bits, second_bits, zero_bits = _Runs(1), _Runs(1), _Runs(1)
        remainders, zero_remainders = _Runs(self.divisor), _Runs(self.zero_divisor)
        weights = runs = weights_due = runs_due = 0
        while weights < self.weights or runs < self.runs or weights_due or runs_due:
            lead = weights - runs if self.runs else 0
            has_weights = weights < self.weights and lead < _LEAD
            new_weights = new_runs = nonzero = 0
            if has_weights and not self.plain:
                nonzero = _unary(bits, first_bits, _CHUNK)
            if runs < self.runs and lead >= 0:
                new_runs = zero_symbols - _unary(bits, zero_bits, zero_symbols)
                new_runs = min(new_runs, self.runs - runs)
            if has_weights:
                twos = _unary(bits, second_bits, nonzero) if nonzero else 0
                new_weights = min(symbols - (0 if self.truncated else twos), self.weights - weights)
            if weights_due:
                remainders.skip(bits, weights_due)
            if runs_due:
                zero_remainders.skip(bits, runs_due)
            weights_due, runs_due = new_weights, new_runs
            weights += new_weights
            runs += new_runs
        bits.take(0)  # checks that the last remainders are there

        indices = bits.gather(remainders)
        if not self.plain:
            steps = bits.gather(first_bits)
            steps[steps > 0] += bits.gather(second_bits)
            ends = steps < (3 if self.truncated else 2)
            indices += _quotients(steps, ends, self.weights) << self.divisor
        steps = bits.gather(zero_bits)
        zeros = _quotients(steps, steps == 0, self.runs) << self.zero_divisor
        return indices, zeros + bits.gather(zero_remainders)


def _unary(bits: _Bits, runs: _Runs, width: int) -> int:
    """Notes where some unary digits lie, and counts their ones."""
    runs.starts.append(bits.position)
    runs.counts.append(width)
    return bits.take(width).bit_count()


def _quotients(steps: Array, ends: Array, count: int) -> Array:
    return np.diff(steps.cumsum()[ends][:count], prepend=0)


def decode_fast(data: bytes, count: int) -> Array:
    """A header, then bytes, or indices of 2 or 4 bits into its palette."""
    header = int.from_bytes(data[:_FAST_HEADER_BYTES], "little")
    width = 8 if header & 1 else 2 if header & 2 else 4
    needed = _FAST_HEADER_BYTES * (1 + -(-count * width // (8 * _FAST_HEADER_BYTES)))
    if len(data) != needed:
        raise _corrupt(f"the stream has {len(data)} bytes, and the operation takes {needed}")
    body = np.frombuffer(data, np.uint8, offset=_FAST_HEADER_BYTES)
    if width == 8:
        return body[:count].view(np.int8).astype(np.int16) - signed(header >> 104, 8)
    palette = _unfold(np.array([header >> 112 + 9 * entry & 0x1FF for entry in range(16)]))
    indices = body[:, None] >> np.arange(0, 8, width) & (1 << width) - 1
    return np.asarray(palette[indices.reshape(-1)[:count]], np.int16)
