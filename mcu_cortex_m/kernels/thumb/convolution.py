"""Convolutions, and linear layers over several rows: a tile of pixels at a time."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Conv2d, Linear, TransposeConv2d
from mcu_core.ir.analysis.bounds import filters_of
from mcu_core.ir.analysis.geometry import Geometry
from mcu_core.ir.analysis.transposed import parts_of
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.assembly import Assembly, Function
from mcu_cortex_m.kernels.thumb.channels import Channels
from mcu_cortex_m.kernels.thumb.dsp_tile import DspTile
from mcu_cortex_m.kernels.thumb.each_element import Combiner
from mcu_cortex_m.kernels.thumb.emit import (
    Cursor,
    Style,
    per_group_and_image,
    pointers_of,
    temporaries,
)
from mcu_cortex_m.kernels.thumb.endings import AddResidual, Ending, Scatter
from mcu_cortex_m.kernels.thumb.gather import Gather
from mcu_cortex_m.kernels.thumb.tiles import ScalarTile
from mcu_cortex_m.kernels.thumb.winograd import Winograd

# Each phase of a transposed convolution has code of its own.
_MAX_PHASES = 16
# From so many steps, the loop over the channels is long, and a call for each tile costs little.
_WORTH_A_CALL = 64
# Winograd's weights take four times the flash, which only a clear gain in cycles is worth.
_CLEAR_GAIN = 0.8
# Steps in a loop's body. With dual issue, counting the loop costs next to nothing.
_STEPS, _STEPS_PAIRED = 32, 20


def convolution(op: Conv2d | Linear, style: Style, adder: Combiner | None = None) -> Kernel:
    """With `adder`, a second input is added to the result."""
    geometry = Geometry.of(op).with_long_rows()
    ending = AddResidual(adder) if adder else None
    writer: _Convolution | Winograd = _Convolution(op, geometry, style, ending)
    kind = "conv_add" if adder else "conv"
    if Winograd.suits(op, geometry, style):
        transformed = Winograd(op, geometry, style, ending)
        if transformed.cycles_per_row() < _CLEAR_GAIN * writer.cycles_per_row():
            writer, kind = transformed, f"winograd_{kind}"
    function, stream = writer.finish(kind)
    image_size = op.output.size // geometry.batch
    tables = adder.constants if adder else {}
    residual = [("input1", 0, image_size), *((name, 0, 0) for name in tables)] if adder else []
    call = _call(writer, function, ("output0", image_size), "stream", residual)

    overlap = {1: 0} if adder else {}
    if writer.groups == 1:
        image = replace(geometry.in_bytes(op), batch=1)
        overlap[0] = image.lead(writer.at_once, across_rows=writer.across_rows, buffered=True)
        overlap[0] += (geometry.batch - 1) * max(
            op.output.nbytes // geometry.batch - image.image_bytes, 0
        )
    constants, scratch = {"stream": stream, **tables}, writer.scratch_bytes
    functions = [function, *writer.helpers]
    return style.kernel(kind, functions, call, constants, scratch_bytes=scratch, overlap=overlap)


def transposed_convolution(op: TransposeConv2d, style: Style) -> Kernel | None:
    parts = parts_of(op)
    if len(parts) > (1 if style.compact else _MAX_PHASES):
        return None
    functions, calls, constants, scratch = [], [], {}, 0
    for index, part in enumerate(parts):
        writer, stream = (
            _Convolution(part.conv, part.geometry, style, Scatter(part, op.output.itemsize)),
            f"stream{index}",
        )
        function, constants[stream] = writer.finish(op.kind)
        functions += [function, *writer.helpers]
        calls.append(_call(writer, function, (f"output0 + {part.first}", part.image_step), stream))
        scratch = max(scratch, writer.scratch_bytes)
    return style.kernel(op.kind, functions, "\n".join(calls), constants, scratch_bytes=scratch)


def _call(
    writer: "_Convolution | Winograd",
    function: Function,
    output: tuple[str, int],
    stream: str,
    others: Sequence[tuple[str, int, int]] = (),
) -> str:
    """C for all groups and images. `output` has its step for an image, and `others` for both."""
    geometry = writer.geometry
    pointers = [
        ("input0", geometry.channels // writer.groups, geometry.image_bytes),
        (output[0], geometry.filters // writer.groups, output[1]),
        (stream, writer.stream_words, 0),
        ("scratch", 0, 0),
        *others,
    ]
    return per_group_and_image(function, writer.groups, geometry.batch, pointers)


class _Convolution:
    """Writes a function for one group of one image. With an `ending`, outputs wait in scratch."""

    across_rows = True

    def __init__(
        self, op: Conv2d | Linear, geometry: Geometry, style: Style, ending: Ending | None
    ) -> None:
        self.geometry, self.style, self.ending = geometry, style, ending
        self.groups = op.groups if isinstance(op, Conv2d) else 1
        self.filters = geometry.filters // self.groups
        self.channels = geometry.channels // self.groups
        self.output_step = op.output.itemsize * (self.filters if ending else geometry.filters)
        self.pixels = geometry.rows.outputs * geometry.columns.outputs
        tile_type = DspTile if style.dsp else ScalarTile
        self.tile = tile_type(op, self.filters, style)
        self.at_once = self.tile.pixels
        taken = self.channels * op.input.itemsize
        self.gather = Gather(geometry.in_bytes(op), taken, op.input, self.tile, style)
        # An operand that holds no value meets the column of zeros at the end.
        self.weights = np.pad(filters_of(op), ((0, 0), (0, 1)))[:, self.gather.order()]
        steps = self.weights.shape[1]
        self.loop = Channels(self.tile, self.filters, steps, op.output, self.output_step)
        # The bands of a layer differ in their padding, but can share a loop that stands apart.
        self.apart = style.dsp and geometry.rows.size > 1 and steps >= _WORTH_A_CALL
        self.output_parameter = pointers_of(op)[1]
        self.helpers: list[Function] = []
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
        return max(self.gather.scratch_bytes, self.gather.operand_bytes + waiting)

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

    def _emit(self) -> None:
        asm, style = self.asm, self.style
        image, output, stream, scratch = asm.arguments
        if self.apart:
            self.scratch = asm.slot(scratch)
        else:
            self.loop.start(asm, stream, self.stream_words, scratch)
            self.scratch = self.loop.scratch
        self.stream_start, self.output = asm.slot(stream), asm.slot(output)
        self.gather.scratch = self.scratch
        self.gather.start(asm, image)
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
            if self.apart:
                asm(f"ldr r2, {self.scratch}", f"bl {self._helper(pixels, unroll).name}")
            else:
                self.loop.emit(self.style.cursor(asm, stream), Cursor(asm, output), pixels, unroll)
        if self.ending:
            with temporaries(asm, 2) as (waiting, output):
                self._point_at_waiting(waiting)
                asm(f"ldr {output}, {self.output}")
                self.ending.emit(asm, waiting, output, pixels, self.output_step)
                asm(f"str {output}, {self.output}")
        else:
            asm.advance(self.output, pixels * self.output_step)

    def _helper(self, pixels: int, unroll: int) -> Function:
        asm = Assembly("const int32_t *stream", self.output_parameter, "const void *scratch")
        stream, output, scratch = asm.arguments
        self.loop.start(asm, stream, self.stream_words, scratch)
        asm.release(scratch)
        self.loop.emit(self.style.cursor(asm, stream), Cursor(asm, output), pixels, unroll)
        summary = f"The {self.filters} channels of {pixels} pixels of a convolution."
        self.helpers.append(self.style.finish(asm, "channels", summary))
        return self.helpers[-1]

    def cycles_per_row(self) -> float:
        """An estimate, from the code of one block of steps, of widening, and of the outputs."""
        steps, passes = self.weights.shape[1], -(-self.filters // self.tile.group)
        assert isinstance(self.tile, DspTile)
        step, widening, outputs = self.tile.prices()
        per_tile = steps * widening + passes * (steps * step + outputs)
        return float(per_tile * self.geometry.columns.outputs / self.tile.pixels)

    def _point_at_waiting(self, register: str) -> None:
        self.asm(f"ldr {register}, {self.scratch}")
        self.asm.advance(register, self.gather.operand_bytes)
