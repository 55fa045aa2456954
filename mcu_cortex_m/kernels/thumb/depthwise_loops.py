"""The loops of a depthwise convolution: over rows, over tiles of a row, and over channels.

A tile's outputs stay in registers while one channel's window passes by. Each input is loaded once
for a tile, and feeds every output whose window holds it. Each kind of side border has its own code.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from mcu_core.base.arrays import Array
from mcu_core.ir import DepthwiseConv2d
from mcu_core.ir.analysis.bounds import filters_of
from mcu_core.ir.analysis.geometry import Geometry, runs
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.thumb.emit import (
    Style,
    per_image,
    pointers_of,
    temporaries,
)


class DepthwiseLoops(ABC):
    most_outputs = 6

    def __init__(self, op: DepthwiseConv2d, style: Style) -> None:
        self.op, self.style = op, style
        self.geometry = geometry = Geometry.of(op).with_long_rows().in_bytes(op)
        self.weights = filters_of(op).reshape(-1, geometry.rows.size, geometry.columns.size)
        outputs = geometry.columns.outputs
        self.width = -(-outputs // -(-outputs // self.most_outputs))
        firsts = range(0, outputs, self.width)
        tiles = [range(first, min(first + self.width, outputs)) for first in firsts]
        self.tiles = runs(tiles, lambda tile: tuple(map(geometry.columns.taps, tile)))
        self.asm = style.assembly(*pointers_of(op), "const int32_t *stream")

    def estimated_lines(self) -> int:
        return len(self.tiles) * self.width * (2 * self.geometry.columns.size + 5)

    def kernel(self) -> Kernel:
        stream, geometry = self._stream(), self.geometry
        self._emit(stream)
        rows, columns = geometry.rows, geometry.columns
        summary = (
            f"Depthwise convolution {rows.size}x{columns.size}, {len(self.weights)} channels,"
            f" {rows.outputs}x{columns.outputs} outputs, {self.width} at a time."
        )
        function = self.style.finish(self.asm, "depthwise", summary)
        call, constants = (
            per_image(function, self.op, geometry.batch, "stream"),
            {"stream": stream.ravel()},
        )
        overlap = {0: geometry.lead(self.width)}
        return self.style.kernel("depthwise", [function], call, constants, overlap=overlap)

    @abstractmethod
    def _stream(self) -> Array:
        """The constants, as [channel, word]."""

    @abstractmethod
    def _rows(self) -> None:
        """Calls `_row` for all rows of the output."""

    @abstractmethod
    def _channel(self, tile: range, rows: Sequence[int]) -> None:
        """Stores one channel of a tile, and moves the output and the constants to the next."""

    def _emit(self, stream: Array) -> None:
        asm, geometry = self.asm, self.geometry
        self.input, self.output, self.constants = (self.style.cursor(asm, x) for x in asm.arguments)
        self.stream_bytes, self.channel_bytes = stream.nbytes, stream[0].nbytes
        with temporaries(asm, 1) as (end,):
            asm.add(end, self.constants.register, stream.nbytes)
            self.stream_end = asm.slot(end)
        corner = (
            geometry.rows.before * geometry.row_bytes + geometry.columns.before * geometry.channels
        )
        asm.advance(self.input.register, -corner)
        self._rows()

    def _row(self, rows: Sequence[int]) -> None:
        """One row of outputs, whose windows have only `rows` inside the input."""
        asm, geometry = self.asm, self.geometry
        step = geometry.columns.stride * geometry.channels
        for tile, count in self.tiles:
            with asm.repeat(count, "", spill=True):
                self._tile(tile, rows)
                asm.advance(self.input.register, len(tile) * step - geometry.channels)
                asm.advance(self.output.register, (len(tile) - 1) * geometry.filters)
                asm.advance(self.constants.register, -self.stream_bytes)
        covered = geometry.columns.outputs * step
        asm.advance(self.input.register, geometry.rows.stride * geometry.row_bytes - covered)

    def _tile(self, tile: range, rows: Sequence[int]) -> None:
        """Without a register to count the channels, the loop ends with the constants."""
        asm, top = self.asm, self.asm.label()

        def one_input_channel() -> None:
            with asm.repeat(self.op.depth_multiplier, "", spill=True):
                self._channel(tile, rows)
            asm.advance(self.input.register, self.op.input.itemsize)

        if self._spares_a_register(tile):
            with asm.repeat(self.op.input.shape[-1], ""):
                one_input_channel()
            return
        asm.place(top)
        one_input_channel()
        with temporaries(asm, 1) as (end,):
            asm(f"ldr {end}, {self.stream_end}", f"cmp {self.constants.register}, {end}")
        asm(f"bne {top}")

    def _spares_a_register(self, tile: range) -> bool:
        return False

    def _uses(self, tile: range, taps: range) -> list[tuple[int, list[tuple[int, int]]]]:
        """For each column from the tile's corner on, its (output, index into `taps`) pairs."""
        columns, uses = self.geometry.columns, dict[int, list[tuple[int, int]]]()
        for output in range(len(tile)):
            for index, tap in enumerate(taps):
                column = output * columns.stride + tap * columns.dilation
                uses.setdefault(column, []).append((output, index))
        return sorted(uses.items())

    def _inside(self, tile: range, column: int) -> bool:
        columns = self.geometry.columns
        return 0 <= columns.position(tile.start) + column < columns.inputs

    def _offset(self, row: int, column: int) -> int:
        """Of an input, from the tile's corner."""
        geometry = self.geometry
        return row * geometry.rows.dilation * geometry.row_bytes + column * geometry.channels
