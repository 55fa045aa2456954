"""The loops of operators that work along the last axis."""

from collections.abc import Iterator

from mcu_core.base.arrays import Array
from mcu_core.ir import Op
from mcu_core.ir.analysis.overlap import elementwise_lead
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.assembly import Assembly
from mcu_cortex_m.kernels.thumb.emit import (
    Cursor,
    Style,
    load_of,
    loop,
    pointers_of,
    temporaries,
    unrolled,
)


class Rows:
    """A function of `(input, output, table)` that works along the last axis."""

    def __init__(self, op: Op, table: Array, style: Style) -> None:
        self.op, self.style, self.constants = op, style, {"table": table}
        self.asm = Assembly(*pointers_of(op), f"const {table.dtype.name}_t *table")
        self.input, self.output = (Cursor(self.asm, x) for x in self.asm.arguments[:2])
        self.table, self.length = self.asm.arguments[2], op.input.shape[-1]
        self.steps = {self.input: op.input.itemsize, self.output: op.output.itemsize}

    def each_row(self) -> Iterator[None]:
        with loop(self.asm, self.op.input.size // self.length, *self.steps, spill=True):
            yield
            for cursor in (self.input, self.output):
                cursor.move(self.steps[cursor] * self.length)

    def each_value(self, *cursors: Cursor, most: int = 8) -> Iterator[None]:
        """The cursors pass along the row, and come back to its start."""
        for _ in unrolled(self.asm, self.length, self.style.unroll(most), *cursors):
            yield
            for cursor in cursors:
                cursor.move(self.steps[cursor])
        for cursor in cursors:
            cursor.move(-self.length * self.steps[cursor])

    def maximum(self, top: str) -> None:
        """A word at a time. The last word overlaps the one before, rather than the next row."""
        asm, source, bits = self.asm, self.input, 8 * self.steps[self.input]
        size = self.length * bits // 8
        with temporaries(asm, 2) as (word, unused):

            def keep_greater() -> None:
                asm(f"ssub{bits} {unused}, {word}, {top}", f"sel {top}, {word}, {top}")

            if size < 4:
                asm(f"{load_of(self.op.input)} {top}, {source.at()}")
                for offset in range(1, self.length):
                    asm(f"ldrsb {word}, {source.at(offset)}")
                    keep_greater()
            else:
                asm(f"ldr {top}, {source.at(size - 4)}")
                for _ in unrolled(asm, (size - 1) // 4, self.style.unroll(8), source):
                    asm(f"ldr {word}, {source.at()}")
                    source.move(4)
                    keep_greater()
                source.move(-((size - 1) // 4) * 4)
                for shift in (16, 8)[: 16 // bits]:
                    asm(f"lsr {word}, {top}, #{shift}")
                    keep_greater()
        asm(f"sxt{'b' if bits == 8 else 'h'} {top}, {top}")

    def kernel(self) -> Kernel:
        kind = self.op.kind
        function = self.style.finish(self.asm, kind, f"{kind} of rows of {self.length} values.")
        call = function.call("input0", "output0", "table")
        return self.style.kernel(
            kind,
            [function],
            call,
            self.constants,
            overlap={0: elementwise_lead(self.op.input, self.op.output)},
        )
