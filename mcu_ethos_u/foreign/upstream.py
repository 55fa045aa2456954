"""Every private name of torch and ExecuTorch that this backend uses."""

import importlib.resources
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import yaml


@cache
def _portable_kernels() -> frozenset[str]:
    listing = importlib.resources.files("executorch").joinpath("kernels/portable/functions.yaml")
    return frozenset(
        entry["op"] for entry in yaml.safe_load(listing.read_text("utf-8")) if "op" in entry
    )


def name_of(operator: Any) -> str:
    """As in "convolution.default". A view is named as the operator that copies instead."""
    name, overload = operator._schema.name.removeprefix("aten::"), operator._overloadname
    return f"{name}{'_copy' * operator.is_view}.{overload}"


def _operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), overload, None)


@cache
def out_variant(name: str) -> str | None:
    """The portable kernel that takes the same arguments, and then one tensor for the result."""
    operator = _operator(name)
    if operator is None or operator._schema.is_mutable:
        return None
    wanted = [(argument.name, str(argument.type)) for argument in operator._schema.arguments]
    for kernel in sorted(_portable_kernels()):
        if kernel.partition(".")[0] == name.partition(".")[0] and (found := _operator(kernel)):
            *given, last = found._schema.arguments
            if last.is_out and [(x.name, str(x.type)) for x in given] == wanted:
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
