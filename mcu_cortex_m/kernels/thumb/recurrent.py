"""LSTM and GRU. The function does one step of one sample, a hidden unit at a time.

Scratch holds the centred input and the previous hidden state as halfwords, so that both
projections are the same loop. The constants are one stream, which holds for each unit and
projection the gates' biases, their weights, and any rescales that differ between units.
"""

from collections.abc import Sequence

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Gru, Lstm, Projection
from mcu_core.ir.analysis.geometry import round_up
from mcu_core.ir.ops.recurrent import SIGMOID_TABLE, TANH_TABLE
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.assembly import Assembly, Slot
from mcu_cortex_m.kernels.thumb.emit import (
    Cursor,
    Style,
    as_words,
    for_each,
    loop,
    temporaries,
    unrolled,
)
from mcu_cortex_m.kernels.thumb.requantize import rescale, rescale_by, saturate

# Where each table's entry for zero is, in bytes.
_SIGMOID = SIGMOID_TABLE.size - 1
_TANH = _SIGMOID + SIGMOID_TABLE.nbytes
_DEPTH = 4


def recurrent(op: Lstm | Gru, style: Style) -> Kernel | None:
    scales = [
        op.rescale,
        op.to_hidden,
        *((op.to_cell, op.from_cell) if isinstance(op, Lstm) else ()),
    ]
    if op.input.dtype != "int8" or op.output.dtype != "int8" or any(s.per_channel for s in scales):
        return None
    writer = _Step(op, style)
    writer.emit()
    steps, batch, inputs = op.input.shape
    units = writer.units
    function = style.finish(writer.asm, op.kind, f"{op.kind} step, {inputs} to {units} values.")
    row = f"({f'({steps - 1} - step)' if op.reverse else 'step'} * {batch} + sample)"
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
    constants = {"stream": writer.stream(), "tables": np.concatenate([SIGMOID_TABLE, TANH_TABLE])}
    scratch_bytes = writer.hidden_offset + 2 * round_up(units, _DEPTH)
    return style.kernel(
        op.kind, [function], "\n".join(lines), constants, scratch_bytes=scratch_bytes
    )


