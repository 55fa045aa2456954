"""Elementwise operators with broadcasting. Each is a few lines that turn q0 and q1 into q0."""

from collections.abc import Sequence
from functools import lru_cache

from mcu_core.ir import Add, Maximum, Minimum, Mul, Op, Prelu, Requantize, Tensor
from mcu_core.ir.analysis.bounds import affine_sum
from mcu_core.ir.analysis.overlap import elementwise_lead
from mcu_core.ir.analysis.strides import merged_axes, strides_of
from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.assembly import VECTOR, Assembly
from mcu_cortex_m.kernels.helium.blocks import vector_loop
from mcu_cortex_m.kernels.helium.rescale import ChannelRescale, Scalars, as_words
from mcu_cortex_m.kernels.helium.vectors import GENERAL, Pointer, lane_loop, nested_loops

# By type: the vector load that widens to 32 bits, and the scalar load.
_LOADS = {"int8": ("b.s32", "ldrsb"), "uint8": ("b.u32", "ldrb"), "int16": ("h.s32", "ldrsh")}
_MOST_AXES = 4

_affine_sum = lru_cache(maxsize=4)(affine_sum)


def is_vectorizable(op: Op) -> bool:
    """Whether its types have loads, and its rescaling is the same for every element."""
    rescales = [*getattr(op, "input_rescales", ()), *filter(None, [getattr(op, "rescale", None)])]
    known = all(tensor.dtype in _LOADS for tensor in (*op.inputs, op.output))
    return known and not any(rescale.per_channel for rescale in rescales)


def _narrowing(tensor: Tensor) -> str:
    return "b.32" if tensor.itemsize == 1 else "h.32"


def _centre(op: Op, scalars: Scalars) -> list[str]:
    return [
        f"vsub.i32 {vector}, {vector}, {scalars.word(tensor.zero_point)}"
        for vector, tensor in zip(VECTOR, op.inputs, strict=False)
        if tensor.zero_point
    ]


def _add(op: Add, scalars: Scalars) -> list[str]:
    if form := _affine_sum(op):
        return [
            f"vmlas.s32 q0, {scalars.vector(form.factors[0])}, {scalars.word(form.offset)}",
            f"vmla.s32 q0, q1, {scalars.word(form.factors[1])}",
            f"vshr.s32 q0, q0, #{form.shift}",
            "vqmovnb.s16 q0, q0",
            *scalars.clamp_lanes(op.clamp, "q0"),
        ]
    lines = _centre(op, scalars)
    for vector, rescale in zip(VECTOR, op.input_rescales, strict=False):
        lines.append(f"vshl.i32 {vector}, {vector}, #{op.left_shift}")
        lines += scalars.rescale(rescale, vector)
    return [*lines, "vadd.i32 q0, q0, q1", *scalars.finish(op, "q0")]


def _arithmetic(op: Op, scalars: Scalars) -> list[str]:
    if isinstance(op, Add):
        return _add(op, scalars)
    if isinstance(op, Mul | Requantize):
        product = ["vmul.i32 q0, q0, q1"] if isinstance(op, Mul) else []
        return [*_centre(op, scalars), *product, *scalars.finish(op, "q0")]
    sign = "u" if op.output.dtype == "uint8" else "s"
    extreme = "vmin" if isinstance(op, Minimum) else "vmax"
    return [f"{extreme}.{sign}{8 * op.output.itemsize} q0, q0, q1"]


def _row(
    op: Op,
    pointers: Sequence[Pointer],
    count: int,
    steps: Sequence[int],
    lines: Sequence[str],
    compact: bool,
) -> None:
    """The innermost loop. An input with a step of zero is one value for the whole row."""
    asm, widens = pointers[0].asm, not isinstance(op, Minimum | Maximum)
    lanes = 4 if widens else 16 // op.output.itemsize
    inputs = list(zip(VECTOR, op.inputs, pointers, steps, strict=False))
    with asm.registers("", pool=GENERAL) as (repeated,):
        for _, tensor, pointer, step in inputs:
            if not step:
                asm(f"{_LOADS[tensor.dtype][1]} {repeated}, [{pointer.register}]")

        def one_vector() -> None:
            for vector, tensor, pointer, step in inputs:
                if step:
                    pointer.load(vector, 0, _LOADS[tensor.dtype][0] if widens else "")
                else:
                    asm(f"vdup.{128 // lanes} {vector}, {repeated}")
            asm(*lines)
            pointers[-1].store("q0", 0, _narrowing(op.output) if widens else "")

        walk = [(pointer, lanes * step) for pointer, step in zip(pointers, steps, strict=True)]
        vector_loop(count, lanes, walk, one_vector, VECTOR[:3], compact=compact)


