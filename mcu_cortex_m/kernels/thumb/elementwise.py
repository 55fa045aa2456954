"""Sums and products of two tensors, and the greater or lesser. A sum may also end a convolution."""

from collections.abc import Sequence

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Add, Minimum, Mul, Rescaling
from mcu_core.ir.analysis.bounds import AffineSum, affine_sum
from mcu_cortex_m.kernels.assembly import Assembly
from mcu_cortex_m.kernels.thumb.each_element import Combiner
from mcu_cortex_m.kernels.thumb.emit import Style
from mcu_cortex_m.kernels.thumb.requantize import for_one_channel, rescale, rescale_small, saturate


class AffineAdder(Combiner):
    def __init__(self, op: Add, style: Style, form: AffineSum) -> None:
        super().__init__(op, style)
        self.clamp = op.clamp
        self.words, self.shift = [*form.factors, form.offset], form.shift

    def _combine(
        self, asm: Assembly, values: Sequence[str], spare: str, words: Sequence[str]
    ) -> None:
        a, b = values
        asm(f"mla {a}, {a}, {words[0]}, {words[2]}", f"mla {a}, {b}, {words[1]}, {a}")
        saturate(asm, a, self.shift, self.clamp)


class Requantizing(Combiner):
    def __init__(self, op: Rescaling, style: Style, values: Array) -> None:
        """`values` include the least and the greatest that it will requantize."""
        super().__init__(op, style)
        self.requantizer = for_one_channel(op, (int(values.min()), int(values.max())), 0, style.dsp)
        self.start = int(self.requantizer.start[0])
        self.words = [int(word) for word in self.requantizer.words()[0]]


def _centred(op: Add | Mul) -> list[Array]:
    """Each input's values, in the order of their unsigned bytes."""
    stored = np.arange(256).astype(np.int8).astype(np.int64)
    return [stored - tensor.zero_point for tensor in op.inputs]


def _ends(op: Rescaling) -> list[Array]:
    """Each input's least and greatest value, without its zero point."""
    return [np.array(tensor.limits) - tensor.zero_point for tensor in op.inputs]


def terms_of(op: Add, values: Sequence[Array] = ()) -> list[Array]:
    """What each input adds to the sum: for `values`, or in the order of its unsigned bytes."""
    pairs = zip(op.input_rescales, values or _centred(op), strict=True)
    return [scale.apply(centred << op.left_shift) for scale, centred in pairs]


class TableAdder(Requantizing):
    """Looks up each input's rescaled value."""

    def __init__(self, op: Add, style: Style) -> None:
        first, second = terms_of(op)
        super().__init__(op, style, np.add.outer(first, second))
        self.loads = ["ldrb", "ldrb"]
        self.constants = {
            "first_terms": (first + self.start).astype(np.int32),
            "second_terms": second.astype(np.int32),
        }

    def _combine(
        self, asm: Assembly, values: Sequence[str], spare: str, words: Sequence[str]
    ) -> None:
        a, b = values
        asm(f"ldr {a}, [{words[0]}, {a}, lsl #2]", f"ldr {b}, [{words[1]}, {b}, lsl #2]")
        asm(f"add {a}, {a}, {b}")
        self.requantizer.emit(asm, a, words[2:], spare)


class ComputedAdder(Requantizing):
    """Rescales each input as the reference does: for int16, or to save the tables' 2 KB."""

    unroll = 8

    def __init__(self, op: Add, style: Style) -> None:
        super().__init__(op, style, np.add.outer(*terms_of(op, _ends(op))))
        self.scales, self.left_shift = op.input_rescales, op.left_shift
        self.words += [int(scale.multiplier[0]) for scale in self.scales]

    def _combine(
        self, asm: Assembly, values: Sequence[str], spare: str, words: Sequence[str]
    ) -> None:
        sides = zip(values, self.op.inputs, self.scales, words[-2:], strict=True)
        for value, tensor, scale, multiplier in sides:
            asm.advance(value, -tensor.zero_point)
            shift = int(scale.shift[0])
            left, right = self.left_shift + max(shift, 0), max(-shift, 0)
            reach = max(abs(limit - tensor.zero_point + (limit > 0)) for limit in tensor.limits)
            if scale.multiplier[0] == 1 << 30 and not right and left and reach << left <= 1 << 31:
                asm(f"lsl {value}, {value}, #{left - 1}")
            elif self.style.dsp:
                rescale_small(asm, value, multiplier, (left, right), reach, spare)
            else:
                asm(f"lsl {value}, {value}, #{left}")
                rescale(asm, value, multiplier, f"#{right}", spare)
        a, b = values
        asm(f"add {a}, {a}, {b}")
        asm.advance(a, self.start)
        self.requantizer.emit(asm, a, words, spare)


class Multiplier(Requantizing):
    def __init__(self, op: Mul, style: Style) -> None:
        super().__init__(op, style, np.multiply.outer(*_ends(op)))
        self.words.append(self.start)

    def _combine(
        self, asm: Assembly, values: Sequence[str], spare: str, words: Sequence[str]
    ) -> None:
        for value, zero_point in zip(values, self.zero_points, strict=True):
            asm.advance(value, -zero_point)
        a, b = values
        asm(f"mla {a}, {a}, {b}, {words[-1]}")
        self.requantizer.emit(asm, a, words, spare)


class Extremum(Combiner):
    def _combine(
        self, asm: Assembly, values: Sequence[str], spare: str, words: Sequence[str]
    ) -> None:
        (a, b), loses = values, "gt" if isinstance(self.op, Minimum) else "lt"
        asm(f"cmp {a}, {b}", f"it {loses}", f"mov{loses} {a}, {b}")


def combiner_for(op: Add | Mul, style: Style) -> Combiner | None:
    if op.rescale.per_channel:
        return None
    if isinstance(op, Mul):
        return Multiplier(op, style)
    if any(scale.per_channel for scale in op.input_rescales):
        return None
    if form := affine_sum(op):
        return AffineAdder(op, style, form)
    narrow = all(tensor.dtype == "int8" for tensor in op.inputs)
    return TableAdder(op, style) if narrow and not style.compact else ComputedAdder(op, style)
