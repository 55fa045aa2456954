"""What recurrent layers share: a matrix times one row, and the loop over time."""

from collections.abc import Mapping

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Op, Projection, Tensor
from mcu_core.ir.analysis.geometry import round_up
from mcu_core.ir.fixed_point import wrap32
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.assembly import Assembly, Function, kernel_of, register_list
from mcu_cortex_m.kernels.helium.rescale import ChannelRescale, as_words, lanes_of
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


def project(projection: Projection, source: Tensor, prefix: str) -> tuple[Function, Array]:
    """A function from a row of `source` to rescaled sums, padded to fours, and its table."""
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


def over_time(
    op: Op,
    context: KernelContext,
    projections: tuple[Projection, Projection],
    hidden: Tensor,
    gates: Function,
    tables: Mapping[str, Array],
    *,
    reverse: bool = False,
) -> Kernel:
    """At each step, projects the input and the hidden state, and gives both results to `gates`.

    That takes the sums, the hidden state, a row of the output, `tables`, and any further state.
    """
    (steps, batch, depth), units = op.input.shape, op.output.shape[-1]
    rows, states = round_up(len(projections[0].weights), 4), range(1, len(op.inputs))
    from_input, input_table = project(projections[0], op.input, context.prefix)
    from_hidden, hidden_table = project(projections[1], hidden, context.prefix)
    state, *cell = (f"output{index} + item * {units}" for index in states)
    calls = [
        from_input.call(f"input0 + row * {depth}", "sums", "input_table"),
        from_hidden.call(state, f"sums + {rows}", "hidden_table"),
        gates.call("sums", state, f"output0 + row * {units}", *tables, *cell),
    ]
    copies = (f"__builtin_memcpy(output{i}, input{i}, {op.inputs[i].nbytes});" for i in states)
    loop = _LOOP.format(
        copies="\n".join(copies),
        steps=steps,
        batch=batch,
        time=f"({steps - 1} - step)" if reverse else "step",
        calls="\n        ".join(calls),
    )
    constants = {"input_table": input_table, "hidden_table": hidden_table, **tables}
    functions = [from_input, from_hidden, gates]
    return kernel_of(
        f"helium_{op.kind}", loop, functions, constants=constants, scratch_bytes=8 * rows
    )
