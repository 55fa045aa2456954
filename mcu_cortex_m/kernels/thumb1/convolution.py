"""Convolutions and linear layers, a pixel at a time. Scratch holds one window, as bytes."""

from dataclasses import replace
from functools import partial

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Conv2d, Linear, TransposeConv2d
from mcu_core.ir.analysis.bounds import Requantization, filters_of, folded_bias
from mcu_core.ir.analysis.geometry import Geometry, round_up
from mcu_core.ir.analysis.transposed import parts_of
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.assembly import Function
from mcu_cortex_m.kernels.thumb.emit import Style, per_group_and_image, temporaries, unrolled
from mcu_cortex_m.kernels.thumb1.addition import Adder
from mcu_cortex_m.kernels.thumb1.assembly import ByteCursor, Thumb1Assembly, load_signed
from mcu_cortex_m.kernels.thumb1.patch import Patch
from mcu_cortex_m.kernels.thumb1.products import Products
from mcu_cortex_m.kernels.thumb1.requantize import requantizer_for

_PARAMETERS = ("const int8_t *input", "int8_t *output", "const int32_t *stream", "void *scratch")
# Each kind of side border, and each phase of a transposed convolution, has code of its own.
_MAX_BORDERS = 32
_MAX_PHASES = 16


def matrix_vector(op: Conv2d | Linear, style: Style) -> Kernel:
    """One row, read in place."""
    asm = Thumb1Assembly(*_PARAMETERS[:3])
    requantizer = requantizer_for(Requantization(op), folded_bias(op), 1, style.compact)
    products = Products(filters_of(op), requantizer, True, style)
    window, output, stream = map(asm.slot, asm.arguments)
    pointer, total, value = asm.arguments
    source = ByteCursor(asm, pointer)
    asm.constant(total, 0)
    for _ in unrolled(asm, op.input.size, style.unroll(8), source):
        load_signed(asm, value, source)
        asm(f"add {total}, {value}")
        source.move(1)
    asm.release(pointer, value)
    products.emit(asm, op.output.size, total, window, stream, output)
    summary = f"Linear layer, {op.input.size} to {op.output.size} values."
    function = style.finish(asm, "linear", summary)
    call = function.call("input0", "output0", "stream")
    return style.kernel(
        "linear", [function], call, {"stream": products.stream(range(op.output.size))}
    )


def convolution(op: Conv2d | Linear, style: Style, adder: Adder | None = None) -> Kernel | None:
    """With `adder`, a second input is added to the result."""
    geometry = Geometry.of(op).with_long_rows()
    if len(geometry.columns.runs()) > _MAX_BORDERS:
        return None
    kind, image_bytes = "conv_add" if adder else "conv", op.output.size // geometry.batch
    row_bytes = geometry.columns.outputs * geometry.filters
    writer = _Convolution(op, geometry, style, (geometry.filters, row_bytes), adder)
    function, stream = writer.finish(kind)
    tables = adder.constants if adder else {}
    residual = [("input1", 0, image_bytes), *((name, 0, 0) for name in tables)] if adder else []
    call = writer.call(function, "output0", image_bytes, "stream", residual)
    overlap = {1: 0} if adder else {}
    if writer.groups == 1:
        overlap[0] = replace(geometry, batch=1).lead(buffered=True)
        overlap[0] += (geometry.batch - 1) * max(image_bytes - geometry.image_bytes, 0)
    constants, scratch = {"stream": stream, **tables}, writer.scratch_bytes
    return style.kernel(kind, [function], call, constants, scratch_bytes=scratch, overlap=overlap)


def transposed_convolution(op: TransposeConv2d, style: Style) -> Kernel | None:
    parts = parts_of(op)
    if len(parts) > (1 if style.compact else _MAX_PHASES):
        return None
    if any(len(part.geometry.columns.runs()) > _MAX_BORDERS for part in parts):
        return None
    functions, calls, constants, scratch = [], [], {}, 0
    for index, part in enumerate(parts):
        writer = _Convolution(part.conv, part.geometry, style, (part.pixel_step, part.row_step))
        stream = f"stream{index}"
        function, constants[stream] = writer.finish(op.kind)
        functions.append(function)
        calls.append(writer.call(function, f"output0 + {part.first}", part.image_step, stream, []))
        scratch = max(scratch, writer.scratch_bytes)
    return style.kernel(op.kind, functions, "\n".join(calls), constants, scratch_bytes=scratch)


