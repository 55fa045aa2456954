"""Recasts operators that no `cortex_m` operator takes as others that give the same bytes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array, Shape
from mcu_cortex_m.cmsis_nn.binding import bind
from mcu_cortex_m.cmsis_nn.calls import InstructionSet
from mcu_cortex_m.cmsis_nn.faults import LARGEST_DIM


class _Steps:
    """The operators that replace one, under its name and origin."""

    def __init__(self, op: ir.Op) -> None:
        self.op = op
        self.ops: list[ir.Op] = []

    def add(
        self, kind: type[ir.Op], inputs: Sequence[ir.Tensor], output: ir.Tensor, **fields: Any
    ) -> ir.Tensor:
        name, origin = self.op.name, self.op.origin
        self.ops.append(
            kind(name=name, origin=origin, inputs=tuple(inputs), outputs=(output,), **fields)
        )
        return output

    def again(self, inputs: Sequence[ir.Tensor], output: ir.Tensor, **changes: Any) -> ir.Tensor:
        """The operator itself, with some changes."""
        self.ops.append(replace(self.op, inputs=tuple(inputs), outputs=(output,), **changes))
        return output

    def reshape(self, tensor: ir.Tensor, shape: Shape) -> ir.Tensor:
        return self.add(ir.Reshape, [tensor], _like(tensor, shape))

    def pad(self, tensor: ir.Tensor, before: Shape, after: Shape, value: int) -> ir.Tensor:
        if not any(before + after):
            return tensor
        padded = _like(tensor, tuple(map(sum, zip(tensor.shape, before, after, strict=True))))
        return self.add(ir.Pad, [tensor], padded, before=before, after=after, value=value)

    def crop(self, tensor: ir.Tensor, starts: Shape, shape: Shape) -> ir.Tensor:
        steps = (1,) * len(shape)
        return self.add(ir.Slice, [tensor], _like(tensor, shape), starts=starts, steps=steps)

    def expand(self, tensor: ir.Tensor, shape: Shape) -> ir.Tensor:
        if tensor.shape == shape:
            return tensor
        starts, steps = (0,) * len(shape), tuple(int(size > 1) for size in tensor.shape)
        return self.add(ir.Slice, [tensor], _like(tensor, shape), starts=starts, steps=steps)

    def finish(self, tensor: ir.Tensor) -> list[ir.Op]:
        self.add(ir.Reshape, [tensor], self.op.output)
        return self.ops


def _like(tensor: ir.Tensor, shape: Shape | None = None) -> ir.Tensor:
    return replace(tensor, shape=tensor.shape if shape is None else shape, data=None)


def _with(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def rewrite(op: ir.Op, isa: InstructionSet) -> Iterator[ir.Op]:
    simpler = _once(op, isa)
    if simpler is None:
        yield op
    for step in simpler or ():
        yield from rewrite(step, isa)


def _once(op: ir.Op, isa: InstructionSet) -> list[ir.Op] | None:
    if lookup := _as_lookup(op):
        return lookup
    if any(tensor.dtype != "int8" for tensor in (*op.inputs, *op.outputs)):
        return None
    match op:
        case ir.ConvAdd():
            conv = replace(op.conv, inputs=op.inputs[:1])
            return [conv, replace(op.add, inputs=(conv.output, op.inputs[1]), outputs=op.outputs)]
        case ir.DepthwiseConv2d() if op.input.shape[0] > 1 and op.input.shape[3] > 1:
            return _image_by_image(op)
        case ir.Conv2d() | ir.DepthwiseConv2d() | ir.MaxPool() if _has_uneven_padding(op):
            return _padded_first(op, keep_even=True)
        case ir.Requantize() if op.rescale.per_channel:
            steps = _Steps(op)
            return steps.finish(_scale_channels(steps, op.input, op.rescale, op.clamp))
        case ir.Prelu():
            return _prelu(op)
        case ir.ReduceSum() if not op.rescale.per_channel:
            return _sum_as_linear(op)
        case ir.Resample():
            return _average_as_depthwise(op)
    if bind(op, isa) is not None:
        return None
    match op:
        case ir.Conv2d() | ir.DepthwiseConv2d() if any(op.window.padding):
            return _padded_first(op, keep_even=False)
        case ir.Conv2d() | ir.DepthwiseConv2d() if max(op.input.shape[1:3]) > LARGEST_DIM:
            return _in_halves(op)
        case ir.Conv2d() if op.groups > 1 and op.window.dilation[1] == 1:
            return _as_column(op)
        case ir.TransposeConv2d():
            return _spread_and_convolve(op)
        case ir.MaxPool():
            return _tap_by_tap(op)
        case ir.Add() | ir.Mul() | ir.Matmul() if not op.rescale.per_channel:
            return _expanded_first(op)
    return None


def _as_lookup(op: ir.Op) -> list[ir.Op] | None:
    """An elementwise operator of one 8-bit tensor and scalars is a table of 256 entries."""
    if not isinstance(op, ir.Requantize | ir.Prelu | ir.Add | ir.Mul | ir.Minimum | ir.Maximum):
        return None
    rescales = [*vars(op).values(), *getattr(op, "input_rescales", ())]
    if any(isinstance(field, ir.Rescale) and field.per_channel for field in rescales):
        return None
    varying = {t for t in op.inputs if t.data is None or t.data.min() != t.data.max()}
    source = varying.pop() if len(varying) == 1 else None
    if source is None or source.nbytes != op.output.size or source.size != op.output.size:
        return None
    values = np.iinfo(source.dtype).min + np.arange(256)
    operands = [values if t is source else np.resize(np.asarray(t.data), 256) for t in op.inputs]
    table = np.asarray(op.compute(*(x.astype(np.int64) for x in operands)))
    steps = _Steps(op)
    steps.add(ir.Lookup, [source], op.output, table=table.astype(op.output.dtype))
    return steps.ops


def _image_by_image(op: ir.DepthwiseConv2d) -> list[ir.Op]:
    steps, results = _Steps(op), []
    for index in range(op.input.shape[0]):
        image = steps.crop(op.input, (index, 0, 0, 0), (1, *op.input.shape[1:]))
        results.append(steps.again([image], _like(op.output, (1, *op.output.shape[1:]))))
    steps.add(ir.Concat, results, op.output, axis=0)
    return steps.ops


def _has_uneven_padding(op: ir.Conv2d | ir.DepthwiseConv2d | ir.MaxPool) -> bool:
    """Whether repeating the top and left padding opposite would give another output size."""
    top, _, left, _ = op.window.padding
    even = replace(op.window, padding=(top, top, left, left))
    return even.output_size(*op.input.shape[1:3]) != op.output.shape[1:3]


def _padded_first(op: ir.Conv2d | ir.DepthwiseConv2d | ir.MaxPool, keep_even: bool) -> list[ir.Op]:
    top, bottom, left, right = op.window.padding
    y, x = (min(top, bottom), min(left, right)) if keep_even else (0, 0)
    value = -128 if isinstance(op, ir.MaxPool) else op.input.zero_point
    steps = _Steps(op)
    padded = steps.pad(op.input, (0, top - y, left - x, 0), (0, bottom - y, right - x, 0), value)
    steps.again([padded], op.output, window=replace(op.window, padding=(y, y, x, x)))
    return steps.ops


def _in_halves(op: ir.Conv2d | ir.DepthwiseConv2d) -> list[ir.Op] | None:
    """Cuts the longer side of an image without padding."""
    axis = 1 if op.input.shape[1] > op.input.shape[2] else 2
    total, stride = op.output.shape[axis], op.window.stride[axis - 1]
    if total == 1:
        return None
    steps, halves = _Steps(op), []
    for first, count in ((0, total // 2), (total // 2, total - total // 2)):
        needed = (count - 1) * stride + op.window.extent[axis - 1]
        starts = _with((0, 0, 0, 0), axis, first * stride)
        part = steps.crop(op.input, starts, _with(op.input.shape, axis, needed))
        halves.append(steps.again([part], _like(op.output, _with(op.output.shape, axis, count))))
    steps.add(ir.Concat, halves, op.output, axis=axis)
    return steps.ops


def _as_column(op: ir.Conv2d) -> list[ir.Op] | None:
    """Avoids the 1x1 and 1xN paths as `general_form` does, for an operator without padding."""
    steps, window = _Steps(op), op.window
    if window.size[1] == 1:
        steps.again([op.input], op.output, window=replace(window, dilation=(window.dilation[0], 2)))
        return steps.ops
    if op.input.shape[1] > 1:
        return None
    source, result, weights = (
        (n, w, h, c) for n, h, w, c in (op.input.shape, op.output.shape, op.weights.shape)
    )
    upright = ir.Window(window.size[::-1], window.stride[::-1], dilation=(1, 2))
    column = steps.again(
        [steps.reshape(op.input, source)],
        _like(op.output, result),
        window=upright,
        weights=op.weights.reshape(weights),
    )
    return steps.finish(column)


def _spread_and_convolve(op: ir.TransposeConv2d) -> list[ir.Op]:
    """Puts zeros between the pixels, and convolves with the mirrored filter."""
    steps, window = _Steps(op), op.window
    batch, height, width, channels = op.input.shape
    step_y, step_x = window.stride
    pixels = steps.reshape(op.input, (batch * height, 1, width, 1, channels))
    for axis, step in ((3, step_x), (1, step_y)):  # in turn, since CMSIS-NN pads only a few axes
        pixels = steps.pad(pixels, (0,) * 5, _with((0,) * 5, axis, step - 1), op.input.zero_point)
    spread = steps.reshape(pixels, (batch, height * step_y, width * step_x, channels))
    padding = []
    for axis in (0, 1):
        before = window.extent[axis] - 1 - window.padding[2 * axis]
        needed = op.output.shape[1 + axis] + window.extent[axis] - 1
        padding += [before, needed - before - spread.shape[1 + axis]]
    top, bottom, left, right = (max(size, 0) for size in padding)
    if min(padding) < 0:
        spread = steps.pad(spread, (0, top, left, 0), (0, bottom, right, 0), op.input.zero_point)
        starts = (0, top - padding[0], left - padding[2], 0)
        rows, columns = (op.output.shape[1 + i] + window.extent[i] - 1 for i in (0, 1))
        spread = steps.crop(spread, starts, (batch, rows, columns, channels))
        top = bottom = left = right = 0
    steps.add(
        ir.Conv2d,
        [spread],
        op.output,
        window=ir.Window(window.size, (1, 1), (top, bottom, left, right), window.dilation),
        weights=op.weights[:, ::-1, ::-1],
        bias=op.bias,
        groups=op.groups,
        rescale=op.rescale,
        clamp=op.clamp,
    )
    return steps.ops


def _tap_by_tap(op: ir.MaxPool) -> list[ir.Op]:
    """A dilated pool is the maximum of strided slices."""
    steps, window = _Steps(op), op.window
    top, bottom, left, right = window.padding
    padded = steps.pad(op.input, (0, top, left, 0), (0, bottom, right, 0), -128)
    best = None
    for row, column in np.ndindex(*window.size):
        starts = (0, row * window.dilation[0], column * window.dilation[1], 0)
        strides = (1, *window.stride, 1)
        tap = steps.add(ir.Slice, [padded], _like(op.output), starts=starts, steps=strides)
        best = steps.add(ir.Maximum, [best, tap], _like(op.output)) if best else tap
    assert best is not None
    table = np.clip(np.arange(-128, 128), *op.clamp).astype(np.int8)
    steps.add(ir.Lookup, [best], op.output, table=table)
    return steps.ops


def _expanded_first(op: ir.Add | ir.Mul | ir.Matmul) -> list[ir.Op] | None:
    steps = _Steps(op)
    axes = 1 if isinstance(op, ir.Matmul) else len(op.output.shape)
    inputs = [steps.expand(t, op.output.shape[:axes] + t.shape[axes:]) for t in op.inputs]
    if not steps.ops:
        return None
    steps.again(inputs, op.output)
    return steps.ops


def _scale_channels(
    steps: _Steps, source: ir.Tensor, rescale: ir.Rescale, clamp: tuple[int, int]
) -> ir.Tensor:
    """A rescale for each channel, as a depthwise 1x1 convolution whose weights are its signs."""
    channels = source.shape[-1]
    width = source.shape[-2] if len(source.shape) > 1 else 1
    shape = (1, source.size // channels // width, width, channels)
    rescale = rescale.for_channels(channels)
    scaled = steps.add(
        ir.DepthwiseConv2d,
        [steps.reshape(source, shape)],
        _like(steps.op.output, shape),
        window=ir.Window((1, 1)),
        weights=np.sign(rescale.multiplier).astype(np.int8).reshape(1, 1, channels),
        bias=np.zeros(channels, np.int32),
        rescale=ir.Rescale(np.abs(rescale.multiplier), rescale.shift),
        clamp=clamp,
    )
    return steps.reshape(scaled, source.shape)


def _prelu(op: ir.Prelu) -> list[ir.Op]:
    """Scales both halves apart. One of them is always zero, so their sum is exact."""
    steps, halves = _Steps(op), []
    for keep, rescale in ((np.maximum, op.rescale), (np.minimum, op.negative)):
        table = keep(np.arange(-128, 128), op.input.zero_point).astype(np.int8)
        half = steps.add(ir.Lookup, [op.input], _like(op.input), table=table)
        halves.append(_scale_channels(steps, half, rescale, (-128, 127)))
    half_of = ir.Rescale.of(0.5)
    rescale = ir.Rescale.of(2.0**-19)
    steps.add(
        ir.Add,
        halves,
        op.output,
        input_rescales=(half_of, half_of),
        rescale=rescale,
        clamp=op.clamp,
    )
    return steps.ops


def _sum_as_linear(op: ir.ReduceSum) -> list[ir.Op]:
    """Brings the summed axis last, and multiplies by a row of ones."""
    steps = _Steps(op)
    outer, count, inner = op.input.shape
    rows = _like(op.input, (outer, inner, count))
    total = steps.add(
        ir.Linear,
        [steps.add(ir.Transpose, [op.input], rows, permutation=(0, 2, 1))],
        _like(op.output, (outer, inner, 1)),
        weights=np.ones((1, count), np.int8),
        bias=np.zeros(1, np.int32),
        rescale=op.rescale,
        clamp=op.clamp,
    )
    return steps.finish(total)


def _average_as_depthwise(op: ir.Resample) -> list[ir.Op] | None:
    """An average pool with a scale of its own is a depthwise filter of ones."""
    rows, columns = _stride(op.rows, op.row_weights), _stride(op.columns, op.column_weights)
    size = (op.rows.shape[1], op.columns.shape[1])
    if not rows or not columns or size[0] * size[1] > LARGEST_DIM:
        return None
    batch, *_, channels = op.input.shape
    used = (batch, int(op.rows.max()) + 1, int(op.columns.max()) + 1, channels)
    steps = _Steps(op)
    steps.add(
        ir.DepthwiseConv2d,
        [op.input if used == op.input.shape else steps.crop(op.input, (0, 0, 0, 0), used)],
        op.output,
        window=ir.Window(size, (rows, columns)),
        weights=np.ones((*size, channels), np.int8),
        bias=np.zeros(channels, np.int32),
        rescale=op.rescale.for_channels(channels),
        clamp=op.clamp,
    )
    return steps.ops


def _stride(taps: Array, weights: Array) -> int | None:
    """The distance between windows, if they are those of a pool without padding."""
    count, length = taps.shape
    stride = int(taps[1, 0]) if count > 1 else 1
    regular = np.arange(count)[:, None] * stride + np.arange(length)
    return stride if np.array_equal(taps, regular) and (weights == 1).all() else None
