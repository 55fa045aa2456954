"""Runs the user's model without touching it."""

import copy
import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from mcu_core.base import limits
from mcu_core.base.errors import DataError, ModelError
from mcu_core.base.upstream_logs import upstream_logs_hidden
from mcu_core.frontend.blame import first_line, hand_over, is_models_fault
from mcu_core.frontend.watching import LowestIndexFirst, check_length
from mcu_core.fx import upstream
from mcu_core.model.signature import Structure

_CONVERTED = ("torch.ao.nn.quantized.", "torch.ao.nn.intrinsic.quantized.")


@contextmanager
def isolated() -> Iterator[None]:
    """No gradients, no upstream warnings, and the caller's random state restored."""
    with (
        upstream_logs_hidden(),
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.no_grad(),
        upstream.plain_attention(),
    ):
        yield


def eval_copy(model: object) -> nn.Module:
    """A private copy in eval mode."""
    if isinstance(model, ExportedProgram):
        check_length(model.graph_module)
        model = model.module()
    if not isinstance(model, nn.Module):
        raise ModelError(_not_a_module(model))
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise ModelError(
            "The model is or contains TorchScript, which cannot be compiled. "
            "Pass the original nn.Module, or a program from torch.export."
        )
    model = upstream.without_compilation(model)
    _check_not_eager_quantized(model)
    _check_size(model)
    check_length(model)
    # Tensors with autograd history, such as the one that weight_norm keeps, refuse a deep copy.
    held = upstream.tree_leaves([[vars(m), list(m.buffers(False))] for m in model.modules()])
    memo: dict[int, Any] = {
        id(x): x.detach().clone() for x in held if isinstance(x, Tensor) and not x.is_leaf
    }
    # So do Python modules, as in `self.ops = torch.nn.functional`. The copy shares them.
    memo |= {id(x): x for x in (*sys.modules.values(), *held) if isinstance(x, ModuleType)}
    try:
        copied: nn.Module = hand_over(copy.deepcopy, model, memo)
    except Exception as error:
        if not is_models_fault(error):
            raise
        raise ModelError(
            f"The model cannot be copied ({first_line(error)}). "
            "Remove attributes such as open files and locks from it."
        ) from error
    with suppress(NotImplementedError):  # the module of an exported program has no modes
        copied.eval()
    return copied.cpu()


def _check_not_eager_quantized(model: nn.Module) -> None:
    for path, module in model.named_modules():
        kind = type(module)
        if any(base.__name__ == "FakeQuantizeBase" for base in kind.__mro__):
            raise ModelError(
                "The model is prepared for PyTorch's own quantization-aware training: "
                f"'{path}' is a fake quantizer. Pass the float model from before `prepare_qat`, "
                "with calibration data, or train it with mcu.prepare_qat instead."
            )
        # FloatFunctional lives among the converted layers, and is harmless.
        if kind.__module__.startswith(_CONVERTED) and "Float" not in kind.__name__:
            raise ModelError(
                "The model was converted by PyTorch's eager quantization, whose layers run only "
                f"on a PC: '{path}' is one. Pass the float model from before `convert` and "
                "`prepare_qat`, with calibration data, or train it with mcu.prepare_qat."
            )


def _check_size(model: nn.Module) -> None:
    tensors = [*model.parameters(), *model.buffers()]
    if any(nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in tensors):
        raise ModelError("The model has lazy layers without weights. Run or load it first.")
    limits.check_weight_count(sum(tensor.numel() for tensor in tensors))


def _is_method(value: object) -> bool:
    return callable(value) or isinstance(value, ExportedProgram)


def _not_a_module(model: object) -> str:
    if isinstance(model, dict) and model and all(map(_is_method, model.values())):
        return (
            f"The model is a dict of methods ({', '.join(map(str, model))}), and a build has one "
            "entry point. Compile each on its own, as a module with its own name=. To share state, "
            "pass it in and out of forward."
        )
    if isinstance(model, dict):
        return (
            "The model is a dict, perhaps a state dict, which holds only weights. "
            "Build the nn.Module, call load_state_dict on it, and pass the module."
        )
    if isinstance(model, type):
        return f"The model is the class {model.__name__}. Pass an instance of it."
    return f"The model must be an nn.Module or an ExportedProgram, not {type(model).__name__}."


