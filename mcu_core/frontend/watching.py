"""Checks on the user's model before export, mostly while it runs as plain Python."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mcu_core.base import limits
from mcu_core.base.errors import ModelError
from mcu_core.frontend.blame import at_current_line, hand_over
from mcu_core.fx import upstream

_FEWEST_IN_ATTENTION = 15
_NO_OPERATOR = (nn.Identity, nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList)


def check_length(model: nn.Module) -> None:
    """Counts the nodes of graphs, and the standard layers of other modules, without a run."""
    graphs = [m.graph for m in model.modules() if isinstance(m, GraphModule)]
    count = sum(node.op == "call_function" for graph in graphs for node in graph.nodes)
    if not graphs:
        layers = (m for m in model.modules() if type(m).__module__.startswith("torch.nn."))
        count = sum(not isinstance(layer, _NO_OPERATOR) for layer in layers)
    if count > limits.MAX_GRAPH_NODES:
        raise _too_many_operators(str(count))


def _too_many_operators(count: str) -> ModelError:
    return ModelError(
        f"The model has {count} operators, and the limit is {limits.MAX_GRAPH_NODES}. "
        "Python loops are written out: use nn.LSTM or nn.GRU, or compile one step."
    )


class OperatorLimit(TorchFunctionMode):
    """Stops a model that is too long, without the minutes that its export would take.

    It counts only calls that export is sure to keep, so it refuses nothing within the limit.
    """

    def __enter__(self) -> Any:
        self.count = 0
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = hand_over(func, *args, **(kwargs or {}))
        name = _name(func)
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        first = result[0] if isinstance(result, tuple) and result else result
        is_new = isinstance(first, Tensor) and not any(first is given for given in args)
        self.count += is_in_place or (is_new and name != "__get__")
        if func is functional.multi_head_attention_forward:
            self.count += _FEWEST_IN_ATTENTION
        if self.count > limits.MAX_GRAPH_NODES:
            raise _too_many_operators(f"at least {self.count}")
        return result


class NoRandomness(TorchFunctionMode):
    """Refuses the first call that draws random numbers."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        generator = (kwargs or {}).get("generator") or torch.default_generator
        before = generator.get_state()
        result = hand_over(func, *args, **(kwargs or {}))
        if torch.equal(before, generator.get_state()):
            return result
        name = _name(func)
        fix = (
            "Pass training=self.training to it."
            if "dropout" in name
            else "Use the mean in eval mode, or draw the noise outside and pass it as an input."
        )
        raise ModelError(
            f"The model samples at random, even in eval mode: {name}{at_current_line()}. "
            f"A compiled model has no random operators. {fix}"
        )


class LowestIndexFirst(TorchFunctionMode):
    """Makes sorting order equal values as the compiled model does. Torch leaves that open."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, name = hand_over(func, *args, **kwargs), _name(func)
        if name not in ("topk", "sort", "argsort") or kwargs.get("stable") or not args:
            return result
        schema = getattr(torch.ops.aten, name).default
        x, *settings = upstream.all_arguments(schema, args, kwargs)
        axis, descending = settings[1:3] if name == "topk" else settings
        in_order = x.sort(dim=axis, descending=descending, stable=True)
        pairs = [(result, in_order[1])] if name == "argsort" else zip(result, in_order, strict=True)
        for part, wanted in pairs if x.dim() else ():
            part.copy_(wanted.narrow(axis, 0, part.shape[axis]))
        return result


def _name(func: Any) -> str:
    """Without its overload."""
    return str(getattr(func, "__name__", "")).partition(".")[0]
