"""Operators that move values, all as strided copies."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.codegen.c_text import block, integer
from mcu_core.codegen.portable.loops import Axis, axes_of, nest, strides_of, unrolling
from mcu_core.codegen.portable.sources import Code
from mcu_core.ir import Concat, Gather, Pad, Slice, Tensor, Transpose
from mcu_core.ir.analysis.overlap import lead
from mcu_core.stages.kernels import KernelContext

_LONG_RUN = 32  # bytes from which a call to the C library beats a loop over elements


@dataclass(frozen=True)
class _Copy:
    """Along `axes`, from the operand "source" of the array `name` to the operand "output"."""

    name: str
    tensor: Tensor
    axes: Sequence[Axis]
    source_start: int = 0
    output_start: int = 0

    @property
    def itemsize(self) -> int:
        return np.dtype(self.tensor.dtype).itemsize

    def lines(self, context: KernelContext) -> list[str]:
        axes, run = list(self.axes), 1
        if axes and set(axes[-1].strides.values()) == {1}:
            run = axes.pop().count
        starts = {"source": self.source_start, "output": self.output_start}
        distances = [run, *starts.values(), *(s for a in axes for s in a.strides.values())]
        unroll = unrolling(context)
        if all(distance * self.itemsize % 4 == 0 for distance in distances):
            per_word = max(4 // self.itemsize, 1)
            if run > per_word:
                axes.append(Axis(run // per_word, dict.fromkeys(starts, per_word)))
            statement = "mcu_copy_word(&{to}, &{source});"
        elif run * self.itemsize >= _LONG_RUN:
            statement, unroll = f"memmove(&{{to}}, &{{source}}, {run * self.itemsize});", 1
        else:
            statement, axes = "{to} = {source};", list(self.axes)

        def body(at: Mapping[str, str]) -> list[str]:
            to, source = f"output0[{at['output']}]", f"{self.name}[{at['source']}]"
            return [statement.format(to=to, source=source)]

        return nest(axes, starts, body, unroll=unroll)

    def lead(self) -> int:
        reads = self._positions("source", self.source_start)
        writes = self._positions("output", self.output_start)
        return lead(reads, writes + self.itemsize, buffered=True)

    def _positions(self, operand: str, start: int) -> Array:
        positions = np.array(start)
        for axis in self.axes:
            positions = np.add.outer(positions, np.arange(axis.count) * axis.strides[operand])
        return np.asarray(positions * self.itemsize)


def _offset(index: Sequence[int], shape: Sequence[int]) -> int:
    return int(sum(i * stride for i, stride in zip(index, strides_of(shape), strict=True)))


def transpose(op: Transpose, context: KernelContext) -> Code:
    source = [strides_of(op.input.shape)[axis] for axis in op.permutation]
    shape = [op.input.shape[axis] for axis in op.permutation]
    axes = axes_of(shape, source=source, output=strides_of(shape))
    if axes and axes[-1].strides["source"] != 1:
        # Any order will do: the longest loop goes inside, around axes short enough to unroll.
        axes.sort(key=lambda axis: math.inf if axis.count <= unrolling(context) else axis.count)
    copy = _Copy("input0", op.input, axes)
    return Code(copy.lines(context), overlap={0: copy.lead()}, own_function=True)


def slice_(op: Slice, context: KernelContext) -> Code:
    source = [s * step for s, step in zip(strides_of(op.input.shape), op.steps, strict=True)]
    axes = axes_of(op.output.shape, source=source, output=strides_of(op.output.shape))
    copy = _Copy("input0", op.input, axes, _offset(op.starts, op.input.shape))
    return Code(copy.lines(context), overlap={0: copy.lead()}, own_function=True)


def _into(index: int, part: Tensor, whole: Tensor, corner: Sequence[int]) -> _Copy:
    axes = axes_of(part.shape, source=strides_of(part.shape), output=strides_of(whole.shape))
    return _Copy(f"input{index}", part, axes, output_start=_offset(corner, whole.shape))


def concat(op: Concat, context: KernelContext) -> Code:
    corner, copies = [0] * len(op.output.shape), []
    for index, part in enumerate(op.inputs):
        copies.append(_into(index, part, op.output, corner))
        corner[op.axis] += part.shape[op.axis]
    # The output may overlap the part that is copied first.
    largest = max(range(len(copies)), key=lambda index: op.inputs[index].size)
    copies.insert(0, copies.pop(largest))
    lines = [line for copy in copies for line in copy.lines(context)]
    return Code(lines, overlap={largest: copies[0].lead()}, own_function=True)


def pad(op: Pad, context: KernelContext) -> Code:
    copy = _into(0, op.input, op.output, op.before)
    lines = copy.lines(context)
    # The borders are filled last, when the input is no longer needed.
    for axis, size in enumerate(op.input.shape):
        for start, count in ((0, op.before[axis]), (op.before[axis] + size, op.after[axis])):
            if count:
                shape = (*op.input.shape[:axis], count, *op.output.shape[axis + 1 :])
                corner = (*op.before[:axis], start, *(0,) * (len(shape) - axis - 1))
                lines += _fill(op, shape, _offset(corner, op.output.shape))
    return Code(lines, overlap={0: copy.lead()}, own_function=True)


def _fill(op: Pad, shape: Sequence[int], start: int) -> list[str]:
    axes = axes_of(shape, output=strides_of(op.output.shape))
    statement = f"output0[{{}}] = {integer(op.value)};"
    itemsize = np.dtype(op.output.dtype).itemsize
    is_long = axes and axes[-1].strides["output"] == 1 and axes[-1].count * itemsize >= _LONG_RUN
    if is_long and (itemsize == 1 or op.value == 0):
        statement = f"memset(&output0[{{}}], {op.value}, {axes.pop().count * itemsize});"
    return nest(axes, {"output": start}, lambda at: [statement.format(at["output"])])


def gather(op: Gather, context: KernelContext) -> Code:
    values, indices = op.inputs
    axis = op.axis % len(values.shape)
    count, inner = values.shape[axis], math.prod(values.shape[axis + 1 :])
    row_bytes = inner * np.dtype(values.dtype).itemsize
    shape = (math.prod(values.shape[:axis]), indices.size)
    axes = axes_of(
        shape, source=(count * inner, 0), index=(0, 1), output=(indices.size * inner, inner)
    )

    def body(at: Mapping[str, str]) -> list[str]:
        source = f"input0[{at['source']} + {inner} * input1[{at['index']}]]"
        if inner == 1:
            return [f"output0[{at['output']}] = {source};"]
        return [f"mcu_move(&output0[{at['output']}], &{source}, {row_bytes});"]

    return Code(
        nest(axes, {"source": 0, "index": 0, "output": 0}, body),
        ["move"] if inner > 1 else [],
        own_function=True,
        check=index_check(indices, count),
    )


def index_check(indices: Tensor, count: int) -> list[str]:
    """Fails the inference unless the second input, `indices`, is within `0..count - 1`."""
    if indices.data is not None and 0 <= indices.data.min() <= indices.data.max() < count:
        return []
    refuse = block(f"if ((uint32_t)input1[i] >= {count}u)", ["return 2;"])
    return block(f"for (int32_t i = 0; i < {indices.size}; ++i)", refuse)
