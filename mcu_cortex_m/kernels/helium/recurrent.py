"""LSTM and GRU: a loop in C over two projections and the gates, four hidden units at a time."""

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Gru, Lstm, Tensor
from mcu_core.ir.analysis.geometry import round_up
from mcu_core.ir.ops.recurrent import SIGMOID_TABLE, TANH_TABLE
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.assembly import LOW, Assembly, Function
from mcu_cortex_m.kernels.helium.projection import over_time
from mcu_cortex_m.kernels.helium.rescale import Scalars
from mcu_cortex_m.kernels.helium.vectors import (
    VECTOR_BYTES,
    Pointer,
    lane_loop,
)


def _segments(table: Array) -> Array:
    """By the unsigned top byte of an int16: its entry in the high half, and its slope below."""
    entries = table.astype(np.int64)
    return np.roll(entries[:-1] << 16 | np.diff(entries) & 0xFFFF, 128).astype(np.int32)


class _Gates:
    """The function that turns both projections into the next states and one row of output."""

    def __init__(self, op: Lstm | Gru, hidden_sums_at: int) -> None:
        self._op, self._hidden_sums_at = op, hidden_sums_at
        self._units = op.output.shape[-1]
        self.asm = asm = Assembly(
            "const int32_t *sums",
            "int16_t *hidden",
            "int8_t *output",
            "const int32_t *sigmoid",
            "const int32_t *tanh",
            *["int16_t *cell"] * isinstance(op, Lstm),
        )
        self._sums, self._hidden = Pointer(asm, "r0"), Pointer(asm, "r1", 2)
        self._sigmoid, self._tanh = "r3", asm.take("tanh", LOW)
        asm.load_argument(self._tanh, 4)
        self._scalars = Scalars(asm)

    def function(self, prefix: str) -> Function:
        op, asm, output = self._op, self.asm, Pointer(self.asm, "r2", 1)
        walk = [(self._sums, 0, VECTOR_BYTES), (self._hidden, 0, 8), (output, 0, 4)]
        if isinstance(op, Lstm):
            cell = Pointer(asm, asm.take("cell", LOW), 2)
            asm.load_argument(cell.register, 5)
            walk.append((cell, 0, 8))
            to_cell = self._scalars.rescale(op.to_cell, "q0")
            from_cell = self._scalars.rescale(op.from_cell, "q0")
        to_hidden = self._scalars.rescale(op.to_hidden, "q0")
        to_output = self._scalars.finish(op, "q0", spare_vector=False)
        with lane_loop(asm, self._units, 4, walk):
            if isinstance(op, Lstm):
                self._lstm(cell, to_cell, from_cell, to_hidden)
            else:
                self._gru(to_hidden)
            self._hidden.store("q0", 0, "h.32")
            asm(*to_output)
            output.store("q0", 0, "b.32")
        return asm.finish(f"{prefix}helium_{op.kind}", f"{op.kind}: {self._units} units")

    def _lstm(
        self, cell: Pointer, to_cell: list[str], from_cell: list[str], to_hidden: list[str]
    ) -> None:
        asm = self.asm
        self._gate("q0", 0, self._sigmoid)
        self._gate("q1", 2, self._tanh)
        asm("vmul.i32 q0, q0, q1", *to_cell)
        self._gate("q1", 1, self._sigmoid)
        cell.load("q2", 0, "h.s32")
        asm(*_weigh("q2", "q1"), "vqadd.s32 q0, q0, q2", *_saturate("q0"))
        cell.store("q0", 0, "h.32")
        asm(*from_cell)
        self._interpolate("q0", self._tanh)
        self._gate("q1", 3, self._sigmoid)
        asm("vmul.i32 q0, q0, q1", *to_hidden, *_saturate("q0"))

    def _gru(self, to_hidden: list[str]) -> None:
        asm = self.asm
        self._gate("q1", 0, self._sigmoid)
        self._load("q0", "q2", 2)
        asm(*_weigh("q2", "q1"), "vqadd.s32 q0, q0, q2")
        self._interpolate("q0", self._tanh)
        asm(*to_hidden, *_saturate("q0"))
        self._gate("q1", 1, self._sigmoid)
        self._hidden.load("q2", 0, "h.s32")
        asm("vsub.i32 q2, q2, q0", *_weigh("q2", "q1"), "vadd.i32 q0, q0, q2")

    def _load(self, from_input: str, from_hidden: str, gate: int) -> None:
        self._sums.load(from_input, 4 * gate * self._units)
        self._sums.load(from_hidden, 4 * (gate * self._units + self._hidden_sums_at))

    def _gate(self, value: str, gate: int, table: str) -> None:
        self._load(value, "q4", gate)
        self.asm(f"vqadd.s32 {value}, {value}, q4")
        self._interpolate(value, table)

    def _interpolate(self, value: str, table: str) -> None:
        self.asm(
            f"vqmovnb.s32 {value}, {value}",
            f"vmovlb.u16 {value}, {value}",
            f"vshr.u32 q4, {value}, #8",
            f"vldrw.u32 q5, [{table}, q4, uxtw #2]",
            f"vmovlb.u8 q4, {value}",
            f"vmullb.s16 {value}, q4, q5",
            "vshr.s32 q5, q5, #16",
            f"vrshr.s32 {value}, {value}, #8",
            f"vadd.i32 {value}, {value}, q5",
        )


def _weigh(value: str, gate: str) -> list[str]:
    """Multiplies by a Q15 gate, and rounds halves up."""
    return [f"vshl.i32 {gate}, {gate}, #16", f"vqrdmulh.s32 {value}, {value}, {gate}"]


def _saturate(value: str) -> list[str]:
    return [f"vqmovnb.s32 {value}, {value}", f"vmovlb.s16 {value}, {value}"]


def recurrent(op: Lstm | Gru, context: KernelContext) -> Kernel | None:
    rescales = [
        op.rescale,
        op.to_hidden,
        *([op.to_cell, op.from_cell] if isinstance(op, Lstm) else []),
    ]
    if {op.input.dtype, op.output.dtype} != {"int8"} or any(r.per_channel for r in rescales):
        return None
    rows = round_up(len(op.from_input.weights), 4)
    hidden = Tensor("hidden", op.output.shape[-1:], "int16")
    gates = _Gates(op, rows).function(context.prefix)
    tables = {"sigmoids": _segments(SIGMOID_TABLE), "tanhs": _segments(TANH_TABLE)}
    projections = (op.from_input, op.from_hidden)
    return over_time(op, context, projections, hidden, gates, tables, reverse=op.reverse)
