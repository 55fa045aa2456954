"""Applies the rules to a float graph, and checks the result against it."""

import operator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from mcu_core.base.arrays import Calibration
from mcu_core.base.errors import ModelError
from mcu_core.base.limits import MAX_GRAPH_NODES
from mcu_core.base.origin import read_origin
from mcu_core.frontend.checking import agree
from mcu_core.fx import upstream as torch_internals
from mcu_core.fx.builder import (
    aten,
    dtype_of,
    is_float,
    name_of,
    nodes_in,
    set_source,
    zeros_for,
)
from mcu_core.fx.cleanup import emit_clean
from mcu_core.stages.programs import FloatProgram
from mcu_ethos_u.marks import write_user_operator
from mcu_ethos_u.rewrites import recurrent, sequences  # noqa: F401  (they register rules)
from mcu_ethos_u.rewrites.builder import NpuBuilder, movement_rules, rules
from mcu_ethos_u.rewrites.elementwise import COMPARISONS, TABLES
from mcu_ethos_u.rewrites.resizing import INTERPOLATIONS, interpolate
from mcu_ethos_u.upstream.quantizing import DEQUANTIZE

_CHECKED_SAMPLES = 4
_MAX_NESTING = 8
# ExecuTorch has its own form of these, for the NPU or the CPU.
_KEPT = TABLES | frozenset(
    """abs argmax argmin cat conv3d embedding eq expand flip ge gt index index_select le lt ne
    repeat to where""".split()  # noqa: SIM905
)
# Their second result is an index. When nobody reads it, the rule on the right gives the first.
_VALUES_OF = {
    "max": "amax",
    "min": "amin",
    "adaptive_max_pool1d": "adaptive_max_pool1d",
    "adaptive_max_pool2d": "adaptive_max_pool2d",
    "max_pool1d_with_indices": "max_pool1d",
    "max_pool2d_with_indices": "max_pool2d",
}
_SMALL_INTEGERS = (torch.uint8, torch.int8, torch.int16)
_MOVING = frozenset(movement_rules) | {"flip", "index", "index_select"}


def rewrite(program: FloatProgram, samples: Calibration) -> FloatProgram:
    """The same function in the NPU's operators, as far as it has them."""
    b = NpuBuilder()
    graph = program.module.graph
    inputs = []
    for node in graph.find_nodes(op="placeholder"):
        inputs.append(b.input(node.name, node.meta["val"]))
        inputs[-1].meta["custom"] = dict(node.meta.get("custom", {}))
    for index, node in enumerate(graph.find_nodes(op="placeholder")):
        if dtype_of(node) in _SMALL_INTEGERS and _only_cast_to_float(node):
            limits = torch.iinfo(dtype_of(node))
            arguments = (inputs[index], 1.0, 0, limits.min, limits.max, dtype_of(node))
            inputs[index] = b.call(DEQUANTIZE, *arguments)

    def emit(node: Node, args: Any, kwargs: Any) -> Any:
        origin, last = read_origin(node.meta), next(reversed(b.graph.nodes))
        b.origin = replace(origin, node="")
        result = _emit(b, node, args, kwargs, 0)
        for new in reversed(b.graph.nodes):
            if new is last:
                break
            write_user_operator(new.meta, name_of(node), node.name)
        if isinstance(result, Node) and not read_origin(result.meta).node:
            set_source(result, origin.node)
        return result

    b.set_outputs(b.replay(graph, inputs, emit))
    if len(b.graph.nodes) > MAX_GRAPH_NODES:
        raise ModelError(
            f"Unrolled for the NPU, the model has {len(b.graph.nodes):,} nodes, and the limit is "
            f"{MAX_GRAPH_NODES:,}. Compile one step of a recurrent layer, and keep its state."
        )
    rewritten = replace(program, module=b.finish())
    _check(program, rewritten, samples[:_CHECKED_SAMPLES])
    return rewritten


def _only_cast_to_float(node: Node) -> bool:
    """Whether these integers are only moved about and then made floats, as pixels are."""
    return all(
        (name_of(user) == "to" and dtype_of(user) == torch.float32)
        or (name_of(user) in ("div", "mul", "add", "sub") and is_float(user))
        or (
            name_of(user) in _MOVING
            and user.all_input_nodes[0] is node
            and _only_cast_to_float(user)
        )
        for user in node.users
    )


