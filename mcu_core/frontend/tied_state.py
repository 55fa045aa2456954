"""Turns an input, and the output that feeds it, into state that starts at zero."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from mcu_core import ir
from mcu_core.base.errors import ModelError, unknown_name
from mcu_core.model.memory_format import TensorSpec, inverse
from mcu_core.model.signature import Signature

if TYPE_CHECKING:
    from mcu_core.stages.programs import FloatProgram

T = TypeVar("T")
# The positions of an input and of the output that feeds it.
Ties = Mapping[int, int]


def tie_state(model: FloatProgram | ir.Graph, state: Mapping[str, str]) -> FloatProgram | ir.Graph:
    if not state:
        return model
    ties = _find_ties(model.signature, state)
    return _tie_graph(model, ties) if isinstance(model, ir.Graph) else _tie_program(model, ties)


def _find_ties(signature: Signature, state: Mapping[str, str]) -> Ties:
    def position(kind: str, name: str, specs: Sequence[TensorSpec]) -> int:
        names = [spec.name for spec in specs]
        if name not in names:
            raise ModelError(f"In the state: {unknown_name(kind, name, names)}")
        return names.index(name)

    ties = {}
    for read, write in state.items():
        source = position("output", write, signature.outputs)
        ties[place := position("input", read, signature.inputs)] = source
        into, out = signature.inputs[place], signature.outputs[source]
        if (_long_axes(into), into.dtype) != (_long_axes(out), out.dtype):
            raise ModelError(
                f"The output '{write}' ({out.dtype} {list(out.shape)}) cannot feed the input "
                f"'{read}' ({into.dtype} {list(into.shape)}). Tie a pair of one shape and type."
            )
    if len(ties) == len(signature.inputs) or len(set(ties.values())) == len(signature.outputs):
        raise ModelError("The state leaves the model no input, or no output. Tie fewer of them.")
    return ties


def _long_axes(spec: TensorSpec) -> list[int]:
    return [size for size in spec.shape if size != 1]


def _without(items: Sequence[T], positions: Sequence[int]) -> tuple[T, ...]:
    return tuple(item for index, item in enumerate(items) if index not in positions)


def _tie_graph(graph: ir.Graph, ties: Ties) -> ir.Graph:
    ops, states = list(graph.ops), list(graph.states)
    for place, source in ties.items():
        read, write = graph.inputs[place], graph.outputs[source]
        if (read.dtype, read.scale, read.zero_point) != (
            write.dtype,
            write.scale,
            write.zero_point,
        ):
            converted = replace(read, name=f"{read.name}.next", shape=write.shape)
            ops.append(
                ir.Requantize(
                    name=converted.name,
                    inputs=(write,),
                    outputs=(converted,),
                    rescale=ir.Rescale.of(write.scale / read.scale),
                    clamp=read.limits,
                )
            )
            write = converted
        states.append(ir.State(read, write, np.full(read.shape, read.zero_point, read.dtype)))
    reads, writes = list(ties), list(ties.values())
    return ir.Graph(
        tuple(ops),
        _without(graph.inputs, reads),
        _without(graph.outputs, writes),
        _without(graph.input_specs, reads),
        _without(graph.output_specs, writes),
        tuple(states),
    )


def _tie_program(program: FloatProgram, ties: Ties) -> FloatProgram:
    """A program's states follow its inputs and outputs, so the tied ones move to the end."""
    import copy

    from torch.fx import GraphModule

    from mcu_core.fx.builder import arguments_of, aten, example_of
    from mcu_core.stages.programs import StateBuffer

    signature, graph = program.signature, copy.deepcopy(program.module.graph)
    placeholders, output = graph.find_nodes(op="placeholder"), graph.output_node()
    results = list(arguments_of(output)[0])
    last, states, writes = placeholders[-1], list(program.states), []
    for place, source in ties.items():
        into, out = signature.inputs[place], signature.outputs[source]
        if placeholders[place] is not last:
            last.append(placeholders[place])
            last = placeholders[place]
        write = results[source]
        if (into.shape, into.dim_order) != (out.shape, out.dim_order):
            for target, argument in (
                (aten.permute.default, inverse(out.dim_order)),
                (aten.reshape.default, into.shape),
                (aten.permute.default, into.dim_order),
            ):
                with graph.inserting_before(output):
                    moved = graph.call_function(target, (write, list(argument)))
                moved.meta["val"] = target(example_of(write), list(argument))
                write = moved
        writes.append(write)
        states.append(StateBuffer(into.name, np.zeros(into.physical_shape, into.dtype)))
    output.args = ((*_without(results, list(ties.values())), *writes),)
    return replace(
        program,
        module=GraphModule(program.module, graph),
        signature=Signature(
            _without(signature.inputs, list(ties)),
            _without(signature.outputs, list(ties.values())),
            signature.arguments.without(set(ties), keep_container=True),
            signature.result.without(set(ties.values())),
        ),
        states=tuple(states),
    )
