"""TFLite Micro's LSTM on int8: two projections, and then the gates of four units at a time."""

from dataclasses import replace

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Projection, Rescale
from mcu_core.ir.ops.tflite_elementwise import SIGMOID_TABLE
from mcu_core.ir.ops.tflite_weighted import SequenceLstm
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.assembly import LOW, Assembly, Function
from mcu_cortex_m.kernels.helium.projection import over_time
from mcu_cortex_m.kernels.helium.rescale import Scalars, clamp_lanes
from mcu_cortex_m.kernels.helium.vectors import VECTOR_BYTES, Pointer, lane_loop

_ADMIT, _FORGET, _CANDIDATE, _EMIT = range(4)


def _segments() -> Array:
    """Each entry's distance above one half in the top of a word, and its slope below."""
    entries = SIGMOID_TABLE.astype(np.int64)
    return np.asarray((entries - 2**15) << 16 | np.diff(entries, append=entries[-1]), np.int32)


class _Gates:
    """The function that turns both projections into the next states and one row of output."""

    def __init__(self, op: SequenceLstm) -> None:
        self._op, self._units = op, op.output.shape[-1]
        self.asm = asm = Assembly(
            "const int32_t *sums",
            "int8_t *hidden",
            "int8_t *output",
            "const int32_t *segments",
            "int16_t *cell",
        )
        self._sums, self._cell = Pointer(asm, "r0"), Pointer(asm, asm.take("cell", LOW), 2)
        asm.load_argument(self._cell.register, 4)
        self._scalars = Scalars(asm)
        self._three, self._last_entry = self._scalars.word(3), self._scalars.vector(255 << 8)

    def function(self, prefix: str) -> Function:
        op, asm, scalars, cell = self._op, self.asm, self._scalars, self._cell
        stores = [Pointer(asm, register, 1) for register in ("r1", "r2")]
        keep, add = scalars.rescale(op.keep_cell, "q1"), scalars.rescale(op.to_cell, "q0")
        to_hidden = scalars.finish(replace(op, outputs=op.inputs[1:]), "q0", spare_vector=False)
        half = scalars.word(2**14)
        walk = [(self._sums, 0, VECTOR_BYTES), (cell, 0, 8), *((each, 0, 4) for each in stores)]
        with lane_loop(asm, self._units, 4, walk):
            self._gate("q0", _CANDIDATE)
            self._gate("q1", _ADMIT)
            asm(f"vadd.i32 q1, q1, {half}", "vmul.i32 q0, q0, q1", *add, "vqmovnb.s32 q0, q0")
            self._gate("q1", _FORGET)
            cell.load("q2", 0, "h.s32")
            asm(f"vadd.i32 q1, q1, {half}", "vmul.i32 q1, q1, q2", *keep, "vqmovnb.s32 q1, q1")
            asm("vqadd.s16 q0, q0, q1")
            clamp_lanes(asm, ["q0"], "q1", op.cell_clamp, 16)
            cell.store("q0", 0, "h.32")
            asm("vmovlb.s16 q0, q0", f"vmul.i32 q0, q0, {self._three}")
            if op.cell_shift:
                verb = "vshl" if op.cell_shift > 0 else "vrshr"
                asm(f"{verb}.s32 q0, q0, #{abs(op.cell_shift)}")
            self._squash("q0", tanh=True)
            self._gate("q1", _EMIT)
            asm(f"vadd.i32 q1, q1, {half}", "vmul.i32 q0, q0, q1", *to_hidden)
            for pointer in stores:
                pointer.store("q0", 0, "b.32")
        return asm.finish(f"{prefix}helium_{op.kind}", f"{op.kind}: {self._units} units")

    def _gate(self, value: str, gate: int) -> None:
        for vector, first in ((value, 0), ("q2", 4 * self._units)):
            self._sums.load(vector, 4 * (first + gate * self._units))
            self.asm(f"vqmovnb.s32 {vector}, {vector}")
        self.asm(f"vqadd.s16 {value}, {value}, q2", f"vmovlb.s16 {value}, {value}")
        self.asm(f"vmul.i32 {value}, {value}, {self._three}")
        self._squash(value, tanh=gate == _CANDIDATE)

    def _squash(self, value: str, *, tanh: bool) -> None:
        """Gives tanh, or the logistic function less one half. Both are odd."""
        bits = 8 if tanh else 9
        self.asm(
            f"vabs.s32 q2, {value}",
            *[f"vmin.s32 q2, q2, {self._last_entry}"] * tanh,
            f"vshr.u32 q3, q2, #{bits}",
            "vldrw.u32 q4, [r3, q3, uxtw #2]",
            f"vshl.i32 q3, q3, #{bits}",
            "vsub.i32 q2, q2, q3",
            "vmullb.s16 q2, q2, q4",
            "vshr.u32 q4, q4, #16",
            f"vshl.i32 q4, q4, #{bits}",
            "vadd.i32 q2, q2, q4",
            f"vrshr.s32 q2, q2, #{8 if tanh else 10}",
            f"vcmp.s32 lt, {value}, zr",
            "vneg.s32 q3, q2",
            f"vpsel {value}, q3, q2",
        )


def sequence_lstm(op: SequenceLstm, context: KernelContext) -> Kernel | None:
    if op.input.dtype != "int8":
        return None

    def projection(weights: Array, bias: Array, by_gate: Rescale) -> Projection:
        units = weights.shape[1]
        rescale = Rescale(np.repeat(by_gate.multiplier, units), np.repeat(by_gate.shift, units))
        return Projection(weights.reshape(4 * units, -1), bias.ravel(), rescale)

    projections = (
        projection(op.input_weights, op.bias, op.from_input),
        projection(op.hidden_weights, 0 * op.bias, op.from_hidden),
    )
    gates = _Gates(op).function(context.prefix)
    return over_time(op, context, projections, op.inputs[1], gates, {"segments": _segments()})
