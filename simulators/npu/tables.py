"""Lookup tables, which DMA puts into the NPU's internal RAM."""

from dataclasses import dataclass

import numpy as np

from mcu_core.base.arrays import Array
from mcu_simulators.npu.errors import StreamError
from mcu_simulators.npu.memory import INTERNAL, Memory, Span

_FRACTION_BITS = 7
_SEGMENTS = 512


def table_bytes(input_type: str, output_type: str) -> int:
    return 4 * _SEGMENTS if input_type == "int16" else 256 * np.dtype(output_type).itemsize


@dataclass(frozen=True)
class Table:
    """An 8-bit input selects an entry. A 16-bit one selects a base and a slope."""

    address: int
    input_type: str
    output_type: str

    def look_up(self, memory: Memory, values: Array) -> Array:
        size = table_bytes(self.input_type, self.output_type)
        data = memory.read(Span(INTERNAL, self.address, size))
        bounds = np.iinfo(self.input_type)
        if values.min() < bounds.min or values.max() > bounds.max:
            raise StreamError(f"it looks up values beyond its table for {self.input_type}")
        index = values - bounds.min
        if self.input_type != "int16":
            return np.asarray(np.frombuffer(data, self.output_type)[index], np.int64)
        bases, slopes = np.frombuffer(data, np.int16).astype(np.int64).reshape(_SEGMENTS, 2).T
        segment, fraction = np.divmod(index, 1 << _FRACTION_BITS)
        fine: Array = (bases[segment] << _FRACTION_BITS) + slopes[segment] * fraction
        if self.output_type == "int32":
            return fine
        return (fine + (1 << _FRACTION_BITS - 1)) >> _FRACTION_BITS
