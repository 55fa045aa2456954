"""Inputs whose features differ too much for one scale, such as pressure beside humidity.

Such an input is stored as int32 in fixed point. Exact integer steps then centre each feature and
bring all to one size, and only that result is quantized. The arithmetic and the first weights
that follow take the change back, so the model computes what it did.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from mcu_core.base.arrays import Array, Calibration
from mcu_core.base.origin import read_origin
from mcu_core.fx import upstream
from mcu_core.fx.builder import (
    Builder,
    aten,
    example_of,
    is_float,
    name_of,
    nodes_in,
    set_source,
    shape_of,
)
from mcu_core.fx.control import mcuflow
from mcu_core.fx.structure import fraction_bits
from mcu_core.stages.programs import FloatProgram

# Features are worth setting apart if the input's range is this many times the narrowest one's.
_UNEVEN = 16
# A feature may stray this many times as far from its centre as it did in the samples.
_HEADROOM = 8
_MOVES = {"reshape", "permute", "slice"}
_LINEAR_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "addcmul", "neg"}


@dataclass(frozen=True)
class _Features:
    """The middle of each feature's range, and how far it reaches from there. Both broadcast."""

    centre: Tensor
    reach: Tensor


@dataclass(frozen=True)
class _Affine:
    """A tensor that equals `even * gain + offset`. The constants are doubles of its full shape."""

    even: Node
    gain: Tensor
    offset: Tensor


def with_even_features(
    program: FloatProgram, samples: Calibration, signals: Collection[int]
) -> FloatProgram | None:
    """For a decomposed program. None if no input's features are uneven.

    The inputs at the positions in `signals` hold moments in time, and not features.
    """
    inputs = program.module.graph.find_nodes(op="placeholder")[: len(program.signature.inputs)]
    uneven = {
        node: features
        for position, node in enumerate(inputs)
        if is_float(node) and fraction_bits(node) is None and position not in signals
        if (features := _uneven_features([sample[position] for sample in samples]))
    }
    if not uneven:
        return None
    rewriter = _Rewriter()
    graph = program.module.graph
    values = [rewriter.add_input(x, uneven.get(x)) for x in graph.find_nodes(op="placeholder")]
    rewriter.set_outputs(rewriter.replay(graph, values, rewriter.emit))
    return replace(program, module=rewriter.finish())


def _uneven_features(values: list[Array]) -> _Features | None:
    """Features lie along the axis that leaves the narrowest ranges."""
    low, high = (torch.from_numpy(np.asarray(f(values, 0), np.float64)) for f in (np.min, np.max))
    candidates = []
    for axis in range(low.dim()):
        others = [other for other in range(low.dim()) if other != axis]
        bottom, top = (low.amin(others, True), high.amax(others, True)) if others else (low, high)
        reach = (top - bottom) / 2
        if reach.max() > 0:
            reach = reach.where(reach > 0, reach[reach > 0].min())  # a feature that never changed
            candidates.append(_Features((top + bottom) / 2, reach))
    best = min(candidates, key=lambda each: float(each.reach.log().mean()), default=None)
    whole_range = high.max().clamp(min=0) - low.min().clamp(max=0)
    return best if best and whole_range > _UNEVEN * 2 * best.reach.min() else None


