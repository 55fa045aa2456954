"""Sets the range of each observer that PT2E has placed."""

import copy
import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from mcu_core.base.arrays import Calibration
from mcu_core.base.errors import DataError, ModelError
from mcu_core.base.origin import read_origin
from mcu_core.fx.builder import arguments_of, constant_of, name_of, set_source
from mcu_core.ir.grids import MASKED
from mcu_core.quantizer import calibrate
from mcu_core.quantizer.observers import RangeObserver
from mcu_core.quantizer.options import CalibrationMethod
from mcu_core.stages.context import Context
from mcu_core.stages.programs import FloatProgram
from mcu_ethos_u.marks import NORMALIZED, SCORES, read_user_operator
from mcu_ethos_u.upstream.quantizing import DEQUANTIZE

Interval: TypeAlias = tuple[float, float]

EVERYTHING: Interval = (-math.inf, math.inf)
_ACCUMULATOR_ROOM = 2.0**30
_MASK_DEPTH = 8.0
_WEIGHT_LIMIT = 127
_RANGE_OF_ZEROS = 2.0**-8
# For a constant on the left of a comparison, and on the right.
_ROUNDINGS = dict.fromkeys(("gt", "le"), (torch.ceil, torch.floor))
_ROUNDINGS |= dict.fromkeys(("lt", "ge"), (torch.floor, torch.ceil))
# Clamping the input of one of these is the same as clamping its result.
SELECTING = frozenset(
    "amax amin cat expand max_pool2d permute reshape slice upsample_nearest2d".split()  # noqa: SIM905
)


class _Tap(nn.Module):
    """Stands in for an observer, and records the values that pass."""

    def __init__(self, calls: int, may_be_masked: bool) -> None:
        super().__init__()
        self.values = RangeObserver(calls, ())
        self.total, self.count = torch.zeros(()), 0
        self.may_be_masked, self.masked = may_be_masked, False

    def forward(self, x: Tensor) -> Tensor:
        seen = x
        if self.may_be_masked and x.min() <= MASKED:
            seen, self.masked = x.masked_fill(x <= MASKED, math.nan), True
        self.values(seen)
        self.total, self.count = self.total + seen, self.count + 1
        return x


def measure_ranges(
    observed: GraphModule, program: FloatProgram, calibration: Calibration, context: Context
) -> None:
    graph, options = observed.graph, context.options
    intervals = _useful_intervals(graph, 1 << (16 if options.activations == "int16" else 8))
    observers = {x: observed.get_submodule(x.target) for x in graph.find_nodes(op="call_module")}
    scores = _softmax_inputs(graph, observers)
    taps = {
        node: _Tap(len(calibration) or 1, node in scores)
        for node in observers
        if _source(node).op != "get_attr"
    }
    if calibration or not program.learned_ranges:
        calibrate(
            _tapped(observed, taps), replace(program, learned_ranges={}), calibration, context
        )

    for node, observer in observers.items():
        source = _source(node)
        if node not in taps:
            seen = constant_of(source)
        elif source.target == DEQUANTIZE and source.args[5] != torch.int16:
            seen = torch.tensor(source.args[3:5])  # every byte keeps its own level
        elif learned := program.learned_ranges.get(read_origin(source.meta).node):
            seen = torch.tensor(learned)
        elif calibration:
            seen = _seen(taps[node], options.calibration_method)
            if taps[node].masked:  # make room for a value that the softmax ignores
                low, high = _seen(taps[scores[node]], "minmax")[:2].tolist()
                shift = 0 if _source(scores[node]) is source else max(high, 0)
                seen = torch.cat([seen, torch.tensor([low - shift - _MASK_DEPTH])])
        else:
            continue
        seen = seen.float().clamp(*intervals[node])
        if not seen.isfinite().all():
            raise ModelError(
                f"{_describe(source if node in taps else next(iter(node.users)))} meets infinity, "
                "which no scale can hold. Mask values only before a softmax, and keep divisors "
                "and the arguments of logarithms away from zero."
            )
        observer(seen)

    _settle(observers)
    _tie_states(graph, observers, len(program.states))
    for node, interval in intervals.items():
        if interval != EVERYTHING and node.op == "call_function":
            set_source(node, "")  # it saturates, so it no longer has the float node's value
        if name_of(node) in _ROUNDINGS and set(node.all_input_nodes) <= set(observers):
            _round_threshold(node, observers)
        if name_of(node) in ("linear", "conv2d") and set(node.all_input_nodes) <= set(observers):
            _bound_weight_scales(node, observers)
            if not program.learned_ranges:
                _correct_bias(node, observers, taps.get(node.all_input_nodes[0]))


def _seen(tap: _Tap, method: CalibrationMethod) -> Tensor:
    """The ends of the range, and then any infinities."""
    ends = torch.tensor(tap.values.statistics(method).range)
    return torch.cat([ends, tap.total[tap.total.isinf()].unique()])


def _softmax_inputs(graph: Graph, observers: Collection[Node]) -> dict[Node, Node]:
    """For each node that is moved or added into a softmax, the observer of that softmax's input."""
    found: dict[Node, Node] = {}
    for node in reversed(graph.nodes):
        if node in observers and _source(node).meta.get(SCORES):
            found[node] = node
        if node in found and (node in observers or name_of(node) in SELECTING | {"add"}):
            found.update(dict.fromkeys(node.all_input_nodes, found[node]))
    return found


def _source(node: Node) -> Node:
    """What an observer watches."""
    return _source(node.all_input_nodes[0]) if node.op == "call_module" else node


