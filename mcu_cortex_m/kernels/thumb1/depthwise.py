"""Depthwise convolution. One copy of the code serves all rows, and tests for the padded ones."""

from collections.abc import Sequence

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import DepthwiseConv2d
from mcu_core.ir.analysis.bounds import Requantization, folded_bias
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.assembly import register_list
from mcu_cortex_m.kernels.thumb.depthwise_loops import DepthwiseLoops
from mcu_cortex_m.kernels.thumb.emit import Style, as_words, temporaries
from mcu_cortex_m.kernels.thumb1.assembly import HIGH, Thumb1Assembly
from mcu_cortex_m.kernels.thumb1.requantize import requantizer_for

# Weights that share a word, and are in registers together.
_CHUNK = 3
_MAX_LINES = 2500


def depthwise(op: DepthwiseConv2d, style: Style) -> Kernel | None:
    writer = _Depthwise(op, style)
    return writer.kernel() if writer.estimated_lines() <= _MAX_LINES else None


class _Depthwise(DepthwiseLoops):
    asm: Thumb1Assembly

    def __init__(self, op: DepthwiseConv2d, style: Style) -> None:
        # The output must start a whole tile below its input, which takes RAM if pixels are large.
        self.most_outputs = 5 if op.output.shape[-1] < 64 else 3
        super().__init__(op, style)
        width = self.geometry.columns.size
        self.chunks = [range(left, min(left + _CHUNK, width)) for left in range(0, width, _CHUNK)]

    def estimated_lines(self) -> int:
        return super().estimated_lines() * self.geometry.rows.size

    def _stream(self) -> Array:
        """The start of the sum, a word for each chunk of each row, and the requantization words."""
        op, pixels = self.op, self.op.output.size // self.geometry.filters
        self.requantizer = requantizer_for(
            Requantization(op), folded_bias(op), pixels, self.style.compact
        )
        chunks = []
        for row in range(self.geometry.rows.size):
            for chunk in self.chunks:
                values = np.zeros((self.geometry.filters, 4), np.int64)
                values[:, [0, 3, 1][: len(chunk)]] = self.weights[:, row, chunk]
                chunks.append(values)
        words = np.column_stack([self.requantizer.start, self.requantizer.words])
        words = as_words(words)
        return np.hstack([words[:, :1], as_words(np.hstack(chunks), "i1"), words[:, 1:]])

    def _rows(self) -> None:
        asm, rows = self.asm, self.geometry.rows
        if rows.padded:
            with temporaries(asm, 1) as (y,):
                asm.constant(y, 0)
                self.y = asm.slot(y)
        with asm.repeat(rows.outputs, "", spill=True):
            self._row(())
            if rows.padded:
                asm.advance(self.y, 1)

    def _channel(self, tile: range, rows: Sequence[int]) -> None:
        asm, output, stream = self.asm, self.output.register, self.constants.register
        sums = HIGH[1:][: len(tile)]
        asm(f"mov lr, {output}")
        asm.release(output)
        with temporaries(asm, 3) as (self.offset, self.value, self.product):
            asm(f"ldm {stream}!, {{{self.value}}}", *(f"mov {x}, {self.value}" for x in sums))
            self.known_offset: int | None = None
            for row in range(self.geometry.rows.size):
                for chunk in self.chunks:
                    self._chunk(tile, row, chunk, sums)
        asm(f"mov {asm.take('', [output])}, lr")
        self._store(sums)

    def _chunk(self, tile: range, row: int, chunk: range, sums: Sequence[str]) -> None:
        asm, blank, done = self.asm, self.asm.label(), self.asm.label()
        tests = self._padding_tests(row)
        with temporaries(asm, len(chunk)) as weights:
            first, *others = weights
            asm(f"ldm {self.constants.register}!, {{{first}}}")
            if others:
                asm(f"asrs {others[0]}, {first}, #24")
            if others[1:]:
                asm(f"sxth {others[1]}, {first}", f"asrs {others[1]}, {others[1]}, #8")
            asm(f"sxtb {first}, {first}")
            self._branch_if_padding(tests, blank)
            for column, pairs in self._uses(tile, chunk):
                if self._inside(tile, column):
                    self._load(self._offset(row, column))
                    self._multiply(pairs, weights, sums)
                elif self.op.input.zero_point:
                    asm.constant(self.value, self.op.input.zero_point)
                    self._multiply(pairs, weights, sums)
            if tests:
                self.known_offset = None
                if self.op.input.zero_point:
                    asm(f"b {done}")
                asm.place(blank)
                if self.op.input.zero_point:
                    asm(*(f"adds {first}, {first}, {other}" for other in others))
                    asm.constant(self.value, self.op.input.zero_point)
                    asm(f"muls {first}, {self.value}", *(f"add {x}, {first}" for x in sums))
                asm.place(done)

    def _padding_tests(self, row: int) -> list[tuple[int, str]]:
        """For which rows of outputs this row of the window is padding: limits, with conditions."""
        rows = self.geometry.rows
        inside = [y for y in range(rows.outputs) if 0 <= rows.position(y, row) < rows.inputs]
        tests = [(inside[0], "lo"), (inside[-1] + 1, "hs")] if inside else [(rows.outputs, "lo")]
        return [test for test in tests if test not in ((0, "lo"), (rows.outputs, "hs"))]

    def _branch_if_padding(self, tests: Sequence[tuple[int, str]], label: str) -> None:
        asm = self.asm
        if tests:
            asm(f"ldr {self.value}, {self.y}")
        asm.release(self.product)
        for limit, condition in tests:
            asm.compare(self.value, limit)
            asm(f"b{condition} {label}")
        asm.take("", [self.product])

    def _load(self, offset: int) -> None:
        asm, pointer = self.asm, self.input.register
        if offset < 32:
            asm(f"ldrb {self.value}, [{pointer}, #{offset}]", f"sxtb {self.value}, {self.value}")
            return
        if self.known_offset is not None and abs(offset - self.known_offset) <= 510:
            asm.advance(self.offset, offset - self.known_offset)
        else:
            asm.constant(self.offset, offset)
        self.known_offset = offset
        asm(f"ldrsb {self.value}, [{pointer}, {self.offset}]")

    def _multiply(
        self, pairs: Sequence[tuple[int, int]], weights: Sequence[str], sums: Sequence[str]
    ) -> None:
        """The last multiply may overwrite the value."""
        for count, (output, index) in enumerate(pairs, 1):
            product = self.value if count == len(pairs) else self.product
            if product != self.value:
                self.asm(f"movs {product}, {self.value}")
            self.asm(f"muls {product}, {weights[index]}", f"add {sums[output]}, {product}")

    def _store(self, sums: Sequence[str]) -> None:
        asm, requantizer, stream = self.asm, self.requantizer, self.constants.register
        with temporaries(asm, requantizer.held + 1) as (*held, result):
            if held:
                asm(f"ldm {stream}!, {register_list(held)}")
            for total in sums:
                with temporaries(asm, 1) as (spare,):
                    requantizer.emit(asm, total, result, spare, held, stream)
                asm(f"strb {result}, {self.output.at()}")
                self.output.move(self.geometry.filters)
        self.output.move(1 - len(sums) * self.geometry.filters)
        self.output.settle()
        asm.advance(stream, requantizer.skipped)
