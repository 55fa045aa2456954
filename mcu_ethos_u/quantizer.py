"""The Quantize stage: rewrites, then ExecuTorch's Arm quantizer."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from mcu_core.base.arrays import Array, Calibration
from mcu_core.base.origin import read_origin, write_origin
from mcu_core.fx.builder import (
    arguments_of,
    aten,
    constant_of,
    dtype_of,
    is_float,
    merged_origin,
    name_of,
)
from mcu_core.quantizer.checking import check_decomposed
from mcu_core.stages.context import Context
from mcu_core.stages.programs import FloatProgram, QuantizedProgram
from mcu_ethos_u.marks import ACCUMULATES
from mcu_ethos_u.options import EthosUOptions
from mcu_ethos_u.ranges import SELECTING, measure_ranges
from mcu_ethos_u.rewrites import rewrite
from mcu_ethos_u.sharing import separate_scales
from mcu_ethos_u.targets import accelerator
from mcu_ethos_u.upstream.quantizing import DEQUANTIZE, QUANTIZE, ArmQuantizer

_KEPT_SAMPLES = 8
_WEIGHT_STEPS = 127
# How far, relatively, sharing the weight scales of linear layers may move an output.
_HARMLESS = 0.025
_ARITHMETIC = frozenset({"add", "sub", "mul"})


@dataclass(frozen=True, eq=False)
class SampledProgram(QuantizedProgram):
    """With a few calibration samples, on which the next stage checks its own work."""

    samples: Calibration = ()


def quantize(program: FloatProgram, calibration: Calibration, context: Context) -> SampledProgram:
    rewritten = rewrite(program, calibration)
    samples = tuple(calibration[:_KEPT_SAMPLES])
    separate_scales(rewritten, samples)
    observed = prepare_pt2e(rewritten.module, _quantizer(rewritten, samples, context))
    measure_ranges(observed, rewritten, calibration, context)
    module = convert_pt2e(observed)
    _drop_idle_clamps(module)
    _label_steps(module)
    quantized = SampledProgram(module, program.signature, program.states, samples)
    check_decomposed(program, program, calibration)
    return quantized


def _quantizer(program: FloatProgram, samples: Calibration, context: Context) -> Any:
    options: EthosUOptions = context.options
    graph, wide = program.module.graph, options.activations == "int16"
    quantizer = ArmQuantizer(accelerator(context.target), wide, options.weights != "per-tensor")
    if options.weights == "auto" and _one_scale_will_do(program, samples):
        quantizer.per_tensor(_linear_layers(program))
    # Vela miscompiles a convolution whose weights are computed at run time.
    convolutions = [node for node in graph.nodes if name_of(node).startswith("conv")]
    computed = [x for x in convolutions if any(y and y.op != "get_attr" for y in x.args[1:3])]
    quantizer.leave_in_float(computed + _float_indices(graph))
    if not wide:
        quantizer.widen(_accumulators(graph, len(program.states)))
    return quantizer


def _float_indices(graph: Graph) -> list[Node]:
    """Inputs and moves that end in a cast to integers. One step of error would be another index."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        cast = name_of(node) == "to" and dtype_of(node) in (torch.int32, torch.int64)
        if cast or node in found:
            sources = [x for x in node.all_input_nodes if is_float(x)]
            found.update(x for x in sources if x.op == "placeholder" or name_of(x) in SELECTING)
    return list(found)


def _linear_layers(program: FloatProgram) -> list[Node]:
    layers = program.module.graph.find_nodes(op="call_function", target=aten.linear.default)
    return [layer for layer in layers if layer.args[1].op == "get_attr"]


def _one_scale_will_do(program: FloatProgram, samples: Calibration) -> bool:
    """Linear layers are bound by reading their weights, which compress better under one scale."""
    weights = [constant_of(arguments_of(layer)[1]) for layer in _linear_layers(program)]
    if not weights or not samples:
        return True

    def results() -> list[Array]:
        runs = map(program.start(), samples)
        return [np.array(column, float) for column in zip(*runs, strict=True)]

    exact, originals = results(), [weight.clone() for weight in weights]

    def distance(peak_of: Callable[[Tensor], Tensor]) -> float:
        for weight, original in zip(weights, originals, strict=True):
            step = peak_of(original.abs()).clamp(min=1e-30) / _WEIGHT_STEPS
            weight.copy_((original / step).round() * step)
        errors = [
            np.linalg.norm(got - wanted) / (np.linalg.norm(wanted) or 1.0)
            for got, wanted in zip(results(), exact, strict=True)
        ]
        for weight, original in zip(weights, originals, strict=True):
            weight.copy_(original)
        return float(max(errors))

    shared = distance(Tensor.max)
    return shared <= _HARMLESS or shared <= 1.25 * distance(lambda x: x.amax(-1, keepdim=True))


def _accumulators(graph: Graph, states: int) -> list[Node]:
    """The arithmetic that updates a state from itself. In int8, small steps would be lost."""
    results: Any = graph.output_node().args[0]
    found = {node for node in graph.nodes if node.meta.get(ACCUMULATES)}
    for index in range(-states, 0):
        reached = {graph.find_nodes(op="placeholder")[index]}
        for node in graph.nodes:
            if name_of(node) in _ARITHMETIC | SELECTING and reached & set(node.all_input_nodes):
                reached.add(node)
        path = reached & {results[index]}
        for node in reversed(graph.nodes):
            if node in path:
                path |= reached & set(node.all_input_nodes)
        if any(name_of(node) in _ARITHMETIC for node in path):
            found |= path
    return [node for node in graph.nodes if node in found and is_float(node)]


def _label_steps(module: GraphModule) -> None:
    """Each quantize and dequantize node gets the origin of the value that it rounds."""
    for node in module.graph.nodes:
        if node.target in (QUANTIZE, DEQUANTIZE) and node.all_input_nodes[0].op != "get_attr":
            write_origin(node.meta, read_origin(node.all_input_nodes[0].meta))


def _drop_idle_clamps(module: GraphModule) -> None:
    """Removes each clamp, such as a ReLU, whose work the saturation before it has done."""
    graph = module.graph
    for clamp in graph.find_nodes(op="call_function", target=aten.clamp.default):
        before, low, high = arguments_of(clamp)
        after = next(iter(clamp.users))
        if before.target != DEQUANTIZE or after.target != QUANTIZE or len(clamp.users) > 1:
            continue
        bounds = torch.tensor(
            [-math.inf if low is None else low, math.inf if high is None else high]
        )
        levels = QUANTIZE(bounds, *after.args[1:]).tolist()
        if before.args[1:] == after.args[1:] and levels == list(after.args[3:5]):
            integers = before.args[0]
            after.replace_all_uses_with(integers)
            for node in (after, clamp, before):
                if not node.users:
                    graph.erase_node(node)
            if integers.target == QUANTIZE and (producer := integers.args[0]).op == "call_function":
                origins = read_origin(producer.meta), read_origin(clamp.meta)
                if not origins[0].node:
                    write_origin(producer.meta, merged_origin(*origins))
    module.recompile()
