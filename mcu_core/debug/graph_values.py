"""The inner values of the saved float and quantized graphs, by the float graph's node names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx

from mcu_core.base.arrays import Array
from mcu_core.base.origin import Origin, read_origin
from mcu_core.runtime.build import Build
from mcu_core.stages.programs import TorchProgram
from mcu_core.storage.torch_graphs import load_program


@dataclass(frozen=True)
class QuantizedPoint:
    """A value of the float graph that the quantized graph rounds."""

    name: str
    origin: Origin
    operator: str
    dtype: str
    scale: float
    zero_point: int


@dataclass(frozen=True)
class GraphValues:
    """One sample. `isolated` is the quantized graph with each layer fed the float graph's input."""

    floating: dict[str, Array]
    quantized: dict[str, Array]
    isolated: dict[str, Array]
    float_outputs: list[Array]
    quantized_outputs: list[Array]


def _calls(node: fx.Node, operator: str) -> bool:
    return str(node.target).startswith(f"quantized_decomposed.{operator}_per_tensor")


def _carriers(program: TorchProgram) -> dict[str, fx.Node]:
    """The node that holds each float value: the last with its origin, after any rounding."""
    found: dict[str, fx.Node] = {}
    for node in program.module.graph.nodes:
        name = read_origin(node.meta).node
        rounding = _calls(node, "quantize") or _calls(node, "dequantize")
        # The roundings of a model that came quantized have names of their own.
        if node.op in ("placeholder", "call_function") and not (rounding and name in found):
            found[name] = node
    found.pop("", None)
    for name, node in found.items():
        rounded = [user for user in node.users if _calls(user, "quantize")]
        restored = [user for q in rounded[:1] for user in q.users if _calls(user, "dequantize")]
        found[name] = restored[0] if restored else node
    return found


class _Recorder(fx.Interpreter):
    def __init__(self, program: TorchProgram) -> None:
        super().__init__(program.module)
        self.carriers = _carriers(program)
        self.states = [torch.tensor(state.initial) for state in program.states]
        self._names = {node: name for name, node in self.carriers.items()}
        self._values: dict[str, Array] = {}
        self._given: Mapping[str, Array] = {}

    def record(
        self, inputs: Sequence[Array], given: Mapping[str, Array] | None = None
    ) -> tuple[dict[str, Array], list[Array]]:
        """Runs once. After each rounding, the run goes on with the value in `given`."""
        self._values, self._given = {}, given or {}
        with torch.no_grad():
            results = self.run(*map(torch.tensor, inputs), *self.states)
        count = len(results) - len(self.states)
        self.states = list(results[count:])
        return self._values, [result.numpy() for result in results[:count]]

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        if n in self._names and isinstance(result, torch.Tensor):
            self._values[self._names[n]] = result.numpy()
        if _calls(n, "dequantize") and self._given:
            siblings = n.all_input_nodes[0].users  # one for each consumer
            name = next((self._names[node] for node in siblings if node in self._names), "")
            if name in self._given and self._given[name].shape == result.shape:
                return torch.tensor(self._given[name], dtype=result.dtype)
        return result


class GraphTracer:
    def __init__(self, build: Build) -> None:
        self._float = _Recorder(load_program(build, "float"))
        placeholders = self._float.graph.find_nodes(op="placeholder")
        self._input_names = {n: s.name for n, s in zip(placeholders, build.inputs, strict=False)}
        quantized = load_program(build, "quantized")
        self._quantized, self._isolated = _Recorder(quantized), _Recorder(quantized)

    def points(self) -> list[QuantizedPoint]:
        """In execution order. Each covers the float operators since the points before it."""
        found = []
        unrounded: dict[fx.Node, list[fx.Node]] = {}
        for name, floating in self._float.carriers.items():
            covered = [n for x in floating.all_input_nodes for n in unrounded.get(x, ())]
            covered = [*dict.fromkeys(covered), floating]
            node = self._quantized.carriers.get(name)
            arguments: Sequence[Any] = node.args if node and _calls(node, "dequantize") else ()
            if not arguments or not isinstance(arguments[1], float):
                unrounded[floating] = covered
                continue
            origins = [read_origin(each.meta) for each in covered]
            modules = tuple(dict.fromkeys(module for each in origins for module in each.modules))
            operators = (getattr(each.target, "__name__", "input") for each in covered)
            point = QuantizedPoint(
                name=self._input_names.get(floating) or next(filter(None, (*modules, name))),
                origin=Origin(name, modules, origins[-1].line),
                operator="+".join(operator.split(".")[0] for operator in operators),
                dtype=str(arguments[5]).removeprefix("torch."),
                scale=arguments[1],
                zero_point=arguments[2],
            )
            found.append(point)
        return found

    def trace(self, inputs: Sequence[Array]) -> GraphValues:
        self._isolated.states = self._float.states
        floating, float_outputs = self._float.record(inputs)
        quantized, quantized_outputs = self._quantized.record(inputs)
        isolated, _ = self._isolated.record(inputs, floating)
        return GraphValues(floating, quantized, isolated, float_outputs, quantized_outputs)


def laid_out(
    values: Mapping[str, Array], source: str, order: Sequence[int], shape: Sequence[int]
) -> Array | None:
    """A node's value with the byte order and shape of the target tensor that holds it."""
    value = values.get(source)
    if value is None or value.size != np.prod(shape) or len(order) not in (0, value.ndim):
        return None
    return value.transpose(tuple(order or range(value.ndim))).reshape(shape)
