"""Operators that move values: strided copies, gathers of known indices, and ring buffers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from mcu_core.ir import Concat, Gather, Op, Pad, Slice, Transpose
from mcu_core.ir.analysis.copies import StridedCopy, constant_picks, copies_of, transposition
from mcu_core.ir.ops.ring import RingOp
from mcu_core.operators.ring import ring_statements
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.assembly import Assembly, Function
from mcu_cortex_m.kernels.thumb.emit import (
    Cursor,
    Style,
    loop,
    nested_loops,
    temporaries,
    transfer,
    unrolled,
)

_SUFFIXES = {4: "", 2: "h", 1: "b"}
# Single loads that run in a row, and words in an `ldm`.
_AT_ONCE, _BLOCK = 4, 8
# Portable C moves so few values in fewer instructions than a call takes.
_FEWEST_VALUES = 9


def transpose(op: Transpose, style: Style) -> Kernel | None:
    """Any order will do, so the longest loop goes inside."""
    copy = transposition(op)
    return _kernel(op, style, [(0, replace(copy, axes=tuple(sorted(copy.axes))))], {})


def rearrangement(op: Slice | Concat | Pad, style: Style) -> Kernel | None:
    copies = copies_of(op)
    return _kernel(op, style, copies, {copies[0][0]: copies[0][1].lead()})


def _kernel(
    op: Op, style: Style, copies: Sequence[tuple[int, StridedCopy]], overlap: dict[int, int]
) -> Kernel | None:
    if op.output.size < _FEWEST_VALUES:
        return None
    functions, size = [_function(copy, style) for _, copy in copies], op.output.itemsize
    calls = [
        function.call(
            f"input{index} + {copy.source_start // size}", f"output0 + {copy.target_start // size}"
        )
        for function, (index, copy) in zip(functions, copies, strict=True)
    ]
    return style.kernel(op.kind, functions, "\n".join(calls), overlap=overlap)


def _function(copy: StridedCopy, style: Style) -> Function:
    asm = Assembly("const void *source", "void *target")
    source, target = cursors = [Cursor(asm, register) for register in asm.arguments]
    filling = copy.fill is not None
    # A fill has no source, so that cursor never moves.
    axes = [(count, (0 if filling else a, b)) for count, (a, b) in copy.axes] or [(1, (0, 0))]
    count, steps = axes[-1]
    in_blocks = copy.run >= 16 and copy.alignment(1) == 4 and (filling or copy.alignment(0) == 4)

    def move(pieces: Sequence[tuple[int, int, int]]) -> None:
        """Each piece has its size, and how far the source and the target then move."""
        for side in range(filling, 2):
            for value, (size, *moves) in zip(values, pieces, strict=False):
                asm(f"{('ldr', 'str')[side]}{_SUFFIXES[size]} {value}, {cursors[side].at()}")
                cursors[side].move(moves[side])

    def one_run() -> None:
        words, left = divmod(copy.run, 4)
        for some in _batches(asm, words, len(values), style.unroll(4), cursors):
            if in_blocks:
                source.settle()
                target.settle()
                asm(*[transfer("ld", source.register, values[:some])] * (not filling))
                asm(transfer("st", target.register, values[:some]))
            else:
                move([(4, 4, 4)] * some)
        move([(size, size, size) for size in (2, 1) if left & size])
        source.move(0 if filling else steps[0] - copy.run)
        target.move(steps[1] - copy.run)

    with temporaries(asm, min(_BLOCK, copy.run // 4) if in_blocks else _AT_ONCE) as values:
        if copy.fill is not None:
            asm.constant(values[0], copy.fill_word)
            asm(*(f"mov {value}, {values[0]}" for value in values[1:]))
        with nested_loops(asm, axes, cursors):
            if copy.run in _SUFFIXES:
                for some in _batches(asm, count, _AT_ONCE, style.unroll(6), cursors):
                    move([(copy.run, *steps)] * some)
            else:
                for _ in unrolled(asm, count, style.unroll(max(64 // copy.run, 1)), *cursors):
                    one_run()
    counts = " x ".join(str(count) for count, _ in (*copy.axes, (copy.run, ())))
    verb = "fill" if filling else "copy"
    return style.finish(asm, verb, f"A {verb} of {counts} bytes.")


def _batches(
    asm: Assembly, count: int, size: int, most: int, cursors: Sequence[Cursor]
) -> Iterator[int]:
    """Makes the caller's body cover `count` things, `size` at a time and then the rest."""
    for _ in unrolled(asm, count // size, most, *cursors):
        yield size
    if count % size:
        yield count % size


def gather(op: Gather, style: Style) -> Kernel | None:
    """Takes indices that are constant and pick few bytes each, as a table of offsets."""
    if (picks := constant_picks(op)) is None:
        return None
    (rows, count, run), indices = picks, op.inputs[1]
    assert indices.data is not None
    if run not in _SUFFIXES or count * run > 2**16 or op.output.size < _FEWEST_VALUES:
        return None
    asm, suffix = (
        Assembly("const void *input", "void *output", "const uint16_t *offsets"),
        _SUFFIXES[run],
    )
    source, target, table = cursors = [Cursor(asm, register) for register in asm.arguments]
    with (
        temporaries(asm, _AT_ONCE) as registers,
        loop(asm, rows, *cursors),
    ):
        for some in _batches(asm, indices.size, _AT_ONCE, style.unroll(4), cursors):
            for value in registers[:some]:
                asm(f"ldrh {value}, {table.at()}")
                table.move(2)
            asm(*(f"ldr{suffix} {x}, [{source.register}, {x}]" for x in registers[:some]))
            for value in registers[:some]:
                asm(f"str{suffix} {value}, {target.at()}")
                target.move(run)
        table.move(-2 * indices.size)
        source.move(count * run)
    function = style.finish(asm, op.kind, f"A gather of {op.output.size} values.")
    constants = {"offsets": (np.ravel(indices.data) * run).astype(np.uint16)}
    return style.kernel(
        op.kind, [function], function.call("input0", "output0", "offsets"), constants
    )


def _mover(style: Style) -> Function:
    asm = Assembly("void *target", "const void *source", "int32_t bytes")
    target, source, left = asm.arguments
    with temporaries(asm, _BLOCK) as values:
        for size in (_BLOCK, 1):
            top, test = asm.label(), asm.label()
            asm(f"b {test}")
            asm.place(top)
            asm(transfer("ld", source, values[:size]), transfer("st", target, values[:size]))
            asm.place(test)
            asm(f"subs {left}, {left}, #{4 * size}", f"bhs {top}")
            asm(*[f"add {left}, {left}, #{4 * size}"] * (size > 1))
    return style.finish(asm, "move", "A copy of any number of aligned words.")


def copy_kernel(nbytes: int, style: Style) -> Kernel | None:
    """Fewer bytes than a block would not pay for the registers that it saves."""
    if nbytes % 4 or nbytes < 4 * _BLOCK:
        return None
    function = _mover(style)
    return style.kernel("copy", [function], function.call("output0", "input0", nbytes))


def ring(op: RingOp, style: Style) -> Kernel | None:
    """Where a ring's rows lie is only known at run time, and so is the length of each copy."""
    rows = op.inputs[0].shape[op.axis + 1 :]
    if math.prod(rows) * op.input.itemsize % 4:
        return None
    function = _mover(style)
    return style.kernel(
        op.kind, [function], "\n".join(["{", *ring_statements(op, function.name), "}"])
    )
