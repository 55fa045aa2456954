"""The loops of a recurrent layer. A call does one step of one sample, a hidden unit at a time.

Scratch holds the centred input and the previous hidden state as halfwords, so that both
projections are the same loop. The constants are one stream, which holds for each unit and
projection the gates' biases, their weights, and any rescales that differ between units.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Projection, Rescale, Rescaling, Tensor
from mcu_core.ir.analysis.geometry import round_up
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.assembly import Assembly, Slot
from mcu_cortex_m.kernels.thumb.emit import (
    Cursor,
    Style,
    as_words,
    for_each,
    load_of,
    loop,
    temporaries,
    unrolled,
)
from mcu_cortex_m.kernels.thumb.requantize import rescale, rescale_by

_DEPTH = 4


class Step(ABC):
    """The inputs of `op` are the sequence, the hidden state, and perhaps a cell."""

    tables_of_gates: Array
    reverse = False

    def __init__(
        self, op: Rescaling, projections: tuple[Projection, Projection], style: Style
    ) -> None:
        self.op, self.projections, self.style = op, projections, style
        self.units = op.output.shape[-1]
        self.gates = len(projections[0].weights) // self.units
        self.hidden_offset = 2 * round_up(op.input.shape[-1], _DEPTH)
        states = [
            f"{x.dtype}_t *{name}"
            for x, name in zip(op.inputs[1:], ("hidden", "cell"), strict=False)
        ]
        self.asm = Assembly(
            *("const int8_t *input", "int8_t *output", "const int32_t *stream", "void *scratch"),
            *(f"const {self.tables_of_gates.dtype.name}_t *tables", *states),
        )

    def kernel(self) -> Kernel:
        op, style = self.op, self.style
        self._emit()
        steps, batch, inputs = op.input.shape
        units = self.units
        function = style.finish(self.asm, op.kind, f"{op.kind} step, {inputs} to {units} values.")
        row = f"({f'({steps - 1} - step)' if self.reverse else 'step'} * {batch} + sample)"
        states = range(1, len(op.inputs))
        call = function.call(
            *(
                f"input0 + {row} * {inputs}",
                f"output0 + {row} * {units}",
                "stream",
                "scratch",
                "tables",
            ),
            *(f"output{index} + sample * {units}" for index in states),
        )
        lines = [f"memcpy(output{i}, input{i}, {op.inputs[i].nbytes});" for i in states]
        lines.append(for_each("step", steps, for_each("sample", batch, call)))
        constants = {"stream": self._stream(), "tables": self.tables_of_gates}
        scratch_bytes = self.hidden_offset + 2 * round_up(units, _DEPTH)
        return style.kernel(
            op.kind, [function], "\n".join(lines), constants, scratch_bytes=scratch_bytes
        )

    @abstractmethod
    def _unit(
        self, sums: Sequence[str], from_input: Sequence[Slot], pointer: str, value: str, spare: str
    ) -> None:
        """From the gates' two projections, stores the states, and leaves the output in `value`."""

    def _stream(self) -> Array:
        parts = []
        for projection in self.projections:
            weights = np.pad(
                projection.weights, ((0, 0), (0, -projection.weights.shape[1] % _DEPTH))
            )
            # [unit, step, gate, byte]. `sxtb16` takes bytes 0 and 2 together.
            blocks = weights.reshape(self.gates, self.units, -1, _DEPTH).transpose(1, 2, 0, 3)
            parts += [as_words(projection.bias.reshape(self.gates, -1).T)]
            parts += [as_words(blocks[..., [0, 2, 1, 3]] if self.style.dsp else blocks, "i1")]
            if (scale := projection.rescale).multiplier.size > self.gates:
                words = [scale.multiplier, np.maximum(scale.shift, 0), np.maximum(-scale.shift, 0)]
                parts += [as_words(np.reshape(words, (3, self.gates, -1)).T)]
        return np.hstack(parts).ravel()

    def _emit(self) -> None:
        asm, op = self.asm, self.op
        source, output, stream, scratch = asm.arguments
        self.output, self.scratch = asm.slot(output), asm.slot(scratch)
        self.constants = Cursor(asm, stream)
        self.states: list[Slot] = []
        for index in range(len(op.inputs) - 1):
            asm.load_argument(output, 5 + index)
            self.states.append(asm.slot(output))
        self._widen(source, scratch, op.input)
        asm(f"ldr {source}, {self.states[0]}", f"ldr {scratch}, {self.scratch}")
        asm.advance(scratch, self.hidden_offset)
        self._widen(source, scratch, op.inputs[1])
        asm.release(source, output, scratch)
        self.tables = asm.take("tables")
        asm.load_argument(self.tables, 4)

        with (
            loop(asm, self.units, self.constants, spill=True),
            temporaries(asm, self.gates) as sums,
        ):
            self._project(self.projections[0], 0, sums)
            from_input = [asm.slot(register) for register in sums]
            self._project(self.projections[1], self.hidden_offset, sums)
            with temporaries(asm, 3) as (pointer, value, spare):
                self._unit(sums, from_input, pointer, value, spare)
                asm(f"ldr {pointer}, {self.output}", f"strb {value}, [{pointer}], #1")
                asm(f"str {pointer}, {self.output}")

    def _widen(self, source: str, target: str, tensor: Tensor) -> None:
        with temporaries(self.asm, 1) as (value,):
            for _ in unrolled(self.asm, tensor.shape[-1], self.style.unroll(4)):
                self.asm(f"{load_of(tensor)} {value}, [{source}], #{tensor.itemsize}")
                self.asm.advance(value, -tensor.zero_point)
                self.asm(f"strh {value}, [{target}], #2")

    def _project(self, projection: Projection, offset: int, sums: Sequence[str]) -> None:
        """Past a vector's end, zero weights meet whatever scratch holds.

        The projection has a rescale for all rows, for each gate, or for each row.
        """
        asm, steps = self.asm, -(-projection.weights.shape[1] // _DEPTH)
        self.constants.take_words(sums)
        with temporaries(asm, 6) as (pointer, *free):
            asm(f"ldr {pointer}, {self.scratch}")
            asm.advance(pointer, offset)
            vector = Cursor(asm, pointer)
            multiply = self._multiply_pairs if self.style.dsp else self._multiply_singly
            for _ in unrolled(asm, steps, self.style.unroll(4), vector, self.constants):
                multiply(vector, sums, free)
        with temporaries(asm, 4) as (spare, multiplier, left, right):
            for gate, total in enumerate(sums):
                if projection.rescale.multiplier.size > self.gates:
                    self.constants.take_words([multiplier, left, right])
                    asm(f"lsl {total}, {total}, {left}")
                    rescale(asm, total, multiplier, right, spare)
                else:
                    scales = projection.rescale.for_channels(self.gates)
                    own = Rescale(scales.multiplier[gate:][:1], scales.shift[gate:][:1])
                    rescale_by(asm, total, own, spare)

    def _multiply_pairs(self, vector: Cursor, sums: Sequence[str], free: Sequence[str]) -> None:
        values, halves = free[:2], free[4]
        vector.take_words(values)
        for first in range(0, len(sums), 2):
            totals = sums[first : first + 2]
            words = free[2 : 2 + len(totals)]
            self.constants.take_words(words)
            for total, word in zip(totals, words, strict=True):
                for value, rotation in zip(values, ("", ", ror #8"), strict=True):
                    self.asm(f"sxtb16 {halves}, {word}{rotation}")
                    self.asm(f"smlad {total}, {value}, {halves}, {total}")

    def _multiply_singly(self, vector: Cursor, sums: Sequence[str], free: Sequence[str]) -> None:
        value, *weights = free[: 1 + len(sums)]
        for index in range(_DEPTH):
            self.asm(f"ldrsh {value}, {vector.at(2 * index)}")
            for gate, weight in enumerate(weights):
                self.asm(f"ldrsb {weight}, {self.constants.at(_DEPTH * gate + index)}")
            self.asm(*(f"mla {t}, {value}, {w}, {t}" for t, w in zip(sums, weights, strict=True)))
        vector.move(2 * _DEPTH)
        self.constants.move(_DEPTH * len(sums))
