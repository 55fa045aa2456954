"""Channel equalisation: gives a tensor's small channels more of its grid, at no cost at run time.

One layer multiplies a channel by a gain, and the layers that read it divide their weights by that
gain. This is exact if all between them, such as a ReLU, a pool or a shuffle, commutes with a gain.
To follow the channels, a tensor of their labels goes through the same moves as the values.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mcu_core.fx.builder import arguments_of, name_of, shape_of
from mcu_core.fx.structure import Structure, clamp_limits
from mcu_core.quantizer.batching import Run
from mcu_core.quantizer.layers import (
    channel_axis,
    groups_of,
    parameters_of,
    weighted_layers,
    with_shared_weights,
)

# Labels of values that are zero, and so suit any gain, and of values that can have none.
_ZERO, _FIXED = 0, 1
_MOVES = frozenset({"reshape", "permute", "slice", "cat", "pad", "constant_pad_nd"})
_POOLS = frozenset({"max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "upsample_bilinear2d"})
# A channel that is scaled up keeps this much room above its calibrated values.
_HEADROOM = 1.3
_WORTHWHILE = 1.2


@dataclass(frozen=True)
class Equalised:
    constants: dict[Node, Tensor]  # new weights and biases
    changed: set[Node]  # nodes whose values are scaled
    layers: list[Node]  # whose results are scaled


class _Channels:
    """`written` has a label for each output channel of a layer, and `read` for each input one."""

    def __init__(self, structure: Structure, exact: Run) -> None:
        self.written: dict[Node, Tensor] = {}
        self.read: dict[Node, Tensor] = {}
        self.carried: dict[Node, Tensor] = {}  # the labels that a node's value holds
        shared = with_shared_weights(structure.graph)
        layers = [x for x in weighted_layers(structure.graph) if name_of(x) != "conv_transpose2d"]
        self.count = _FIXED + 1
        for layer in (x for x in layers if x not in shared):
            channels = shape_of(layer)[channel_axis(layer)]
            self.written[layer] = torch.arange(self.count, self.count + channels)
            self.count += channels
        self.fixed = torch.arange(self.count) <= _FIXED

        labels: dict[Node, Tensor] = {}
        for node in structure.graph.nodes:
            given = [labels[x] for x in node.all_input_nodes if x in labels]
            result = self._through(node, labels) if given else None
            if given and result is None and node not in self.read:
                for each in given:
                    self.fixed[each.flatten().long()] = True
            if node in self.written:
                result = _spread(self.written[node].float(), node, channel_axis(node))
            if result is not None:
                labels[node], self.carried[node] = result, result.unique().long()
            for finished in exact.graph.freed_after[node]:
                labels.pop(finished, None)

    def _through(self, node: Node, labels: Mapping[Node, Tensor]) -> Tensor | None:
        """The labels of the node's value, if it passes gains on."""
        name, first = name_of(node), labels.get(node.all_input_nodes[0])
        if name == "cat":
            parts, axis = arguments_of(node)
            return torch.cat([labels.get(x, torch.full(shape_of(x), _FIXED)) for x in parts], axis)
        if first is None:
            return None
        if name in ("leaky_relu", "prelu") or clamp_limits(node) == (0, float("inf")):
            return first
        if name in _MOVES and not ("pad" in name and arguments_of(node)[-1]):
            assert callable(node.target)
            moved: Tensor = node.target(first, *node.args[1:], **node.kwargs)
            return moved
        if node in self.written and (read := _by_channel(first, channel_axis(node))) is not None:
            self.read[node] = read
        pools = name in _POOLS or (name == "mean" and first.dim() == 4 and node.args[1] == [2, 3])
        if pools and (kept := _by_channel(first, 1)) is not None:
            return _spread(kept.float(), node, 1)
        return None


def _spread(labels: Tensor, node: Node, axis: int) -> Tensor:
    shape = shape_of(node)
    return labels.reshape(-1, *(1,) * (len(shape) - 1 - axis % len(shape))).expand(shape)


def _by_channel(labels: Tensor, axis: int) -> Tensor | None:
    """One label for each index along the axis, unless some index has several."""
    rows = labels.movedim(axis, 0).reshape(labels.shape[axis], -1)
    found = rows.amax(1, keepdim=True)
    return found[:, 0].long() if ((rows == found) | (rows == _ZERO)).all() else None


