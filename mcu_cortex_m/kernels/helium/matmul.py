"""Products of two activations: a row of the left against four rows of the right at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from mcu_core.ir import Matmul
from mcu_core.ir.ops.wide import WideMatmul, reduced_multiplier
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.assembly import CORE, VECTOR, Assembly
from mcu_cortex_m.kernels.helium.blocks import effort_for, scheduled
from mcu_cortex_m.kernels.helium.rescale import Scalars
from mcu_cortex_m.kernels.helium.vectors import (
    OVERRUN,
    Pointer,
    gather_sums,
    lane_loop,
    mask_lanes,
    splat,
    strided_loop,
)

_SUMS = ("r4", "r6", "r8", "r10")
# A row of the left stays in registers if it fits so many.
_MOST_KEPT = 2


class _Product(ABC):
    """The loops. A short row of the left is loaded once, with zeros in the lanes past its end."""

    def __init__(self, op: Matmul | WideMatmul, context: KernelContext, lanes: int) -> None:
        self.op, self.context, self.lanes, self.depth = op, context, lanes, op.input.shape[-1]
        self.asm = asm = Assembly("const void *left", "const void *right", "void *output")
        self.sizes = [tensor.itemsize for tensor in (*op.inputs, op.output)]
        self.left, self.right, self.output = map(Pointer, [asm] * 3, asm.arguments, self.sizes)
        for register in _SUMS:
            asm.take("sum", [register])
        vectors = -(-self.depth // lanes)
        self.kept = [asm.take("", VECTOR[3:]) for _ in range(vectors * (vectors <= _MOST_KEPT))]

    @abstractmethod
    def start_row(self) -> None: ...

    @abstractmethod
    def tile(self, count: int) -> None:
        """Writes `count` outputs, and moves the output and the right past them."""

    def load(self, side: int, vector: str, index: int) -> None:
        """Loads from the element `index` on, of the left (0) or the right (1)."""
        widens = self.lanes == 8 and self.sizes[side] == 1
        (self.left, self.right)[side].load(vector, index * self.sizes[side], "b.s16" * widens)

    def keep_left(self, centre: str) -> None:
        for index, vector in enumerate(self.kept):
            self.load(0, vector, index * self.lanes)
            if self.op.input.zero_point:
                self.asm(f"vsub.i16 {vector}, {vector}, {centre}")
        self.left.advance(0)
        if self.depth % self.lanes:
            mask_lanes(self.asm, self.depth % self.lanes, 16, ["lr"])
            self.asm("vmov.i32 q0, #0", f"vpsel {self.kept[-1]}, {self.kept[-1]}, q0")

    @contextmanager
    def along_rows(self, *, with_right: bool = True) -> Iterator[None]:
        """A loop over the vectors of a row, which leaves the pointers where they were."""
        pointers = [self.left, self.right][: 1 + with_right]
        steps = [(p, 0, self.lanes * size) for p, size in zip(pointers, self.sizes, strict=False)]
        with lane_loop(self.asm, self.depth, self.lanes, steps):
            yield
        self.left.advance(0)

    def kernel(self) -> Kernel:
        op, asm, (batch, rows, columns) = self.op, self.asm, self.op.output.shape
        left_row, right_row = (self.depth * size for size in self.sizes[:2])
        with self._repeat(batch):
            with self._repeat(rows):
                self.start_row()
                if columns >= 4:
                    with (
                        strided_loop(asm, columns // 4, [], inner=True)
                        if self.kept
                        else self._repeat(columns // 4)
                    ):
                        self.tile(4)
                if columns % 4:
                    self.tile(columns % 4)
                self.left.advance(left_row)
                self.right.advance(-columns * right_row)
            if batch > 1:
                self.left.advance(-rows * left_row if op.inputs[0].shape[0] == 1 else 0)
                self.right.advance(columns * right_row if op.inputs[1].shape[0] > 1 else 0)
        summary = f"matmul: {batch} times {rows}x{self.depth} by {self.depth}x{columns}"
        function = asm.finish(f"{self.context.prefix}helium_{op.kind}", summary)
        arguments = ("input0", "input1", "output0")
        return function.kernel(f"helium_{op.kind}", *arguments, overread=OVERRUN)

    def _repeat(self, count: int) -> AbstractContextManager[None]:
        return self.asm.repeat(count, "", ["lr"], spill=True)


class _Int8Product(_Product):
    """The right stays as it is stored. What its zero point adds is the same for a whole row.

    Short rows of the left are widened and centred. In long ones, bytes stay bytes: the left's zero
    point is a second factor of the right, or if it is -128, both sides become unsigned.
    """

    def __init__(self, op: Matmul, context: KernelContext) -> None:
        super().__init__(op, context, 8 if op.input.shape[-1] <= 8 * _MOST_KEPT else 16)
        asm, (self._left_zero, self._right_zero) = self.asm, (t.zero_point for t in op.inputs)
        if self.lanes == 16:
            asm.release(*self.kept)
            self.kept = []
        self._row_term = asm.take("what the right's zero point adds", ["r3"])
        scalars = Scalars(asm)
        self._finish = scalars.finish(op, "q0")
        self._unsigned = self.lanes == 16 and self._left_zero == -128
        if self.kept:
            self._centre = scalars.word(self._left_zero)
        else:
            splat(asm, asm.take("", ["q3"]), -self._left_zero, 8)

    def start_row(self) -> None:
        asm, total = self.asm, _SUMS[0]
        if self.kept:
            self.keep_left(self._centre)
            asm(*(f"vaddv{'a' * bool(i)}.s16 {total}, {x}" for i, x in enumerate(self.kept)))
        else:
            asm.constant(total, -self.depth * self._left_zero)
            with self.along_rows(with_right=False):
                self.load(0, "q0", 0)
                asm(f"vaddva.s8 {total}, q0")
        asm.constant(self._row_term, -self._right_zero - 128 * self._unsigned)
        asm(f"mul {self._row_term}, {self._row_term}, {total}")

    def tile(self, count: int) -> None:
        asm = self.asm
        if not self.kept:
            self._long_sums(count)
        with scheduled(asm, [self.right, self.output], effort_for(self.op)) as new:
            for index, total in enumerate(_SUMS[:count]):
                for k, left in enumerate(self.kept):
                    self.load(1, right := new(), index * self.depth + 8 * k)
                    asm(f"vmladav{'a' * bool(k)}.s16 {total}, {left}, {right}")
            self.right.advance(count * self.depth)
            gather_sums(asm, values := new(), _SUMS, count)
            asm(f"vadd.i32 {values}, {values}, {self._row_term}")
            asm(*(line.replace("q0", values) for line in self._finish))
            if count < 4:
                mask_lanes(asm, count, 32, ["lr"])
            self.output.store(values, 0, "b.32", masked=count < 4)
            self.output.advance(count)

    def _long_sums(self, count: int) -> None:
        asm, sign = self.asm, "u" if self._unsigned else "s"
        asm(*(f"mov {total}, #0" for total in _SUMS[:count]))
        with self.along_rows():
            self.load(0, "q0", 0)
            asm(*["veor q0, q0, q3"] * self._unsigned)
            for index, total in enumerate(_SUMS[:count]):
                self.load(1, "q1", index * self.depth)
                if self._unsigned:
                    asm("veor q1, q1, q3")
                elif self._left_zero:
                    asm(f"vmladava.s8 {total}, q3, q1")
                asm(f"vmladava.{sign}8 {total}, q0, q1")


class _WideProduct(_Product):
    """Sums have 64 bits, and are rescaled one by one in core registers."""

    _HIGH = ("r5", "r7", "r9", "r11")

    def __init__(self, op: WideMatmul, context: KernelContext) -> None:
        super().__init__(op, context, 8)
        asm = self.asm
        for register in self._HIGH:
            asm.take("top of a sum", [register])
        scalars = Scalars(asm)
        self._multiplier = scalars.word(int(reduced_multiplier(op.rescale)[0]))
        self._centres = [
            scalars.vector(t.zero_point, 16) if t.zero_point else "" for t in op.inputs
        ]

    def start_row(self) -> None:
        if self.kept:
            self.keep_left(self._centres[0])

    def tile(self, count: int) -> None:
        asm, sums = self.asm, list(zip(_SUMS, self._HIGH, strict=True))[:count]

        def step(left: str, first: int, verb: str) -> None:
            for index, (low, high) in enumerate(sums):
                self._load_centred(1, "q1", index * self.depth + first)
                asm(f"{verb}.s16 {low}, {high}, {left}, q1")

        for k, left in enumerate(self.kept):
            step(left, 8 * k, "vmlaldava" if k else "vmlaldav")
        if not self.kept:
            asm(*(f"mov {register}, #0" for pair in sums for register in pair))
            with self.along_rows():
                self._load_centred(0, "q0", 0)
                step("q0", 0, "vmlaldava")
        self.right.advance(count * self.depth * self.sizes[1])
        for low, high in sums:
            self._rescale(low, high)

    def _load_centred(self, side: int, vector: str, index: int) -> None:
        self.load(side, vector, index)
        if self._centres[side]:
            self.asm(f"vsub.i16 {vector}, {vector}, {self._centres[side]}")

    def _rescale(self, low: str, high: str) -> None:
        asm, op, size = self.asm, self.op, self.sizes[2]
        bits, limits = 15 - int(op.rescale.shift[0]), np.iinfo(op.output.dtype)
        with asm.registers("", pool=CORE[:-1]) as (spare,):
            asm(f"umull {low}, {spare}, {low}, {self._multiplier}")
            asm(f"mla {high}, {high}, {self._multiplier}, {spare}")
            asm(*[f"asrl {low}, {high}, #{bits - 32}"] * (bits > 32))
            asm(f"srshrl {low}, {high}, #{min(bits, 32)}")
            asm.add(low, low, op.output.zero_point)
            if op.clamp == (limits.min, limits.max):
                asm(f"ssat {low}, #{8 * size}, {low}")
            for bound, keeps in zip(op.clamp, ("gt", "lt"), strict=True):
                if op.clamp != (limits.min, limits.max):
                    asm.constant(spare, bound)
                    asm(f"cmp {low}, {spare}", f"csel {low}, {low}, {spare}, {keeps}")
        asm(f"str{'b' if size == 1 else 'h'} {low}, [{self.output.register}], #{size}")


def matmul(op: Matmul | WideMatmul, context: KernelContext) -> Kernel | None:
    if op.rescale.per_channel:
        return None
    return (
        _Int8Product(op, context) if isinstance(op, Matmul) else _WideProduct(op, context)
    ).kernel()
