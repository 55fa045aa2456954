"""Pools, and reductions, which are pools with one window to a row."""

from collections.abc import Callable, Sequence

from mcu_core.ir import AvgPool, Op, Pool, ReduceMax, ReduceSum
from mcu_core.ir.analysis.geometry import Axis, Geometry
from mcu_core.ir.analysis.overlap import row_lead
from mcu_core.ir.analysis.strides import LoopAxis, merged_axes
from mcu_core.ir.ops.wide import WideAvgPool, WidePool
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.assembly import LOW, Assembly
from mcu_cortex_m.kernels.helium.channelwise import Channelwise
from mcu_cortex_m.kernels.helium.elementwise import is_vectorizable
from mcu_cortex_m.kernels.helium.rescale import Scalars
from mcu_cortex_m.kernels.helium.sweep import geometry_of
from mcu_cortex_m.kernels.helium.vectors import (
    VECTOR_BYTES,
    Count,
    Pointer,
    fast_loop,
    lane_loop,
    nested_loops,
    splat,
    strided_loop,
)

Pools = Pool | WidePool | ReduceMax | ReduceSum


class Pooling(Channelwise):
    def __init__(self, op: Pools, context: KernelContext) -> None:
        if isinstance(op, Pool | WidePool):
            geometry = geometry_of(op)
        else:
            outer, size, inner = op.input.shape
            columns = Axis(outer * size, outer, size, size)
            geometry = Geometry(1, Axis(1, 1), columns, inner, inner).in_bytes(op)
        self._op, self._sums = op, isinstance(op, AvgPool | WideAvgPool | ReduceSum)
        self._taps = geometry.rows.size * geometry.columns.size
        if not self._sums:
            self.widths = (VECTOR_BYTES // op.input.itemsize,)
        else:
            self.widths = (8 if self._taps * _reach(op) <= 2**15 else 4,)
        super().__init__(op, geometry, context, -_reach(op))

    def block(self, window: str, table: str, output: str, used: int, count: Count) -> None:
        asm, geometry, bits = self.asm, self.tiling.geometry, 128 // self.widths[0]
        widens = bits > 8 * self.input_bytes
        form = f"{'b' if self.input_bytes == 1 else 'h'}.s{bits}" if widens else ""
        combine = f"vadd.i{bits}" if self._sums else f"vmax.s{bits}"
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
                self.store("q0", self.output_pointer(output), used)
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
        splat(self.asm, "q0", 0 if self._sums else -_reach(self._op), 8 * self.input_bytes)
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
        op, output_bits = self._op, 8 * self._op.output.itemsize
        if not self._sums:
            return (
                scalars.clamp_lanes(op.clamp, "q0", output_bits)
                if isinstance(op, Pool | WidePool)
                else []
            )
        halves = ["q0", "q1"] if self.widths == (8,) else ["q0"]
        lines = ["vmovlt.s16 q1, q0", "vmovlb.s16 q0, q0"] if self.widths == (8,) else []
        for half in halves:
            if isinstance(op, ReduceSum):
                offset = scalars.word(self._taps * op.input.zero_point)
                lines += [f"vsub.i32 {half}, {half}, {offset}", *scalars.finish(op, half)]
            else:
                lines += self._divide(scalars, half)
        lines += ["vmovnt.i32 q0, q1"] * (len(halves) - 1)
        if isinstance(op, Pool | WidePool):
            lines += scalars.clamp_lanes(op.clamp, "q0", output_bits)
        return lines

    def _divide(self, scalars: Scalars, value: str) -> list[str]:
        """A multiplier just above 1 / taps pushes exact halves away from zero.

        Its excess must add less to a mean than the 1 / (2 * taps) to the next half. Where 31 bits
        are too few for that, it is scaled up, and a shift does the rounding.
        """
        taps = self._taps
        if 2 * taps * taps * _reach(self._op) < 2**31:
            return [
                f"vqrdmulh.s32 {value}, {value}, {scalars.word(min(2**31 // taps + 1, 2**31 - 1))}"
            ]
        shift = (taps - 1).bit_length() - 1
        multiplier = scalars.word((2**31 << shift) // taps + 1)
        return [
            f"vqdmulh.s32 {value}, {value}, {multiplier}",
            f"vrshr.s32 {value}, {value}, #{shift}",
        ]


def _row_reduction(op: ReduceMax | ReduceSum, context: KernelContext) -> Kernel:
    """Along the last axis, where the values to combine share a vector."""
    (rows, length, _), size = op.input.shape, op.input.itemsize
    asm = Assembly("const void *input", "void *output")
    source, total, scalars = Pointer(asm, "r0", size), asm.take("total", ["r2"]), Scalars(asm)
    finish = []
    if isinstance(op, ReduceSum):
        finish = [f"vdup.32 q0, {total}", *scalars.finish(op, "q0"), f"vmov.32 {total}, q0[0]"]
    with strided_loop(asm, rows, [(source, 0, length * size)]):
        asm.constant(total, -length * op.input.zero_point if finish else -_reach(op))
        with lane_loop(asm, length, VECTOR_BYTES // size, [(source, 0, VECTOR_BYTES)]):
            source.load("q0", 0)
            asm(f"{'vaddva' if finish else 'vmaxv'}.s{8 * size} {total}, q0")
        written = op.output.itemsize
        asm(*finish, f"str{'b' if written == 1 else 'h'} {total}, [r1], #{written}")
    function = asm.finish(
        f"{context.prefix}helium_{op.kind}", f"{op.kind}: {rows} rows of {length}"
    )
    overlap = {0: row_lead(rows, length * size, written, buffered=True)}
    return function.kernel(f"helium_{op.kind}", "input0", "output0", overlap=overlap)


def _reach(op: Op) -> int:
    return 1 << 8 * op.input.itemsize - 1


def pooling(op: Pools, context: KernelContext) -> Kernel | None:
    if not {op.input.dtype, op.output.dtype} <= {"int8", "int16"} or not is_vectorizable(op):
        return None
    if isinstance(op, AvgPool | WideAvgPool):
        height, width = op.window.size
        if geometry_of(op).padded or 4 * height * width * _reach(op) >= 2**31:
            return None
    if isinstance(op, ReduceMax | ReduceSum) and op.input.shape[2] == 1:
        return _row_reduction(op, context)
    return Pooling(op, context).kernel()
