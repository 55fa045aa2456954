"""The loops of an operator that makes each output from one value of each input."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from mcu_core.base.arrays import Array
from mcu_core.ir import Op
from mcu_core.ir.analysis.overlap import elementwise_lead
from mcu_core.ir.analysis.strides import LoopAxis, merged_axes, strides_of
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.assembly import Assembly
from mcu_cortex_m.kernels.thumb.emit import (
    Cursor,
    Style,
    load_of,
    nested_loops,
    store_of,
    temporaries,
    unrolled,
)


class Combiner(ABC):
    """`constants` are tables, and `words` stay in registers.

    If `channel_bytes` is set, the first table has so many for each channel, and a cursor.
    """

    unroll = 16
    channel_bytes = 0

    def __init__(self, op: Op, style: Style) -> None:
        self.op, self.style = op, style
        self.loads = [load_of(tensor) for tensor in op.inputs]
        self.zero_points = [tensor.zero_point for tensor in op.inputs]
        self.constants: dict[str, Array] = {}
        self.words: list[int] = []

    @property
    def parameters(self) -> list[str]:
        return [f"const {table.dtype.name}_t *{name}" for name, table in self.constants.items()]

    def emit(
        self, asm: Assembly, cursors: Sequence[Cursor], tables: Sequence[str], axes: list[LoopAxis]
    ) -> None:
        """The cursors point at the inputs and the output. A single loop leaves them moved."""
        self.cursors, (count, steps) = cursors, axes[-1]
        output = cursors[len(self.loads)]
        with (
            temporaries(asm, len(self.loads) + 1) as (*values, spare),
            temporaries(asm, len(self.words)) as words,
        ):
            for register, value in zip(words, self.words, strict=True):
                asm.constant(register, value)
            with nested_loops(asm, axes, cursors):
                for _ in unrolled(asm, count, self.style.unroll(self.unroll), *cursors):
                    for load, register, cursor in zip(self.loads, values, cursors, strict=False):
                        asm(f"{load} {register}, {cursor.at()}")
                    self._combine(asm, values, spare, [*tables, *words])
                    asm(f"{store_of(self.op.output)} {values[0]}, {output.at()}")
                    for cursor, step in zip(cursors, steps, strict=True):
                        cursor.move(step)

    @abstractmethod
    def _combine(
        self, asm: Assembly, values: Sequence[str], spare: str, words: Sequence[str]
    ) -> None:
        """Leaves the output in the first value. `words` start with the tables."""

    def kernel(self) -> Kernel:
        op, style, shape = self.op, self.style, self.op.output.shape
        tensors = (*op.inputs, op.output)
        shapes = [shape if x.size == op.output.size else x.shape for x in tensors]
        strides = [
            [step * tensor.itemsize for step in strides_of(own)]
            for tensor, own in zip(tensors, shapes, strict=True)
        ]
        if self.channel_bytes:
            strides.append([0] * (len(shape) - 1) + [self.channel_bytes])
        axes = merged_axes(shape, strides) or [(1, (0,) * len(strides))]
        names = [*(f"input{index}" for index in range(len(op.inputs))), "output0"]
        pointers = [f"const {x.dtype}_t *{name}" for x, name in zip(op.inputs, names, strict=False)]
        asm = Assembly(*pointers, f"{op.output.dtype}_t *output", *self.parameters)
        registers = list(asm.arguments)
        if len(asm.parameters) > len(registers):
            registers.append(asm.take(""))
            asm.load_argument(registers[-1], 4)
        cursors = [Cursor(asm, register) for register in registers[: len(strides)]]
        self.emit(asm, cursors, registers[len(strides) :], axes)
        function = style.finish(asm, op.kind, f"{op.kind} of {op.output.size} values.")
        overlap = {
            index: elementwise_lead(tensor, op.output)
            for index, tensor in enumerate(op.inputs)
            if tensor.size == op.output.size
        }
        call = function.call(*names, *self.constants)
        return style.kernel(op.kind, [function], call, self.constants, overlap=overlap)
