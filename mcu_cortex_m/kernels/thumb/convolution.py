"""Convolutions, and linear layers over several rows: a tile of pixels at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Conv2d, Linear, TransposeConv2d
from mcu_core.ir.analysis.bounds import filters_of
from mcu_core.ir.analysis.geometry import Geometry
from mcu_core.ir.analysis.transposed import parts_of
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.assembly import CORE, Assembly, Function, Slot
from mcu_cortex_m.kernels.thumb.elementwise import Combiner
from mcu_cortex_m.kernels.thumb.emit import (
    Cursor,
    Style,
    in_bytes,
    item_bytes,
    per_group_and_image,
    pointers_of,
    store_of,
    temporaries,
)
from mcu_cortex_m.kernels.thumb.endings import AddResidual, Ending, Scatter
from mcu_cortex_m.kernels.thumb.gather import Gather
from mcu_cortex_m.kernels.thumb.tiles import MAX_OPERANDS, DspTile, ScalarTile, Sums

# Each phase of a transposed convolution has code of its own.
_MAX_PHASES = 16
# Steps in a loop's body. With dual issue, counting the loop costs next to nothing.
_STEPS, _STEPS_PAIRED = 32, 20


def convolution(op: Conv2d | Linear, style: Style, adder: Combiner | None = None) -> Kernel:
    """With `adder`, a second input is added to the result."""
    geometry = Geometry.of(op).with_long_rows()
    writer = _Convolution(op, geometry, style, AddResidual(adder) if adder else None)
    kind = "conv_add" if adder else "conv"
    function, stream = writer.finish(kind)
    image_size = op.output.size // geometry.batch
    tables = adder.constants if adder else {}
    residual = [("input1", 0, image_size), *((name, 0, 0) for name in tables)] if adder else []
    call = writer.call(function, "output0", image_size, "stream", residual)

    overlap = {1: 0} if adder else {}
    if writer.groups == 1:
        image = replace(in_bytes(geometry, op), batch=1)
        overlap[0] = image.lead(writer.tile.pixels, across_rows=True, buffered=True)
        overlap[0] += (geometry.batch - 1) * max(
            op.output.nbytes // geometry.batch - image.image_bytes, 0
        )
    constants, scratch = {"stream": stream, **tables}, writer.scratch_bytes
    return style.kernel(kind, [function], call, constants, scratch_bytes=scratch, overlap=overlap)


def transposed_convolution(op: TransposeConv2d, style: Style) -> Kernel | None:
    parts = parts_of(op)
    if len(parts) > (1 if style.compact else _MAX_PHASES):
        return None
    functions, calls, constants, scratch = [], [], {}, 0
    for index, part in enumerate(parts):
        writer, stream = (
            _Convolution(part.conv, part.geometry, style, Scatter(part, item_bytes(op.output))),
            f"stream{index}",
        )
        function, constants[stream] = writer.finish(op.kind)
        functions.append(function)
        calls.append(writer.call(function, f"output0 + {part.first}", part.image_step, stream))
        scratch = max(scratch, writer.scratch_bytes)
    return style.kernel(op.kind, functions, "\n".join(calls), constants, scratch_bytes=scratch)


class _Convolution:
    """Writes a function for one group of one image. With an `ending`, outputs wait in scratch."""

    def __init__(
        self, op: Conv2d | Linear, geometry: Geometry, style: Style, ending: Ending | None
    ) -> None:
        self.geometry, self.style, self.ending = geometry, style, ending
        self.groups = op.groups if isinstance(op, Conv2d) else 1
        self.filters = geometry.filters // self.groups
        self.channels = geometry.channels // self.groups
        self.store, self.item = store_of(op.output), item_bytes(op.output)
        self.output_step = self.item * (self.filters if ending else geometry.filters)
        self.pixels = geometry.rows.outputs * geometry.columns.outputs
        tile_type = DspTile if style.dsp else ScalarTile
        self.tile = tile_type(op, self.filters, style)
        taken = self.channels * item_bytes(op.input)
        self.gather = Gather(in_bytes(geometry, op), taken, op.input, self.tile, style)
        # An operand that holds no value meets the column of zeros at the end.
        self.weights = np.pad(filters_of(op), ((0, 0), (0, 1)))[:, self.gather.order()]
        self.asm = Assembly(
            *pointers_of(op),
            "const int32_t *stream",
            "void *scratch",
            *(ending.parameters if ending else ()),
        )

    @property
    def scratch_bytes(self) -> int:
        """The operands, then the patches. Waiting outputs take the patches' place."""
        waiting = min(self.pixels, self.tile.pixels) * self.output_step if self.ending else 0
        return self.gather.operand_bytes + max(self.gather.patch_bytes, waiting)

    def finish(self, kind: str) -> tuple[Function, Array]:
        """The function, and the streams of all groups."""
        firsts = range(0, self.geometry.filters, self.filters)
        streams = [self.tile.stream(self.weights[i : i + self.filters], i) for i in firsts]
        self.stream_words = streams[0].size
        self._emit()
        rows, columns = self.geometry.rows, self.geometry.columns
        summary = (
            f"Convolution {rows.size}x{columns.size}, {self.channels} to {self.filters}"
            f" channels, {rows.outputs}x{columns.outputs} outputs, {self.tile.pixels} at a time."
        )
        return self.style.finish(self.asm, kind, summary), np.concatenate(streams)

    def call(
        self,
        function: Function,
        output: str,
        image_step: int,
        stream: str,
        others: Sequence[tuple[str, int, int]] = (),
    ) -> str:
        """C for all groups and images. `others` are pointers, with their step for each of these."""
        pointers = [
            ("input0", self.channels, self.geometry.image_bytes),
            (output, self.filters, image_step),
            (stream, self.stream_words, 0),
            ("scratch", 0, 0),
            *others,
        ]
        return per_group_and_image(function, self.groups, self.geometry.batch, pointers)

    def _emit(self) -> None:
        asm, style = self.asm, self.style
        image, output, stream, scratch = asm.arguments
        self.scratch = asm.slot(scratch)
        # An odd channel out ends the stream without reading the words of its absent partner.
        unread = self.tile.word_count * 4 if self.filters % self.tile.group else 0
        asm.add(scratch, stream, 4 * self.stream_words - unread)
        self.stream_end = asm.slot(scratch)
        self.stream_start, self.output = asm.slot(stream), asm.slot(output)
        self.gather.start(asm, image, self.scratch)
        asm.release(*asm.arguments)
        if self.ending:
            self.ending.start(asm)

        tiles, rest = divmod(self.pixels, self.tile.pixels)
        if tiles:
            with asm.repeat(tiles, "", spill=True):
                self._tile(
                    self.tile.pixels,
                    style.unroll(12),
                    style.unroll(_STEPS_PAIRED if style.dual_issue else _STEPS, 4),
                )
        if rest:
            # The last few pixels deserve long code only where they are much of the work.
            self._tile(rest, 1, style.unroll(16 if tiles < 8 else 4, 2))

    def _tile(self, pixels: int, gather_unroll: int, unroll: int) -> None:
        asm = self.asm
        self.gather.emit(asm, pixels, gather_unroll)
        with asm.registers("stream", "output") as (stream, output):
            asm(f"ldr {stream}, {self.stream_start}")
            if self.ending:
                self._point_at_waiting(output)
            else:
                asm(f"ldr {output}, {self.output}")
            self._channels(self.style.cursor(asm, stream), Cursor(asm, output), pixels, unroll)
        if self.ending:
            with temporaries(asm, 2) as (waiting, output):
                self._point_at_waiting(waiting)
                asm(f"ldr {output}, {self.output}")
                self.ending.emit(asm, waiting, output, pixels, self.output_step)
                asm(f"str {output}, {self.output}")
        else:
            asm.advance(self.output, pixels * self.output_step)

    def _channels(self, stream: Cursor, output: Cursor, pixels: int, unroll: int) -> None:
        """Loops over the pairs of output channels."""
        asm, top, done = self.asm, self.asm.label(), self.asm.label()
        count, group = 2 * min(pixels, MAX_OPERANDS), self.tile.group
        # The sums leave the low registers to the instructions that have short encodings.
        with asm.registers(*[""] * count, pool=CORE[-count:]) as registers:
            sums = Sums(registers)
            asm.place(top)
            self._accumulate(stream, output, sums, unroll)
            for channel in range(self.tile.channels):
                values = self.tile.outputs(asm, stream, sums, channel, pixels)
                self._store(output, values)
                if self.filters > group and self.filters % group and channel == 0:
                    self._compare_with_end(stream)
                    asm(f"beq {done}")
            if self.filters > group:
                output.settle()
                if self.filters % group:
                    stream.settle()
                    asm(f"b {top}")
                else:
                    self._compare_with_end(stream)
                    asm(f"bne {top}")
            asm.place(done)

    def _store(self, output: Cursor, values: Iterable[str]) -> None:
        """One channel of each pixel. The first store moves the pointer on to the next channel."""
        for pixel, value in enumerate(values):
            if pixel:
                self.asm(f"{self.store} {value}, {output.at(pixel * self.output_step - self.item)}")
            else:
                output.settle()
                self.asm(f"{self.store} {value}, [{output.register}], #{self.item}")

    def _accumulate(self, stream: Cursor, output: Cursor, sums: Sums, unroll: int) -> None:
        asm, steps = self.asm, self.weights.shape[1]
        parked: Slot | None = None
        if self.tile.crowded(steps, unroll):
            parked = asm.slot(output.register)
            asm.release(output.register)
        with temporaries(asm, 1) as (operands,):
            asm(f"ldr {operands}, {self.scratch}")
            self.tile.accumulate(asm, stream, self.style.cursor(asm, operands), sums, steps, unroll)
        if parked:
            asm(f"ldr {asm.take('', [output.register])}, {parked}")

    def _compare_with_end(self, stream: Cursor) -> None:
        stream.settle()
        with temporaries(self.asm, 1) as (end,):
            self.asm(f"ldr {end}, {self.stream_end}", f"cmp {stream.register}, {end}")

    def _point_at_waiting(self, register: str) -> None:
        self.asm(f"ldr {register}, {self.scratch}")
        self.asm.advance(register, self.gather.operand_bytes)
