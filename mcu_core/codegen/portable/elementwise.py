"""Elementwise operators, with broadcasting."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.codegen.portable.loops import axes_of, nest, unrolling
from mcu_core.codegen.portable.rescaling import Rescaler, centred, store
from mcu_core.codegen.portable.sources import Code
from mcu_core.ir import Add, Lookup, Maximum, Minimum, Mul, Op, Prelu, Requantize, Rescale
from mcu_core.ir.analysis.overlap import elementwise_lead
from mcu_core.ir.analysis.strides import strides_of
from mcu_core.stages.kernels import KernelContext

# Gives the statements for one element, from the inputs' values, its index and its channel.
Element = Callable[[Sequence[str], str, str], list[str]]


def each_element(
    op: Op,
    element: Element,
    modules: Sequence[str],
    constants: Mapping[str, Array],
    rescales: Sequence[Rescale] = (),
    unroll: int = 1,
) -> Code:
    """`constants` is read after the loops are written, so `element` may add to it."""
    full = [t.shape if t.size < op.output.size else op.output.shape for t in op.inputs]
    shape = op.output.shape
    by_channel = any(rescale.per_channel for rescale in rescales)
    strides = {
        f"input{i}": strides_of((1,) * (len(shape) - len(own)) + own) for i, own in enumerate(full)
    }
    strides["output"] = strides_of(shape)
    strides["channel"] = tuple(int(by_channel and i == len(shape) - 1) for i in range(len(shape)))

    def body(at: Mapping[str, str]) -> list[str]:
        values = [f"input{i}[{at[f'input{i}']}]" for i in range(len(op.inputs))]
        return element(values, at["output"], at["channel"])

    lines = nest(axes_of(shape, **strides), dict.fromkeys(strides, 0), body, unroll=unroll)
    overlap = {
        index: elementwise_lead(tensor, op.output)
        for index, tensor in enumerate(op.inputs)
        if tensor.size == op.output.size
    }
    return Code(lines, modules, constants, overlap, own_function=True)


def add(op: Add, context: KernelContext) -> Code:
    rescaler = Rescaler()

    def element(values: Sequence[str], index: str, channel: str) -> list[str]:
        lines = []
        sides = zip(("left", "right"), values, op.inputs, op.input_rescales, strict=True)
        for side, value, tensor, rescale in sides:
            widened = f"(int32_t)((uint32_t){centred(tensor, value)} << {op.left_shift})"
            scaled = rescaler.rescale(widened, rescale, channel, f"{side}_rescales")
            lines.append(f"const uint32_t {side} = (uint32_t){scaled};")
        return lines + rescaler.finish(op, "(int32_t)(left + right)", index, channel)

    rescales = [op.rescale, *op.input_rescales]
    return each_element(op, element, ["arithmetic"], rescaler.tables, rescales)


def mul(op: Mul, context: KernelContext) -> Code:
    rescaler = Rescaler()

    def element(values: Sequence[str], index: str, channel: str) -> list[str]:
        product = " * ".join(map(centred, op.inputs, values))
        return rescaler.finish(op, product, index, channel)

    return each_element(op, element, ["arithmetic"], rescaler.tables, [op.rescale])


def extremum(op: Minimum | Maximum, context: KernelContext) -> Code:
    wins = "<" if isinstance(op, Minimum) else ">"

    def element(values: Sequence[str], index: str, channel: str) -> list[str]:
        left, right = values
        return [f"output0[{index}] = {left} {wins} {right} ? {left} : {right};"]

    return each_element(op, element, [], {})


def requantize(op: Requantize, context: KernelContext) -> Code:
    if _table_pays(op, [op.rescale], context):
        return _as_lookup(op, context)
    rescaler = Rescaler()

    def element(values: Sequence[str], index: str, channel: str) -> list[str]:
        return rescaler.finish(op, centred(op.input, values[0]), index, channel)

    return each_element(op, element, ["arithmetic"], rescaler.tables, [op.rescale])


def prelu(op: Prelu, context: KernelContext) -> Code:
    rescales = [op.rescale, op.negative]
    if _table_pays(op, rescales, context):
        return _as_lookup(op, context)
    rescaler = Rescaler()

    def element(values: Sequence[str], index: str, channel: str) -> list[str]:
        negative = rescaler.rescale("value", op.negative, channel, "slopes")
        positive = rescaler.rescale("value", op.rescale, channel, "rescales")
        return [
            f"const int32_t value = {centred(op.input, values[0])};",
            f"const int32_t scaled = value < 0\n    ? {negative}\n    : {positive};",
            store(op, "scaled", index),
        ]

    return each_element(op, element, ["arithmetic"], rescaler.tables, rescales)


def _table_pays(op: Op, rescales: Sequence[Rescale], context: KernelContext) -> bool:
    return (
        context.optimize == "speed"
        and op.input.nbytes == op.input.size >= 256
        and not any(rescale.per_channel for rescale in rescales)
    )


def _as_lookup(op: Op, context: KernelContext) -> Code:
    """A function of one byte, from the reference's result for each."""
    values = np.arange(256, dtype=np.int64) + np.iinfo(op.input.dtype).min
    table = np.asarray(op.compute(values))
    return lookup(Lookup(name=op.name, inputs=op.inputs, outputs=op.outputs, table=table), context)


def lookup(op: Lookup, context: KernelContext) -> Code:
    if op.input.dtype == "int16":
        bits = 32 if op.output.dtype == "int32" else 16
        table = op.table.astype(f"int{bits}")

        def interpolated(values: Sequence[str], index: str, channel: str) -> list[str]:
            value = f"mcu_interpolate{bits}(table, {values[0]})"
            return [f"output0[{index}] = ({op.output.dtype}_t){value};"]

        return each_element(op, interpolated, ["interpolate"], {"table": table})

    # Indexed by the unsigned byte, which saves an add.
    table = np.roll(op.table.astype(op.output.dtype), np.iinfo(op.input.dtype).min)

    def element(values: Sequence[str], index: str, channel: str) -> list[str]:
        return [f"output0[{index}] = table[(uint8_t){values[0]}];"]

    return each_element(op, element, [], {"table": table}, unroll=unrolling(context))
