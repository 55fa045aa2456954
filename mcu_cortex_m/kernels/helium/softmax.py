"""Softmax, in three passes over each row: its maximum, the sum of its powers, and their shares."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Op, Rescale, Softmax
from mcu_core.ir.ops.wide_softmax import EXP_TABLE, RECIPROCAL_TABLE, WideSoftmax
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.assembly import Assembly
from mcu_cortex_m.kernels.helium.blocks import vector_loop
from mcu_cortex_m.kernels.helium.rescale import Scalars
from mcu_cortex_m.kernels.helium.vectors import Pointer, lane_loop

_TOP, _TOTAL = "r4", "r6"
_WORKING = ("q0", "q1", "q2", "q3")


class _Rows:
    """A function of the input, the output and some tables, which works row by row."""

    def __init__(self, op: Op, context: KernelContext, *tables: str) -> None:
        self._op, self._context, self._size = op, context, op.input.itemsize
        parameters = (f"const void *{name}" for name in tables)
        self.asm = asm = Assembly("const void *input", "void *output", *parameters)
        self.input, self.output = (Pointer(asm, r, self._size) for r in asm.arguments[:2])
        asm.take("the row's maximum", [_TOP])
        asm.take("the sum of its powers", [_TOTAL])
        self.scalars, self._length = Scalars(asm), op.input.shape[-1]

    @contextmanager
    def each_row(self) -> Iterator[None]:
        """The block starts with the maximum known, and a total of zero."""
        asm, bits = self.asm, 8 * self._size
        with asm.repeat(self._op.input.size // self._length, "rows"):
            asm.constant(_TOP, -(1 << bits - 1))
            asm.constant(_TOTAL, 0)
            with lane_loop(asm, self._length, 128 // bits, [(self.input, 0, 16)]):
                self.input.load("q0", 0)
                asm(f"vmaxv.s{bits} {_TOP}, q0")
            yield
            for pointer in (self.input, self.output):
                pointer.advance(self._length * self._size)

    def each_four(self, source: Pointer, lines: list[str], *, stores: bool) -> None:
        """Runs `lines` on q0, which holds four values of the row."""
        letter = "b" if self._size == 1 else "h"

        def body() -> None:
            source.load("q0", 0, f"{letter}.s32")
            self.asm(*lines)
            if stores:
                self.output.store("q0", 0, f"{letter}.32")

        pointers = dict.fromkeys([source, *[self.output] * stores])
        walk = [(pointer, 4 * self._size) for pointer in pointers]
        compact = self._context.optimize == "size"
        vector_loop(self._length, 4, walk, body, _WORKING, compact=compact)

    def kernel(self, **tables: Array) -> Kernel:
        op = self._op
        summary = f"{op.kind}: {op.input.size // self._length} rows of {self._length}"
        function = self.asm.finish(f"{self._context.prefix}helium_{op.kind}", summary)
        arguments = ("input0", "output0", *tables)
        return function.kernel(f"helium_{op.kind}", *arguments, constants=tables, overlap={0: 0})


def softmax(op: Softmax, context: KernelContext) -> Kernel | None:
    """The powers are in rising order, so that an input is an index from the row's own base."""
    if context.optimize == "size":
        return None  # Portable C leaves out the powers that are zero.
    rows = _Rows(op, context, "powers")
    asm, scalars = rows.asm, rows.scalars
    base, shift, scale = asm.take("base"), asm.take("shift"), asm.take("", ["q4"])
    start, slope = scalars.word(round(48 / 17 * 2**29)), scalars.word(round(-32 / 17 * 2**29))
    one, zero_point = scalars.vector(2**29), scalars.word(-128)
    power = f"vldrw.u32 q1, [{base}, q0, uxtw #2]"
    asm.add("r2", "r2", 4 * 255)
    with rows.each_row():
        asm(f"sub {base}, r2, {_TOP}, lsl #2")
        adding = [power, "vrshr.s32 q1, q1, #12", f"vaddva.u32 {_TOTAL}, q1"]
        rows.each_four(rows.input, adding, stores=False)
        asm.comment("the reciprocal of the total's mantissa, by three Newton steps")
        asm(f"clz {shift}, {_TOTAL}", f"lsl {_TOTAL}, {_TOTAL}, {shift}")
        asm(
            f"lsr {_TOTAL}, {_TOTAL}, #1", f"vdup.32 {scale}, {slope}", f"sub {shift}, {shift}, #35"
        )
        asm(f"vqrdmulh.s32 {scale}, {scale}, {_TOTAL}", f"vadd.i32 {scale}, {scale}, {start}")
        for _ in range(3):
            asm(f"vqrdmulh.s32 q0, {scale}, {_TOTAL}", f"vsub.i32 q0, {one}, q0")
            asm(f"vqrdmulh.s32 q0, q0, {scale}", "vqshl.s32 q0, q0, #2")
            asm(f"vadd.i32 {scale}, {scale}, q0")
        asm(f"vqshl.s32 {scale}, {scale}, #1")
        sharing = [power, f"vqrdmulh.s32 q0, q1, {scale}", f"vrshl.s32 q0, {shift}"]
        sharing += [f"vadd.i32 q0, q0, {zero_point}", "vqmovnb.s16 q0, q0"]
        rows.each_four(rows.input, sharing, stores=True)
    return rows.kernel(powers=op.exponentials()[::-1].astype(np.int32))


