"""Depthwise convolution, on 16 channels at a time with 16-bit arithmetic.

Two products of int8 fit in int16, but their sum over a window does not. So each half of the lanes
keeps the sum modulo 2**16 and a rough sum in 256ths, which together give the exact int32.
"""

from collections.abc import Sequence

from mcu_core.ir import DepthwiseConv2d
from mcu_core.ir.analysis.bounds import Requantization, filters_of, folded_bias
from mcu_core.ir.analysis.geometry import Geometry
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.assembly import LOW, VECTOR
from mcu_cortex_m.kernels.helium.channelwise import Channelwise
from mcu_cortex_m.kernels.helium.convolution import convolution
from mcu_cortex_m.kernels.helium.rescale import VectorRescale, clamp_bytes, lanes_of
from mcu_cortex_m.kernels.helium.vectors import GENERAL, VECTOR_BYTES, Count, Pointer, fast_loop

# The rough sum is off by at most 128 a pair, and by one product that it leaves out. With no more
# taps than this, that stays below the 2**15 that would make the top half ambiguous.
_MOST_TAPS = 128
_MOST_ROW_POINTERS = 5


class _Sum:
    """The running sums of eight channels, in registers that it takes as products arrive."""

    def __init__(self, kernel: "Depthwise", pair_from: int, taps: int) -> None:
        self.asm, self._scale, self._taps = kernel.asm, kernel.rough_scale, taps
        self._pair_from = pair_from
        self._waiting = self.wrapped = self.rough = ""
        # One unpaired product can stay out of the rough sum.
        self._single, self._may_skip = False, taps > 2

    def pair(self, tap: int, product: str) -> str:
        """Takes a product. Returns a register that is ready to be summed, if there is one."""
        if self._waiting:
            self.asm(f"vadd.i16 {self._waiting}, {self._waiting}, {product}")
            self.asm.release(product)
            product, self._waiting, self._single = self._waiting, "", False
        elif self._pair_from <= tap < self._taps - 1:
            product, self._waiting = "", product
        else:
            self._single = True
        return product

    @property
    def completes(self) -> bool:
        return bool(self._waiting)

    def accumulate(self, part: str) -> None:
        asm = self.asm
        if self._single and self._may_skip:
            self._may_skip = False
        elif self.rough:
            asm(f"vqrdmlah.s16 {self.rough}, {part}, {self._scale}")
        else:
            self.rough = asm.take("", VECTOR)
            asm(f"vrshr.s16 {self.rough}, {part}, #8")
        if self.wrapped:
            asm(f"vadd.i16 {self.wrapped}, {self.wrapped}, {part}")
            asm.release(part)
        else:
            self.wrapped = part

    def widen(self) -> tuple[str, str]:
        """The int32 sums of the even and the odd lanes."""
        low, top = self.wrapped, self.rough
        with self.asm.registers("", pool=VECTOR) as (spare,):
            self.asm(
                f"vshr.u16 {spare}, {low}, #8",
                f"vsub.i16 {spare}, {top}, {spare}",
                f"vrshr.s16 {top}, {spare}, #8",
                f"vmov {spare}, {low}",
                f"vsli.32 {low}, {top}, #16",
                f"vsri.32 {top}, {spare}, #16",
            )
        return low, top


