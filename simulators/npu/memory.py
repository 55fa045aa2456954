"""Byte-addressed regions that check their bounds and know which bytes were written."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mcu_core.base.arrays import Array
from mcu_simulators.npu.errors import StreamError

CONSTANTS, SCRATCH, FAST_SCRATCH = 0, 1, 2
INTERNAL = -1  # the NPU's own RAM, which holds lookup tables

_NAMES = {
    CONSTANTS: "constants",
    SCRATCH: "scratch",
    FAST_SCRATCH: "fast scratch",
    INTERNAL: "internal RAM",
}
_LARGEST_REGION = 1 << 30


def region_name(region: int) -> str:
    return _NAMES.get(region, f"region {region}")


class Span(NamedTuple):
    region: int
    address: int
    length: int


@dataclass(frozen=True)
class StridedRegion:
    """Strided elements of a region. `unwritten` is nonzero in each byte that holds no value."""

    region: int
    address: int
    values: Array
    unwritten: Array

    def read(self) -> Array:
        """The elements themselves, not a copy."""
        if np.count_nonzero(self.unwritten):
            first = np.argwhere(self.unwritten)[0]
            address = self.address + int(np.dot(first, self.values.strides))
            raise StreamError(
                f"it reads address {address:#x} of {region_name(self.region)}, "
                "which was never written"
            )
        return self.values

    def write(self, values: Array, unwritten: Array | int = 0) -> None:
        if self.region == CONSTANTS:
            raise StreamError(f"it writes to address {self.address:#x} of the constants")
        self.values[...] = values
        self.unwritten[...] = unwritten

    def copy_from(self, source: "StridedRegion") -> None:
        """Moves bytes without using them: copies take padding along, and it stays unwritten."""
        self.write(source.values, source.unwritten)


class Memory:
    def __init__(self, constants: bytes, sizes: Mapping[int, int]) -> None:
        for region, size in sizes.items():
            if size > _LARGEST_REGION:
                raise StreamError(f"{region_name(region)} of {size} bytes is too large to simulate")
        self._writable = tuple(sizes)
        self._bytes = {region: np.zeros(size, np.uint8) for region, size in sizes.items()}
        self._bytes[CONSTANTS] = np.frombuffer(constants, np.uint8)
        self._unwritten = {region: np.zeros_like(data) for region, data in self._bytes.items()}
        self._views: dict[tuple[object, ...], StridedRegion] = {}
        self.forget()

    def forget(self) -> None:
        """Nothing but the constants outlives an inference."""
        for region in self._writable:
            self._unwritten[region].fill(1)

    def view(
        self,
        region: int,
        address: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: str,
    ) -> StridedRegion:
        key = (region, address, shape, strides, dtype)
        if key not in self._views:
            reach = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
            start = address + sum(step for step in reach if step < 0)
            end = address + sum(step for step in reach if step > 0) + np.dtype(dtype).itemsize
            self._check_bounds(region, start, end)
            layers: list[Array] = [
                np.ndarray(shape, dtype, buffer[region].data, address, strides)
                for buffer in (self._bytes, self._unwritten)
            ]
            self._views[key] = StridedRegion(region, address, *layers)
        return self._views[key]

    def flat(self, span: Span) -> StridedRegion:
        return self.view(span.region, span.address, (span.length,), (1,), "uint8")

    def read(self, span: Span) -> bytes:
        return self.flat(span).read().tobytes() if span.length else b""

    def write(self, span: Span, data: bytes) -> None:
        self.flat(span).write(np.frombuffer(data, np.uint8))

    def _check_bounds(self, region: int, start: int, end: int) -> None:
        if region not in self._bytes:
            raise StreamError(f"it accesses region {region}, which the runtime does not provide")
        size = len(self._bytes[region])
        if start < 0 or end > size:
            raise StreamError(
                f"it accesses addresses {start:#x} to {end - 1:#x}, "
                f"outside the {size} bytes of {region_name(region)}"
            )