class _Convolution:
    """Writes a function for one group of one image. `steps` part its output's pixels and rows."""

    def __init__(
        self,
        op: Conv2d | Linear,
        geometry: Geometry,
        style: Style,
        steps: tuple[int, int],
        adder: Adder | None = None,
    ) -> None:
        self.geometry, self.style, self.steps, self.adder = geometry, style, steps, adder
        self.groups = op.groups if isinstance(op, Conv2d) else 1
        self.filters = geometry.filters // self.groups
        residual = ["const int8_t *residual", *adder.parameters] if adder else []
        self.asm = Thumb1Assembly(*_PARAMETERS, *residual)
        channels = geometry.channels // self.groups
        self.patch = Patch(self.asm, geometry, channels, op.input.zero_point, style)
        bias = folded_bias(op, self.patch.padding)
        pixels = op.output.size // geometry.filters
        requantizer = requantizer_for(Requantization(op), bias, pixels, style.compact)
        self.products = Products(filters_of(op), requantizer, False, style)
        self.patch_bytes = round_up(op.weights[0].size, 4)
        # Outputs wait behind the patch until the residual is added.
        self.scratch_bytes = self.patch_bytes + (self.filters if adder else 0)

    def finish(self, kind: str) -> tuple[Function, Array]:
        """The function, and the streams of all groups."""
        firsts = range(0, self.geometry.filters, self.filters)
        streams = [self.products.stream(range(i, i + self.filters)) for i in firsts]
        self.stream_words = streams[0].size
        self._emit()
        rows, columns = self.geometry.rows, self.geometry.columns
        summary = (
            f"Convolution {rows.size}x{columns.size}, {self.patch.channels} to {self.filters}"
            f" channels, {rows.outputs}x{columns.outputs} outputs."
        )
        return self.style.finish(self.asm, kind, summary), np.concatenate(streams)

    def call(
        self,
        function: Function,
        output: str,
        image_step: int,
        stream: str,
        others: list[tuple[str, int, int]],
    ) -> str:
        pointers = [
            ("input0", self.patch.channels, self.geometry.image_bytes),
            (output, self.filters, image_step),
            (stream, self.stream_words, 0),
            ("scratch", 0, 0),
        ]
        return per_group_and_image(function, self.groups, self.geometry.batch, pointers + others)

    def _emit(self) -> None:
        asm, geometry = self.asm, self.geometry
        rows, columns, borders = geometry.rows, geometry.columns, geometry.columns.runs()
        image, *pointers = asm.arguments
        self.output, self.stream, self.scratch = map(asm.slot, pointers)
        self.patch.start(image, self.scratch)
        if self.adder:
            asm.load_argument(image, 4)
            self.residual = asm.slot(image)
        asm.release(*asm.arguments)
        with asm.repeat(rows.outputs, "", spill=True):
            for run in borders:
                with asm.repeat(run.count, "", spill=True):
                    total = asm.take("the sum of the window")
                    self.patch.emit(run.taps, total)
                    if len(borders) == 1:
                        self._pixel(total)
                    else:
                        asm.call("pixel", partial(self._subroutine, total))
                        asm.release(total)
            if rows.outputs > 1:
                covered = columns.outputs * columns.stride * geometry.channels
                asm.advance(self.patch.corner, rows.stride * geometry.row_bytes - covered)
                asm.advance(self.output, self.steps[1] - columns.outputs * self.steps[0])

    def _subroutine(self, total: str) -> None:
        asm = self.asm
        with temporaries(asm, 1) as (address,):
            asm(f"mov {address}, lr")
            back = asm.slot(address)
        self._pixel(total)
        asm(f"ldr {asm.take('', [total])}, {back}", f"bx {total}")

    def _pixel(self, total: str) -> None:
        asm = self.asm
        if not self.adder:
            self.products.emit(asm, self.filters, total, self.scratch, self.stream, self.output)
            asm.advance(self.output, self.steps[0] - self.filters)
            return
        with temporaries(asm, 1) as (pointer,):
            asm(f"ldr {pointer}, {self.scratch}")
            asm.advance(pointer, self.patch_bytes)
            waiting = asm.slot(pointer)
        self.products.emit(asm, self.filters, total, self.scratch, self.stream, waiting)
        slots = waiting, self.residual, self.output
        with temporaries(asm, 3) as pointers:
            asm(*(f"ldr {x}, {slot}" for x, slot in zip(pointers, slots, strict=True)))
            cursors = [ByteCursor(asm, pointer) for pointer in pointers]
            cursors[0].move(-self.filters)
            self.adder.emit(asm, cursors, 5, [(self.filters, (1, 1, 1))])
            for cursor, slot in zip(cursors[1:], slots[1:], strict=True):
                cursor.settle()
                asm(f"str {cursor.register}, {slot}")