class _Step:
    def __init__(self, op: Lstm | Gru, style: Style) -> None:
        self.op, self.style = op, style
        self.units = op.output.shape[-1]
        self.gates = len(op.from_input.weights) // self.units
        self.hidden_offset = 2 * round_up(op.input.shape[-1], _DEPTH)
        states = ("int16_t *hidden", "int16_t *cell")[: len(op.inputs) - 1]
        self.asm = Assembly(
            *("const int8_t *input", "int8_t *output", "const int32_t *stream", "void *scratch"),
            *("const int16_t *tables", *states),
        )

    def stream(self) -> Array:
        parts = []
        for projection in (self.op.from_input, self.op.from_hidden):
            weights = np.pad(
                projection.weights, ((0, 0), (0, -projection.weights.shape[1] % _DEPTH))
            )
            # [unit, step, gate, byte]. `sxtb16` takes bytes 0 and 2 together.
            blocks = weights.reshape(self.gates, self.units, -1, _DEPTH).transpose(1, 2, 0, 3)
            parts += [as_words(projection.bias.reshape(self.gates, -1).T)]
            parts += [as_words(blocks[..., [0, 2, 1, 3]] if self.style.dsp else blocks, "i1")]
            if (scale := projection.rescale).per_channel:
                words = [scale.multiplier, np.maximum(scale.shift, 0), np.maximum(-scale.shift, 0)]
                parts += [as_words(np.reshape(words, (3, self.gates, -1)).T)]
        return np.hstack(parts).ravel()

    def emit(self) -> None:
        asm, op = self.asm, self.op
        source, output, stream, scratch = asm.arguments
        self.output, self.scratch = asm.slot(output), asm.slot(scratch)
        self.constants = Cursor(asm, stream)
        self.states: list[Slot] = []
        for index in range(len(op.inputs) - 1):
            asm.load_argument(output, 5 + index)
            self.states.append(asm.slot(output))
        self._widen(source, scratch, "ldrsb", 1, op.input.shape[-1], op.input.zero_point)
        asm(f"ldr {source}, {self.states[0]}", f"ldr {scratch}, {self.scratch}")
        asm.advance(scratch, self.hidden_offset)
        self._widen(source, scratch, "ldrsh", 2, self.units, 0)
        asm.release(source, output, scratch)
        self.tables = asm.take("tables")
        asm.load_argument(self.tables, 4)

        with (
            loop(asm, self.units, self.constants, spill=True),
            temporaries(asm, self.gates) as sums,
        ):
            self._project(op.from_input, 0, sums)
            from_input = [asm.slot(register) for register in sums]
            self._project(op.from_hidden, self.hidden_offset, sums)
            with temporaries(asm, 3) as (pointer, value, spare):
                if isinstance(op, Lstm):
                    self._lstm_unit(op, sums, from_input, pointer, value, spare)
                else:
                    self._gru_unit(sums, from_input, pointer, value, spare)
                asm(f"strh {value}, [{pointer}], #2", f"str {pointer}, {self.states[0]}")
                rescale_by(asm, value, op.rescale, spare)
                asm(f"ssat {value}, #16, {value}")
                asm.advance(value, op.output.zero_point)
                saturate(asm, value, 0, op.clamp)
                asm(f"ldr {pointer}, {self.output}", f"strb {value}, [{pointer}], #1")
                asm(f"str {pointer}, {self.output}")

    def _widen(self, source: str, target: str, load: str, size: int, count: int, zero: int) -> None:
        with temporaries(self.asm, 1) as (value,):
            for _ in unrolled(self.asm, count, self.style.unroll(4)):
                self.asm(f"{load} {value}, [{source}], #{size}")
                self.asm.advance(value, -zero)
                self.asm(f"strh {value}, [{target}], #2")

    def _project(self, projection: Projection, offset: int, sums: Sequence[str]) -> None:
        """Past a vector's end, zero weights meet whatever scratch holds."""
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
            for total in sums:
                if projection.rescale.per_channel:
                    self.constants.take_words([multiplier, left, right])
                    asm(f"lsl {total}, {total}, {left}")
                    rescale(asm, total, multiplier, right, spare)
                else:
                    rescale_by(asm, total, projection.rescale, spare)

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

    def _lstm_unit(
        self,
        op: Lstm,
        gates: Sequence[str],
        from_input: Sequence[Slot],
        pointer: str,
        value: str,
        spare: str,
    ) -> None:
        """Leaves the hidden state in `value`, and its address in `pointer`."""
        asm = self.asm
        admit, forget, candidate, emit = gates
        for gate, slot in zip(gates, from_input, strict=True):
            self._gate(gate, slot, _TANH if gate == candidate else _SIGMOID, spare)
        asm(f"mul {admit}, {admit}, {candidate}")
        rescale_by(asm, admit, op.to_cell, spare)
        asm(f"ldr {pointer}, {self.states[1]}", f"ldrsh {value}, [{pointer}]")
        self._q15_product(value, forget)
        self._saturating_add(value, admit)
        asm(f"ssat {value}, #16, {value}", f"strh {value}, [{pointer}], #2")
        asm(f"str {pointer}, {self.states[1]}")
        rescale_by(asm, value, op.from_cell, spare)
        self._activate(value, _TANH)
        asm(f"mul {value}, {value}, {emit}")
        self._to_hidden(value, spare)
        asm(f"ldr {pointer}, {self.states[0]}")

    def _gru_unit(
        self, gates: Sequence[str], from_input: Sequence[Slot], pointer: str, value: str, spare: str
    ) -> None:
        """Leaves the hidden state in `value`, and its address in `pointer`."""
        asm = self.asm
        reset, update, fresh = gates
        self._gate(reset, from_input[0], _SIGMOID, spare)
        self._gate(update, from_input[1], _SIGMOID, spare)
        asm(f"lsl {reset}, {reset}, #16")
        rescale(asm, fresh, reset, "#0", spare)
        self._gate(fresh, from_input[2], _TANH, spare)
        self._to_hidden(fresh, spare)
        asm(f"ldr {pointer}, {self.states[0]}", f"ldrsh {value}, [{pointer}]")
        asm(f"sub {value}, {value}, {fresh}")
        self._q15_product(value, update)
        asm(f"add {value}, {value}, {fresh}")

    def _gate(self, value: str, from_input: Slot, table: int, spare: str) -> None:
        self.asm(f"ldr {spare}, {from_input}")
        self._saturating_add(value, spare)
        self._activate(value, table)

    def _activate(self, value: str, table: int) -> None:
        with temporaries(self.asm, 2) as (below, above):
            self.asm(
                f"ssat {value}, #16, {value}",
                f"asr {above}, {value}, #8",
                f"add {above}, {self.tables}, {above}, lsl #1",
                f"uxtb {value}, {value}",
                f"ldrsh {below}, [{above}, #{table}]",
                f"ldrsh {above}, [{above}, #{table + 2}]",
                f"sub {above}, {above}, {below}",
                f"mul {value}, {value}, {above}",
                f"asrs {value}, {value}, #8",
                f"adc {value}, {value}, {below}",
            )

    def _q15_product(self, value: str, factor: str) -> None:
        """The last bit shifted out rounds it."""
        self.asm(f"mul {value}, {value}, {factor}", f"asrs {value}, {value}, #15")
        self.asm(f"adc {value}, {value}, #0")

    def _saturating_add(self, value: str, other: str) -> None:
        """A sum that overflows is halved, which leaves it far outside int16."""
        if self.style.dsp:
            self.asm(f"qadd {value}, {value}, {other}")
        else:
            self.asm(f"adds {value}, {value}, {other}", "it vs", f"rrxvs {value}, {value}")

    def _to_hidden(self, value: str, spare: str) -> None:
        rescale_by(self.asm, value, self.op.to_hidden, spare)
        self.asm(f"ssat {value}, #16, {value}")
