"""The torch graphs that pass between the first stages."""

import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule

from mcu_core.base.arrays import Array, Step
from mcu_core.model.signature import Signature


@dataclass(frozen=True, eq=False)
class StateBuffer:
    """A buffer that `forward` updates, and its value before the first call."""

    name: str
    initial: Array


@dataclass(frozen=True, eq=False)
class TorchProgram:
    """A pure ATen graph from `(*inputs, *states)` to the flat tuple `(*outputs, *new_states)`.

    Inputs and outputs are contiguous and physical: the boundary's dim order is a `permute` inside
    the graph. Weights are `get_attr` nodes. Nodes carry `meta["val"]` and an origin.
    """

    module: GraphModule
    signature: Signature
    states: tuple[StateBuffer, ...] = ()

    def start(self) -> Step:
        states = [torch.tensor(state.initial) for state in self.states]
        count = len(self.signature.outputs)

        def step(inputs: Sequence[Array]) -> list[Array]:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                results = self.module(*map(torch.tensor, inputs), *states)
            states[:] = results[count:]
            return [result.detach().contiguous().numpy() for result in results[:count]]

        return step

    def operator_counts(self) -> Counter[str]:
        """By short name: `aten.conv2d.default` counts as "conv2d"."""
        calls = [node for node in self.module.graph.nodes if node.op == "call_function"]
        return Counter(node.target.__name__.split(".")[0] for node in calls)


@dataclass(frozen=True, eq=False)
class FloatProgram(TorchProgram):
    """The user's model after export and float preparation.

    After quantization-aware training, `learned_ranges` has the lowest and highest value of nodes.
    With `keeps_layers`, a convolution or linear layer stays one even if its weights are a Fourier
    basis, because the backend has an NPU for such layers.
    """

    learned_ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    keeps_layers: bool = False


class QuantizedProgram(TorchProgram):
    """A PT2E graph: float operators between quantize and dequantize nodes."""


class ProgramModule(torch.nn.Module, ABC):
    """A trainable module that wraps a prepared graph, and so needs no export."""

    @abstractmethod
    def to_program(self, example_inputs: tuple[Any, ...]) -> FloatProgram:
        """The graph with the present weights."""
