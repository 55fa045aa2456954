"""The weights and scale records of one operation, as they lie in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mcu_core.base.arrays import Array
from mcu_simulators.npu.arithmetic import Scale
from mcu_simulators.npu.errors import StreamError
from mcu_simulators.npu.isa import signed
from mcu_simulators.npu.memory import Span

PADDING = -1
_RECORD_BYTES = 10


@dataclass(frozen=True)
class Volume:
    """A convolution's weights, and the settings that decide the order of their streams."""

    outputs: int
    height: int
    width: int
    inputs: int  # 1 if depthwise
    traversal: str  # depthwise, depth_first or part_kernel_first
    block_depth: int
    sub_kernel: tuple[int, int]  # larger kernels are taken in parts of this many taps
    stride: tuple[int, int]
    ifm_bits: int

    @property
    def taps(self) -> int:
        return self.height * self.width

    def positions(self, output: Array, tap: Array, channel: Array) -> Array:
        """Flat indices for arrays that broadcast; PADDING for what is outside the volume."""
        inside = (output < self.outputs) & (tap != PADDING) & (channel < self.inputs)
        return np.where(inside, (output * self.taps + tap) * self.inputs + channel, PADDING)

    def parts(self, axis: int) -> list[range]:
        """The rows (axis 0) or the columns of each sub-kernel."""
        size, step = (self.height, self.width)[axis], self.sub_kernel[axis]
        return [range(start, min(start + step, size)) for start in range(0, size, step)]


@dataclass(frozen=True)
class EncodedWeights:
    """`order` gives, for each stream, the position in the volume of each of its weights."""

    volume: Volume
    spans: tuple[Span, ...]
    codec: Callable[[bytes, int], Array]
    order: Callable[[Volume], list[Array]]

    def decode(self, streams: Sequence[bytes]) -> Array:
        """Float64, with a row of taps and input channels for each output channel."""
        volume = self.volume
        weights = np.zeros(volume.outputs * volume.taps * volume.inputs)
        for data, positions in zip(streams, self.order(volume), strict=True):
            values = self.codec(data, len(positions))
            real = positions != PADDING
            if values[~real].any():
                raise StreamError("its weights are corrupt: their padding is not zero")
            weights[positions[real]] = values[real]
        return weights.reshape(volume.outputs, -1)


@dataclass(frozen=True)
class EncodedScales:
    """A record for each channel: bias, multiplier and shift. Streams take channels in turn."""

    channels: int
    spans: tuple[Span, ...]
    bias_bits: int
    multiplier_bits: int
    rounding: str
    double_round: int = 0

    def decode(self, streams: Sequence[bytes]) -> Scale:
        shift_position = self.bias_bits + self.multiplier_bits + -self.multiplier_bits % 8
        records = []
        for channel in range(self.channels):
            index, stream = divmod(channel, len(streams))
            data = streams[stream][index * _RECORD_BYTES : (index + 1) * _RECORD_BYTES]
            if len(data) < _RECORD_BYTES:
                raise StreamError(f"its scale records end before channel {channel}")
            record = int.from_bytes(data, "little")
            multiplier = record >> self.bias_bits & (1 << self.multiplier_bits) - 1
            shift = record >> shift_position & 63
            records.append((signed(record, self.bias_bits), multiplier, shift))
        biases, multipliers, shifts = np.array(records, np.int64).T.copy()
        return Scale(multipliers, shifts, self.rounding, self.double_round, biases)