class _Rewriter(Builder):
    def __init__(self) -> None:
        super().__init__()
        self._affine: dict[Node, _Affine] = {}  # by the new node that holds the value

    def add_input(self, node: Node, features: _Features | None) -> Node:
        value = self.input(node.name, example_of(node))
        value.meta |= {key: x for key, x in node.meta.items() if key != "val"}
        return self._value_of(self._evened(value, features)) if features else value

    def _evened(self, value: Node, features: _Features) -> _Affine:
        largest = float((features.centre.abs() + _HEADROOM * features.reach).max())
        bits = 30 - math.ceil(math.log2(largest))
        centre = (features.centre * 2.0**bits).round()
        reach = (features.reach * 2.0**bits).ceil()
        factor = (reach.max() / reach).floor()
        steps = self.call(mcuflow.to_fixed_point.default, value, bits)
        for function, constant in (
            ("minimum", centre + _HEADROOM * reach),
            ("maximum", centre - _HEADROOM * reach),
            ("sub", centre),
            ("mul", factor),
        ):
            steps = self.call(mcuflow.exact.default, steps, constant.long(), function, torch.int64)
        # The point moves, so that every feature reaches about 1.
        even_bits = round(math.log2(float(reach.max())))
        even = self.call(mcuflow.from_fixed_point.default, steps, even_bits)
        gain, offset = 2.0 ** (even_bits - bits) / factor, centre * 2.0**-bits
        return _Affine(even, gain.expand(shape_of(value)), offset.expand(shape_of(value)))

    def _value_of(self, affine: _Affine) -> Node:
        """For the readers that need the tensor itself. Without any, it is dead code."""
        offset, gain = _compact(affine.offset), _compact(affine.gain)
        value: Node = self.call(aten.addcmul.default, offset, affine.even, gain)
        self._affine[value] = affine
        return value

    def emit(self, node: Node, args: Any, kwargs: Any) -> Any:
        origin, name = read_origin(node.meta), name_of(node)
        if name == "getitem":
            return args[0][args[1]]
        self.origin = origin.without_node()
        variables, result = nodes_in((args, kwargs)), None
        if len(variables) == 1 and (affine := self._affine.get(variables[0])):
            result = self._on_affine(node, affine, args, kwargs)
        if result is None:
            self.origin = origin
            result = self.keep(node.target, *args, **kwargs)
            if isinstance(result, Node):
                result.meta |= {key: x for key, x in node.meta.items() if key != "val"}
        else:
            set_source(result, origin.node)
        return result

    def _on_affine(self, node: Node, x: _Affine, args: Any, kwargs: Any) -> Node | None:
        """The operator's result, computed from the even tensor, if that can be done."""
        name, target = name_of(node), node.target

        def applied_to(value: Tensor) -> Any:
            def operand(argument: Any) -> Any:
                if isinstance(argument, Node):
                    return value
                return argument.double() if isinstance(argument, Tensor) else argument

            assert callable(target)
            return target(*map_aggregate(args, operand), **kwargs)

        if name in _MOVES:
            even = self.call(target, x.even, *args[1:], **kwargs)
            return self._value_of(_Affine(even, applied_to(x.gain), applied_to(x.offset)))
        is_linear = name != "div" or (isinstance(args[0], Node) and len(args) == 2 and not kwargs)
        if name in _LINEAR_ARITHMETIC and is_linear and shape_of(node) == shape_of(x.even):
            gain = applied_to(x.gain) - applied_to(torch.zeros_like(x.gain))
            return self._value_of(_Affine(x.even, gain, applied_to(x.offset)))
        if name in ("linear", "conv2d") and isinstance(args[0], Node):
            return self._folded(target, x, upstream.all_arguments(target, args, kwargs))
        return None

    def _folded(self, target: Any, x: _Affine, arguments: list[Any]) -> Node | None:
        """A layer whose weights take the gain of each input channel, and whose bias the offset."""
        _, weight, bias, *geometry = arguments
        gain, offset = _compact(x.gain), _compact(x.offset)
        axis = 1 if geometry else -1
        channels = shape_of(x.even)[axis]
        if any(each.numel() != each.shape[axis] for each in (gain, offset)) or not gain.all():
            return None
        groups = geometry[3] if geometry else 1
        filters = weight.double().reshape(groups, len(weight) // groups, channels // groups, -1)

        def for_filters(values: Tensor) -> Tensor:
            return values.flatten().expand(channels).reshape(groups, 1, -1, 1)

        source = x.even
        if geometry and any(geometry[1]):  # Padding is zero, which only the offset can say.
            source = self.call(aten.add.Tensor, source, offset / gain)
        else:
            shift = (filters * for_filters(offset)).sum((2, 3)).flatten()
            bias = shift if bias is None else bias + shift
        weight = (filters * for_filters(gain)).reshape(weight.shape)
        result: Node = self.call(target, source, weight, bias, *geometry)
        return result


def _compact(values: Tensor) -> Tensor:
    """With size 1 on each axis along which nothing changes."""
    for axis in range(values.dim()):
        first = values.narrow(axis, 0, 1)
        values = first if bool((values == first).all()) else values
    return values