class _ChannelStatistics(Run):
    """For each layer, the lowest and highest result of each channel, and its input's power."""

    lows: dict[Node, Tensor]
    highs: dict[Node, Tensor]
    powers: dict[Node, Tensor]

    def compute(self, node: Node, inputs: Any) -> Any:
        result = super().compute(node, inputs)
        if name_of(node) in ("conv2d", "linear"):
            given, rows = (
                x.movedim(channel_axis(node), 0).reshape(x.shape[channel_axis(node)], -1)
                for x in (inputs[node.all_input_nodes[0]], result)
            )
            self.lows[node], self.highs[node] = rows.amin(1), rows.amax(1)
            self.powers[node] = given.double().square().mean(1)
        return result


def equalise(structure: Structure, exact: Run, batch: list[Tensor]) -> Equalised:
    channels = _Channels(structure, exact)
    seen = _ChannelStatistics(exact.graph, exact.constants)
    seen.lows, seen.highs, seen.powers = {}, {}, {}
    seen(batch)

    largest, steps = torch.ones(channels.count).double(), torch.zeros(channels.count).double()
    for layer, labels in channels.written.items():
        rectified = any(clamp_limits(x) for x in layer.users) and len(layer.users) == 1
        largest[labels], steps[labels] = _room(seen.lows[layer], seen.highs[layer], rectified)
    largest[channels.fixed] = 1
    gains = torch.ones_like(largest)
    for _ in range(4):  # gains change the readers' weight scales, and those the best gains
        gains = _balanced(channels, exact.constants, seen.powers, steps, gains).clamp(min=1)
        gains = torch.minimum(gains, largest)
    gains = torch.where(gains > _WORTHWHILE, gains, 1).float()

    constants = {}
    for layer, labels in channels.written.items():
        ((weight, bias),) = parameters_of(layer)
        read = channels.read.get(layer)
        if (gains[labels] > 1).any() or (read is not None and (gains[read] > 1).any()):
            rows = _grouped(layer, exact.constants[weight])
            rows = rows if read is None else rows / gains[read].reshape(len(rows), 1, -1, 1)
            rows = rows * gains[labels].reshape(len(rows), -1, 1, 1)
            constants[weight] = rows.reshape(shape_of(weight))
            constants[bias] = exact.constants[bias] * gains[labels]
    changed = {node for node, labels in channels.carried.items() if (gains[labels] > 1).any()}
    return Equalised(constants, changed, [x for x in channels.written if x in changed])


def _grouped(layer: Node, weights: Tensor) -> Tensor:
    """[groups, outputs, inputs, taps]."""
    return weights.reshape(groups_of(layer), len(weights) // groups_of(layer), weights.shape[1], -1)


def _room(lows: Tensor, highs: Tensor, rectified: bool) -> tuple[Tensor, float]:
    """The largest gain that keeps each channel within the tensor's range, and the grid's step.

    A channel that calibration has hardly woken may still have a share of its span in store.
    """
    lows, highs = lows.double(), highs.double()
    bottom, top = 0.0 if rectified else min(float(lows.min()), 0), max(float(highs.max()), 0)
    unseen = 0.25 * (highs - lows)
    room = top / torch.maximum(highs, unseen)
    if not rectified:
        room = torch.minimum(room, bottom / torch.minimum(lows, -unseen))
    return (room.nan_to_num(1, 1, 1) / _HEADROOM).clamp(min=1), (top - bottom) / 255


def _balanced(
    channels: _Channels,
    constants: Mapping[Node, Tensor],
    powers: Mapping[Node, Tensor],
    steps: Tensor,
    gains: Tensor,
) -> Tensor:
    """The gains with the least noise in the readers' results.

    A gain g divides the noise of the channel's rounding by g**2. It multiplies the noise of the
    readers' weights by g**2, unless all the weights of a filter shrink together.
    """
    noises: dict[str, Tensor] = defaultdict(lambda: torch.zeros_like(gains))
    for layer, labels in channels.read.items():
        rows = _grouped(layer, constants[parameters_of(layer)[0][0]])
        through = rows.square().sum((1, 3)).flatten().double()
        noises["values"].index_add_(0, labels, through * steps[labels] ** 2)
        if rows.shape[2] > 1:
            peaks = (rows.abs().amax(3) / gains[labels].float().reshape(len(rows), 1, -1)).amax(2)
            squared_steps = (peaks.double() / 127).square().sum(1).repeat_interleave(rows.shape[2])
            noises["weights"].index_add_(0, labels, squared_steps * rows.shape[3] * powers[layer])
    return (noises["values"] / noises["weights"]).nan_to_num(1) ** 0.25
