"""Replaces nodes of a float graph by calls that the quantizer leaves in float."""

import copy
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from mcu_core.fx import upstream as torch_internals
from mcu_core.fx.builder import constant_of, dtype_of, example_of, name_of, shape_of, zeros_for
from mcu_core.stages.programs import FloatProgram
from mcu_ethos_u.foreign import upstream
from mcu_ethos_u.foreign.recipe import Recipe, Type, encoded_array

_DTYPES = (
    torch.float32,
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.bool,
)


def with_float_calls(program: FloatProgram, names: Collection[str]) -> FloatProgram:
    """A node stays as it is if ExecuTorch has no kernels for it, or its result is not one float."""
    module = GraphModule(program.module, copy.deepcopy(program.module.graph))
    for node in module.graph.nodes:
        if (
            node.name in names
            and isinstance(example_of(node), Tensor)
            and dtype_of(node) == torch.float32
        ):
            inputs = [x for x in node.all_input_nodes if x.op != "get_attr"]
            if recipe := _recipe(node, inputs):
                node.args, node.kwargs = (inputs, name_of(node), recipe.as_text()), {}
                node.target = torch.ops.mcuflow.float_call.default
    module.recompile()
    return replace(program, module=module)


def _type_of(node: Node) -> Type:
    return list(shape_of(node)), str(dtype_of(node)).removeprefix("torch.")


def _recipe(node: Node, inputs: list[Node]) -> Recipe | None:
    def function(*tensors: Tensor) -> Any:
        given = dict(zip(inputs, tensors, strict=True))
        args, kwargs = map_arg(
            (node.args, node.kwargs), lambda x: given[x] if x in given else constant_of(x)
        )
        assert callable(node.target)
        return node.target(*args, **kwargs)

    if not all(isinstance(example_of(x), Tensor) and dtype_of(x) in _DTYPES for x in inputs):
        return None
    try:
        graph = torch_internals.trace(function, [zeros_for(x) for x in inputs]).graph
    except RuntimeError:
        return None
    graph.eliminate_dead_code()
    values = [x for x in graph.nodes if x.op in ("placeholder", "call_function")]

    def encoded(item: Any) -> Any:
        if isinstance(item, Node):
            return (
                {"value": values.index(item)}
                if item in values
                else encoded_array(constant_of(item))
            )
        if isinstance(item, list | tuple):
            return list(map(encoded, item))
        if isinstance(item, torch.dtype):
            return {"dtype": str(item).removeprefix("torch.")}
        return None if isinstance(item, torch.memory_format) else item

    steps = []
    for step in values[len(inputs) :]:
        if not isinstance(example_of(step), Tensor) or dtype_of(step) not in _DTYPES:
            return None
        name = upstream.name_of(step.target)
        if upstream.out_variant(name) is None:
            return None
        arguments = torch_internals.all_arguments(step.target, step.args, step.kwargs)
        steps.append((name, encoded(arguments), _type_of(step)))
    return Recipe(list(map(_type_of, inputs)), steps) if steps else None
