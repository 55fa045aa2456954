"""TFLite Micro's int8 LSTM: what one hidden unit makes of its gates."""

from collections.abc import Sequence

import numpy as np

from mcu_core.ir import Projection
from mcu_core.ir.ops.tflite_elementwise import SIGMOID_TABLE
from mcu_core.ir.ops.tflite_weighted import SequenceLstm
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.assembly import Slot
from mcu_cortex_m.kernels.thumb.emit import Style, temporaries
from mcu_cortex_m.kernels.thumb.recurrent_step import Step
from mcu_cortex_m.kernels.thumb.requantize import narrow, rescale_by, saturate


def sequence_lstm(op: SequenceLstm, style: Style) -> Kernel | None:
    if op.input.dtype != "int8":
        return None
    rows, bias = 4 * op.output.shape[-1], op.bias.ravel()
    from_input = Projection(op.input_weights.reshape(rows, -1), bias, op.from_input)
    from_hidden = Projection(op.hidden_weights.reshape(rows, -1), 0 * bias, op.from_hidden)
    return _Step(op, (from_input, from_hidden), style).kernel()


class _Step(Step):
    op: SequenceLstm
    # The last entry is read as the neighbour of itself.
    tables_of_gates = np.append(SIGMOID_TABLE, SIGMOID_TABLE[-1])

    def _unit(
        self, sums: Sequence[str], from_input: Sequence[Slot], pointer: str, value: str, spare: str
    ) -> None:
        asm, op = self.asm, self.op
        admit, forget, candidate, emit = sums
        for gate, slot in zip(sums, from_input, strict=True):
            asm(f"ldr {spare}, {slot}")
            self._add_as_int16(gate, spare)
            asm(f"add {gate}, {gate}, {gate}, lsl #1")
            self._activate(gate, spare, tanh=gate == candidate)
        asm(f"mul {admit}, {admit}, {candidate}")
        rescale_by(asm, admit, op.to_cell, spare)
        asm(f"ldr {pointer}, {self.states[1]}", f"ldrsh {value}, [{pointer}]")
        asm(f"mul {value}, {value}, {forget}")
        rescale_by(asm, value, op.keep_cell, spare)
        self._add_as_int16(value, admit)
        narrow(asm, value, op.cell_clamp, 16)
        asm(f"strh {value}, [{pointer}], #2", f"str {pointer}, {self.states[1]}")
        asm(f"add {value}, {value}, {value}, lsl #1")
        if op.cell_shift > 0:
            asm(f"lsl {value}, {value}, #{op.cell_shift}")
        elif op.cell_shift < 0:
            asm(f"asrs {value}, {value}, #{-op.cell_shift}", f"adc {value}, {value}, #0")
        self._activate(value, spare, tanh=True)
        asm(f"mul {value}, {value}, {emit}")
        rescale_by(asm, value, op.rescale, spare)
        asm(f"ssat {value}, #16, {value}")
        asm.advance(value, op.inputs[1].zero_point)
        saturate(asm, value, 0, op.clamp)
        asm(f"ldr {pointer}, {self.states[0]}", f"strb {value}, [{pointer}], #1")
        asm(f"str {pointer}, {self.states[0]}")

    def _add_as_int16(self, value: str, other: str) -> None:
        """Both terms saturate, and so does their sum."""
        self.asm(f"ssat {value}, #16, {value}", f"ssat {other}, #16, {other}")
        self.asm(f"add {value}, {value}, {other}", f"ssat {value}, #16, {value}")

    def _activate(self, value: str, sign: str, tanh: bool) -> None:
        """Looks up the size, and mirrors the result. Only tanh can pass the table's end."""
        asm, bits = self.asm, 8 if tanh else 9
        with temporaries(asm, 2) as (below, above):
            asm(f"asr {sign}, {value}, #31", f"eor {value}, {value}, {sign}")
            asm(f"sub {value}, {value}, {sign}")
            if tanh:
                asm(f"cmp {value}, #{255 << 8}", "it hi", f"movhi {value}, #{255 << 8}")
            asm(f"lsr {above}, {value}, #{bits}", f"add {above}, {self.tables}, {above}, lsl #1")
            asm(f"ldrh {below}, [{above}]", f"ldrh {above}, [{above}, #2]")
            asm(f"ubfx {value}, {value}, #0, #{bits}", f"sub {above}, {above}, {below}")
            asm(f"mul {value}, {value}, {above}", f"add {value}, {value}, {below}, lsl #{bits}")
        if tanh:
            asm(f"sub {value}, {value}, #{1 << 23}", f"eor {value}, {value}, {sign}")
        else:
            asm(f"eor {value}, {value}, {sign}", f"sub {value}, {value}, {sign}, lsl #25")
        asm(f"asrs {value}, {value}, #{8 if tanh else 10}", f"adc {value}, {value}, #0")
