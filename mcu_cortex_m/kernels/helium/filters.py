"""The table that a convolution streams through: four filters, their bias and their rescaling."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mcu_core.base.arrays import Array
from mcu_cortex_m.kernels.helium.blocks import Temporaries
from mcu_cortex_m.kernels.helium.endings import Ending
from mcu_cortex_m.kernels.helium.vectors import VECTOR_BYTES, Pointer

LANES = 4
# The products of so many vectors are enough to hide a rescaling among.
OVERLAPPED_STEPS = 9


@dataclass(frozen=True)
class Filters:
    """The layout of the table for groups of `count` filters, and the shape of the loops over it.

    `offsets` locate a pixel's vectors. If there is a `loop` of so many vectors a round, they are
    contiguous. `shared` stores one rescaling, ahead of the table, for runs of one pixel at a time.
    With `nibbles`, a byte holds 4-bit weights of two filters, the first in its top half. With
    `wraps`, the table starts with a copy of its end, for a loop that finishes one pair of pixels
    while it starts the next.
    """

    count: int
    offsets: tuple[int, ...]
    rescale: Ending
    input_bytes: int
    loop: int
    compact: bool
    shared: bool
    nibbles: bool
    wraps: bool
    effort: int

    @property
    def tile_widths(self) -> list[int]:
        return [min(LANES, self.count - first) for first in range(0, self.count, LANES)]

    @property
    def header_bytes(self) -> int:
        """What comes before the first weights."""
        return (
            self.rescale.table_bytes * (self.shared or self.wraps)
            + self.rescale.bias_bytes * self.wraps
        )

    def table(self, weights: Array) -> bytes:
        """For `weights` [groups * count, vectors, lanes]."""
        parts = [self.rescale.table([0] * LANES)] if self.shared else []
        for group in range(0, len(weights), self.count):
            for first in range(group, group + self.count, LANES):
                channels = range(first, first + LANES)
                chosen = weights[first : min(first + LANES, group + self.count)]
                if self.nibbles:
                    chosen = np.pad(chosen, ((0, len(chosen) % 2), (0, 0), (0, 0)))
                    chosen = chosen[::2] << 4 | chosen[1::2] & 15
                parts.append(chosen.transpose(1, 0, 2).astype(np.int8).tobytes())
                parts.append(self.rescale.bias_table(channels))
                parts.append(b"" if self.shared else self.rescale.table(channels))
        return b"".join(parts[-2:] * self.wraps + parts)

    def load(self, table: Pointer, new: Temporaries, channels: int) -> Iterator[str]:
        """Emits the code that fetches one vector of each filter of a tile, as it is asked for."""
        asm, wide = table.asm, self.input_bytes == 2
        for channel in range(0, channels, 1 + self.nibbles):
            table.load(stored := new(), 0, "b.s16" if wide else "")
            table.advance(VECTOR_BYTES // self.input_bytes)
            if not self.nibbles:
                yield stored
                continue
            asm(f"vshr.s{16 if wide else 8} {(top := new())}, {stored}, #4")
            yield top
            if channel + 1 < channels:
                asm(f"vshl.i{16 if wide else 8} {stored}, {stored}, #{12 if wide else 4}")
                asm(*[f"vshr.s16 {stored}, {stored}, #12"] * wide)
                yield stored

    def sixteenfold(self, channels: int) -> range:
        """The filters of a tile that `load` leaves in the top half of their bytes."""
        return range(1, channels if self.nibbles and self.input_bytes == 1 else 0, 2)
