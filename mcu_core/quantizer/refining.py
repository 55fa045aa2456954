"""Better integer weights from calibration samples, one layer after another.

Each layer is fitted to the inputs that it will really get, with the errors of those before it.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from mcu_core.base.arrays import Array
from mcu_core.fx.builder import arguments_of, name_of, shape_of
from mcu_core.fx.structure import WEIGHTED
from mcu_core.quantizer.batching import Inputs, Run
from mcu_core.quantizer.layers import (
    Rounded,
    Weights,
    as_constants,
    channel_axis,
    groups_of,
    parameters_of,
    with_shared_weights,
)
from mcu_core.quantizer.planning import Plan
from mcu_core.quantizer.rounding import compensated_steps, four_bit_scales
from mcu_core.quantizer.samples import Stretches
from mcu_core.quantizer.simulation import Simulation
from mcu_core.quantizer.weights import ACCUMULATOR_LIMIT, nearest_steps

# Limits on the inputs that show how a layer's inputs are correlated.
_FEWEST_ROWS, _ROWS_PER_INPUT, _MOST_VALUES = 16, 12, 1 << 22
_FOUR_BIT_EFFORT = 4  # times as many, since far more is at stake


def channel_means(layer: Node, result: Tensor) -> Tensor:
    """[samples, channels]."""
    moved = result.movedim(channel_axis(layer), 1)
    return moved.reshape(*moved.shape[:2], -1).mean(2)


def without_mean(layer: Node, error: Tensor) -> Tensor:
    """What is left of an error in a layer's result, once its bias makes up for the mean."""
    return error - channel_means(layer, error).mean(0).reshape(
        -1, *(1,) * (-1 - channel_axis(layer))
    )


class _FloatMeans(Run):
    means: dict[Node, Tensor]

    def write(self, node: Node, value: Any) -> Any:
        if name_of(node) in WEIGHTED and node in self.graph.varying:
            self.means[node] = channel_means(node, value)
        return value


class Refiner:
    """Fits the weights of `exact`'s layers on one batch of samples."""

    def __init__(self, exact: Run, samples: Stretches) -> None:
        self.exact, self.batch, self.stretch = exact, samples.as_one_batch(), samples.length
        self.shared = with_shared_weights(exact.graph.graph)
        run = _FloatMeans(exact.graph, exact.constants)
        self.means = run.means = {}
        run(self.batch)

    def refined(
        self, plan: Plan, nearest: Weights, compensate: bool, four_bit: Collection[Node] = ()
    ) -> Weights:
        """Corrects biases, and may `compensate` for rounding errors too."""
        run = _Fitting(self, plan, nearest, compensate, four_bit)
        run(self.batch)
        return run.weights