def as_tensor(value: Any, name: str) -> Tensor:
    """An example input as a tensor, with its strides."""
    if isinstance(value, np.ndarray):
        try:
            value = torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="K"))
        except TypeError:
            raise ModelError(f"The example for '{name}' has dtype {value.dtype}.") from None
    tensor: Tensor = value.detach().cpu()
    check_boundary(tensor, f"The example for '{name}'")
    if not tensor.isfinite().all():
        raise DataError(f"The example for '{name}' holds NaN or infinity. Use a real sample.")
    return tensor


def check_boundary(tensor: Tensor, subject: str) -> None:
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise ModelError(f"{subject} is sparse or quantized. Use an ordinary tensor.")
    if tensor.is_complex() or (tensor.is_floating_point() and tensor.dtype != torch.float32):
        raise ModelError(
            f"{subject} is {str(tensor.dtype).removeprefix('torch.')}, but only float32 and "
            "integers can be compiled. Convert the model and its inputs with .float()."
        )
    if tensor.numel() == 0:
        raise ModelError(f"{subject} is empty, with shape {tuple(tensor.shape)}.")


def _run(
    model: nn.Module,
    arguments: Structure,
    tensors: Sequence[Tensor],
    watcher: TorchFunctionMode | None,
) -> Any:
    """Calls the model on copies, since it may write to its inputs."""
    given = arguments.rebuild(tensor.clone() for tensor in tensors)
    # Otherwise torch.cond would compile itself, which takes a second for each copy of the model.
    with torch.compiler.set_stance("force_eager"), LowestIndexFirst(), watcher or nullcontext():
        return hand_over(model, *given)


def run_in_any_format(
    model: nn.Module,
    arguments: Structure,
    tensors: Sequence[Tensor],
    watcher: TorchFunctionMode | None = None,
) -> Any:
    """Falls back to contiguous inputs for a model that needs them, as `x.view` does."""
    if not all(tensor.is_contiguous() for tensor in tensors):
        try:
            with buffers_restored(model, only_on_error=True):
                return _run(model, arguments, tensors, watcher)
        except RuntimeError as error:
            if not is_models_fault(error):
                raise
    return _run(model, arguments, [tensor.contiguous() for tensor in tensors], watcher)


def buffer_slots(model: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    return [
        (module, name, buffer)
        for module in model.modules()
        for named in (module.named_buffers, module.named_parameters)
        for name, buffer in named(recurse=False, remove_duplicate=False)
    ]


@contextmanager
def buffers_restored(model: nn.Module, only_on_error: bool = False) -> Iterator[None]:
    """Parameters count too, as some models keep their state in one."""
    saved = [(*slot, slot[2].clone()) for slot in buffer_slots(model)]
    restore = True
    try:
        yield
        restore = not only_on_error
    finally:
        for module, name, buffer, value in saved if restore else ():
            setattr(module, name, buffer)
            if not torch.equal(buffer, value):
                buffer.data = value


def attribute_values(model: nn.Module) -> dict[str, Any]:
    """A comparable record of the plain attributes, which export takes for constants."""

    def record(value: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray):
            return hash(
                np.asarray(value.detach() if isinstance(value, Tensor) else value).tobytes()
            )
        return value if isinstance(value, bool | int | float | str | None) else id(value)

    return {
        f"{path}.{name}".lstrip("."): repr([record(x) for x in upstream.tree_leaves(value)])
        for path, module in model.named_modules()
        if not isinstance(module, torch.fx.GraphModule)
        for name, value in upstream.own_attributes(module).items()
    }


def hidden_state_error(before: dict[str, Any], model: nn.Module) -> ModelError | None:
    after = attribute_values(model)
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    if not changed:
        return None
    return ModelError(
        f"The model keeps state between calls in plain attributes ({', '.join(changed)}), which "
        "cannot be compiled. Give register_buffer a tensor that holds its first value, or pass "
        "it in and out of forward."
    )


def parameter_names(model: nn.Module, count: int) -> list[str]:
    """The names of `forward`'s first positional parameters."""
    names: list[str] = []
    for parameter in inspect.signature(model.forward).parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            break
        names.append(parameter.name)
    return [*names, *(f"input{index}" for index in range(len(names), count))][:count]
