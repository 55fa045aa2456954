"""The arithmetic of Winograd's convolution, for the window of eight pixels: two tiles of four.

One function transforms the window into scratch. The other takes four filters at a time, sums each
of the six products over the rows and channels, and transforms the sums into outputs.
"""

from collections.abc import Sequence

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Conv2d, Linear
from mcu_core.ir.analysis.bounds import filters_of
from mcu_core.ir.analysis.geometry import Geometry
from mcu_core.ir.analysis.winograd import transformed_weights
from mcu_cortex_m.kernels.assembly import CORE, Assembly, Function
from mcu_cortex_m.kernels.thumb.emit import (
    Cursor,
    Style,
    as_words,
    loop,
    temporaries,
    transfer,
    unrolled,
)
from mcu_cortex_m.kernels.thumb.requantize import for_weighted

PIXELS = 8
_PRODUCTS, _TILES, _TILE, FILTERS = 6, 2, 4, 4
_SUM_BYTES = 4 * _TILES * FILTERS
_THIRD = pow(3, -1, 2**32)


class WinogradWindow:
    def __init__(self, op: Conv2d | Linear, geometry: Geometry, style: Style) -> None:
        self.op, self.geometry, self.style = op, geometry, style
        self.requantizer = for_weighted(op, dsp=True)
        self.scaled = self.requantizer.packable
        self.steps = geometry.rows.size * geometry.channels // 2
        # Scratch has each product's operands and sums.
        self.sums_at = 4 * _TILES * self.steps
        self.product_bytes = self.sums_at + _SUM_BYTES
        self.scratch_bytes = _PRODUCTS * self.product_bytes

    def cycles(self) -> float:
        """An estimate, from the code of the three inner loops."""
        transform, step, outputs = pieces = [Assembly("first", "second", "third") for _ in range(3)]
        self._transform_word(transform, "r0", "r1", "r2")
        step.release("r2")
        self._step(step, self.style.cursor(step, "r0"), self.style.cursor(step, "r1"), CORE[-8:])
        self._outputs(outputs, Cursor(outputs, "r0"), "r1", "r2")
        word, stepped, stored = map(self.style.cycles, pieces)
        per_filter = _PRODUCTS * (self.steps + 1) * stepped / FILTERS + stored
        return _TILES * self.steps // 2 * word + self.geometry.filters * per_filter

    def stream(self) -> Array:
        """For each four filters: [product, step, filter] weights, then each one's other words."""
        passes = self.geometry.filters // FILTERS
        # Of four channels, a step takes 0 and 2, and the next 1 and 3.
        weights = transformed_weights(self.op.weights).reshape(passes, FILTERS, -1, 2, 2)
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

    def transform(self) -> Function:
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
            asm.advance(source, -PIXELS * channels)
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

    def multiply(self) -> Function:
        asm = Assembly("const int32_t *stream", "int8_t *output", "void *scratch")
        stream, (_, second, third) = self.style.cursor(asm, "r0"), asm.arguments
        output, scratch = asm.slot(second), asm.slot(third)
        asm.release(second, third)
        passes = self.geometry.filters // FILTERS
        with loop(asm, passes, stream, spill=True), temporaries(asm, 1) as (pointer,):
            asm(f"ldr {pointer}, {scratch}")
            operands = self.style.cursor(asm, pointer)
            with loop(asm, _PRODUCTS, stream, operands, spill=True):
                self._product(asm, stream, operands)
            operands.move(self.sums_at - self.scratch_bytes)
            operands.settle()
            with temporaries(asm, 1) as (target,):
                asm(f"ldr {target}, {output}")
                with loop(asm, FILTERS, stream, spill=True):
                    self._outputs(asm, stream, target, pointer)
                    asm(
                        f"add {target}, {target}, #1",
                        f"add {pointer}, {pointer}, #{4 * _TILES}",
                    )
                asm(f"str {target}, {output}")
        return self.style.finish(asm, "winograd_outputs", "All filters of eight pixels.")

    def _product(self, asm: Assembly, stream: Cursor, operands: Cursor) -> None:
        with asm.registers(*[""] * 8, pool=CORE[-8:]) as sums:
            self._step(asm, stream, operands, sums, first=True)
            for _ in unrolled(
                asm, self.steps - 1, 12 if stream.singly else 24, stream, operands, spill=True
            ):
                self._step(asm, stream, operands, sums)
            operands.settle()
            asm(transfer("st", operands.register, sums))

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
        requantizer, source, target = self.requantizer, Cursor(asm, sums), Cursor(asm, output)
        with temporaries(asm, 2 + requantizer.word_count) as (third, start, *words):
            stream.take_words([start, *words])
            asm.constant(third, _THIRD << 5 * self.scaled)
            with temporaries(asm, _PRODUCTS) as totals:
                m0, m1, m2, m3, m4, m5 = totals
                for tile in range(_TILES):
                    for index, total in enumerate(totals):
                        asm(f"ldr {total}, {source.at(index * self.product_bytes + 4 * tile)}")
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
        source.settle()
        target.settle()
