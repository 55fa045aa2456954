"""Every private torch name that the frontend, the quantizer and the lowering use."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._decomp import decomposition_table
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["FakeTensorMode", "tree_leaves", "tree_map"]


def fake_tensor(mode: FakeTensorMode, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return FakeTensor(mode, torch.empty(shape, dtype=dtype, device="meta"), torch.device("cpu"))


def operator_name(target: Any) -> str:
    """ "conv2d" for every overload of `aten.conv2d`. Other namespaces keep their prefix."""
    if isinstance(target, OpOverload):
        return target._schema.name.removeprefix("aten::")
    return str(getattr(target, "__name__", target))


def is_higher_order(target: Any) -> bool:
    return isinstance(target, HigherOrderOperator)


def mutates(target: Any) -> bool:
    return isinstance(target, OpOverload) and target._schema.is_mutable


def has_pointwise_tag(target: Any) -> bool:
    return isinstance(target, OpOverload) and torch.Tag.pointwise in target.tags


def all_arguments(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Every argument of a call in the schema's order, with defaults filled in."""
    if not isinstance(target, OpOverload):
        return list(args)
    rest = target._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def decomposition(target: Any) -> Callable[..., Any] | None:
    """Torch's own definition of an operator in terms of simpler ones."""
    if not isinstance(target, OpOverload):
        return None
    return target.decompose if target._can_decompose() else decomposition_table.get(target)


def trace(function: Callable[..., Any], tensors: Sequence[Tensor]) -> GraphModule:
    return make_fx(torch.func.functionalize(function))(*tensors)


def writes_to(*tensors: Tensor) -> int:
    """A count that rises with each write to any of them."""
    return sum(tensor._version for tensor in tensors)


def known_integer(value: Any) -> int | None:
    """The value of a symbolic number, if it is the same for all inputs."""
    if isinstance(value, torch.SymInt):
        return int(value.node.expr) if value.node.expr.is_number else None
    return value if isinstance(value, int) else None


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """What a module holds besides parameters, buffers, submodules and hooks."""
    own = {name: value for name, value in vars(module).items() if name not in _MODULE_FIELDS}
    return own | {name: None for name, buffer in module._buffers.items() if buffer is None}


_MODULE_FIELDS = frozenset(vars(nn.Module())) | {"_flat_weights", "_flat_weight_refs"}


def without_compilation(model: nn.Module) -> nn.Module:
    """The module inside a `torch.compile` wrapper."""
    inner: nn.Module = getattr(model, "_orig_mod", model)
    return inner


@contextmanager
def plain_attention() -> Iterator[None]:
    """Keeps transformer layers off their fused inference kernels, which cannot be traced."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)