def _describe(node: Node) -> str:
    operator, line = read_user_operator(node.meta)[0], read_origin(node.meta).line
    return (f"'{operator}'" if operator else "The model") + (f" ({line})" if line else "")


def _tapped(observed: GraphModule, taps: dict[Node, _Tap]) -> GraphModule:
    """A copy with the taps in place of observers, and none on constants."""
    module = GraphModule(observed, copy.deepcopy(observed.graph))
    by_name = {node.name: tap for node, tap in taps.items()}
    for node in module.graph.find_nodes(op="call_module"):
        if node.name in by_name:
            node.target = f"tap_{node.name}"
            module.add_module(node.target, by_name[node.name])
        else:
            node.replace_all_uses_with(node.all_input_nodes[0])
            module.graph.erase_node(node)
    module.recompile()
    return module


def _settle(observers: dict[Node, Any]) -> None:
    for node, observer in observers.items():
        if not hasattr(observer, "min_val"):
            continue  # a bias, whose scale follows from the others
        if observer.min_val.isinf().any():
            raise DataError(
                f"Training learned no range for a step of {_describe(_source(node))} on the NPU. "
                "Pass calibration data as well."
            )
        if not (observer.min_val.any() or observer.max_val.any()):
            _widen(observer, 0.0, _RANGE_OF_ZEROS)


def _widen(observer: Any, low: Any, high: Any) -> None:
    observer.min_val.clamp_(max=low)
    observer.max_val.clamp_(min=high)


def _tie_states(graph: Graph, observers: dict[Node, Any], count: int) -> None:
    """A state is stored as integers, so it must be read with the scale it was written with."""
    placeholders: list[Node] = graph.find_nodes(op="placeholder")
    results: Any = graph.output_node().args[0]
    pairs = [
        (observers[read], observers[results[index]])
        for index in range(-count, 0)
        for read in placeholders[index].users
        if read in observers and results[index] in observers
    ]
    for old, new in pairs * len(pairs):  # states that feed each other form chains
        _widen(old, new.min_val, new.max_val)
        _widen(new, old.min_val, old.max_val)


def _round_threshold(comparison: Node, observers: dict[Node, Any]) -> None:
    """Moves a constant onto the grid, in the direction that changes no level's answer."""
    roundings = _ROUNDINGS[name_of(comparison)]
    for operand, rounding in zip(comparison.all_input_nodes, roundings, strict=False):
        if _source(operand).op == "get_attr":
            scale = observers[operand].calculate_qparams()[0]
            threshold = constant_of(_source(operand))
            threshold.copy_(rounding(threshold / scale) * scale)


def _bound_weight_scales(layer: Node, observers: dict[Node, Any]) -> None:
    """Coarsens weights so tiny that the bias, or the shift of the rescaling, would overflow."""
    x, weight, bias = arguments_of(layer)[:3]
    result = next(iter(layer.users))
    if result not in observers or _source(weight).op != "get_attr":
        return
    input_scale, output_scale = (observers[node].calculate_qparams()[0] for node in (x, result))
    largest = output_scale.expand(layer.meta["val"].shape[-1 if name_of(layer) == "linear" else 1])
    if bias in observers and bias.args[0].op == "get_attr":
        largest = largest.maximum(constant_of(bias.args[0]).abs())
    observer = observers[weight]
    peak = observer.quant_max * largest / (input_scale * _ACCUMULATOR_ROOM)
    peak = peak if observer.max_val.dim() else peak.max()
    _widen(observer, -peak, peak)


def _correct_bias(layer: Node, observers: dict[Node, Any], tap: _Tap | None) -> None:
    """Takes out of the bias what rounding the weights adds to the result, on average."""
    _, weight, bias, *geometry = arguments_of(layer)
    if tap is None or bias is None or {_source(x).op for x in (weight, bias)} != {"get_attr"}:
        return
    exact = constant_of(_source(weight))
    scale = observers[weight].calculate_qparams()[0].reshape(-1, *[1] * (exact.dim() - 1))
    error = (exact / scale).round().clamp(-_WEIGHT_LIMIT, _WEIGHT_LIMIT) * scale - exact
    operator: Any = layer.target
    shift = operator(tap.total / tap.count, error, None, *geometry)
    channels = shift.movedim(-1 if name_of(layer) == "linear" else 1, 0).reshape(len(exact), -1)
    constant_of(_source(bias)).sub_(channels.mean(1).nan_to_num(0.0, 0.0, 0.0))


def _useful_intervals(graph: Graph, steps: int) -> dict[Node, Interval]:
    """Values beyond its interval may saturate. `steps` is the resolution of an activation."""
    intervals: dict[Node, Interval] = {}
    for node in reversed(graph.nodes):
        needs = [_needed_by(user, intervals[user], steps) for user in node.users] or [EVERYTHING]
        intervals[node] = (min(low for low, _ in needs), max(high for _, high in needs))
    return intervals


def _needed_by(user: Node, result: Interval, steps: int) -> Interval:
    name = name_of(user)
    flat = math.log(4 * steps)  # from here on, exp(-x) is a quarter of a step
    if name in SELECTING or user.op == "call_module":
        return result
    if name == "clamp":
        _, low, high = arguments_of(user)
        return (-math.inf if low is None else low, math.inf if high is None else high)
    if user.meta.get(NORMALIZED):
        return (-flat, 0.0)
    # A sigmoid's small results may be all there is, so it saturates only at the top.
    saturating = {
        "sigmoid": (-math.inf, flat),
        "tanh": (-flat / 2, flat / 2),
        "hardsigmoid": (-3, 3),
    }
    return saturating.get(name, EVERYTHING)
