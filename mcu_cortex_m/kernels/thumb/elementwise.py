"""Sums and products of two int8 tensors. A sum may also end a convolution."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Add, Mul
from mcu_core.ir.analysis.bounds import AffineSum, affine_sum
from mcu_core.ir.analysis.strides import LoopAxis, merged_axes, strides_of
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.assembly import Assembly
from mcu_cortex_m.kernels.thumb.emit import Cursor, Style, nested_loops, temporaries, unrolled
from mcu_cortex_m.kernels.thumb.requantize import for_one_channel, rescale_by, saturate


class Combiner(ABC):
    """Makes an output of two inputs. `constants` are int32 tables; `words` stay in registers."""

    load = "ldrsb"
    words: list[int]

    def __init__(self, op: Add | Mul, style: Style) -> None:
        self.clamp, self.style = op.clamp, style
        self.zero_points = [tensor.zero_point for tensor in op.inputs]
        self.constants: dict[str, Array] = {}

    @property
    def parameters(self) -> list[str]:
        return [f"const int32_t *{name}" for name in self.constants]

    def emit(
        self, asm: Assembly, cursors: Sequence[Cursor], tables: Sequence[str], axes: list[LoopAxis]
    ) -> None:
        """The cursors point at the two inputs and the output. A single loop leaves them moved."""
        first, second, output = cursors
        count, steps = axes[-1]
        with temporaries(asm, 3) as (a, b, spare), temporaries(asm, len(self.words)) as words:
            for register, value in zip(words, self.words, strict=True):
                asm.constant(register, value)
            with nested_loops(asm, axes, cursors):
                for _ in unrolled(asm, count, self.style.unroll(16), *cursors):
                    asm(f"{self.load} {a}, {first.at()}", f"{self.load} {b}, {second.at()}")
                    self._combine(asm, a, b, spare, [*tables, *words])
                    asm(f"strb {a}, {output.at()}")
                    for cursor, step in zip(cursors, steps, strict=True):
                        cursor.move(step)

    @abstractmethod
    def _combine(self, asm: Assembly, a: str, b: str, spare: str, words: Sequence[str]) -> None:
        """Leaves the output in `a`. `words` start with the tables."""


class AffineAdder(Combiner):
    def __init__(self, op: Add, style: Style, form: AffineSum) -> None:
        super().__init__(op, style)
        self.words, self.shift = [*form.factors, form.offset], form.shift

    def _combine(self, asm: Assembly, a: str, b: str, spare: str, words: Sequence[str]) -> None:
        asm(f"mla {a}, {a}, {words[0]}, {words[2]}", f"mla {a}, {b}, {words[1]}, {a}")
        saturate(asm, a, self.shift, self.clamp)


class _Requantizing(Combiner):
    def __init__(self, op: Add | Mul, style: Style, values: Array) -> None:
        """`values` include the least and the greatest that it will requantize."""
        super().__init__(op, style)
        self.requantizer = for_one_channel(op, (int(values.min()), int(values.max())), 0, style.dsp)
        self.start = int(self.requantizer.start[0])
        self.words = [int(word) for word in self.requantizer.words()[0]]


def _centred(op: Add | Mul) -> list[Array]:
    """Each input's values, in the order of their unsigned bytes."""
    stored = np.arange(256).astype(np.int8).astype(np.int64)
    return [stored - tensor.zero_point for tensor in op.inputs]


def terms_of(op: Add) -> list[Array]:
    """What each input adds to the sum, in the order of its unsigned bytes."""
    pairs = zip(op.input_rescales, _centred(op), strict=True)
    return [scale.apply(values << op.left_shift) for scale, values in pairs]


class TableAdder(_Requantizing):
    """Looks up each input's rescaled value."""

    load = "ldrb"

    def __init__(self, op: Add, style: Style) -> None:
        first, second = terms_of(op)
        super().__init__(op, style, np.add.outer(first, second))
        self.constants = {
            "first_terms": (first + self.start).astype(np.int32),
            "second_terms": second.astype(np.int32),
        }

    def _combine(self, asm: Assembly, a: str, b: str, spare: str, words: Sequence[str]) -> None:
        asm(f"ldr {a}, [{words[0]}, {a}, lsl #2]", f"ldr {b}, [{words[1]}, {b}, lsl #2]")
        asm(f"add {a}, {a}, {b}")
        self.requantizer.emit(asm, a, words[2:], spare)


class ComputedAdder(_Requantizing):
    """Rescales each input as the reference does, and saves the tables' 2 KB."""

    def __init__(self, op: Add, style: Style) -> None:
        super().__init__(op, style, np.add.outer(*terms_of(op)))
        self.op = op

    def _combine(self, asm: Assembly, a: str, b: str, spare: str, words: Sequence[str]) -> None:
        for index, value in enumerate((a, b)):
            asm.advance(value, -self.zero_points[index])
            asm(f"lsl {value}, {value}, #{self.op.left_shift}")
            rescale_by(asm, value, self.op.input_rescales[index], spare)
        asm(f"add {a}, {a}, {b}")
        asm.advance(a, self.start)
        self.requantizer.emit(asm, a, words, spare)


class Multiplier(_Requantizing):
    def __init__(self, op: Mul, style: Style) -> None:
        super().__init__(op, style, np.multiply.outer(*_centred(op)))
        self.words.append(self.start)

    def _combine(self, asm: Assembly, a: str, b: str, spare: str, words: Sequence[str]) -> None:
        for value, zero_point in zip((a, b), self.zero_points, strict=True):
            asm.advance(value, -zero_point)
        asm(f"mla {a}, {a}, {b}, {words[-1]}")
        self.requantizer.emit(asm, a, words, spare)


def combiner_for(op: Add | Mul, style: Style) -> Combiner | None:
    if op.rescale.per_channel:
        return None
    if isinstance(op, Mul):
        return Multiplier(op, style)
    if any(scale.per_channel for scale in op.input_rescales):
        return None
    if form := affine_sum(op):
        return AffineAdder(op, style, form)
    return ComputedAdder(op, style) if style.compact else TableAdder(op, style)


def elementwise(op: Add | Mul, style: Style) -> Kernel | None:
    if not (combiner := combiner_for(op, style)):
        return None
    strides = [strides_of(tensor.shape) for tensor in (*op.inputs, op.output)]
    axes = merged_axes(op.output.shape, strides) or [(1, (0, 0, 0))]
    pointers = "const int8_t *first", "const int8_t *second", "int8_t *output"
    asm = Assembly(*pointers, *combiner.parameters)
    tables = list(asm.arguments[3:])
    if tables:
        tables.append(asm.take(""))
        asm.load_argument(tables[1], 4)
    combiner.emit(asm, [Cursor(asm, register) for register in asm.arguments[:3]], tables, axes)
    function = style.finish(asm, op.kind, f"{op.kind} of {op.output.size} pairs of values.")
    call = function.call("input0", "input1", "output0", *combiner.constants)
    overlap = {i: 0 for i, tensor in enumerate(op.inputs) if tensor.size == op.output.size}
    return style.kernel(op.kind, [function], call, combiner.constants, overlap=overlap)
