"""From an integer file to the integer graph."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.base.errors import ModelError
from mcu_core.frontend.importers.tflite.boundary import Port, is_resized, settle_boundary
from mcu_core.frontend.importers.tflite.call import Call, FloatOperatorError, Rule, UnsupportedError
from mcu_core.frontend.importers.tflite.integer import (
    arithmetic,
    functions,
    logic,
    pooling,
    recurrent,
    sums,
    weighted,
)
from mcu_core.frontend.importers.tflite.integer.builder import IN_FLOAT, IntegerBuilder, grid_of
from mcu_core.frontend.importers.tflite.integer.detection import IntegerDetector
from mcu_core.frontend.importers.tflite.model import DETECTION, FileModel, Node
from mcu_core.frontend.importers.tflite.walking import NeedsFloatError, Walker
from mcu_core.model.memory_format import TensorSpec, quantize
from mcu_core.stages.importer import ImportRequest

_RULES = arithmetic.rules | functions.rules | logic.rules | pooling.rules | recurrent.rules
_RULES |= sums.rules | weighted.rules
_RULES[DETECTION] = lambda b, call: IntegerDetector(b, call).outputs()
# These take the integers that hold a float tensor as they are.
_ON_HELD_FLOATS = ("QUANTIZE", "DEQUANTIZE", "ARG_MAX", "ARG_MIN", DETECTION)


def _apply(b: IntegerBuilder, call: Call) -> object:
    if call.output.is_float and call.kind in functions.FLOAT_FUNCTIONS:
        return functions.float_function(b, call)
    if call.kind in logic.PLAIN_FUNCTIONS and not call.output.is_quantized:
        return logic.plain_arithmetic(b, call)
    return _RULES[call.kind](b, call)


class _Builder(IntegerBuilder):
    def check_kind(self, node: Node) -> None:
        floats = any(tensor and tensor.is_float for tensor in (*node.inputs, *node.outputs))
        builtin = node.kind.isupper()
        if floats and builtin and node.kind not in (*_ON_HELD_FLOATS, *functions.FLOAT_FUNCTIONS):
            raise FloatOperatorError(IN_FLOAT)
        super().check_kind(node)


def integer_graph(model: FileModel, request: ImportRequest) -> ir.Graph:
    input_ports, output_ports = settle_boundary(model, request)
    rules: dict[str, Rule] = dict.fromkeys(_RULES, _apply)
    b = _Builder(model, rules)
    walker = Walker(model, b, is_resized(input_ports))
    free = [port for port in input_ports if port.fixed is None]
    try:
        inputs = {port.name: b.source(port.name, port.tensor, port.shape) for port in free}
        results = walker.run([inputs[x.name] if x.fixed is None else x.fixed for x in input_ports])
        b.start_layer(output_ports[0].name)
        outputs = [_output(b, *pair) for pair in zip(output_ports, results, strict=True)]
        b.start_layer(f"{output_ports[0].name}/state")
        states = [ir.State(read, _next(b, read, x), b.initial[read]) for read, x in walker.states]
        b.name_operators()
    except FloatOperatorError:
        raise NeedsFloatError(
            f"{model.name} mixes integer layers with float arithmetic on an input, an output or a "
            "variable. Convert it with only integer operators (TFLITE_BUILTINS_INT8).",
            "an input, an output or a variable",
        ) from None
    except (UnsupportedError, ValueError) as error:
        raise ModelError(f"{model.name} may be damaged: {error}. Convert it again.") from None
    return _without_dead_operators(
        ir.Graph(
            tuple(b.ops),
            tuple(inputs.values()),
            tuple(outputs),
            _specs(b, free, list(inputs.values())),
            _specs(b, output_ports, outputs),
            tuple(states),
        )
    )


def _output(b: IntegerBuilder, port: Port, value: ir.Tensor | Array) -> ir.Tensor:
    if isinstance(value, np.ndarray):
        return b.tensor(port.name, value.shape, grid_of(port.tensor), value)
    if value in b.curves:
        raise FloatOperatorError(IN_FLOAT)
    return value if port.tensor.is_float else b.view(value, b.shape(value), grid_of(port.tensor))


def _next(b: IntegerBuilder, read: ir.Tensor, value: ir.Tensor | Array) -> ir.Tensor:
    """What a state holds after the call. A float one is quantized as it will be read."""
    grid = grid_of(read)
    if isinstance(value, np.ndarray):
        if value.dtype.kind == "f":
            value = quantize(value, grid.scale, grid.zero_point, grid.dtype, halves_away=True)
        return b.inner(read.shape, grid, value)
    held = functions.quantized(b, value, grid) if read in b.float_sources else value
    return b.view(held, b.shape(read), grid)


def _specs(
    b: IntegerBuilder, ports: Sequence[Port], tensors: Sequence[ir.Tensor]
) -> tuple[TensorSpec, ...]:
    specs = []
    for port, tensor in zip(ports, tensors, strict=True):
        shape, declared = b.shape(tensor), port.tensor
        spec = TensorSpec(port.name, shape, declared.dtype, tuple(range(len(shape))), tensor.dtype)
        if declared.is_float or declared.is_quantized:
            spec = dataclasses.replace(
                spec,
                scale=tensor.scale,
                zero_point=tensor.zero_point,
                as_stored=not declared.is_float,
                halves_away=declared.is_float,
            )
        specs.append(spec)
    return tuple(specs)


def _without_dead_operators(graph: ir.Graph) -> ir.Graph:
    live, kept = {*graph.outputs, *(state.write for state in graph.states)}, []
    for op in reversed(graph.ops):
        if not live.isdisjoint(op.outputs):
            kept.append(op)
            live.update(op.inputs)
    return dataclasses.replace(graph, ops=tuple(reversed(kept)))
