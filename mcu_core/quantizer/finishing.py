"""Completes PT2E's graph with integer weights, whose scales depend on those of the activations."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from mcu_core.base.arrays import Array
from mcu_core.base.origin import Origin, read_origin
from mcu_core.fx.builder import Builder, arguments_of, example_of, name_of, set_source
from mcu_core.fx.structure import (
    DEQUANTIZE,
    INDEX_BOUND,
    QUANTIZE,
    RECURRENT,
    WEIGHTED,
    chain_roots,
    is_fused_padding,
)
from mcu_core.ir.grids import Grid
from mcu_core.quantizer.weights import quantize_weights, transposed_rows, weight_scales
from mcu_core.quantizer.widening import reads_wide

_quantized: Any = torch.ops.quantized_decomposed


def grid_of(node: Node) -> Grid:
    """The grid of a quantize or dequantize node, or of the one before a convolution's padding."""
    if is_fused_padding(node):
        return grid_of(node.all_input_nodes[0])
    _, scale, zero_point, _, _, dtype, *_ = arguments_of(node)
    return Grid(scale, zero_point, str(dtype).removeprefix("torch."))


def finish(converted: GraphModule, narrow: Mapping[str, Grid], per_channel: bool) -> GraphModule:
    """`narrow` has an int8 grid by node name. `per_channel` is for linear layers."""
    return _Finisher(converted, narrow, per_channel).run()


class _Finisher:
    def __init__(
        self, converted: GraphModule, narrow: Mapping[str, Grid], per_channel: bool
    ) -> None:
        self.b = Builder()
        self.graph = converted.graph
        self.roots = chain_roots(self.graph)
        self.narrow_grids = narrow
        self.per_channel_linear = per_channel
        self.dequantized: dict[Node, Node] = {}  # by quantize node: PT2E repeats them
        self.narrowed: dict[Node, Node] = {}
        self.producers: dict[Node, str] = {}

    def run(self) -> GraphModule:
        inputs = []
        for placeholder in self.graph.find_nodes(op="placeholder"):
            inputs.append(self.b.input(placeholder.name, example_of(placeholder)))
            self._copy_notes(placeholder, inputs[-1])
        self.b.set_outputs(self.b.replay(self.graph, inputs, self._emit))
        return self.b.finish()

    def _copy_notes(self, old: Node, new: Node) -> None:
        set_source(new, read_origin(old.meta).node)
        if INDEX_BOUND in old.meta:
            new.meta[INDEX_BOUND] = old.meta[INDEX_BOUND]

    def _emit(self, node: Node, args: Any, kwargs: Any) -> Any:
        b, name = self.b, name_of(node)
        if name == QUANTIZE:
            b.origin = read_origin(node.all_input_nodes[0].meta)
            stored = b.call(node.target, *args)
            self.dequantized[node] = b.keep(
                _quantized.dequantize_per_tensor.default, stored, *args[1:]
            )
            self.producers[self.dequantized[node]] = node.all_input_nodes[0].name
            return stored
        if name == DEQUANTIZE:
            return self.dequantized[node.all_input_nodes[0]]
        if node.target is operator.getitem:
            result = args[0][args[1]]
        else:
            origin = read_origin(node.meta)
            b.origin = Origin("", origin.modules, origin.line)
            args = list(args)
            if node not in self.roots:
                for index, given in enumerate(node.args):
                    if isinstance(given, Node) and not reads_wide_input(name, node, given):
                        args[index] = self._narrow(args[index])
            if name in WEIGHTED:
                args[1:3] = self._weights(name, args)
            elif name in RECURRENT:
                args[2] = self._recurrent_weights(args)
            result = b.keep(node.target, *args, **kwargs)
        if isinstance(result, Node):
            self._copy_notes(node, result)
        return result

    def _narrow(self, x: Any) -> Any:
        if name_of(x) != DEQUANTIZE or grid_of(x).dtype == "int8":
            return x
        if x not in self.narrowed:
            grid = self.narrow_grids[self.producers[x]]
            parameters = (grid.scale, grid.zero_point, *grid.limits, torch.int8)
            stored = self.b.keep(_quantized.quantize_per_tensor.default, x, *parameters)
            self.narrowed[x] = self.b.keep(
                _quantized.dequantize_per_tensor.default, stored, *parameters
            )
        return self.narrowed[x]

    def _constant(self, steps: Array, scales: Array, axis: int = 0) -> Node:
        values = torch.from_numpy(np.ascontiguousarray(steps))
        limits = (-127, 127) if steps.dtype == np.int8 else (-(2**31), 2**31 - 1)
        parameters = (
            torch.from_numpy(scales.astype(np.float64)),
            None,
            axis,
            *limits,
            values.dtype,
        )
        node: Node = self.b.keep(_quantized.dequantize_per_channel.default, values, *parameters)
        return node

    def _weights(self, name: str, args: list[Any]) -> list[Node]:
        input_scale, rows, bias = grid_of(args[0]).scale, args[1].numpy(), args[2].numpy()
        transposed = name == "conv_transpose2d"
        groups = args[6] if transposed else 1
        rows = transposed_rows(rows, groups) if transposed else rows
        scales = weight_scales(rows, bias, input_scale, 255)
        if name == "linear" and not self.per_channel_linear:
            scales = np.full_like(scales, scales.max())
        # Torch's layout of a transposed convolution has no axis of all the output channels.
        by_input = transposed and rows.shape[:2] == (groups, 1)
        if transposed and not by_input:
            scales = np.tile(scales.reshape(groups, -1).max(0), groups)
        result = quantize_weights(rows, bias, input_scale, scales)
        if transposed and not by_input:
            steps = transposed_rows(result.weights, groups)
            weights = self._constant(steps, scales[: steps.shape[1]], axis=1)
        else:
            weights = self._constant(result.weights, scales)
        return [weights, self._constant(result.bias, scales.astype(np.float64) * input_scale)]

    def _recurrent_weights(self, args: list[Any]) -> list[Node | Tensor]:
        """Biases stay in float, since the lowering chooses the scale of the hidden state."""
        matrices, biases = args[2][:2], args[2][2:]
        # The hidden state's scale is at least this.
        inputs = ((grid_of(args[0]).scale, 255), (Grid.wide(1).scale, 32768))
        quantized: list[Node | Tensor] = []
        for matrix, bias, (scale, reach) in zip(matrices, biases, inputs, strict=True):
            scales = weight_scales(matrix.numpy(), bias.numpy(), scale, reach)
            steps = quantize_weights(matrix.numpy(), bias.numpy(), scale, scales).weights
            quantized.append(self._constant(steps, scales))
        return [*quantized, *biases]


def reads_wide_input(name: str, reader: Node, given: Node) -> bool:
    """As `reads_wide`, for a node of PT2E's graph, whose dequantize nodes have no shape."""
    if name_of(given) == DEQUANTIZE and "val" not in given.meta:
        given.meta["val"] = given.all_input_nodes[0].all_input_nodes[0].meta["val"]
    return reads_wide(name, reader, given)
