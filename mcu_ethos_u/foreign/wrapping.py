"""Replaces nodes of a float graph by calls that the quantizer leaves in float."""

import copy
import operator
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from mcu_core.fx import upstream as torch_internals
from mcu_core.fx.builder import (
    Operand,
    constant_of,
    dtype_of,
    example_of,
    is_integer,
    name_of,
    shape_of,
    zeros_for,
)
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


def with_float_calls(program: FloatProgram, names: Collection[str]) -> FloatProgram | None:
    """None if ExecuTorch has kernels for none of the nodes.

    Of several results, integers go first, since the others often have an integer form.
    """
    module, changed = GraphModule(program.module, copy.deepcopy(program.module.graph)), False
    for node in [node for node in module.graph.nodes if node.name in names]:
        inputs = [x for x in node.all_input_nodes if x.op != "get_attr"]
        results = [node] if isinstance(example_of(node), Tensor) else list(node.users)
        for result in list(filter(is_integer, results)) or results:
            if recipe := _recipe(node, inputs, None if result is node else result.args[1]):
                result.args, result.kwargs = (inputs, name_of(node), recipe.as_text()), {}
                result.target, changed = torch.ops.mcuflow.float_call.default, True
        if not node.users:
            module.graph.erase_node(node)
    module.recompile()
    return replace(program, module=module) if changed else None


def _type_of(node: Operand) -> Type:
    return list(shape_of(node)), str(dtype_of(node)).removeprefix("torch.")


def _recipe(node: Node, inputs: list[Node], which: Any) -> Recipe | None:
    """`which` picks one of several results."""

    def function(*tensors: Tensor) -> Any:
        given = dict(zip(inputs, tensors, strict=True))
        args, kwargs = map_arg(
            (node.args, node.kwargs), lambda x: given[x] if x in given else constant_of(x)
        )
        assert callable(node.target)
        result = node.target(*args, **kwargs)
        return result if which is None else result[which]

    if not all(isinstance(example_of(x), Tensor) and dtype_of(x) in _DTYPES for x in inputs):
        return None
    try:
        graph = upstream.trace_for_kernels(function, [zeros_for(x) for x in inputs])
    except RuntimeError:
        return None
    graph.eliminate_dead_code()
    numbers = {x: number for number, x in enumerate(graph.find_nodes(op="placeholder"))}

    def encoded(item: Any) -> Any:
        if isinstance(item, Node):
            return {"value": numbers[item]} if item in numbers else encoded_array(constant_of(item))
        if isinstance(item, list | tuple):
            return list(map(encoded, item))
        if isinstance(item, torch.dtype):
            return {"dtype": str(item).removeprefix("torch.")}
        return None if isinstance(item, torch.memory_format | torch.layout | torch.device) else item

    steps, count = [], len(inputs)
    for step in (x for x in graph.nodes if x.op == "call_function"):
        if step.target is operator.getitem:
            numbers[step] = numbers[step.args[0]] + step.args[1]
            continue
        results, name = torch_internals.tree_leaves(example_of(step)), upstream.name_of(step.target)
        if upstream.out_variant(name) is None or any(x.dtype not in _DTYPES for x in results):
            return None
        arguments = torch_internals.all_arguments(step.target, step.args, step.kwargs)
        steps.append((name, encoded(arguments), list(map(_type_of, results))))
        numbers[step], count = count, count + len(results)
    result = numbers.get(graph.output_node().all_input_nodes[0])
    return Recipe(list(map(_type_of, inputs)), steps, result) if steps and result else None