class Depthwise(Channelwise):
    widths = (8, 16)

    def __init__(self, op: DepthwiseConv2d, context: KernelContext) -> None:
        super().__init__(op, Geometry.of(op).with_long_rows(), context, op.input.zero_point)
        self._weights, self._bias = filters_of(op).T, folded_bias(op)
        self._rescale = VectorRescale(Requantization(op), compact=self.sweep.compact)
        self.rough_scale = ""

    def table(self, channels: Sequence[int]) -> bytes:
        halves = [channels[::2], channels[1::2]] if len(channels) == 16 else [channels]
        parts = [lanes_of(tap, channels, "int8") for tap in self._weights]
        for lanes in (half[parity::2] for half in halves for parity in range(2)):
            parts += [lanes_of(self._bias, lanes, "int32"), self._rescale.table(lanes)]
        return b"".join(parts)

    def block(self, window: str, table: str, output: str, used: int, count: Count) -> None:
        asm, tiling, height = self.asm, self.tiling, self.tiling.geometry.rows.size
        pointers = height if height <= _MOST_ROW_POINTERS else 1
        with (
            asm.registers(*["row"] * pointers, pool=LOW) as rows,
            asm.registers("1/256", "zero point", pool=GENERAL) as (self.rough_scale, zero_point),
        ):
            asm.constant(self.rough_scale, 2**15 // 256)
            asm.constant(zero_point, self._rescale.zero_point)
            for index, row in enumerate(rows):
                asm.add(row, window, index * tiling.pitch)
            with fast_loop(asm, count):
                constants = Pointer(asm, table)
                sums = self._multiply(rows, constants, self.width(used))
                result = self._finish(sums, constants, zero_point)
                constants.advance(0)
                self.store(result, output, used)
                asm.release(result)

    def _multiply(self, rows: Sequence[str], table: Pointer, width: int) -> list[_Sum]:
        """The halves pair their taps in turn, so that only one product waits at any time."""
        asm, tiling, taps = self.asm, self.tiling, len(self._weights)
        inputs = [Pointer(asm, row, self.alignment) for row in rows]
        form, multiplies = (
            ("", ["vmullb.s8", "vmullt.s8"]) if width == 16 else ("b.s16", ["vmul.i16"])
        )
        sums = [_Sum(self, half, taps) for half in range(len(multiplies))]
        for tap in range(taps):
            y, x = divmod(tap, tiling.geometry.columns.size)
            pixels, weights = asm.take("", VECTOR), asm.take("", VECTOR)
            row = y % len(inputs)
            inputs[row].load(pixels, (y - row) * tiling.pitch + x * tiling.tap_step, form)
            table.load(weights, tap * width, form)
            order = sorted(zip(sums, multiplies, strict=True), key=lambda h: not h[0].completes)
            ready = []
            for total, multiply in order:
                if total is order[-1][0]:
                    asm.release(pixels, weights)
                product = asm.take("", VECTOR)
                asm(f"{multiply} {product}, {pixels}, {weights}")
                ready.append((total, total.pair(tap, product)))
            for total, part in ready:
                if part:
                    total.accumulate(part)
        for pointer in inputs:
            pointer.advance(self.step)
        return sums

    def _finish(self, sums: Sequence[_Sum], table: Pointer, zero_point: str) -> str:
        asm, rescale = self.asm, self._rescale
        offset, halves = len(self._weights) * 8 * len(sums), []
        with asm.registers("", pool=VECTOR) as (spare,):
            for total in sums:
                even, odd = total.widen()
                for value in (even, odd):
                    table.load(spare, offset)
                    asm(f"vadd.i32 {value}, {value}, {spare}")
                    rescale.emit([value], spare, table, offset + VECTOR_BYTES, zero_point)
                    offset += VECTOR_BYTES + rescale.table_bytes
                rescale.interleave(asm, even, odd)
                asm.release(odd)
                halves.append(even)
            result = halves[0]
            asm(
                *(
                    f"vqmovn{side}.s16 {result}, {half}"
                    for side, half in zip("bt", halves, strict=False)
                )
            )
            asm.release(*halves[1:])
            clamp_bytes(asm, [result], spare, rescale.clamp)
        return result


def depthwise(op: DepthwiseConv2d, context: KernelContext) -> Kernel | None:
    """With a depth multiplier or a huge window, each input channel is a group of a convolution."""
    if op.depth_multiplier > 1 or op.weights[..., 0].size > _MOST_TAPS:
        return convolution(op, context)
    return Depthwise(op, context).kernel()
