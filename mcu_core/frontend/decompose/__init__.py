"""Rewrites a float graph in the few operators that the integer graph has."""

from collections.abc import Mapping
from dataclasses import replace

from torch.fx import Node

from mcu_core.base.errors import ModelError
from mcu_core.base.origin import read_origin
from mcu_core.frontend.decompose import (
    elementwise,
    indexing,
    layers,
    movement,
    ranking,
    reductions,
    sequences,
)
from mcu_core.frontend.decompose.advice import advice_for
from mcu_core.frontend.decompose.decomposer import Decomposer, UnsupportedError
from mcu_core.frontend.decompose.hoisting import hoist_clamps
from mcu_core.frontend.decompose.indices import index_bounds, is_exact
from mcu_core.frontend.exporting import describe
from mcu_core.fx.builder import example_of, name_of, set_source
from mcu_core.fx.cleanup import Rule
from mcu_core.fx.structure import INDEX_BOUND
from mcu_core.stages.programs import FloatProgram
from mcu_core.stages.registry import registry

_RULES = layers.rules | movement.rules | reductions.rules | sequences.rules | elementwise.rules
_RULES |= indexing.rules | ranking.rules


class UnsupportedOperatorsError(ModelError):
    """A backend with other kernels may replace the `nodes` of `program`, and try again."""

    program: FloatProgram
    nodes: list[str]


def decompose(
    program: FloatProgram,
    more_rules: Mapping[str, Rule] | None = None,
) -> FloatProgram:
    """Raises one ModelError that lists every operator without an integer form.

    `more_rules` go before the others.
    """
    for operator in registry().operators_by_name():
        program = operator.rewrite(program) if operator.rewrite else program
    b = Decomposer({**_RULES, **(more_rules or {})}, elementwise.emit_elementwise)
    graph = program.module.graph
    bounds = index_bounds(graph)
    inputs = []
    for placeholder in graph.find_nodes(op="placeholder"):
        inputs.append(b.input(placeholder.name, example_of(placeholder)))
        set_source(inputs[-1], read_origin(placeholder.meta).node)
        if placeholder in bounds:
            inputs[-1].meta[INDEX_BOUND] = bounds[placeholder]
    problems: list[str] = []
    refused: list[Node] = []

    def emit(node: Node, args: object, kwargs: object) -> object:
        origin = read_origin(node.meta)
        b.origin = origin.without_node()
        try:
            result = b.emit(node, args, kwargs)
        except UnsupportedError as error:
            named = node.all_input_nodes[0] if name_of(node) == "getitem" else node
            reason = f" ({error})" if str(error) else ""
            where = describe(origin)
            problems.append(f"{name_of(named)}{reason}" + (f" at {where}" if where else ""))
            refused.append(named)
            return b.stand_in(node)
        if isinstance(result, Node) and not read_origin(result.meta).node:
            set_source(result, origin.node)
        return result

    outputs = b.replay(graph, inputs, emit)
    for state, update in zip(program.states[::-1], outputs[::-1], strict=False):
        if state.initial.dtype.kind != "f" and not is_exact(b, update):
            problems.append(f"the update of the integer buffer '{state.name}', through floats")
        if state.initial.dtype.kind != "f" and (state.initial != state.initial.astype("i4")).any():
            problems.append(f"the buffer '{state.name}', which holds an integer beyond 32 bits")
    if problems:
        listed = "".join(f"\n  - {problem}" for problem in dict.fromkeys(problems))
        failure = UnsupportedOperatorsError(
            f"The model has unsupported operators, with no integer form:{listed}\n"
            f"Replace them, or move them out of the model.{advice_for(list(map(name_of, refused)))}"
        )
        failure.program, failure.nodes = program, [node.name for node in refused]
        raise failure
    b.set_outputs(outputs)
    hoist_clamps(b.graph)
    program = replace(program, module=b.finish())
    for operator in registry().operators_by_name():
        if operator.fuse:
            program = operator.fuse(program)
    return program
