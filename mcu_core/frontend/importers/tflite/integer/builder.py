"""The integer graph under construction.

A float tensor of the file is held as the integers that it was dequantized from, or that it is
about to be quantized to. So a DEQUANTIZE or QUANTIZE at the model's edge costs nothing.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array, Shape
from mcu_core.base.origin import Origin
from mcu_core.frontend.importers.tflite import movement
from mcu_core.frontend.importers.tflite.boundary import Names
from mcu_core.frontend.importers.tflite.call import (
    Call,
    FloatOperatorError,
    Rule,
    Target,
    checked_shape,
    require,
)
from mcu_core.frontend.importers.tflite.model import FileModel, FileTensor, Node
from mcu_core.ir.grids import Grid
from mcu_core.model.memory_format import quantize

_STORAGE = {"int64": "int32", "bool": "int8"}
IN_FLOAT = "it computes in float"


def grid_of(tensor: FileTensor | ir.Tensor) -> Grid:
    if isinstance(tensor, ir.Tensor):
        return Grid(tensor.scale, tensor.zero_point, tensor.dtype)
    if tensor.is_float:
        raise FloatOperatorError(IN_FLOAT)
    dtype = _STORAGE.get(tensor.dtype, tensor.dtype)
    require(dtype in ("int8", "uint8", "int16", "int32"), f"'{tensor.name}' is {dtype}")
    grid = Grid(tensor.scale if tensor.is_quantized else 1.0, tensor.zero_point, dtype)
    if not grid.limits[0] <= grid.zero_point <= grid.limits[1]:
        raise ValueError(f"the zero point of '{tensor.name}' does not fit its type")
    return grid


class IntegerBuilder(Target[ir.Tensor]):
    def __init__(self, model: FileModel, rules: Mapping[str, Rule]) -> None:
        self.rules = rules
        self.ops: list[ir.Op] = []
        self.initial: dict[ir.Tensor, Array] = {}
        # Float tensors that are a function of 8-bit integers: its result for each of those.
        self.curves: dict[ir.Tensor, Array] = {}
        self.float_sources: set[ir.Tensor] = set()
        # The graph has no scalars, so these have the shape (1,).
        self._scalars: set[ir.Tensor] = set()
        self._tensor_names, self._op_names = Names(), Names()
        self._name, self._kind, self._first_op = "", "", 0
        self._readers: dict[FileTensor | None, list[Node | None]] = {}
        for subgraph in model.subgraphs:
            for node in subgraph.nodes:
                for tensor in node.inputs:
                    self._readers.setdefault(tensor, []).append(node)
            for tensor in subgraph.outputs:
                self._readers.setdefault(tensor, []).append(None)

    def tensor(
        self, name: str, shape: Sequence[int], grid: Grid, data: Array | None = None
    ) -> ir.Tensor:
        sizes = checked_shape(shape) or (1,)
        require(math.prod(sizes), "it has a tensor with no values")
        if data is not None:
            stored = np.ascontiguousarray(data, grid.dtype).reshape(sizes)
            require(
                np.array_equal(stored.ravel(), data.ravel()), f"'{name}' does not fit {grid.dtype}"
            )
            data = stored
        unique = self._tensor_names.claim(name)
        tensor = ir.Tensor(unique, sizes, grid.dtype, grid.scale, grid.zero_point, data)
        if not shape:
            self._scalars.add(tensor)
        return tensor

    def inner(self, shape: Sequence[int], grid: Grid, data: Array | None = None) -> ir.Tensor:
        """A tensor that the file does not have."""
        return self.tensor(f"{self._name}/part", shape, grid, data)

    def add(
        self, kind: type[ir.Op], inputs: Sequence[Any], outputs: Sequence[Any], **fields: Any
    ) -> None:
        """Appends an operator, unless its check raises."""
        origin = Origin(modules=(self._name,), module_type=self._kind)
        op = kind(name="", inputs=tuple(inputs), outputs=tuple(outputs), origin=origin, **fields)
        op.check()
        self.ops.append(op)

    def emit(
        self,
        kind: type[ir.Op],
        inputs: Sequence[Any],
        shape: Sequence[int],
        grid: Grid,
        **fields: Any,
    ) -> ir.Tensor:
        self.add(kind, inputs, [output := self.inner(shape, grid)], **fields)
        return output

    def view(self, x: ir.Tensor, shape: Sequence[int], grid: Grid) -> ir.Tensor:
        """The same bytes, with another shape or quantization."""
        if (tuple(shape), grid) == (self.shape(x), grid_of(x)):
            return x
        if x.data is not None and x.dtype == grid.dtype:
            return self.tensor(x.name, shape, grid, x.data)
        return self.emit(ir.Reshape, [x], shape, grid)

    def begin(self, node: Node) -> None:
        self.start_layer(node.name, node.kind)

    def start_layer(self, name: str, kind: str = "") -> None:
        self.name_operators()
        self._name, self._kind = name, kind

    def name_operators(self) -> None:
        """Names the layer's operators after it. The one with most work gets the plain name."""
        order = range(self._first_op, len(self.ops))
        for index in sorted(
            order, key=lambda i: (-self.ops[i].macs, self.ops[i].kind == "reshape")
        ):
            self.ops[index] = replace(self.ops[index], name=self._op_names.claim(self._name))
        self._first_op = len(self.ops)

    def end(self, results: Mapping[FileTensor, ir.Tensor]) -> Mapping[FileTensor, ir.Tensor]:
        named = {}
        for declared, x in results.items():
            grid = grid_of(x if declared.is_float else declared)
            named[declared] = y = self.tensor(declared.name, self.shape(x), grid)
            last = self.ops[-1] if len(self.ops) > self._first_op else None
            if len(results) == 1 and last and last.outputs == (x,) and grid == grid_of(x):
                self.ops[-1] = replace(last, outputs=(y,))
            else:
                self.add(ir.Reshape, [x], [y])
            if x in self.curves:
                self.curves[y] = self.curves[x]
        return named

    def source(self, name: str, tensor: FileTensor, shape: Shape) -> ir.Tensor:
        """An input or a state. A float one must lead to nothing but one quantization."""
        if not tensor.is_float:
            return self.tensor(name, shape, grid_of(tensor))
        grids, pending, seen = set[Grid](), [tensor], {tensor}
        while pending:
            for node in self._readers.get(pending.pop(), ()):
                if node and node.kind == "QUANTIZE":
                    grids.update(map(grid_of, node.outputs))
                elif node and node.kind in movement.rules:
                    pending += set(node.outputs) - seen
                    seen.update(node.outputs)
                elif not node or node.kind != "SHAPE":
                    raise FloatOperatorError(IN_FLOAT)
        if len(grids) != 1:
            raise FloatOperatorError("a float is quantized in several ways, or not at all")
        held = self.tensor(name, shape, grids.pop())
        self.float_sources.add(held)
        return held

    def state(self, tensor: FileTensor, initial: Array | None) -> ir.Tensor:
        read = self.source(f"{tensor.name}/state", tensor, tensor.shape)
        if initial is None:
            # TFLite Micro fills only 8-bit state with its zero point.
            start = np.full(read.shape, read.zero_point if read.nbytes == read.size else 0)
        elif tensor.is_float:
            start = quantize(initial, read.scale, read.zero_point, read.dtype, halves_away=True)
        else:
            start = initial
        self.initial[read] = start.astype(read.dtype).reshape(read.shape)
        return read

    def operand(self, call: Call, index: int) -> ir.Tensor:
        declared, value = call.tensor(index), call.values[index]
        if isinstance(value, np.ndarray):
            return self.tensor(declared.name, value.shape, grid_of(declared), value)
        if not isinstance(value, ir.Tensor):
            raise ValueError(f"'{declared.name}' is no tensor")
        if value in self.curves:
            raise FloatOperatorError(IN_FLOAT)
        return (
            value if declared.is_float else self.view(value, self.shape(value), grid_of(declared))
        )

    def shape(self, x: ir.Tensor) -> Shape:
        return () if x in self._scalars else x.shape

    def reshape(self, x: ir.Tensor, shape: Sequence[int]) -> ir.Tensor:
        y = self.view(x, shape, grid_of(x))
        if x in self.curves:
            self.curves[y] = self.curves[x]
        return y

    def transpose(self, x: ir.Tensor, order: Sequence[int]) -> ir.Tensor:
        if list(order) == list(range(len(self.shape(x)))):
            return x
        shape = [x.shape[axis] for axis in order]
        if x.data is not None:
            return self.tensor(x.name, shape, grid_of(x), x.data.transpose(order))
        return self.emit(ir.Transpose, [x], shape, grid_of(x), permutation=tuple(order))

    def slice(self, x: ir.Tensor, axes: Sequence[range]) -> ir.Tensor:
        if list(axes) == list(map(range, self.shape(x))):
            return x
        starts = tuple(axis.start for axis in axes)
        steps = tuple(axis.step if len(axis) > 1 else 1 for axis in axes)
        return self.emit(
            ir.Slice, [x], list(map(len, axes)), grid_of(x), starts=starts, steps=steps
        )

    def broadcast(self, x: ir.Tensor, shape: Shape) -> ir.Tensor:
        if shape == self.shape(x):
            return x
        if np.broadcast_shapes(x.shape, shape) != shape:
            raise ValueError("its input does not broadcast")
        steps = tuple(int(old == new) for old, new in zip(x.shape, shape, strict=True))
        return self.emit(ir.Slice, [x], shape, grid_of(x), starts=(0,) * len(shape), steps=steps)

    def concat(self, parts: Sequence[ir.Tensor], axis: int) -> ir.Tensor:
        grid, shape = grid_of(parts[0]), list(parts[0].shape)
        require(all(grid_of(x) == grid for x in parts), "its inputs are quantized differently")
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.emit(ir.Concat, parts, shape, grid, axis=axis)

    def pad(
        self, x: ir.Tensor, widths: Sequence[tuple[int, int]], fill: Array, like: FileTensor
    ) -> ir.Tensor:
        if like.is_float and fill != 0:
            raise FloatOperatorError(IN_FLOAT)
        before, after = zip(*widths, strict=True)
        shape = list(map(sum, zip(before, x.shape, after, strict=True)))
        value = x.zero_point if like.is_float else int(fill)
        return self.emit(ir.Pad, [x], shape, grid_of(x), before=before, after=after, value=value)

    def take(self, x: ir.Tensor, indices: ir.Tensor | Array, axis: int) -> ir.Tensor:
        if isinstance(indices, np.ndarray):
            indices = self.inner(indices.shape, Grid(1.0, 0, "int32"), indices)
        shape = (*x.shape[:axis], indices.size, *x.shape[axis + 1 :])
        return self.emit(ir.Gather, [x, indices], shape, grid_of(x), axis=axis)
