"""Integer weights for the layers of a decomposed graph."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.fx import Graph, Node

from mcu_core.base.arrays import Array
from mcu_core.fx.builder import arguments_of, name_of
from mcu_core.fx.structure import RECURRENT, WEIGHTED
from mcu_core.ir.grids import Grid
from mcu_core.quantizer.weights import nearest_steps, transposed_rows, weight_scales


@dataclass(frozen=True, eq=False)
class Rounded:
    """`steps` has torch's layout, with a scale for each index along `axis`. The bias is float."""

    steps: Array
    scales: Array
    bias: Array
    axis: int = 0
    bits: int = 8

    def values(self) -> Tensor:
        shape = [-1 if axis == self.axis else 1 for axis in range(self.steps.ndim)]
        return torch.from_numpy(self.steps * self.scales.reshape(shape))


# By the node of the float weights.
Weights = Mapping[Node, Rounded]


def weighted_layers(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if name_of(node) in WEIGHTED]


def parameters_of(layer: Node) -> list[tuple[Node, Node]]:
    """Each weight matrix with its bias. A recurrent layer has two."""
    arguments = arguments_of(layer)
    if name_of(layer) in RECURRENT:
        return list(zip(arguments[2][:2], arguments[2][2:], strict=True))
    return [(arguments[1], arguments[2])] if name_of(layer) in WEIGHTED else []


def channel_axis(layer: Node) -> int:
    """Of a layer's input and result, counted from the end."""
    return -1 if name_of(layer) == "linear" else -3


def groups_of(layer: Node) -> int:
    return 1 if name_of(layer) == "linear" else int(arguments_of(layer)[6])


def with_shared_weights(graph: Graph) -> set[Node]:
    """Layers that use the same weights as another. Flash holds one copy while they stay equal."""
    targets = {layer: parameters_of(layer)[0][0].target for layer in weighted_layers(graph)}
    uses = Counter(targets.values())
    return {layer for layer, target in targets.items() if uses[target] > 1}


def as_constants(graph: Graph, weights: Weights) -> dict[Node, Tensor]:
    """The values that the weights and biases stand for."""
    found = {}
    for weight, bias in (pair for node in graph.nodes for pair in parameters_of(node)):
        found[weight], found[bias] = (
            weights[weight].values(),
            torch.from_numpy(weights[weight].bias),
        )
    return found


def nearest_weights(
    constants: Mapping[Node, Tensor],
    input_scales: Mapping[Node, float],
    per_tensor: Collection[Node],
) -> dict[Node, Rounded]:
    """Plain rounding, for each layer in `input_scales`. Those in `per_tensor` have one scale."""
    found = {}
    for layer, input_scale in input_scales.items():
        # The lowering keeps the scale of a hidden state at least this, where the bias needs it.
        inputs = ((input_scale, 255), (Grid.wide(1).scale, 32768))
        for (weight, bias), reach in zip(parameters_of(layer), inputs, strict=False):
            matrix, offsets = constants[weight].numpy(), constants[bias].numpy()
            found[weight] = _nearest(layer, matrix, offsets, reach, layer in per_tensor)
    return found


def _nearest(
    layer: Node, rows: Array, bias: Array, reach: tuple[float, int], per_tensor: bool
) -> Rounded:
    transposed = name_of(layer) == "conv_transpose2d"
    groups = groups_of(layer) if transposed else 1
    rows = transposed_rows(rows, groups) if transposed else rows
    scales = weight_scales(rows, bias, *reach)
    if per_tensor:
        scales = np.full_like(scales, scales.max())
    if not transposed or rows.shape[:2] == (groups, 1):
        return Rounded(nearest_steps(rows, scales), scales, bias)
    # Torch's layout of a transposed convolution has no axis of all the output channels.
    scales = scales.reshape(groups, -1).max(0)
    steps = transposed_rows(nearest_steps(rows, np.tile(scales, groups)), groups)
    return Rounded(steps, scales, bias, axis=1)
