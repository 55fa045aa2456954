"""The product of two tensors: one row of the left times a few rows of the right, read in place."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mcu_core.ir import Matmul, Tensor
from mcu_core.ir.ops.wide import WideMatmul
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.assembly import Assembly
from mcu_cortex_m.kernels.thumb.emit import (
    Cursor,
    Style,
    load_of,
    loop,
    store_of,
    temporaries,
    unrolled,
)
from mcu_cortex_m.kernels.thumb.requantize import for_one_channel
from mcu_cortex_m.kernels.thumb.wide import WideGeneral, for_wide

_MOST_ROWS = 6


def matmul(op: Matmul | WideMatmul, style: Style) -> Kernel | None:
    if op.rescale.per_channel:
        return None
    writer = _Matmul(op, style)
    writer.emit()
    summary = f"Product of {op.inputs[0].shape} and {op.inputs[1].shape}."
    function = style.finish(writer.asm, op.kind, summary)
    return style.kernel(op.kind, [function], function.call("input0", "input1", "output0"))


class _Side:
    """One of the inputs. `interleaved` operands hold values 0 and 2, then 1 and 3, of four."""

    def __init__(self, cursor: Cursor, tensor: Tensor, interleaved: bool) -> None:
        self.asm = asm = cursor.asm
        self.tensor, self.interleaved = tensor, interleaved
        self.cursor, self.item = cursor, tensor.itemsize
        self.row_bytes = tensor.shape[2] * self.item
        self.offsets = asm.take("minus the zero point, twice") if tensor.zero_point else None
        if self.offsets:
            asm.constant(self.offsets, (-tensor.zero_point & 0xFFFF) * 0x10001)

    def load_four(self, row: int, operands: Sequence[str]) -> None:
        asm, (first, second), at = self.asm, operands, row * self.row_bytes
        if self.item == 1:
            asm(f"ldr {second}, {self.cursor.at(at)}")
            for register, rotation in ((first, ""), (second, ", ror #8")):
                start = (
                    f"sxtab16 {register}, {self.offsets}" if self.offsets else f"sxtb16 {register}"
                )
                asm(f"{start}, {second}{rotation}")
            return
        with temporaries(asm, int(self.interleaved)) as spare:
            word = spare[0] if spare else first
            if self.tensor.shape[2] % 4 == 0:  # The cursor then stays on whole words.
                self.cursor.load_words([word, second], at)
            else:
                asm(f"ldr {word}, {self.cursor.at(at)}")
                asm(f"ldr {second}, {self.cursor.at(at + 4)}")
            if spare:
                asm(f"pkhbt {first}, {word}, {second}, lsl #16")
                asm(f"pkhtb {second}, {second}, {word}, asr #16")

    def load_one(self, row: int, register: str) -> None:
        self.asm(f"{load_of(self.tensor)} {register}, {self.cursor.at(row * self.row_bytes)}")
        self.asm.advance(register, -self.tensor.zero_point)


class _Matmul:
    def __init__(self, op: Matmul | WideMatmul, style: Style) -> None:
        self.op, self.style, self.depth = op, style, op.input.shape[2]
        reach = op.inputs[0].reach * op.inputs[1].reach * self.depth
        if isinstance(op, WideMatmul):
            one_channel = replace(op, outputs=(replace(op.output, shape=(1,)),))
            self.requantizer = for_wide(one_channel, (-reach, reach), np.zeros(1, np.int64))
        else:
            self.requantizer = for_one_channel(op, (-reach, reach), 0, dsp=True)
        types = [tensor.dtype for tensor in (*op.inputs, op.output)]
        self.asm = asm = Assembly(
            f"const {types[0]}_t *left", f"const {types[1]}_t *right", f"{types[2]}_t *output"
        )
        self.output, value = asm.slot(asm.arguments[2]), asm.arguments[2]
        self.words = []
        for word in self.requantizer.words()[0]:
            asm.constant(value, int(word))
            self.words.append(asm.slot(value))
        asm.release(value)
        pairs = zip(op.inputs, asm.arguments, strict=False)
        self.left, self.right = (
            _Side(style.cursor(asm, pointer), x, "int8" in types[:2]) for x, pointer in pairs
        )
        self.width = 2 if self.requantizer.long else 1
        # Four operands, a counter, and a spare if the inputs differ in type.
        free = len(asm.free()) - 5 - (types[0] != types[1])
        self.rows = min(free // self.width, _MOST_ROWS)

    def emit(self) -> None:
        asm, left, right = self.asm, self.left, self.right
        batch, height, columns = self.op.output.shape
        cursors = left.cursor, right.cursor
        groups, rest = divmod(columns, self.rows)
        with loop(asm, batch, *cursors, spill=True):
            with loop(asm, height, *cursors, spill=True):
                if groups:
                    with loop(asm, groups, *cursors, spill=True):
                        self._group(self.rows)
                if rest:
                    self._group(rest)
                left.cursor.move(left.row_bytes)
                right.cursor.move(-columns * right.row_bytes)
            if left.tensor.shape[0] == 1:
                left.cursor.move(-height * left.row_bytes)
            if right.tensor.shape[0] > 1:
                right.cursor.move(columns * right.row_bytes)

    def _group(self, rows: int) -> None:
        asm, left, right = self.asm, self.left, self.right
        with temporaries(asm, rows * self.width) as registers:
            totals = [registers[i : i + self.width] for i in range(0, len(registers), self.width)]
            asm.constant(registers[0], int(self.requantizer.start[0]))
            asm(*(f"mov {register}, {registers[0]}" for register in registers[1:]))
            with temporaries(asm, 2) as xs, temporaries(asm, 2) as ys:
                most = self.style.unroll(6)
                for _ in unrolled(asm, self.depth // 4, most, left.cursor, right.cursor):
                    left.load_four(0, xs)
                    for row, total in enumerate(totals):
                        right.load_four(row, ys)
                        for x, y in zip(xs, ys, strict=True):
                            self._add_product(("smlad", "smlald"), total, x, y)
                    self._move(4)
                for _ in range(self.depth % 4):
                    left.load_one(0, xs[0])
                    for row, total in enumerate(totals):
                        right.load_one(row, ys[0])
                        self._add_product(("mla", "smlal"), total, xs[0], ys[0])
                    self._move(1)
            self._move(-self.depth)
            right.cursor.move(rows * right.row_bytes)
            self._store(totals)

    def _move(self, values: int) -> None:
        for side in (self.left, self.right):
            side.cursor.move(values * side.item)

    def _add_product(
        self, instructions: tuple[str, str], total: Sequence[str], x: str, y: str
    ) -> None:
        operands = [*total, x, y] if self.width == 2 else [total[0], x, y, total[0]]
        self.asm(f"{instructions[self.width - 1]} {', '.join(operands)}")

    def _store(self, totals: Sequence[Sequence[str]]) -> None:
        asm, requantizer, result = self.asm, self.requantizer, self.op.output
        with temporaries(asm, len(self.words) + 1) as (*words, spare):
            asm(*(f"ldr {word}, {slot}" for word, slot in zip(words, self.words, strict=True)))
            for total in totals:
                if isinstance(requantizer, WideGeneral) and requantizer.long:
                    requantizer.emit_long(asm, total[0], total[1], words, spare)
                else:
                    requantizer.emit(asm, total[0], words, spare)
            asm(f"ldr {spare}, {self.output}")
            asm(*(f"{store_of(result)} {x[0]}, [{spare}], #{result.itemsize}" for x in totals))
            asm(f"str {spare}, {self.output}")
