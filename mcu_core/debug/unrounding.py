"""Takes a saved quantized graph apart, into a float graph and the roundings that it had."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Interpreter, Node

from mcu_core.base.arrays import Array
from mcu_core.base.errors import McuError
from mcu_core.frontend.decompose import decompose
from mcu_core.fx import upstream
from mcu_core.fx.builder import arguments_of, constant_of, name_of
from mcu_core.fx.structure import DEQUANTIZE, QUANTIZE
from mcu_core.ir.grids import Grid
from mcu_core.quantizer.finishing import grid_of
from mcu_core.quantizer.layers import groups_of, parameters_of
from mcu_core.runtime.build import Build
from mcu_core.stages.programs import FloatProgram, TorchProgram
from mcu_core.storage.torch_graphs import load_program

_PER_CHANNEL = "quantized_decomposed::dequantize_per_channel"


@dataclass(frozen=True)
class WeightFormat:
    bits: int
    scales: Tensor

    @property
    def has_one_scale(self) -> bool:
        return len(self.scales) > 1 and bool((self.scales == self.scales[0]).all())


@dataclass
class Unrounded:
    """`program` has the float weights, and `rounded` the values that the build has for them."""

    program: TorchProgram
    # For a node and one of its inputs: the grids that the input went through, in order.
    reads: dict[tuple[Node, Node], list[Grid]] = field(default_factory=dict)
    formats: dict[Node, WeightFormat] = field(default_factory=dict)
    rounded: dict[Node, Tensor] = field(default_factory=dict)
    corrected: set[Node] = field(default_factory=set)  # layers whose bias the quantizer has moved


class _Shapes(Interpreter):
    def run_node(self, n: Node) -> Any:
        value = super().run_node(n)
        n.meta["val"] = upstream.tree_map(
            lambda x: x.to("meta") if isinstance(x, Tensor) else x, value
        )
        return value


def _loaded(build: Build, stage: str, sample: Sequence[Array]) -> TorchProgram:
    program = load_program(build, stage)
    arguments = (*sample, *(state.initial for state in program.states))
    _Shapes(program.module).run(*map(torch.tensor, arguments))
    return program


def unrounded(build: Build, sample: Sequence[Array]) -> Unrounded:
    """`sample` is one physical input, from which the shapes are learned."""
    result = Unrounded(_loaded(build, "quantized", sample))
    graph = result.program.module.graph
    for node in list(graph.nodes):
        name, inputs = name_of(node), node.all_input_nodes
        if name in (DEQUANTIZE, _PER_CHANNEL) and all(x.op == "get_attr" for x in inputs):
            _fold(result, node)
        elif name == DEQUANTIZE and name_of(inputs[0]) == QUANTIZE:
            source = inputs[0].all_input_nodes[0]
            grids = [*result.reads.get((inputs[0], source), ()), grid_of(node)]
            result.reads.update(dict.fromkeys(((user, source) for user in node.users), grids))
            node.replace_all_uses_with(source)
    graph.eliminate_dead_code()
    result.program.module.recompile()
    _restore_weights(result, _float_layers(build, sample))
    return result


def _fold(result: Unrounded, node: Node) -> None:
    module, arguments = result.program.module, arguments_of(node)
    values: list[Any] = [constant_of(x) if isinstance(x, Node) else x for x in node.args]
    assert callable(node.target)
    module.register_buffer(f"folded_{node.name}", node.target(*values, **node.kwargs))
    with module.graph.inserting_before(node):
        constant = module.graph.get_attr(f"folded_{node.name}")
    constant.meta["val"] = node.meta["val"]
    node.replace_all_uses_with(constant)
    if name_of(node) == _PER_CHANNEL:
        result.formats[constant] = WeightFormat(4 if arguments[5] < 8 else 8, values[1])


def _float_layers(build: Build, sample: Sequence[Array]) -> list[Node]:
    """The layers with weights, as the quantizer had them."""
    loaded = _loaded(build, "float", sample)
    try:
        program = decompose(FloatProgram(loaded.module, loaded.signature, loaded.states))
    except McuError:  # the backend has a quantizer of its own
        return []
    return list(filter(parameters_of, program.module.graph.nodes))


def _restore_weights(result: Unrounded, originals: list[Node]) -> None:
    layers = list(filter(parameters_of, result.program.module.graph.nodes))
    if list(map(name_of, layers)) != list(map(name_of, originals)):
        return
    for layer, original in zip(layers, originals, strict=True):
        for (weight, bias), pair in zip(parameters_of(layer), parameters_of(original), strict=True):
            rounded, (exact, offsets) = constant_of(weight), map(constant_of, pair)
            if weight not in result.formats or rounded.shape != exact.shape:
                continue
            restored = [(weight, exact), (bias, offsets)]
            # Rounding moves a filter's weights by less than a step, on average.
            stray = (rounded - exact).flatten(1).square().mean(1).sqrt()
            may_be_scaled = name_of(layer) in ("conv2d", "linear")
            if may_be_scaled and (stray > result.formats[weight].scales).any():
                restored = [(weight, _equalised(layer, exact, rounded))]
            step = result.formats[bias].scales if bias in result.formats else 0
            if may_be_scaled and ((constant_of(bias) - offsets).abs() > step).any():
                result.corrected.add(layer)
            for node, value in restored:
                result.rounded[node] = constant_of(node)
                node.target = f"exact_{node.name}"
                result.program.module.register_buffer(node.target, value)
    result.program.module.recompile()


def _equalised(layer: Node, exact: Tensor, rounded: Tensor) -> Tensor:
    """The float weights, with the gains for inputs and outputs that bring them nearest."""
    shape = (groups_of(layer), len(exact) // groups_of(layer), exact.shape[1], -1)
    fitted, wanted = exact.reshape(shape), rounded.reshape(shape)
    for axes in [(2, 3), (1, 3)] * 8:
        gains = (fitted * wanted).sum(axes, True) / fitted.square().sum(axes, True)
        fitted = fitted * gains.nan_to_num(1)
    return fitted.reshape(exact.shape)
