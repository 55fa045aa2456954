"""A convolution three columns wide with half the multiplies, by `ir.analysis.winograd`.

Eight pixels of a row go together, as two tiles of four. Their window is transformed into scratch.
Then, four filters at a time, each of the six products is summed over the rows and channels, and the
sums are transformed into outputs. Both steps are functions that all bands of a layer share.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Conv2d, Linear
from mcu_core.ir.analysis.bounds import filters_of
from mcu_core.ir.analysis.geometry import Axis, Geometry
from mcu_core.ir.analysis.winograd import transformed_weights
from mcu_cortex_m.kernels.assembly import CORE, Assembly, Function, Slot
from mcu_cortex_m.kernels.thumb.emit import (
    Cursor,
    Style,
    as_words,
    copy_bytes,
    loop,
    temporaries,
    transfer,
    unrolled,
)
from mcu_cortex_m.kernels.thumb.endings import Ending
from mcu_cortex_m.kernels.thumb.requantize import for_weighted
from mcu_cortex_m.kernels.thumb.windows import Windows

_PRODUCTS, _TILES, _TILE, _FILTERS = 6, 2, 4, 4
_SUM_BYTES = 4 * _TILES * _FILTERS
_THIRD = pow(3, -1, 2**32)
# A layer may spend so much more flash for each column of its output, up to a limit.
_FLASH_PER_COLUMN, _MOST_FLASH = 256, 16384


class Winograd:
    """Has the interface of the plain convolution's writer."""

    groups, at_once, across_rows = 1, _TILES * _TILE, False

    @staticmethod
    def suits(op: Conv2d | Linear, geometry: Geometry, style: Style) -> bool:
        """Nothing here depends on the height, so that all bands of a layer choose alike."""
        rows, columns = geometry.rows, geometry.columns
        if not style.dsp or style.compact or style.wide or not style.core or op.weight_bits != 8:
            return False
        fits = (columns.size, columns.stride, columns.dilation) == (3, 1, 1) and rows.size > 1
        whole = op.weights.shape[-1] == geometry.channels and geometry.channels % 4 == 0
        affordable = 3 * op.weights.size <= min(_FLASH_PER_COLUMN * columns.outputs, _MOST_FLASH)
        if not (fits and whole and affordable and geometry.filters % _FILTERS == 0):
            return False
        # The sums come out 8 times too large.
        return bool(np.abs(for_weighted(op, dsp=True).bounds).max() < 1 << 28)

    def __init__(
        self, op: Conv2d | Linear, geometry: Geometry, style: Style, ending: Ending | None
    ) -> None:
        self.op, self.geometry, self.style, self.ending = op, geometry, style, ending
        self.requantizer = for_weighted(op, dsp=True)
        self.scaled = self.requantizer.packable
        columns, width = geometry.columns, self.at_once
        wide = Axis(
            columns.inputs, -(-columns.outputs // width), width + 2, width, 1, columns.before
        )
        self.windows = Windows(
            replace(geometry, columns=wide), geometry.channels, op.input.zero_point, 1
        )
        self.steps = geometry.rows.size * geometry.channels // 2
        # Scratch has the operands, and then either a padded window, or the sums and the outputs.
        self.product_bytes = 4 * _TILES * self.steps
        self.sums_at = _PRODUCTS * self.product_bytes
        self.waiting_at = self.sums_at + _PRODUCTS * _SUM_BYTES
        self.scratch_bytes = max(
            self.sums_at + self.windows.window.size, self.waiting_at + width * geometry.filters
        )

    def cycles_per_row(self) -> float:
        """An estimate, from the code of the three inner loops."""
        transform, step, outputs = pieces = [Assembly("first", "second", "third") for _ in range(3)]
        self._transform_word(transform, "r0", "r1", "r2")
        step.release("r2")
        self._step(step, self.style.cursor(step, "r0"), self.style.cursor(step, "r1"), CORE[-8:])
        self._outputs(outputs, Cursor(outputs, "r0"), "r1", "r2")
        word, stepped, stored = map(self.style.cycles, pieces)
        per_filter = _PRODUCTS * (self.steps + 1) * stepped / _FILTERS + stored
        per_window = _TILES * self.steps // 2 * word + self.geometry.filters * per_filter
        return per_window * self.windows.geometry.columns.outputs

    def finish(self, kind: str) -> tuple[Function, Array]:
        self.helpers = [self._transform(), self._multiply()]
        stream, geometry = self._stream(), self.geometry
        self.stream_words = stream.size
        summary = (
            f"Convolution {geometry.rows.size}x3, {geometry.channels} to {geometry.filters}"
            f" channels, {geometry.rows.outputs}x{geometry.columns.outputs} outputs."
        )
        return self.style.finish(self._loops(), kind, summary), stream

    def _stream(self) -> Array:
        """For each four filters: [product, step, filter] weights, then each one's other words."""
        passes = self.geometry.filters // _FILTERS
        # Of four channels, a step takes 0 and 2, and the next 1 and 3.
        weights = transformed_weights(self.op.weights).reshape(passes, _FILTERS, -1, 2, 2)
        # The transform sees its inputs plus 128.
        start = self.requantizer.start - 128 * filters_of(self.op).sum(axis=1)
        words = np.column_stack(
            [start << (8 if self.scaled else 3), self.requantizer.words(self.scaled)]
        )
        parts = (
            as_words(weights.transpose(0, 2, 4, 1, 3), "<i2"),
            as_words(words.reshape(passes, -1)),
        )
        return np.hstack(parts).ravel()

    def _loops(self) -> Assembly:
        pointers = "const int8_t *input", "int8_t *output", "const int32_t *stream", "void *scratch"
        asm = Assembly(*pointers, *(self.ending.parameters if self.ending else ()))
        self.output, self.stream, self.scratch = map(asm.slot, asm.arguments[1:])
        self.windows.start(asm, asm.arguments[0])
        asm.release(*asm.arguments)
        if self.ending:
            self.ending.start(asm)
        whole, rest = divmod(self.geometry.columns.outputs, self.at_once)
        with asm.repeat(self.geometry.rows.outputs, "", spill=True):
            if whole:
                with asm.repeat(whole, "", spill=True):
                    self._window(asm, self.at_once)
            if rest:
                self._window(asm, rest)
        return asm

    def _window(self, asm: Assembly, pixels: int) -> None:
        windows, filters, (transform, multiply) = self.windows, self.geometry.filters, self.helpers
        border, found = asm.label(), asm.label()
        if not windows.always_direct:
            windows.branch_unless_clear(asm, border)
        asm(f"ldr r0, {windows.corner}")
        asm.constant("r1", windows.window.row_stride)
        if not windows.always_direct:
            asm(f"b {found}")
            asm.place(border)
            with temporaries(asm, 1) as (patch,):
                self._point_at(asm, patch, self.sums_at)
                windows.copy_window(asm, patch)
            self._point_at(asm, "r0", self.sums_at)
            asm.constant("r1", windows.window.length)
            asm.place(found)
        asm(f"ldr r2, {self.scratch}", f"bl {transform.name}")
        windows.advance(asm, 1)
        asm(f"ldr r0, {self.stream}", f"ldr r2, {self.scratch}")
        if pixels == self.at_once and not self.ending:
            asm(f"ldr r1, {self.output}", f"bl {multiply.name}")
            asm.advance(self.output, pixels * filters)
            return
        asm.add("r1", "r2", self.waiting_at)
        asm(f"bl {multiply.name}")
        with temporaries(asm, 2) as (waiting, output):
            self._point_at(asm, waiting, self.waiting_at)
            asm(f"ldr {output}, {self.output}")
            if self.ending:
                self.ending.emit(asm, waiting, output, pixels, filters)
            else:
                copy_bytes(asm, output, waiting, pixels * filters, aligned=True)
            asm(f"str {output}, {self.output}")

    def _point_at(self, asm: Assembly, register: str, offset: int) -> None:
        asm(f"ldr {register}, {self.scratch}")
        asm.advance(register, offset)

    def _transform(self) -> Function:
        """Fills scratch with [product, step, tile] words."""
        asm, channels = (
            Assembly("const int8_t *window", "int row_bytes", "void *scratch"),
            self.geometry.channels,
        )
        source, offsets, target = asm.arguments
        row_bytes = asm.slot(offsets)
        asm(f"mov {offsets}, #0x00800080")
        with asm.repeat(self.geometry.rows.size, "", spill=True):
            with asm.repeat(_TILES, "", spill=True):
                with asm.repeat(channels // 4, ""):
                    self._transform_word(asm, source, offsets, target)
                    asm(f"add {source}, {source}, #4", f"add {target}, {target}, #{8 * _TILES}")
                asm.advance(source, (_TILE - 1) * channels)
                asm.advance(target, 4 - 2 * _TILES * channels)
            with temporaries(asm, 1) as (step,):
                asm(f"ldr {step}, {row_bytes}", f"add {source}, {source}, {step}")
            asm.advance(source, -self.at_once * channels)
            asm.advance(target, 2 * _TILES * channels - 4 * _TILES)
        return self.style.finish(asm, "winograd_inputs", "Transforms the window of eight pixels.")

    def _transform_word(self, asm: Assembly, source: str, offsets: str, target: str) -> None:
        """Four channels of six pixels. No half is negative at first, so whole words can add."""
        reader, writer = Cursor(asm, source), Cursor(asm, target)
        with temporaries(asm, 9) as (*pixels, a, b, result):
            d0, d1, d2, d3, d4, d5 = pixels
            for step, rotation in enumerate(("", ", ror #8")):

                def store(product: int, line: str, step: int = step) -> None:
                    address = writer.at(product * self.product_bytes + 4 * _TILES * step)
                    asm(line, f"str {result}, {address}")

                for index, pixel in enumerate(pixels):
                    asm(f"ldr {pixel}, {reader.at(index * self.geometry.channels)}")
                asm(*(f"sxtab16 {pixel}, {offsets}, {pixel}{rotation}" for pixel in pixels))
                for product, (four, five, one) in ((0, (d0, d2, d4)), (5, (d1, d3, d5))):
                    asm(f"add {a}, {one}, {four}, lsl #2", f"add {b}, {five}, {five}, lsl #2")
                    store(product, f"ssub16 {result}, {a}, {b}")
                asm(f"lsl {d0}, {d2}, #2", f"lsl {d5}, {d1}, #2")
                asm(f"ssub16 {d0}, {d4}, {d0}", f"ssub16 {d5}, {d3}, {d5}")
                store(1, f"sadd16 {result}, {d0}, {d5}")
                store(2, f"ssub16 {result}, {d0}, {d5}")
                asm(f"ssub16 {a}, {d4}, {d2}", f"ssub16 {b}, {d3}, {d1}", f"sadd16 {b}, {b}, {b}")
                store(3, f"sadd16 {result}, {a}, {b}")
                store(4, f"ssub16 {result}, {a}, {b}")
        reader.settle()
        writer.settle()

    def _multiply(self) -> Function:
        asm = Assembly("const int32_t *stream", "int8_t *output", "void *scratch")
        stream, (_, second, third) = self.style.cursor(asm, "r0"), asm.arguments
        output, scratch, sums_at = asm.slot(second), asm.slot(third), asm.slot()
        asm.release(second, third)
        passes = self.geometry.filters // _FILTERS
        with loop(asm, passes, stream, spill=True), temporaries(asm, 1) as (pointer,):
            asm(f"ldr {pointer}, {scratch}")
            with temporaries(asm, 1) as (target,):
                asm.add(target, pointer, self.sums_at)
                asm(f"str {target}, {sums_at}")
            operands = self.style.cursor(asm, pointer)
            with loop(asm, _PRODUCTS, stream, operands, spill=True):
                self._product(asm, stream, operands, sums_at)
            # The operands end where the sums start.
            operands.settle()
            with temporaries(asm, 1) as (target,):
                asm(f"ldr {target}, {output}")
                with loop(asm, _FILTERS, stream, spill=True):
                    self._outputs(asm, stream, target, pointer)
                    asm(
                        f"add {target}, {target}, #1",
                        f"add {pointer}, {pointer}, #{4 * _TILES}",
                    )
                asm(f"str {target}, {output}")
        return self.style.finish(asm, "winograd_outputs", "All filters of eight pixels.")

    def _product(self, asm: Assembly, stream: Cursor, operands: Cursor, sums_at: Slot) -> None:
        with asm.registers(*[""] * 8, pool=CORE[-8:]) as sums:
            self._step(asm, stream, operands, sums, first=True)
            for _ in unrolled(
                asm, self.steps - 1, 12 if stream.singly else 24, stream, operands, spill=True
            ):
                self._step(asm, stream, operands, sums)
            with temporaries(asm, 1) as (target,):
                asm(f"ldr {target}, {sums_at}", transfer("st", target, sums))
                asm(f"str {target}, {sums_at}")

    def _step(
        self,
        asm: Assembly,
        stream: Cursor,
        operands: Cursor,
        sums: Sequence[str],
        first: bool = False,
    ) -> None:
        """`sums` are [filter, tile]."""
        with temporaries(asm, _TILES) as values, temporaries(asm, 2) as weights:
            operands.take_words(values)
            for totals in (sums[:4], sums[4:]):
                stream.take_words(weights)
                # Each operand is free for its next load as early as it can be.
                order = (0, 1, 2, 3) if totals[0] == sums[0] else (0, 2, 1, 3)
                for index in order:
                    factors = f"{totals[index]}, {values[index % 2]}, {weights[index // 2]}"
                    asm(f"smuad {factors}" if first else f"smlad {factors}, {totals[index]}")

    def _outputs(self, asm: Assembly, stream: Cursor, output: str, sums: str) -> None:
        """One filter. Dividing by 3 is a multiply, as it leaves no remainder."""
        requantizer, target = self.requantizer, Cursor(asm, output)
        with temporaries(asm, 2 + requantizer.word_count) as (third, start, *words):
            stream.take_words([start, *words])
            asm.constant(third, _THIRD << 5 * self.scaled)
            with temporaries(asm, _PRODUCTS) as totals:
                m0, m1, m2, m3, m4, m5 = totals
                for tile in range(_TILES):
                    for index, total in enumerate(totals):
                        asm(f"ldr {total}, [{sums}, #{index * _SUM_BYTES + 4 * tile}]")
                    for plus, minus in ((m1, m2), (m3, m4)):
                        asm(f"add {plus}, {plus}, {minus}", f"sub {minus}, {plus}, {minus}, lsl #1")
                    asm(f"add {m0}, {m0}, {m1}", f"add {m0}, {m0}, {m3}")
                    asm(f"add {m5}, {m5}, {m2}", f"add {m5}, {m5}, {m4}, lsl #3")
                    asm(f"add {m2}, {m2}, {m4}, lsl #1", f"add {m1}, {m1}, {m3}, lsl #2")
                    for pixel, value in enumerate((m0, m2, m1, m5), tile * _TILE):
                        asm(f"mla {value}, {value}, {third}, {start}")
                        asm(*[f"asr {value}, {value}, #3"] * (not self.scaled))
                        requantizer.emit(asm, value, words, m3, self.scaled)
                        asm(f"strb {value}, {target.at(pixel * self.geometry.filters)}")
        target.settle()
