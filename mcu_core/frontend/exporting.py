"""`torch.export`, with errors and source lines in the user's terms."""

import contextlib
import io
import re
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.traceback import preserve_node_meta

from mcu_core.base.errors import ModelError
from mcu_core.base.origin import Origin, read_origin, write_origin
from mcu_core.frontend import eager
from mcu_core.frontend.blame import first_line, hand_over, is_models_fault, user_line
from mcu_core.frontend.respelling import Respelling
from mcu_core.frontend.watching import check_length
from mcu_core.fx import upstream
from mcu_core.fx.builder import arguments_of, name_of
from mcu_core.model.signature import Structure

_WRAPPED = "wrapped"


class _Flat(nn.Module):
    """The model from tensors to tensors, so that export meets none of its containers."""

    def __init__(self, model: nn.Module, arguments: Structure) -> None:
        super().__init__()
        self.add_module(_WRAPPED, model)
        self.rebuild = arguments.rebuild

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        model = self.get_submodule(_WRAPPED)
        buffers = eager.buffer_slots(model)
        respelling = Respelling()
        with respelling:
            result = _call(model, self.rebuild(tensors))
        respelling.check_copies()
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
        return hand_over(model, *arguments)
    for node in model.graph.nodes:
        write_origin(node.meta, origin_of(node))
    with preserve_node_meta():
        return hand_over(Interpreter(model).run, *arguments)


def user_path(path: str) -> str:
    """The name of a submodule or buffer in the user's model."""
    return re.sub(rf"^{_WRAPPED}(\.|$)", "", path)


def export(model: nn.Module, arguments: Structure, tensors: Sequence[Tensor]) -> ExportedProgram:
    """A program without in-place operators, traced on contiguous tensors."""
    inputs = tuple(x.clone(memory_format=torch.contiguous_format) for x in tensors)
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # a failure prints the partial graph
            flat = _Flat(model, arguments)
            program: ExportedProgram = hand_over(torch.export.export, flat, inputs, strict=False)
            check_length(program.graph_module)
            graphs = (m.graph for m in program.graph_module.modules() if isinstance(m, GraphModule))
            if any(_needs_functionalizing(node) for graph in graphs for node in graph.nodes):
                program = hand_over(program.run_decompositions, {})
    except Exception as error:
        if not is_models_fault(error):
            raise
        raise _explain(error) from error
    return program


def _needs_functionalizing(node: Node) -> bool:
    is_wrapper = upstream.is_higher_order(node.target) and name_of(node) != "cond"
    return is_wrapper or upstream.mutates(node.target)


def _explain(error: Exception) -> ModelError:
    line = user_line("".join(traceback.format_tb(error.__traceback__)))
    where = f" at {line}" if line else ""
    if "DataDependent" in type(error).__name__ or "data-dependent" in str(error):
        return _data_dependent(where)
    if "FunctionalTensor on its own" in str(error) and "higher_order.cond" in str(error):
        return ModelError(
            "torch.export cannot trace torch.tensor(...) inside a side of torch.cond. Make that "
            "tensor before the branch, or use torch.full."
        )
    if "is not functional" in str(error):
        return ModelError(
            "A side of torch.cond writes to a buffer or an operand. Return the new value from "
            "both sides, and copy it into the buffer after the branch."
        )
    return ModelError(
        f"torch.export cannot trace the model{where} ({first_line(error)}). "
        "Use only torch operators on tensors in forward."
    )


def _data_dependent(where: str) -> ModelError:
    return ModelError(
        f"The model has data-dependent control flow or shapes{where}. Every shape must be fixed. "
        "Use torch.where or a mask to choose values, torch.cond to choose what runs, and an "
        "integer tensor for a position."
    )


def data_dependent_at(node: Node) -> ModelError:
    return _data_dependent(f" at {describe(origin_of(node)) or name_of(node)}")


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


def origin_of(node: Node) -> Origin:
    if (noted := read_origin(node.meta)) != Origin():
        return noted
    stack: dict[str, Any] = node.meta.get("nn_module_stack") or {}
    paths = [user_path(path) for path, _ in stack.values()]
    modules = tuple(path for path in paths[-1:] if path and "_empty_nn_module_stack" not in path)
    classes = [str(name).rpartition(".")[2] for _, name in stack.values()]
    line = user_line(node.meta.get("stack_trace") or "")
    return Origin("", modules, line, classes[-1] if modules else "")


def describe(origin: Origin) -> str:
    """Where an operator comes from, for a message."""
    modules = f"module '{origin.modules[0]}'" if origin.modules else ""
    if origin.module_type not in ("", origin.line):
        modules += f", of type {origin.module_type}"
    return f"{origin.line} ({modules})" if origin.line and modules else origin.line or modules
