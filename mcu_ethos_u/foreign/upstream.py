"""Every private name of torch and ExecuTorch that this backend uses."""

import importlib.resources
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import yaml
from torch import Tensor
from torch._decomp import core_aten_decompositions
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import make_fx


@cache
def _portable_kernels() -> frozenset[str]:
    listing = importlib.resources.files("executorch").joinpath("kernels/portable/functions.yaml")
    return frozenset(
        entry["op"] for entry in yaml.safe_load(listing.read_text("utf-8")) if "op" in entry
    )


def trace_for_kernels(function: Callable[..., Any], tensors: Sequence[Tensor]) -> Graph:
    """An operator that has no portable kernel is broken down, where torch knows how."""
    known = core_aten_decompositions().items()
    table = {op: parts for op, parts in known if out_variant(name_of(op)) is None}
    for _ in range(2):  # the parts may work in place, which the second round undoes
        function = traced = make_fx(torch.func.functionalize(function), table)(*tensors)
    graph: Graph = traced.graph
    return graph


def name_of(operator: Any) -> str:
    """As in "convolution.default". A view is named as the operator that copies instead."""
    name, overload = operator._schema.name.removeprefix("aten::"), operator._overloadname
    return f"{name}{'_copy' * operator.is_view}.{overload}"


def _operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), overload, None)


@cache
def out_variant(name: str) -> str | None:
    """The portable kernel that takes the same arguments, and then a tensor for each result."""
    operator = _operator(name)
    if operator is None or operator._schema.is_mutable:
        return None
    wanted = [(argument.name, str(argument.type)) for argument in operator._schema.arguments]
    for kernel in sorted(_portable_kernels()):
        if kernel.partition(".")[0] == name.partition(".")[0] and (found := _operator(kernel)):
            given = [(x.name, str(x.type)) for x in found._schema.arguments if not x.is_out]
            if given == wanted and len(found._schema.arguments) > len(given):
                return f"aten::{kernel}"
    return None


def call(name: str, arguments: Sequence[Any]) -> Any:
    """`arguments` has every one of the schema, in its order."""
    operator = _operator(name)
    pairs = list(zip(operator._schema.arguments, arguments, strict=True))
    keywords = {declared.name: value for declared, value in pairs if declared.kwarg_only}
    return operator(*(value for declared, value in pairs if not declared.kwarg_only), **keywords)


def takes_optional_tensors(name: str) -> list[bool]:
    return [str(x.type) == "List[Optional[Tensor]]" for x in _operator(name)._schema.arguments]
