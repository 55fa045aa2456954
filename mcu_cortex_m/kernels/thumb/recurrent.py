"""LSTM and GRU: what one hidden unit makes of its gates."""

from collections.abc import Sequence

import numpy as np

from mcu_core.ir import Gru, Lstm
from mcu_core.ir.ops.recurrent import SIGMOID_TABLE, TANH_TABLE
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.assembly import Slot
from mcu_cortex_m.kernels.thumb.emit import (
    Style,
    temporaries,
)
from mcu_cortex_m.kernels.thumb.recurrent_step import Step
from mcu_cortex_m.kernels.thumb.requantize import rescale, rescale_by, saturate

# Where each table's entry for zero is, in bytes.
_SIGMOID = SIGMOID_TABLE.size - 1
_TANH = _SIGMOID + SIGMOID_TABLE.nbytes


def recurrent(op: Lstm | Gru, style: Style) -> Kernel | None:
    scales = [
        op.rescale,
        op.to_hidden,
        *((op.to_cell, op.from_cell) if isinstance(op, Lstm) else ()),
    ]
    if op.input.dtype != "int8" or op.output.dtype != "int8" or any(s.per_channel for s in scales):
        return None
    return _Step(op, style).kernel()


class _Step(Step):
    op: Lstm | Gru
    tables_of_gates = np.concatenate([SIGMOID_TABLE, TANH_TABLE])

    def __init__(self, op: Lstm | Gru, style: Style) -> None:
        super().__init__(op, (op.from_input, op.from_hidden), style)
        self.reverse = op.reverse

    def _unit(
        self, sums: Sequence[str], from_input: Sequence[Slot], pointer: str, value: str, spare: str
    ) -> None:
        asm, op = self.asm, self.op
        if isinstance(op, Lstm):
            self._lstm_unit(op, sums, from_input, pointer, value, spare)
        else:
            self._gru_unit(sums, from_input, pointer, value, spare)
        asm(f"strh {value}, [{pointer}], #2", f"str {pointer}, {self.states[0]}")
        rescale_by(asm, value, op.rescale, spare, self._reach(1 << 16))
        asm(f"ssat {value}, #16, {value}")
        asm.advance(value, op.output.zero_point)
        saturate(asm, value, 0, op.clamp)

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
        rescale_by(asm, value, op.from_cell, spare, self._reach(1 << 15))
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

    def _reach(self, reach: int) -> int:
        """Only DSP has a shorter rescale for small values."""
        return reach if self.style.dsp else 1 << 31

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
