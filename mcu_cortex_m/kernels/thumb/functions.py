"""Functions of one value with the DSP extension: tables, changes of scale, and PReLU."""

from collections.abc import Sequence

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Lookup, Op, Prelu, Requantize, Rescale
from mcu_cortex_m.kernels.assembly import Assembly, register_list
from mcu_cortex_m.kernels.thumb.each_element import Combiner
from mcu_cortex_m.kernels.thumb.elementwise import Requantizing
from mcu_cortex_m.kernels.thumb.emit import Style, temporaries
from mcu_cortex_m.kernels.thumb.requantize import saturate

# From so many values, a table of all 256 results is worth its flash.
_WORTH_A_TABLE = 256
# A value of 17 bits that is shifted right by more than this gives 0.
_MAX_RIGHT_SHIFT = 18


def function_for(op: Lookup | Requantize | Prelu, style: Style) -> Combiner | None:
    if op.input.dtype == "int32" or op.output.dtype == "int32":
        return None
    if isinstance(op, Lookup):
        return (Interpolating if op.input.dtype == "int16" else Table)(op, style, op.table)
    scales = [op.rescale, op.negative if isinstance(op, Prelu) else op.rescale]
    by_channel = any(scale.per_channel for scale in scales)
    pays = op.input.size >= _WORTH_A_TABLE and not style.compact
    if op.input.itemsize == 1 and not by_channel and pays:
        return Table(op, style, np.asarray(op.compute(np.arange(256) + op.input.limits[0])))
    if "uint8" in (op.input.dtype, op.output.dtype):
        return None
    if isinstance(op, Requantize) and not by_channel and op.rescale.multiplier[0] >= 0:
        return Rescaler(op, style)
    highest = max(int(scale.shift.max()) for scale in scales)
    return BySign(op, style, scales) if op.input.reach << max(highest, 0) < 1 << 30 else None


class Table(Combiner):
    """The table is turned so that the unsigned byte is its index."""

    def __init__(self, op: Op, style: Style, table: Array) -> None:
        super().__init__(op, style)
        self.loads = ["ldrb"]
        self.constants = {"table": np.roll(table.astype(op.output.dtype), op.input.limits[0])}

    def _combine(
        self, asm: Assembly, values: Sequence[str], spare: str, words: Sequence[str]
    ) -> None:
        (value,), wide = values, self.op.output.itemsize == 2
        asm(f"ldr{'bh'[wide]} {value}, [{words[0]}, {value}{', lsl #1' * wide}]")


class Interpolating(Combiner):
    """The two entries around a value are one word, and meet their weights in `smlad`."""

    unroll = 8

    def __init__(self, op: Op, style: Style, table: Array) -> None:
        super().__init__(op, style)
        self.loads, self.words = ["ldrb"], [0xFFFF, 256, 128]
        self.constants = {"table": table.astype(np.int16)}

    def _combine(
        self, asm: Assembly, values: Sequence[str], spare: str, words: Sequence[str]
    ) -> None:
        (fraction,), (table, ones, whole, half) = values, words
        asm(f"ldrb {spare}, {self.cursors[0].at(1)}", f"eor {spare}, {spare}, #128")
        asm(
            f"ldr {spare}, [{table}, {spare}, lsl #1]",
            f"mla {fraction}, {fraction}, {ones}, {whole}",
        )
        asm(f"smlad {fraction}, {spare}, {fraction}, {half}", f"asr {fraction}, {fraction}, #8")


class Rescaler(Requantizing):
    unroll = 8

    def __init__(self, op: Requantize, style: Style) -> None:
        super().__init__(op, style, np.array(op.input.limits) - op.input.zero_point)

    def _combine(
        self, asm: Assembly, values: Sequence[str], spare: str, words: Sequence[str]
    ) -> None:
        asm.advance(values[0], self.start - self.zero_points[0])
        self.requantizer.emit(asm, values[0], words, spare)


class BySign(Combiner):
    """Each channel has a rescale for each sign, so the direction of its rounding is known."""

    unroll = 4

    def __init__(self, op: Requantize | Prelu, style: Style, scales: Sequence[Rescale]) -> None:
        super().__init__(op, style)
        self.clamp, channels = op.clamp, max(scale.multiplier.size for scale in scales)
        columns = []
        for sign, scale in zip((1, -1), scales, strict=True):
            own = scale.for_channels(channels)
            vanishes = own.shift < -_MAX_RIGHT_SHIFT
            multiplier, shift = (
                np.where(vanishes, 0, x.astype(np.int64)) for x in (own.multiplier, own.shift)
            )
            right = np.maximum(-shift, 0)
            addend = ((2 * op.output.zero_point + 1) << right >> 1) - (
                (sign * multiplier < 0) & (right > 0)
            )
            columns += [np.maximum(shift, 0) + 1, multiplier, addend, right]
        self.constants = {"rescales": np.column_stack(columns).astype(np.int32)}
        self.channel_bytes = 4 * len(columns) * (channels > 1)

    def _combine(
        self, asm: Assembly, values: Sequence[str], spare: str, words: Sequence[str]
    ) -> None:
        (value,), table = values, self.cursors[-1]
        if self.channel_bytes:
            table.settle()
        asm.advance(value, -self.zero_points[0])
        asm(f"lsr {spare}, {value}, #31")
        asm(f"add {spare}, {words[0] if words else table.register}, {spare}, lsl #4")
        with temporaries(asm, 4) as loaded:
            left, multiplier, addend, right = loaded
            asm(f"ldm {spare}, {register_list(loaded)}", f"lsl {value}, {value}, {left}")
            asm(f"smmlar {value}, {value}, {multiplier}, {addend}")
            saturate(asm, value, right, self.clamp, 8 * self.op.output.itemsize)
