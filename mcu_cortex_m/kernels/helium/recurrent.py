"""LSTM and GRU: a loop in C over two projections and the gates, four hidden units at a time."""

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Gru, Lstm, Projection, Tensor
from mcu_core.ir.analysis.geometry import round_up
from mcu_core.ir.fixed_point import wrap32
from mcu_core.ir.ops.recurrent import SIGMOID_TABLE, TANH_TABLE
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.assembly import LOW, Assembly, Function, kernel_of, register_list
from mcu_cortex_m.kernels.helium.rescale import ChannelRescale, Scalars, as_words, lanes_of
from mcu_cortex_m.kernels.helium.vectors import (
    VECTOR_BYTES,
    Pointer,
    gather_sums,
    lane_loop,
    strided_loop,
)

_SUMS = ("r4", "r6", "r8", "r10")

_LOOP = """\
int32_t *sums = (int32_t *)scratch;
{copies}
for (int step = 0; step < {steps}; ++step) {{
    for (int item = 0; item < {batch}; ++item) {{
        const int row = {time} * {batch} + item;
        {calls}
    }}
}}"""


def _project(projection: Projection, source: Tensor, prefix: str) -> tuple[Function, Array]:
    """A function from one row of `source` to Q12 sums, padded to fours, and its table."""
    (rows, depth), size = projection.weights.shape, np.dtype(source.dtype).itemsize
    lanes, rescale = VECTOR_BYTES // size, ChannelRescale(projection.rescale, rows)
    weights = np.pad(projection.weights, ((0, -rows % 4), (0, -depth % lanes)))
    totals = projection.weights.sum(axis=1, dtype=np.int64)
    bias = wrap32(projection.bias - source.zero_point * totals)
    table = b"".join(
        lanes_of(bias, range(first, first + 4), "int32")
        + weights[first : first + 4].reshape(4, -1, lanes).transpose(1, 0, 2).tobytes()
        + rescale.table(range(first, first + 4))
        for first in range(0, rows, 4)
    )

    asm = Assembly(f"const {source.dtype}_t *input", "int32_t *sums", "const int32_t *table")
    values, sums, constants = Pointer(asm, "r0", size), Pointer(asm, "r1"), Pointer(asm, "r2")
    for register in _SUMS:
        asm.take("sum", [register])
    tiles = len(weights) // 4
    walk = [(values, 0, 0), (sums, 0, VECTOR_BYTES), (constants, 0, len(table) // tiles)]
    with strided_loop(asm, tiles, walk):
        constants.load_words(register_list(_SUMS), 0, 4)
        steps = [(values, 0, VECTOR_BYTES), (constants, VECTOR_BYTES, 4 * lanes)]
        with lane_loop(asm, depth, lanes, steps):
            values.load("q0", 0)
            for index, total in enumerate(_SUMS):
                constants.load("q1", index * lanes, f"b.s{8 * size}")
                asm(f"vmladava.s{8 * size} {total}, q0, q1")
        gather_sums(asm, "q0", _SUMS)
        rescale.apply(["q0"], "q1", constants, VECTOR_BYTES + 4 * weights.shape[1])
        sums.store("q0", 0)
    function = asm.finish(f"{prefix}helium_projection", f"projection: {depth} to {rows}")
    return function, as_words(table)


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
    (steps, batch, depth), units = op.input.shape, op.output.shape[-1]
    rows, states = round_up(len(op.from_input.weights), 4), range(1, len(op.inputs))
    from_input, input_table = _project(op.from_input, op.input, context.prefix)
    hidden = Tensor("hidden", (units,), "int16")
    from_hidden, hidden_table = _project(op.from_hidden, hidden, context.prefix)
    gates = _Gates(op, rows).function(context.prefix)
    state, *cell = (f"output{index} + item * {units}" for index in states)
    calls = [
        from_input.call(f"input0 + row * {depth}", "sums", "input_table"),
        from_hidden.call(state, f"sums + {rows}", "hidden_table"),
        gates.call("sums", state, f"output0 + row * {units}", "sigmoids", "tanhs", *cell),
    ]
    copies = (f"__builtin_memcpy(output{i}, input{i}, {op.inputs[i].nbytes});" for i in states)
    loop = _LOOP.format(
        copies="\n".join(copies),
        steps=steps,
        batch=batch,
        time=f"({steps - 1} - step)" if op.reverse else "step",
        calls="\n        ".join(calls),
    )
    constants = {"input_table": input_table, "hidden_table": hidden_table}
    constants |= {"sigmoids": _segments(SIGMOID_TABLE), "tanhs": _segments(TANH_TABLE)}
    functions = [from_input, from_hidden, gates]
    return kernel_of(
        f"helium_{op.kind}", loop, functions, constants=constants, scratch_bytes=8 * rows
    )
