"""The float graph under construction. Tensors keep the file's layout, which is NHWC."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node as FxNode

from mcu_core.base.arrays import Array, Shape
from mcu_core.base.origin import Origin
from mcu_core.frontend.importers.tflite.call import Call, Rule, Target, checked_shape, require
from mcu_core.frontend.importers.tflite.model import DETECTION, FileTensor, Node
from mcu_core.frontend.importers.tflite.windows import activation_limits
from mcu_core.fx.builder import Builder, Operand, aten, dtype_of, shape_of
from mcu_core.stages.programs import StateBuffer


def as_tensor(declared: FileTensor, stored: Array) -> torch.Tensor:
    """Quantized values become the floats that they stand for."""
    values = declared.dequantized(stored)
    require(not np.isnan(values).any(), f"'{declared.name}' holds NaN")
    return torch.tensor(np.array(values))


def dtype_in_graph(declared: FileTensor) -> torch.dtype:
    is_real = declared.is_float or declared.is_quantized
    return torch.float32 if is_real else getattr(torch, declared.dtype)


class FloatBuilder(Target[Operand]):
    def __init__(self, rules: Mapping[str, Rule]) -> None:
        self.rules = rules
        self.fx = Builder()
        self.buffers: list[StateBuffer] = []
        self._placeholders: list[FxNode] = []

    def input(self, shape: Shape, dtype: torch.dtype) -> FxNode:
        """The next argument. FX writes Python from a graph, so no name from the file goes in."""
        graph, earlier = self.fx.graph, self._placeholders
        with graph.inserting_after(earlier[-1]) if earlier else graph.inserting_before():
            earlier.append(self.fx.input(f"input{len(earlier)}", torch.zeros(shape, dtype=dtype)))
        return earlier[-1]

    def call(self, target: Any, *args: Any) -> Any:
        return self.fx.call(target, *args)

    def binary(self, target: Any, left: Operand, right: Operand) -> Any:
        checked_shape(np.broadcast_shapes(shape_of(left), shape_of(right)))
        return self.call(target, left, right)

    def clamped(self, x: Operand, low: float, high: float) -> Any:
        if (low, high) == (-np.inf, np.inf):
            return x
        if (low, high) == (0, np.inf):
            return self.call(aten.relu.default, x)
        return self.call(aten.hardtanh.default, x, float(low), float(high))

    def activated(self, call: Call, x: Operand) -> Any:
        """Applies the fused activation, and the range of an output that the file quantizes."""
        (low, high), output = activation_limits(call), call.output
        if output.is_quantized:
            limits = np.iinfo(output.dtype)
            bottom, top = output.dequantized(np.array([limits.min, limits.max])).tolist()
            low, high = max(low, bottom), min(high, top)
        return self.clamped(x, low, high)

    def weights(self, call: Call, index: int) -> torch.Tensor:
        weights = as_tensor(call.tensor(index), call.constant(index))
        require(weights.isfinite().all(), f"'{call.tensor(index).name}' holds infinity")
        return weights

    def bias(self, call: Call, index: int) -> torch.Tensor | None:
        return self.weights(call, index).flatten() if call.has(index) else None

    def begin(self, node: Node) -> None:
        self.fx.origin = Origin("", (node.name,), node.kind, node.kind)

    def end(self, results: Mapping[FileTensor, Operand]) -> Mapping[FileTensor, Operand]:
        return {key: self.fx.cast(x, dtype_in_graph(key)) for key, x in results.items()}

    def state(self, tensor: FileTensor, initial: Array | None) -> Operand:
        zeros = torch.zeros(tensor.shape, dtype=dtype_in_graph(tensor))
        start = zeros if initial is None else as_tensor(tensor, initial).reshape(tensor.shape)
        self.buffers.append(StateBuffer(f"state{len(self.buffers)}", start.numpy()))
        return self.input(tensor.shape, start.dtype)

    def operand(self, call: Call, index: int) -> Operand:
        declared, value = call.tensor(index), call.values[index]
        if isinstance(value, np.ndarray):
            return as_tensor(declared, value)
        if not isinstance(value, FxNode | torch.Tensor):
            raise ValueError(f"'{declared.name}' is no tensor")
        changes_type = (declared.is_float and call.output.is_quantized) or (
            declared.is_quantized and call.output.is_float
        )
        if changes_type and call.kind not in ("QUANTIZE", "DEQUANTIZE", "CAST", DETECTION):
            raise ValueError("it has both float and quantized activations")
        return value

    def shape(self, x: Operand) -> Shape:
        return shape_of(x)

    def reshape(self, x: Operand, shape: Sequence[int]) -> Any:
        return self.fx.reshape(x, checked_shape(shape))

    def transpose(self, x: Operand, order: Sequence[int]) -> Any:
        return self.fx.permute(x, order)

    def slice(self, x: Operand, axes: Sequence[range]) -> Any:
        for axis, taken in enumerate(axes):
            x = self.fx.slice(
                x, axis, min(taken[0], taken[-1]), max(taken[0], taken[-1]) + 1, abs(taken.step)
            )
        backwards = [axis for axis, taken in enumerate(axes) if taken[0] > taken[-1]]
        return self.call(aten.flip.default, x, backwards) if backwards else x

    def broadcast(self, x: Operand, shape: Shape) -> Any:
        return self.fx.expand(x, shape)

    def concat(self, parts: Sequence[Operand], axis: int) -> Any:
        return self.fx.cat(parts, axis)

    def pad(
        self, x: Operand, widths: Sequence[tuple[int, int]], fill: Array, like: FileTensor
    ) -> Any:
        last_first = [width for pair in reversed(widths) for width in pair]
        return self.call(aten.constant_pad_nd.default, x, last_first, like.dequantized(fill).item())

    def take(self, x: Operand, indices: Operand | Array, axis: int) -> Any:
        chosen = (
            torch.tensor(indices.astype(np.int64)) if isinstance(indices, np.ndarray) else indices
        )
        wide = dtype_of(chosen) in (torch.int32, torch.int64)
        return self.call(
            aten.index_select.default,
            x,
            axis,
            chosen if wide else self.fx.cast(chosen, torch.int64),
        )