def _emit(b: NpuBuilder, node: Node, args: Any, kwargs: Any, depth: int) -> Any:
    if node.target is operator.getitem:
        return args[0][args[1]]
    sources = nodes_in((args, kwargs))
    result = movement_rules.apply(b, node.target, args, kwargs) if sources else NotImplemented
    results = torch_internals.tree_leaves(node.meta.get("val"))
    floats = bool(sources and results) and getattr(results[0], "dtype", None) == torch.float32
    floats |= bool(sources) and name_of(node) in _MOVING  # pixels that are floats by now
    floats |= bool(sources) and name_of(node) in ("argmax", "argmin", *COMPARISONS)
    if result is NotImplemented and floats:
        if name_of(node) in ("add", "sub", "mul", "div"):
            args = map_arg(args, lambda x: b.cast(x, torch.float32))
            sources = nodes_in((args, kwargs))
        selects = name_of(node) in ("where", "masked_fill")
        if all(
            dtype_of(x) == torch.float32 or (selects and dtype_of(x) == torch.bool) for x in sources
        ):
            result = _apply_rule(b, node, args, kwargs)
            if result is NotImplemented and name_of(node) not in _KEPT and depth < _MAX_NESTING:
                result = _decompose(b, node, args, kwargs, depth)
    return emit_clean(b, node, args, kwargs) if result is NotImplemented else result


def _apply_rule(b: NpuBuilder, node: Node, args: Any, kwargs: Any) -> Any:
    name, arguments = name_of(node), torch_internals.all_arguments(node.target, args, kwargs)
    if name in INTERPOLATIONS:
        return interpolate(b, node.target, *arguments)
    if name not in _VALUES_OF:
        return rules.apply(b, node.target, args, kwargs)
    rule = rules[_VALUES_OF[name]]
    if isinstance(node.meta["val"], Tensor):  # the overall extreme, or that of two tensors
        return rule(b, *arguments) if len(arguments) == 1 else rules[f"{name}imum"](b, *arguments)
    needs_index = any(user.args[1] == 1 and user.users for user in node.users)
    if name not in ("max", "min"):
        return NotImplemented if needs_index else [rule(b, *arguments), None]
    x, axis, keep = arguments
    index = rules[f"arg{name}"](b, x, axis, keep) if needs_index else None
    return [rule(b, x, [axis], keep), index]


def _decompose(b: NpuBuilder, node: Node, args: Any, kwargs: Any, depth: int) -> Any:
    """Inlines torch's own definition of an operator that has no rule."""
    if name_of(node) in rules or name_of(node) in _VALUES_OF:
        return NotImplemented
    cleaned = emit_clean(b, node, args, kwargs)
    definition = torch_internals.decomposition(node.target)
    first = cleaned[0] if isinstance(cleaned, list) else cleaned
    call = first.args[0] if name_of(first) == "getitem" else first
    if not isinstance(call, Node) or name_of(call) != name_of(node):
        return cleaned
    if definition is None:
        return cleaned
    operands = [
        x for x in torch_internals.tree_leaves((args, kwargs)) if isinstance(x, Node | Tensor)
    ]

    def flat(*tensors: Tensor) -> Any:
        given = iter(tensors)
        filled = torch_internals.tree_map(
            lambda x: next(given) if isinstance(x, Node | Tensor) else x, (args, kwargs)
        )
        return definition(*filled[0], **filled[1])

    try:
        traced = torch_internals.trace(flat, [zeros_for(x).clone() for x in operands])
    except (RuntimeError, TypeError, NotImplementedError):
        return cleaned
    names = [name_of(inner) for inner in traced.graph.nodes]
    if name_of(node) in names or not all(
        hasattr(aten, name) for name in set(names) - {"", "getitem"}
    ):
        return cleaned
    results = b.replay(traced.graph, operands, partial(_emit, b, depth=depth + 1))
    return results[0] if isinstance(node.meta["val"], Tensor) else results


def _check(original: FloatProgram, rewritten: FloatProgram, samples: Calibration) -> None:
    before, after = original.start(), rewritten.start()
    for index, sample in enumerate(samples):
        try:
            expected = before(sample)
        except (IndexError, RuntimeError):
            return  # calibration names the bad sample
        for spec, wanted, got in zip(
            original.signature.outputs, expected, after(sample), strict=True
        ):
            if np.isfinite(wanted).all() and not agree(got, wanted):
                raise ModelError(
                    f"Rewritten for the NPU, the model gives another '{spec.name}' on calibration "
                    f"sample {index}. Check it for infinities and divisions by zero; if it has "
                    "none, this is a fault in the ethos-u backend."
                )