def wide_softmax(op: WideSoftmax, context: KernelContext) -> Kernel:
    """The powers wait in the output until their sum is known."""
    rows = _Rows(op, context, "powers", "reciprocals")
    asm, scalars = rows.asm, rows.scalars
    following, shift = asm.take("the next power"), asm.take("shift")
    rescale = Rescale(np.array([op.multiplier]), np.array([op.shift]))
    adding = [
        f"vsub.i32 q0, q0, {_TOP}",
        *scalars.rescale(rescale, "q0"),
        f"vadd.i32 q0, q0, {scalars.vector(65535)}",
        f"vmax.s32 q0, q0, {scalars.vector(0)}",
        # Interpolates between two entries, 128 apart.
        "vshr.u32 q1, q0, #7",
        "vldrh.s32 q2, [r2, q1, uxtw #1]",
        "vshl.i32 q0, q0, #25",
        f"vldrh.s32 q3, [{following}, q1, uxtw #1]",
        "vshr.u32 q0, q0, #1",
        "vsub.i32 q3, q3, q2",
        "vqrdmulh.s32 q0, q0, q3",
        "vadd.i32 q0, q0, q2",
        f"vaddva.s32 {_TOTAL}, q0",
    ]
    asm.add(following, "r2", 2)
    with rows.each_row():
        rows.each_four(rows.input, adding, stores=True)
        with asm.registers("entry", "slope") as (entry, slope):
            asm.comment("the total as 1 + x, and the reciprocal of that from its table")
            asm(f"clz {shift}, {_TOTAL}", f"lsl {_TOTAL}, {_TOTAL}, {shift}")
            asm(f"lsr {_TOTAL}, {_TOTAL}, #14", f"add {_TOTAL}, {_TOTAL}, #1")
            asm(f"sub {_TOTAL}, {_TOTAL}, #{2**17}", f"usat {_TOTAL}, #16, {_TOTAL}, asr #1")
            asm(f"lsr {entry}, {_TOTAL}, #7", f"add {entry}, r3, {entry}, lsl #1")
            asm(f"ldrsh {slope}, [{entry}, #2]", f"ldrsh {entry}, [{entry}]")
            asm(f"and {_TOTAL}, {_TOTAL}, #127", f"sub {slope}, {slope}, {entry}")
            asm(f"mul {slope}, {slope}, {_TOTAL}", f"add {slope}, {slope}, #64")
            asm(f"add {_TOTAL}, {entry}, {slope}, asr #7", f"sub {shift}, {shift}, #31")
        sharing = [f"vmul.i32 q0, q0, {_TOTAL}", f"vrshl.s32 q0, {shift}", "vqmovnb.s32 q0, q0"]
        rows.each_four(rows.output, sharing, stores=True)
    return rows.kernel(powers=EXP_TABLE, reciprocals=RECIPROCAL_TABLE)
