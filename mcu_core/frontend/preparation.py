"""Export and float preparation."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.overrides import TorchFunctionMode

from mcu_core.base.errors import ModelError
from mcu_core.frontend import eager, exporting, updated_buffers
from mcu_core.frontend.blame import first_line, is_models_fault
from mcu_core.frontend.replaying import replay_exported
from mcu_core.frontend.watching import NoRandomness, OperatorLimit
from mcu_core.fx.builder import Builder, Operand, dtype_of, set_source, shape_of
from mcu_core.fx.folding import fold_affine
from mcu_core.model.memory_format import TensorSpec, dim_order_of, inverse
from mcu_core.model.signature import Signature, Structure, is_tensor
from mcu_core.stages.programs import FloatProgram, ProgramModule, StateBuffer


def prepare(model: nn.Module | ExportedProgram, example_inputs: tuple[Any, ...]) -> FloatProgram:
    """The model in eval mode as a pure ATen graph. The model itself is not touched."""
    examples = (example_inputs,) if is_tensor(example_inputs) else example_inputs
    if not isinstance(examples, tuple | list):
        raise ModelError(
            f"The example inputs must be a tuple of forward's positional arguments, not "
            f"{type(examples).__name__}."
        )
    if isinstance(model, ProgramModule):
        return model.to_program(tuple(examples))
    with eager.isolated():
        copy = eager.eval_copy(model)
        exporting.check_inference_graph(copy)
        signature, tensors = _observe(copy, tuple(examples))
        del copy  # Running may have changed it, and it holds all the weights again.
        exported = exporting.export(eager.eval_copy(model), signature.arguments, tensors)
        return _rebuild(exported, signature, tensors)


def _unique(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    used, result = set(taken), []
    for name in names:
        candidate, count = name, 0
        while candidate in used:
            count += 1
            candidate = f"{name}_{count}"
        used.add(candidate)
        result.append(candidate)
    return result


def _spec(name: str, tensor: Tensor) -> TensorSpec:
    shape, dtype = tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")
    return TensorSpec(name, shape, dtype, dim_order_of(shape, tensor.stride()), dtype)


def _check_weights(model: nn.Module) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        # A buffer may be an attention mask, or the start of a running maximum.
        allow_infinity = not isinstance(tensor, nn.Parameter) and "running_" not in name
        if tensor.isnan().any() or (not allow_infinity and tensor.isinf().any()):
            raise ModelError(
                f"The model's '{name}' holds NaN or infinity. Load weights from before training "
                "diverged."
            )


def _observe(model: nn.Module, examples: tuple[Any, ...]) -> tuple[Signature, list[Tensor]]:
    """Runs the model on its examples, to learn its signature."""
    arguments = Structure.of(examples)
    parameters = eager.parameter_names(model, len(examples))
    paths = [(parameters[int(first)], *rest) for first, *rest in arguments.paths()]
    names = _unique("_".join(map(str, path)) for path in paths)
    if not names:
        raise ModelError("The example inputs hold no tensor. Pass a tuple such as (x,).")
    tensors = list(map(eager.as_tensor, arguments.flatten(examples), names))
    inputs = tuple(map(_spec, names, tensors))
    _check_weights(model)

    attributes = eager.attribute_values(model)
    result, results = _run_example(model, arguments, tensors, inputs, OperatorLimit())
    if not results:
        raise ModelError("The model returns no tensor. Return its result from forward.")
    keys = [itertools.dropwhile(lambda key: isinstance(key, int), path) for path in result.paths()]
    wanted = ("_".join(map(str, path)) or f"output{index}" for index, path in enumerate(keys))
    outputs = tuple(map(_spec, _unique(wanted, names), results))
    for spec, tensor in zip(outputs, results, strict=True):
        eager.check_boundary(tensor, f"The output '{spec.name}'")

    _, again = _run_example(model, arguments, tensors, inputs)
    if len(again) != len(results) or not all(map(_same, again, results)):
        _run_example(model, arguments, tensors, inputs, NoRandomness())
        raise eager.hidden_state_error(attributes, model) or ModelError(
            "The model gives different results for the same input, even in eval mode. Remove its "
            "random numbers, and any use of global variables that change."
        )
    return Signature(inputs, outputs, arguments, result), tensors


def _same(left: Tensor, right: Tensor) -> bool:
    return left.shape == right.shape and torch.allclose(left, right, 1e-4, 1e-6, equal_nan=True)


def _run_example(
    model: nn.Module,
    arguments: Structure,
    tensors: list[Tensor],
    specs: Sequence[TensorSpec],
    watcher: TorchFunctionMode | None = None,
) -> tuple[Structure, list[Tensor]]:
    with eager.buffers_restored(model):
        try:
            result = eager.run_in_any_format(model, arguments, tensors, watcher)
        except Exception as error:
            if not is_models_fault(error):
                raise
            given = ", ".join(f"{spec.name}: {spec.dtype} {list(spec.shape)}" for spec in specs)
            raise ModelError(
                f"The model fails on its example inputs ({given}) with {first_line(error)}. "
                "Check their number, shapes and dtypes, and that they have a batch axis."
            ) from error
        structure = Structure.of(result)
        results = structure.flatten(result)
        if not all(isinstance(x, Tensor) for x in results):
            raise ModelError("The model returns a NumPy array. Return torch tensors.")
        return structure, [_copy_with_format(x) for x in results]


def _copy_with_format(tensor: Tensor) -> Tensor:
    order = dim_order_of(tensor.shape, tensor.stride())
    physical = tensor.permute(order).clone(memory_format=torch.contiguous_format)
    return physical.permute(inverse(order))


def _identifier(name: str) -> str:
    return "in_" + re.sub(r"\W", "_", name, flags=re.ASCII)


def _rebuild(
    exported: ExportedProgram, signature: Signature, tensors: list[Tensor]
) -> FloatProgram:
    b = Builder()
    stored: dict[str, Any] = {**exported.state_dict, **exported.constants}
    state_outputs = updated_buffers.state_outputs(exported, stored)
    physical = [
        b.input(_identifier(spec.name), tensor.permute(spec.dim_order))
        for spec, tensor in zip(signature.inputs, tensors, strict=True)
    ]
    states = {
        name: b.input(_identifier(exporting.user_path(name)), stored[name])
        for name in state_outputs
    }
    logical = iter(
        b.permute(node, inverse(spec.dim_order))
        for node, spec in zip(physical, signature.inputs, strict=True)
    )
    inputs = [
        next(logical)
        if spec.kind == InputKind.USER_INPUT
        else states.get(str(spec.target), stored[str(spec.target)].detach())
        for spec in exported.graph_signature.input_specs
    ]

    owners = {
        id(value): exporting.user_path(str(spec.target)).rpartition(".")[0]
        for spec, value in zip(exported.graph_signature.input_specs, inputs, strict=True)
        if spec.kind == InputKind.PARAMETER
    }
    results = replay_exported(b, exported.graph, inputs, owners)
    kinds = [spec.kind for spec in exported.graph_signature.output_specs]
    returned = [x for x, kind in zip(results, kinds, strict=True) if kind == OutputKind.USER_OUTPUT]
    if list(map(shape_of, returned)) != [spec.shape for spec in signature.outputs]:
        raise ModelError("The model returns other tensors under torch.export than when it is run.")
    outputs: list[Operand] = [
        b.permute(x, spec.dim_order) for x, spec in zip(returned, signature.outputs, strict=True)
    ]
    for name, index in state_outputs.items():
        outputs.append(
            b.expand(b.cast(results[index], dtype_of(states[name])), shape_of(states[name]))
        )

    b.set_outputs(outputs)
    fold_affine(b)
    module = b.finish()
    for node in module.graph.nodes:
        if node.op in ("placeholder", "call_function"):
            set_source(node, node.name)
    buffers = tuple(
        StateBuffer(exporting.user_path(name), stored[name].detach().contiguous().numpy().copy())
        for name in states
    )
    return FloatProgram(module, signature, buffers)
