"""Depthwise convolution, on 16 channels at a time with 16-bit arithmetic, or on 8 with 32-bit.

Two products of int8 fit in int16, but their sum over a window does not. So each half of the lanes
keeps the sum modulo 2**16 and a rough sum in 256ths, which together give the exact int32.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence

from mcu_core.ir import DepthwiseConv2d
from mcu_core.ir.ops.wide import WideDepthwiseConv2d
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.assembly import LOW, Assembly
from mcu_cortex_m.kernels.helium.blocks import Temporaries, scheduled
from mcu_cortex_m.kernels.helium.channelwise import Channelwise
from mcu_cortex_m.kernels.helium.convolution import convolution
from mcu_cortex_m.kernels.helium.endings import Ending, Int8Ending, WideEnding
from mcu_cortex_m.kernels.helium.rescale import clamp_lanes, lanes_of
from mcu_cortex_m.kernels.helium.sweep import geometry_of
from mcu_cortex_m.kernels.helium.vectors import GENERAL, Count, Pointer, fast_loop

# The rough sum is off by at most 128 a pair, and by one product that it leaves out. With no more
# taps than this, that stays below the 2**15 that would make the top half ambiguous.
_MOST_TAPS = 128
_MOST_ROW_POINTERS = 5

# Emits the loads of one tap, in these forms, and gives the pixels' and the weights' vectors.
LoadTap = Callable[[int, str, str], tuple[str, str]]


class _Depthwise(Channelwise):
    """A block's table has the weights of each tap, then the constants of each vector of sums."""

    def __init__(
        self, op: DepthwiseConv2d | WideDepthwiseConv2d, context: KernelContext, ending: Ending
    ) -> None:
        super().__init__(op, geometry_of(op), context, op.input.zero_point)
        self._weights, self._ending = op.weights.reshape(-1, op.weights.shape[-1]), ending
        self._rough_scale = ""

    @abstractmethod
    def sums(self, new: Temporaries, load: LoadTap, width: int) -> list[Callable[[], list[str]]]:
        """Emits the products. For each eight channels, gives what emits their even and odd sums."""

    def table(self, channels: Sequence[int]) -> bytes:
        halves = [channels[::2], channels[1::2]] if len(channels) == 16 else [channels]
        parts = [lanes_of(tap, channels, "int8") for tap in self._weights]
        for lanes in (half[parity::2] for half in halves for parity in range(2)):
            parts += [self._ending.bias_table(lanes), self._ending.table(lanes)]
        return b"".join(parts)

    def block(self, window: str, table: str, output: str, used: int, count: Count) -> None:
        asm, tiling, height = self.asm, self.tiling, self.tiling.geometry.rows.size
        pointers, width = height if height <= _MOST_ROW_POINTERS else 1, self.width(used)
        with (
            asm.registers(*["row"] * pointers, pool=LOW) as rows,
            asm.registers("1/256", "zero point", pool=GENERAL) as (self._rough_scale, zero_point),
        ):
            asm.constant(self._rough_scale, 2**15 // 256)
            asm.constant(zero_point, self._ending.zero_point)
            for index, row in enumerate(rows):
                asm.add(row, window, index * tiling.pitch)
            inputs = [Pointer(asm, row, self.alignment) for row in rows]
            constants, target = Pointer(asm, table), self.output_pointer(output)

            def load(tap: int, pixel_form: str, weight_form: str) -> tuple[str, str]:
                y, x = divmod(tap, tiling.geometry.columns.size)
                row, pixels, weights = y % len(inputs), new(), new()
                inputs[row].load(pixels, (y - row) * tiling.pitch + x * tiling.tap_step, pixel_form)
                constants.load(weights, tap * width, weight_form)
                return pixels, weights

            everything = [*inputs, constants, target]
            with (
                fast_loop(asm, count),
                scheduled(asm, everything, self.effort, looping=True) as new,
            ):
                sums = self.sums(new, load, width)
                for pointer in inputs:
                    pointer.advance(self.step)
                self.store(self._finish(new, sums, constants, zero_point), target, used)

    def _finish(
        self,
        new: Temporaries,
        sums: Sequence[Callable[[], list[str]]],
        table: Pointer,
        zero_point: str,
    ) -> str:
        asm, ending, spare = self.asm, self._ending, new()
        offset, halves = len(self._weights) * 8 * len(sums), []
        for widen in sums:
            even, odd = widen()
            for value in (even, odd):
                ending.add_bias([value], spare, table, offset)
                ending.emit([value], spare, table, offset + ending.bias_bytes, zero_point)
                offset += ending.bias_bytes + ending.table_bytes
            ending.interleave(asm, even, odd)
            halves.append(even)
        for side, half in zip("bt", halves if ending.output_bytes == 1 else [], strict=False):
            asm(f"vqmovn{side}.s16 {halves[0]}, {half}")
        clamp_lanes(asm, halves[:1], spare, ending.clamp, 8 * ending.output_bytes)
        return halves[0]


class _Sum:
    """The running sums of eight channels. Products are added in pairs, from `pair_from` on."""

    def __init__(
        self, asm: Assembly, new: Temporaries, rough_scale: str, pair_from: int, taps: int
    ) -> None:
        self._asm, self._new, self._scale = asm, new, rough_scale
        self._pairs = range(pair_from, taps - 1)
        self.waiting = self._wrapped = self._rough = ""
        # One unpaired product can stay out of the rough sum.
        self._may_skip = taps > 2

    def add(self, tap: int, part: str) -> None:
        asm, single = self._asm, not self.waiting
        if single and tap in self._pairs:
            self.waiting = part
            return
        if not single:
            asm(f"vadd.i16 {part}, {part}, {self.waiting}")
            self.waiting = ""
        if single and self._may_skip:
            self._may_skip = False
        elif self._rough:
            asm(f"vqrdmlah.s16 {self._rough}, {part}, {self._scale}")
        else:
            self._rough = self._new()
            asm(f"vrshr.s16 {self._rough}, {part}, #8")
        if self._wrapped:
            asm(f"vadd.i16 {self._wrapped}, {self._wrapped}, {part}")
        else:
            self._wrapped = part

    def widen(self) -> list[str]:
        """The int32 sums of the even and the odd lanes."""
        low, top, spare = self._wrapped, self._rough, self._new()
        self._asm(
            f"vshr.u16 {spare}, {low}, #8",
            f"vsub.i16 {top}, {top}, {spare}",
            f"vrshr.s16 {top}, {top}, #8",
            f"vmov {spare}, {low}",
            f"vsli.32 {low}, {top}, #16",
            f"vsri.32 {top}, {spare}, #16",
        )
        return [low, top]


class _Int8Depthwise(_Depthwise):
    widths = (8, 16)

    def sums(self, new: Temporaries, load: LoadTap, width: int) -> list[Callable[[], list[str]]]:
        """The halves pair their taps in turn, so that only one product waits at any time."""
        form, verbs = ("", ["vmullb.s8", "vmullt.s8"]) if width == 16 else ("b.s16", ["vmul.i16"])
        taps = len(self._weights)
        sums = [_Sum(self.asm, new, self._rough_scale, half, taps) for half in range(len(verbs))]
        for tap in range(taps):
            pixels, weights = load(tap, form, form)
            halves = sorted(zip(sums, verbs, strict=True), key=lambda half: not half[0].waiting)
            products = [new() for _ in halves]
            for (_, verb), product in zip(halves, products, strict=True):
                self.asm(f"{verb} {product}, {pixels}, {weights}")
            for (total, _), product in zip(halves, products, strict=True):
                total.add(tap, product)
        return [total.widen for total in sums]


class _WideDepthwise(_Depthwise):
    widths = (8,)

    def sums(self, new: Temporaries, load: LoadTap, width: int) -> list[Callable[[], list[str]]]:
        sums = [new(), new()]
        for tap in range(len(self._weights)):
            pixels, weights = load(tap, "b.s16" if self.input_bytes == 1 else "", "b.s16")
            for total, side in zip(sums, "bt", strict=True):
                product = new() if tap else total
                self.asm(f"vmull{side}.s16 {product}, {pixels}, {weights}")
                self.asm(*[f"vadd.i32 {total}, {total}, {product}"] * bool(tap))
        return [lambda: sums]


def depthwise(op: DepthwiseConv2d | WideDepthwiseConv2d, context: KernelContext) -> Kernel | None:
    """Where these kernels do not apply, each input channel is a group of a convolution."""
    taps = op.weights.reshape(-1, op.weights.shape[-1])
    if op.depth_multiplier > 1 or len(taps) > _MOST_TAPS:
        return convolution(op, context)
    if isinstance(op, WideDepthwiseConv2d):
        ending = WideEnding.of(op)
        simple = ending.exact and not ending.outgrows_int32
        return _WideDepthwise(op, context, ending).kernel() if simple else convolution(op, context)
    # Two products of -128 and -128 are the one pair that int16 cannot hold.
    if ((taps[1:] == -128) & (taps[:-1] == -128)).any():
        return convolution(op, context)
    return _Int8Depthwise(op, context, Int8Ending(op, compact=context.optimize == "size")).kernel()
