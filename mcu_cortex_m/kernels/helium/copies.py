"""One strided copy or fill as a function. Long runs move as vectors, and short ones as lanes."""

from contextlib import nullcontext

from mcu_core.ir.analysis.copies import StridedCopy
from mcu_core.ir.analysis.strides import LoopAxis
from mcu_core.stages.kernels import KernelContext
from mcu_cortex_m.kernels.assembly import Assembly, Function
from mcu_cortex_m.kernels.helium.vectors import (
    VECTOR_BYTES,
    Pointer,
    copy,
    lane_loop,
    mask_lanes,
    nested_loops,
    splat,
    strided_loop,
)

MOST_AXES = 8
_LETTERS = {1: "b", 2: "h", 4: "w"}
# Fewer runs than this in a row are not worth a gather's setting up.
_FEWEST_LANES = 4


def copy_function(piece: StridedCopy, context: KernelContext) -> Function:
    """It takes pointers to the first bytes. It may read up to a vector past a run."""
    asm = Assembly("const void *source", "void *target")
    source, target = (Pointer(asm, f"r{side}", piece.alignment(side)) for side in range(2))
    if piece.fill is not None:
        splat(asm, "q2", piece.fill_word & 0xFFFF, 16)
    in_lanes = piece.run in _LETTERS and min(map(piece.alignment, (0, 1))) >= piece.run
    if in_lanes and piece.axes and piece.axes[-1][0] >= _FEWEST_LANES:
        _as_lanes(piece, source, target)
    else:
        _as_vectors(piece, source, target, 1 if context.optimize == "size" else 4)
    verb = "copy" if piece.fill is None else "fill"
    counts = " x ".join(str(count) for count, _ in (*piece.axes, (piece.run, ())))
    return asm.finish(f"{context.prefix}helium_{verb}", f"{verb}: {counts} bytes")


def _as_lanes(piece: StridedCopy, source: Pointer, target: Pointer) -> None:
    """Each run is a lane of a gather or a scatter, or of a plain access where runs adjoin."""
    asm, (count, steps), lanes = source.asm, piece.axes[-1], lanes_along(piece.axes[-1], piece.run)
    bits, letter = 128 // lanes, _LETTERS[piece.run]
    strided = [step != piece.run for step in steps]
    asm("mov r2, #0", f"vidup.u{bits} q0, r2, #1")
    for offsets, step, needed in zip(("q3", "q1"), steps, strided, strict=True):
        if needed:
            asm.constant("r2", step)
            asm(f"vmul.i{bits} {offsets}, q0, r2")
    walk = [(source, 0, lanes * steps[0]), (target, 0, lanes * steps[1])]
    with nested_loops(piece.axes[:-1], [source, target]), lane_loop(asm, count, lanes, walk):
        if piece.fill is None and strided[0]:
            asm(f"vldr{letter}.u{bits} q2, [r0, q3]")
        elif piece.fill is None:
            source.load("q2", 0, f"{letter}.u{bits}")
        if strided[1]:
            asm(f"vstr{letter}.{bits} q2, [r1, q1]")
        else:
            target.store("q2", 0, f"{letter}.{bits}")


def _as_vectors(piece: StridedCopy, source: Pointer, target: Pointer, unroll: int) -> None:
    asm, rest = source.asm, piece.run % VECTOR_BYTES
    whole, value = piece.run - rest, "q0" if piece.fill is None else "q2"
    # A narrowing store writes exactly four or eight bytes, if they come from wider lanes.
    narrow = {4: "32", 8: "16"}.get(rest) if piece.fill is None else None
    if rest and not narrow:
        mask_lanes(asm, rest, 8)

    def one_run() -> None:
        copy((source, 0) if piece.fill is None else value, target, 0, whole, 2 * unroll)
        if rest and piece.fill is None:
            source.load(value, whole, f"b.u{narrow}" if narrow else "")
        if rest:
            target.store(value, whole, f"b.{narrow or 8}", masked=not narrow)

    count, steps = piece.axes[-1] if piece.axes else (1, (0, 0))
    walk = [(source, 0, steps[0]), (target, 0, steps[1])]
    is_short = whole <= 4 * unroll * VECTOR_BYTES
    inner = strided_loop(asm, count, walk, inner=is_short) if count > 1 else nullcontext()
    with nested_loops(piece.axes[:-1], [source, target]), inner:
        one_run()


def lanes_along(axis: LoopAxis, run: int) -> int:
    """As many as leave room in a lane for a run, and for its own offset. Only words wrap around."""
    count, steps = axis
    if min(steps) < 0:
        return 4
    fits = (n for n in (16, 8) if (min(n, count) - 1) * max(steps) < 2 ** (128 // n))
    return next((n for n in fits if n * run <= VECTOR_BYTES), 4)
