"""`torch.export`, with errors and source lines in the user's terms."""

import contextlib
import io
import os
import re
import traceback
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.traceback import preserve_node_meta
from torch.overrides import TorchFunctionMode

from mcu_core.base import limits
from mcu_core.base.errors import ModelError
from mcu_core.base.origin import Origin, read_origin, write_origin
from mcu_core.frontend import eager
from mcu_core.fx import upstream
from mcu_core.fx.builder import arguments_of, name_of
from mcu_core.model.signature import Structure

_FRAME = re.compile(r'File "([^"]+)", line (\d+), in [^\n]*(?:\n(?!\s*File ") *([^\n]*))?')
# An exported program may name the torch of another machine.
_NOT_THE_USERS = re.compile(r"-packages[/\\]torch[/\\]|^<eval_with_key>")
_LIBRARIES = tuple(str(Path(file).parent) + os.sep for file in (torch.__file__, __file__))
_WRAPPED = "wrapped"


class _TraceableData(TorchFunctionMode):
    """Export cannot follow `tensor.data`, with which many models update their buffers."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is not Tensor.data:
            return func(*args, **(kwargs or {}))
        if func.__name__ == "__get__":
            return args[0].detach()
        args[0].copy_(args[1])
        return None


class _Flat(nn.Module):
    """The model from tensors to tensors, so that export meets none of its containers."""

    def __init__(self, model: nn.Module, arguments: Structure) -> None:
        super().__init__()
        self.add_module(_WRAPPED, model)
        self.rebuild = arguments.rebuild

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        model = self.get_submodule(_WRAPPED)
        buffers = eager.buffer_slots(model)
        with _TraceableData():
            result = _call(model, self.rebuild(tensors))
        results = tuple(Structure.of(result).flatten(result))
        replaced = [
            (owner, name, old) for owner, name, old in buffers if getattr(owner, name) is not old
        ]
        if not replaced:
            return results
        # Export would lose `self.buffer = value`, so it becomes a write to the old buffer.
        results = tuple(x.clone() for x in results)
        values = [getattr(owner, name).clone() for owner, name, _ in replaced]
        for (owner, name, old), value in zip(replaced, values, strict=True):
            if (value.shape, value.dtype) != (old.shape, old.dtype):
                raise ModelError(
                    f"The buffer '{name}' changes its shape or dtype in forward. Register it "
                    f"with those that it takes: {tuple(value.shape)}, {value.dtype}."
                )
            setattr(owner, name, old.copy_(value))
        return results


def _call(model: nn.Module, arguments: tuple[Any, ...]) -> Any:
    """A graph that was exported before is interpreted, so that its nodes keep their origins."""
    if not isinstance(model, GraphModule):
        return model(*arguments)
    for node in model.graph.nodes:
        write_origin(node.meta, origin_of(node))
    with preserve_node_meta():
        return Interpreter(model).run(*arguments)


def user_path(path: str) -> str:
    """The name of a submodule or buffer in the user's model."""
    return re.sub(rf"^{_WRAPPED}(\.|$)", "", path)


def export(model: nn.Module, arguments: Structure, tensors: Sequence[Tensor]) -> ExportedProgram:
    """A program without in-place operators, traced on contiguous tensors."""
    inputs = tuple(x.clone(memory_format=torch.contiguous_format) for x in tensors)
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # a failure prints the partial graph
            program = torch.export.export(_Flat(model, arguments), inputs, strict=False)
            _check_length(program)
            if any(map(_needs_functionalizing, program.graph.nodes)):
                program = program.run_decompositions({})
    except ModelError:
        raise
    except Exception as error:
        raise _explain(error) from error
    for node in program.graph.nodes:
        _check_static(node)
    return program


def _check_length(program: ExportedProgram) -> None:
    count = sum(node.op == "call_function" for node in program.graph.nodes)
    if count > limits.MAX_GRAPH_NODES:
        raise ModelError(
            f"The model runs {count} operators, above the limit of {limits.MAX_GRAPH_NODES}. "
            "Python loops are written out: use nn.LSTM or nn.GRU, or compile one step."
        )


def _needs_functionalizing(node: Node) -> bool:
    return upstream.mutates(node.target) or upstream.is_higher_order(node.target)


def _explain(error: Exception) -> ModelError:
    line = user_line("".join(traceback.format_tb(error.__traceback__)))
    where = f" at {line}" if line else ""
    if "DataDependent" in type(error).__name__ or "data-dependent" in str(error):
        return _data_dependent(where)
    return ModelError(
        f"torch.export cannot trace the model{where} ({eager.first_line(error)}). "
        "Use only torch operators on tensors in forward."
    )


def _data_dependent(where: str) -> ModelError:
    return ModelError(
        f"The model has data-dependent control flow or shapes{where}. A compiled model runs the "
        "same operators on the same shapes for every input: use torch.where or a mask instead, "
        "or move the decision out of forward."
    )


def _check_static(node: Node) -> None:
    values = upstream.tree_leaves(node.meta.get("val"))
    sizes = [size for value in values if isinstance(value, Tensor) for size in value.shape]
    symbolic = torch.SymInt | torch.SymFloat | torch.SymBool
    if upstream.is_higher_order(node.target) or any(
        isinstance(x, symbolic) for x in values + sizes
    ):
        raise _data_dependent(f" at {describe(origin_of(node)) or name_of(node)}")


def check_inference_graph(model: nn.Module) -> None:
    """Refuses a graph that was captured in training mode, which `eval()` cannot undo."""
    graphs = [m.graph for m in model.modules() if isinstance(m, GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        name = name_of(node) if hasattr(node.target, "overloadpacket") else ""
        arguments = arguments_of(node)
        if (
            ("dropout" in name and arguments[1] > 0 and arguments[2])
            or (name == "batch_norm" and arguments[3] is not None and arguments[5])
            or name in ("_native_batch_norm_legit_functional", "bernoulli")
        ):
            raise ModelError(
                f"The program was exported in training mode: its {name.strip('_')} is still "
                "active. Call model.eval() before torch.export.export."
            )


def user_line(stack: str) -> str:
    """The innermost frame of a printed stack that is the user's own code."""
    for path, number, code in reversed(_FRAME.findall(stack)):
        if not _NOT_THE_USERS.search(path) and not path.startswith(_LIBRARIES):
            return f"{PurePath(path).name}:{number}: {code.strip()}".rstrip(": ")
    return ""


def origin_of(node: Node) -> Origin:
    if (noted := read_origin(node.meta)) != Origin():
        return noted
    stack: dict[str, Any] = node.meta.get("nn_module_stack") or {}
    paths = [user_path(path) for path, _ in stack.values()]
    modules = tuple(path for path in paths[-1:] if path and "_empty_nn_module_stack" not in path)
    return Origin("", modules, user_line(node.meta.get("stack_trace") or ""))


def describe(origin: Origin) -> str:
    """Where an operator comes from, for a message."""
    modules = f"module '{origin.modules[0]}'" if origin.modules else ""
    return f"{origin.line} ({modules})" if origin.line and modules else origin.line or modules