class _Fitting(Simulation):
    def __init__(
        self,
        owner: Refiner,
        plan: Plan,
        nearest: Weights,
        compensate: bool,
        four_bit: Collection[Node],
    ) -> None:
        graph = owner.exact.graph
        super().__init__(graph, owner.exact.constants | as_constants(graph.graph, nearest), plan)
        self.weights = dict(nearest)
        self._owner, self._compensate, self._four_bit = owner, compensate, four_bit

    def compute(self, node: Node, inputs: Inputs) -> Any:
        if node not in self._owner.means:
            return super().compute(node, inputs)
        ((weight, _),), given = parameters_of(node), node.all_input_nodes[0]
        rounded = self.weights[weight]
        if name_of(node) != "conv_transpose2d" and (self._compensate or node in self._four_bit):
            rounded = self._rounded_again(node, rounded, inputs[given])
        result = super().compute(node, {**inputs, weight: rounded.values()})
        if node not in self._owner.shared:
            errors = self._owner.means[node] - channel_means(node, result)
            # Calls in one stretch are alike, so that they count as one sample.
            shift = _mean_error(errors.unflatten(0, (-1, self._owner.stretch)).mean(1))
            corrected = replace(rounded, bias=rounded.bias + shift.numpy())
            if self._fits(node, corrected):
                rounded = corrected
                result += shift.reshape(-1, *(1,) * (-1 - channel_axis(node)))
        self.weights[weight] = rounded
        return result

    def _rounded_again(self, layer: Node, nearest: Rounded, given: Tensor) -> Rounded:
        exact = self._owner.exact.constants[parameters_of(layer)[0][0]].numpy()
        rows = exact.reshape(groups_of(layer), -1, exact[0].size)
        effort = _FOUR_BIT_EFFORT if layer in self._four_bit else 1
        inputs = None if layer in self._owner.shared else _input_rows(layer, given, effort)
        bits, scales = 8, nearest.scales
        if layer in self._four_bit:
            power = np.ones_like(rows[:, 0]) if inputs is None else np.square(inputs).mean(1)
            bits, scales = 4, np.maximum(four_bit_scales(rows, power + 0.01 * power.mean()), scales)
        if inputs is None:
            steps = nearest_steps(exact, scales, bits)
        else:
            steps = compensated_steps(rows, scales, inputs, bits).reshape(exact.shape)
        result = Rounded(steps, scales, nearest.bias, bits=bits)
        return result if self._fits(layer, result) else nearest

    def _fits(self, layer: Node, rounded: Rounded) -> bool:
        """Whether the sums stay within what plain rounding has made sure of."""
        given = layer.all_input_nodes[0]
        given = given if given in self.plan.grids else given.all_input_nodes[0]
        others = tuple(axis for axis in range(rounded.steps.ndim) if axis != rounded.axis)
        sums = np.resize(np.abs(rounded.steps).sum(others, np.int64), len(rounded.bias))
        unit = np.resize(rounded.scales, len(sums)).astype(float) * self.plan.narrow[given].scale
        return bool((255 * sums + np.abs(rounded.bias) / unit <= ACCUMULATOR_LIMIT).all())


def _mean_error(errors: Tensor) -> Tensor:
    """Of [samples, channels], less whatever part of it may be chance."""
    mean = errors.mean(0)
    chance = (errors - mean).square().mean(0) / max(len(errors) - 1, 1)
    return (mean * (1 - chance / mean.square()).clamp(min=0)).nan_to_num(0, 0, 0)


def _input_rows(layer: Node, given: Tensor, effort: int) -> Array | None:
    """A draw of the inputs that the weights meet, as [groups, samples, inputs], without the mean.

    The mean is left to the bias. None stands for too few samples to learn from.
    """
    weight = shape_of(parameters_of(layer)[0][0])
    if name_of(layer) == "linear":
        windows = given.reshape(-1, 1, 1, weight[1])
    else:
        _, _, _, stride, (top, left), dilation, _ = arguments_of(layer)
        windows = F.pad(given.flatten(0, 1), (left, left, top, top))
        for axis in (0, 1):
            extent = (weight[2 + axis] - 1) * dilation[axis] + 1
            windows = windows.unfold(2 + axis, extent, stride[axis])
        windows = windows[..., :: dilation[0], :: dilation[1]].movedim(1, 3)
    places, width = windows.shape[:3], windows[0, 0, 0].numel()
    wanted = min(max(_ROWS_PER_INPUT * width // groups_of(layer), 1024), _MOST_VALUES // width)
    chosen = np.random.default_rng(0).choice(
        places.numel(), min(effort * wanted, places.numel()), False
    )
    if len(chosen) < _FEWEST_ROWS:
        return None
    rows = windows[tuple(map(torch.from_numpy, np.unravel_index(chosen, places)))].flatten(1)
    rows = (rows - rows.mean(0)).nan_to_num(0, 0, 0)
    rows /= max(float(rows.abs().max()), 1e-30)
    return np.ascontiguousarray(rows.unflatten(1, (groups_of(layer), -1)).transpose(0, 1).numpy())