def add_rows(asm: Assembly, op: Add, registers: Sequence[str], count: int, compact: bool) -> None:
    """Adds `count` int8 values. `registers`, below r8, point at both inputs and the output."""
    scalars = Scalars(asm)
    pointers = [Pointer(asm, register, 1) for register in registers]
    _row(op, pointers, count, (1, 1, 1), _add(op, scalars), compact)
    scalars.release()


def elementwise(
    op: Add | Mul | Requantize | Minimum | Maximum, context: KernelContext
) -> Kernel | None:
    tensors = (*op.inputs, op.output)
    strides = [[step * t.itemsize for step in strides_of(t.shape)] for t in tensors]
    axes = merged_axes(op.output.shape, strides) or [(1, tuple(t.itemsize for t in tensors))]
    if not is_vectorizable(op) or len(axes) > _MOST_AXES:
        return None
    names = [f"input{index}" for index in range(len(op.inputs))]
    asm = Assembly(*(f"const void *{name}" for name in names), "void *output")
    lines = _arithmetic(op, Scalars(asm))
    pointers = [Pointer(asm, r, t.itemsize) for r, t in zip(asm.arguments, tensors, strict=True)]
    with nested_loops(axes[:-1], pointers):
        _row(op, pointers, *axes[-1], lines, context.optimize == "size")
    function = asm.finish(
        f"{context.prefix}helium_{op.kind}", f"{op.kind}: {op.output.size} values"
    )
    whole = [(index, t) for index, t in enumerate(op.inputs) if t.size == op.output.size]
    overlap = {index: elementwise_lead(tensor, op.output) for index, tensor in whole}
    return function.kernel(f"helium_{op.kind}", *names, "output0", overlap=overlap)


def prelu(op: Prelu, context: KernelContext) -> Kernel | None:
    """Rescales every value both ways, and picks by its sign."""
    if not is_vectorizable(op):
        return None
    channels = op.output.shape[-1] if op.negative.per_channel else 4
    negative = ChannelRescale(op.negative, channels)
    row = channels if op.negative.per_channel else op.output.size
    asm = Assembly("const void *input", "void *output", "const int32_t *table")
    source, target, table = pointers = [Pointer(asm, register) for register in asm.arguments]
    scalars, sizes = Scalars(asm), (op.input.itemsize, op.output.itemsize)
    centre, confine = _centre(op, scalars), scalars.confine(op, "q0")
    positive = scalars.rescale(op.rescale, "q0")
    table_step = negative.table_bytes * op.negative.per_channel
    walk = [(source, 0, 4 * sizes[0]), (target, 0, 4 * sizes[1]), (table, 0, table_step)]
    rows = (op.output.size // row, (row * sizes[0], row * sizes[1], 0))
    with nested_loops([rows], pointers), lane_loop(asm, row, 4, walk):
        source.load("q0", 0, _LOADS[op.input.dtype][0])
        asm(*centre, "vcmp.s32 lt, q0, zr", "vmov q1, q0", *positive)
        negative.apply(["q1"], "q2", table, 0)
        asm("vpsel q0, q1, q0", *confine)
        target.store("q0", 0, _narrowing(op.output))
    function = asm.finish(f"{context.prefix}helium_prelu", f"prelu: {op.output.size} values")
    slopes = b"".join(negative.table(range(first, first + 4)) for first in range(0, channels, 4))
    return function.kernel(
        "helium_prelu",
        *["input0", "output0", "table"],
        constants={"table": as_words(slopes)},
        overlap={0: elementwise_lead(op.input, op.output)},
    )
