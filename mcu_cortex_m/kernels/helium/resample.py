"""Resizing: for each output row, blends input rows into scratch memory, then blends its columns."""

from collections.abc import Sequence

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Resample
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.assembly import LOW, Assembly, Slot
from mcu_cortex_m.kernels.helium.elementwise import is_vectorizable
from mcu_cortex_m.kernels.helium.rescale import Scalars
from mcu_cortex_m.kernels.helium.vectors import GENERAL, Pointer, lane_loop

# Each tap holds a pointer and a weight in registers.
_MOST_TAPS = 4
_SMALL_SCRATCH_BYTES = 1024


def _table(indices: Array, weights: Array, step: int) -> Array:
    """A byte offset and a weight for each tap."""
    return np.asarray(np.stack([indices * step, weights], -1), np.int32).ravel()


def _blend(
    table: str,
    base: Slot,
    taps: int,
    count: int,
    load: tuple[str, int],
    target: tuple[Pointer, str, int],
    lines: tuple[Sequence[str], Sequence[str]],
) -> None:
    """Sums `taps` weighted runs of `count` values. `lines` work on each term, then on the sum."""
    (output, store, size), asm = target, target[0].asm
    with (
        asm.registers(*[""] * taps, pool=LOW) as runs,
        asm.registers(*[""] * taps, pool=GENERAL) as weights,
    ):
        asm(f"ldr lr, {base}")
        for run, weight in zip(runs, weights, strict=True):
            asm(f"ldrd {run}, {weight}, [{table}], #8", f"add {run}, {run}, lr")
        sources = [Pointer(asm, run) for run in runs]
        walk = [(source, 0, 4 * load[1]) for source in sources]
        with lane_loop(asm, count, 4, [*walk, (output, 0, 4 * size)]):
            for source, weight in zip(sources, weights, strict=True):
                source.load("q1", 0, load[0])
                asm(
                    *lines[0],
                    f"{'vmul.i32' if source is sources[0] else 'vmla.s32'} q0, q1, {weight}",
                )
            asm(*lines[1])
            output.store("q0", 0, store)


def resample(op: Resample, context: KernelContext) -> Kernel | None:
    tall, wide = op.rows.shape[1], op.columns.shape[1]
    if max(tall, wide) > _MOST_TAPS or op.output.dtype != "int8" or not is_vectorizable(op):
        return None
    batch, height, width, channels = op.input.shape
    scratch_bytes = 4 * width * channels
    if scratch_bytes > max(op.output.nbytes, _SMALL_SCRATCH_BYTES):
        return None
    asm = Assembly(
        "const int8_t *input",
        "int8_t *output",
        "const int32_t *rows",
        "const int32_t *columns",
        "void *scratch",
    )
    image, written, first_row, columns = map(asm.slot, asm.arguments)
    asm.load_argument("r0", 4)
    blended, row = asm.slot("r0"), asm.slot()
    asm.release("r2", "r3")
    target, table = Pointer(asm, "r0"), "r1"
    scalars = Scalars(asm, GENERAL[::-1])
    centre = [f"vsub.i32 q1, q1, {scalars.vector(op.input.zero_point)}"]
    finish = scalars.finish(op, "q0")
    with asm.repeat(batch, "", spill=True):
        asm(f"ldr {table}, {first_row}", f"str {table}, {row}")
        with asm.repeat(len(op.rows), "", spill=True):
            asm(f"ldr r0, {blended}", f"ldr {table}, {row}")
            sums = (Pointer(asm, "r0"), "", 4)
            _blend(table, image, tall, width * channels, ("b.s32", 1), sums, (centre, ()))
            asm(f"str {table}, {row}", f"ldr r0, {written}", f"ldr {table}, {columns}")
            with asm.repeat(len(op.columns), "", GENERAL[::-1]):
                _blend(table, blended, wide, channels, ("", 4), (target, "b.32", 1), ((), finish))
                target.advance(channels)
            asm(f"str r0, {written}")
        asm.advance(image, height * width * channels)
    summary = f"resample: {op.input.shape} to {op.output.shape}"
    return asm.finish(f"{context.prefix}helium_resample", summary).kernel(
        "helium_resample",
        *["input0", "output0", "rows", "columns", "scratch"],
        constants={
            "rows": _table(op.rows, op.row_weights, width * channels),
            "columns": _table(op.columns, op.column_weights, 4 * channels),
        },
        scratch_bytes=scratch_bytes,
    )
