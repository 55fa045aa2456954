"""The sum of two int8 tensors, alone or at the end of a convolution."""

from collections.abc import Sequence

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Add
from mcu_core.ir.analysis.bounds import Requantization, affine_sum
from mcu_core.ir.analysis.strides import LoopAxis, merged_axes, strides_of
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.thumb.elementwise import terms_of
from mcu_cortex_m.kernels.thumb.emit import Cursor, Style, nested_loops, temporaries, unrolled
from mcu_cortex_m.kernels.thumb1.assembly import ByteCursor, Thumb1Assembly, clamp, load_signed
from mcu_cortex_m.kernels.thumb1.requantize import Stepwise

_OFFSET = "r12"


class Adder:
    """Two multiplies and a shift where that is proved, and otherwise a table for each input."""

    def __init__(self, op: Add, style: Style) -> None:
        self.op, self.style, self.form = op, style, affine_sum(op)
        self.constants: dict[str, Array] = {}
        if not self.form:
            self.constants = {"terms": np.concatenate(terms_of(op)).astype(np.int32)}
            self.requantizer = Stepwise(Requantization(op), np.zeros(1, np.int64))
        self.parameters = [f"const int32_t *{name}" for name in self.constants]

    def emit(
        self, asm: Thumb1Assembly, cursors: Sequence[Cursor], table: int, axes: list[LoopAxis]
    ) -> None:
        """The cursors point at the inputs and the output. Argument number `table` has the terms."""
        count, steps = axes[-1]
        with temporaries(asm, 2) as words:
            if self.form:
                asm.constant(words[0], self.form.offset)
                asm(f"mov {_OFFSET}, {words[0]}")
                for register, factor in zip(words, self.form.factors, strict=True):
                    asm.constant(register, factor)
            else:
                asm.load_argument(words[0], table)
                asm.add(words[1], words[0], 4 * 256)
            with nested_loops(asm, axes, cursors):
                for _ in unrolled(asm, count, self.style.unroll(8), *cursors, spill=True):
                    with temporaries(asm, 2) as values:
                        self._combine(asm, cursors, values, words)
                        asm(f"strb {values[0]}, {cursors[2].at()}")
                    for cursor, step in zip(cursors, steps, strict=True):
                        cursor.move(step)

    def _combine(
        self,
        asm: Thumb1Assembly,
        cursors: Sequence[Cursor],
        values: Sequence[str],
        words: Sequence[str],
    ) -> None:
        a, b = values
        for cursor, value, word in zip(cursors, values, words, strict=False):
            if self.form:
                load_signed(asm, value, cursor)
                asm(f"muls {value}, {word}")
            else:
                asm(f"ldrb {value}, {cursor.at()}", f"lsls {value}, {value}, #2")
                asm(f"ldr {value}, [{word}, {value}]")
        asm(f"adds {a}, {a}, {b}")
        if self.form:
            asm(f"add {a}, {_OFFSET}", f"asrs {a}, {a}, #{self.form.shift}")
            clamp(asm, a, self.op.clamp, b)
        else:
            self.requantizer.emit(asm, a, a, b, (), "")


def adder_for(op: Add, style: Style) -> Adder | None:
    if any(scale.per_channel for scale in (op.rescale, *op.input_rescales)):
        return None
    return Adder(op, style)


def addition(op: Add, style: Style) -> Kernel | None:
    if not (adder := adder_for(op, style)):
        return None
    strides = [strides_of(tensor.shape) for tensor in (*op.inputs, op.output)]
    axes = merged_axes(op.output.shape, strides) or [(1, (0, 0, 0))]
    pointers = "const int8_t *first", "const int8_t *second", "int8_t *output"
    # The fourth parameter only keeps the table on the stack, where a convolution has it too.
    asm = Thumb1Assembly(*pointers, *["int unused"] * len(adder.parameters), *adder.parameters)
    asm.release(*asm.arguments[3:])
    adder.emit(asm, [ByteCursor(asm, register) for register in asm.arguments[:3]], 4, axes)
    function = style.finish(asm, op.kind, f"add of {op.output.size} pairs of values.")
    call = function.call(
        "input0", "input1", "output0", *["0"] * len(adder.constants), *adder.constants
    )
    overlap = {i: 0 for i, tensor in enumerate(op.inputs) if tensor.size == op.output.size}
    return style.kernel(op.kind, [function], call, adder.constants, overlap=overlap)
