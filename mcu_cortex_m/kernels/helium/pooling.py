"""Pools, and reductions, which are pools with one window to a row."""

from collections.abc import Callable, Sequence

from mcu_core.ir import AvgPool, MaxPool, Pool, ReduceMax, ReduceSum
from mcu_core.ir.analysis.geometry import Axis, Geometry
from mcu_core.ir.analysis.strides import LoopAxis, merged_axes
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.assembly import LOW
from mcu_cortex_m.kernels.helium.channelwise import Channelwise
from mcu_cortex_m.kernels.helium.elementwise import is_vectorizable
from mcu_cortex_m.kernels.helium.rescale import Scalars
from mcu_cortex_m.kernels.helium.vectors import (
    Count,
    Pointer,
    fast_loop,
    nested_loops,
    splat,
    strided_loop,
)

_MOST_TAPS_IN_16_BITS = 256
# A multiplier just above 1/n pushes exact halves away from zero. Its excess adds at most
# 128 * n / 2**31 to a mean, which up to here is less than the 1 / (2 * n) to the next half.
_MOST_TAPS_TO_DIVIDE = 2896


class Pooling(Channelwise):
    def __init__(self, op: Pool | ReduceMax | ReduceSum, context: KernelContext) -> None:
        if isinstance(op, Pool):
            geometry = Geometry.of(op).with_long_rows()
        else:
            outer, size, inner = op.input.shape
            geometry = Geometry(1, Axis(1, 1), Axis(outer * size, outer, size, size), inner, inner)
        self._op, self._sums = op, isinstance(op, AvgPool | ReduceSum)
        self._taps = geometry.rows.size * geometry.columns.size
        self.widths = (16 if not self._sums else 8 if self._taps <= _MOST_TAPS_IN_16_BITS else 4,)
        super().__init__(op, geometry, context, -128)

    def block(self, window: str, table: str, output: str, used: int, count: Count) -> None:
        asm, geometry, bits = self.asm, self.tiling.geometry, 128 // self.widths[0]
        form, combine = (f"b.s{bits}", f"vadd.i{bits}") if self._sums else ("", "vmax.s8")
        sizes = (geometry.rows.size, geometry.columns.size)
        axes = merged_axes(sizes, [(self.tiling.pitch, self.tiling.tap_step)])
        with asm.registers("window", pool=LOW) as (register,):
            asm(f"mov {register}, {window}")
            source, scalars = Pointer(asm, register, self.alignment), Scalars(asm)
            lines = self._finish(scalars)

            def visit(offset: int, first: bool = False) -> None:
                source.load("q0" if first else "q1", offset, form)
                asm(*[f"{combine} q0, q0, q1"] * (not first))

            with fast_loop(asm, count):
                self._each_tap(source, axes, visit)
                source.advance(self.step)
                asm(*lines)
                self.store("q0", output, used)
            scalars.release()

    def _each_tap(
        self, source: Pointer, axes: Sequence[LoopAxis], visit: Callable[..., None]
    ) -> None:
        unroll = 2 if self.sweep.compact else 8
        if self._taps <= 2 * unroll:
            offsets = [0]
            for count, (step,) in axes:
                offsets = [offset + index * step for offset in offsets for index in range(count)]
            for index, offset in enumerate(offsets):
                visit(offset, first=not index)
            return
        splat(self.asm, "q0", 0 if self._sums else -128, 8)
        count, (step,) = axes[-1]
        rounds = count // unroll
        with nested_loops(axes[:-1], [source]):
            if rounds:
                with strided_loop(self.asm, rounds, [(source, 0, unroll * step)], inner=True):
                    for index in range(unroll):
                        visit(index * step)
            for index in range(rounds * unroll, count):
                visit(index * step)

    def _finish(self, scalars: Scalars) -> list[str]:
        op = self._op
        if not isinstance(op, AvgPool | ReduceSum):
            return scalars.clamp_bytes(op.clamp, "q0") if isinstance(op, MaxPool) else []
        halves = ["q0", "q1"] if self.widths == (8,) else ["q0"]
        lines = ["vmovlt.s16 q1, q0", "vmovlb.s16 q0, q0"] if self.widths == (8,) else []
        for half in halves:
            if isinstance(op, AvgPool):
                reciprocal = scalars.word(min(2**31 // self._taps + 1, 2**31 - 1))
                lines.append(f"vqrdmulh.s32 {half}, {half}, {reciprocal}")
            else:
                offset = scalars.word(self._taps * op.input.zero_point)
                lines += [f"vsub.i32 {half}, {half}, {offset}", *scalars.finish(op, half, "q2")]
        lines += ["vmovnt.i32 q0, q1"] * (len(halves) - 1)
        return lines + (scalars.clamp_bytes(op.clamp, "q0") if isinstance(op, AvgPool) else [])


def pooling(op: Pool | ReduceMax | ReduceSum, context: KernelContext) -> Kernel | None:
    if {op.input.dtype, op.output.dtype} != {"int8"} or not is_vectorizable(op):
        return None
    if isinstance(op, AvgPool):
        height, width = op.window.size
        if Geometry.of(op).padded or height * width > _MOST_TAPS_TO_DIVIDE:
            return None
    return Pooling(op, context).kernel()
