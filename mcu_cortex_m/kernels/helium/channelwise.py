"""The frame of kernels that keep channels apart: depthwise convolutions and pools."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from mcu_core.ir import Op
from mcu_core.ir.analysis.geometry import Geometry
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.assembly import LOW
from mcu_cortex_m.kernels.helium.blocks import effort_for
from mcu_cortex_m.kernels.helium.rescale import as_words
from mcu_cortex_m.kernels.helium.sweep import Sweep, Tiling
from mcu_cortex_m.kernels.helium.vectors import (
    GENERAL,
    OVERRUN,
    Count,
    Pointer,
    mask_lanes,
    repeated,
)

# By the bytes of an output and the number of lanes.
_STORES = {(1, 16): "", (1, 8): "b.16", (1, 4): "b.32", (2, 8): "h.16", (2, 4): "h.32"}
_MOST_MERGED_CHANNELS = 48
_HIGH = GENERAL[8:]


class Channelwise(ABC):
    """Runs a block of channels along a tile, then the next block.

    At stride 1, neighbouring pixels with few channels count as one, which fills the lanes.
    """

    # The numbers of lanes that `block` can work with, rising.
    widths: tuple[int, ...]

    def __init__(self, op: Op, geometry: Geometry, context: KernelContext, fill: int) -> None:
        self._kind, self._merged = op.kind, 1
        self.input_bytes, self._output_bytes = op.input.itemsize, op.output.itemsize
        self._channels = channels = geometry.channels // self.input_bytes
        compact, columns = context.optimize == "size", geometry.columns
        if columns.stride == 1 and not compact:
            fits = range(1, max(_MOST_MERGED_CHANNELS // channels, 1) + 1)
            choices = [pixels for pixels in fits if columns.outputs % pixels == 0]
            self._merged = min(choices, key=lambda n: -(-n * channels // self.widths[-1]) / n)
        self.tiling = Tiling.of(geometry, self._merged)
        self.sweep = Sweep(self.tiling, context, repeated(fill, op.input))
        self.asm, self.effort = self.sweep.asm, effort_for(op)
        self.step = self.tiling.step * self._merged
        self._lanes = channels * self._merged
        self.alignment = math.gcd(geometry.channels, 4)

    def table(self, channels: Sequence[int]) -> bytes:
        """The constants of a block whose lanes hold these channels."""
        return b""

    @abstractmethod
    def block(self, window: str, table: str, output: str, used: int, count: Count) -> None:
        """Emits `used` channels of `count` pixels. It keeps `window` and `table` as they are."""

    def width(self, used: int) -> int:
        return min(width for width in self.widths if width >= used)

    def prepare_store(self, used: int) -> None:
        if used < self.width(used):
            mask_lanes(self.asm, used, 128 // self.width(used))

    def output_pointer(self, register: str) -> Pointer:
        return Pointer(self.asm, register, self._lanes * self._output_bytes)

    def store(self, vector: str, output: Pointer, used: int) -> None:
        """Stores the low part of each lane, and moves on to the next pixel."""
        form = _STORES[self._output_bytes, self.width(used)]
        output.store(vector, 0, form, masked=used < self.width(used))
        output.advance(self._lanes * self._output_bytes)

    def kernel(self) -> Kernel:
        geometry, widest = self.tiling.geometry, self.widths[-1]
        tables = [
            self.table([(first + lane) % self._channels for lane in range(self.width(used))])
            for first in range(0, self._lanes, widest)
            for used in [min(widest, self._lanes - first)]
        ]
        self._table_step = len(tables[0])
        self.sweep.run(lambda pixels: self.sweep.routine("", pixels // self._merged, self._blocks))
        function = self.sweep.finish(self._kind)
        table, scratch = b"".join(tables), self.tiling.band_bytes
        if geometry.padded:
            lead = geometry.lead(self.tiling.pixels, buffered=True)
        elif len(tables) == 1:
            lead = geometry.lead(self._merged, buffered=True)
        else:
            lead = geometry.lead(self.tiling.pixels)
        return function.kernel(
            f"helium_{self._kind}",
            *["input0", "output0", "table" if table else 0, "scratch" if scratch else 0],
            constants={"table": as_words(table)} if table else {},
            scratch_bytes=scratch,
            overlap={0: lead},
            overread=OVERRUN,
        )

    def _blocks(self, count: Count) -> None:
        asm, sweep, widest = self.asm, self.sweep, self.widths[-1]
        full, rest = divmod(self._lanes, widest)
        with (
            asm.registers("table", "output", pool=LOW) as (table, output),
            asm.registers("first window", "first output", pool=_HIGH) as (window, first),
        ):
            asm(f"ldr {window}, {sweep.window}", f"ldr {first}, {sweep.output}")
            asm(f"ldr {table}, {sweep.constants}")
            for blocks, used in ((full, widest), (bool(rest), rest)):
                if blocks:
                    with asm.repeat(blocks, "blocks", _HIGH):
                        asm(f"mov {output}, {first}")
                        self.prepare_store(used)
                        self.block(window, table, output, used, count)
                        if used < self._lanes:
                            asm.add(window, window, used * self.input_bytes)
                            asm.add(first, first, used * self._output_bytes)
                            asm.add(table, table, self._table_step)
