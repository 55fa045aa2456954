"""The shapes and names of a file's inputs and outputs, given what the user asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mcu_core.base.arrays import Array, Shape
from mcu_core.base.errors import ModelError, unknown_name
from mcu_core.frontend.importers.tflite.call import UnsupportedError, checked_shape
from mcu_core.frontend.importers.tflite.model import FileModel, FileTensor
from mcu_core.model.signature import is_tensor
from mcu_core.stages.importer import ImportRequest

_TYPES = ("float32", "int8", "uint8", "int16", "int32", "int64", "bool")


class Names:
    """Hands out each name once. A repeat gets a number."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._counts:
            self._counts[wanted] += 1
            name = f"{wanted}#{self._counts[wanted]}"
        self._counts[name] = 1
        return name


@dataclass(frozen=True)
class Port:
    """An input or output. `fixed` is the value of an input that the user made constant."""

    tensor: FileTensor
    name: str
    shape: Shape
    fixed: Array | None = None


def settle_boundary(model: FileModel, request: ImportRequest) -> tuple[list[Port], list[Port]]:
    """The inputs and outputs, named after their tensors, or as the request names them."""
    main, names = model.subgraphs[0], Names()
    asked = {*request.state, *request.state.values(), *request.constants}
    renamed = {tensor: name for name, tensor in model.aliases.items() if name in asked}
    input_names, output_names = (
        [names.claim(renamed.get(tensor, tensor.name)) for tensor in side]
        for side in (main.inputs, main.outputs)
    )
    for tensor in (*main.inputs, *main.outputs):
        if tensor.dtype not in _TYPES:
            raise ModelError(
                f"'{tensor.name}' of {model.name} is {tensor.dtype}. Inputs and outputs must be "
                f"one of {', '.join(_TYPES)}."
            )
    for name in set(request.constants) - set(input_names):
        raise ModelError(f"In {model.name}: {unknown_name('input', name, input_names)}")
    tensors = dict(zip(input_names, main.inputs, strict=True))
    examples = _match_examples(model, tensors, request)
    inputs = [_input(name, x, examples.get(name), request) for name, x in tensors.items()]
    if all(port.fixed is not None for port in inputs):
        raise ModelError(f"{model.name} is left with no input. Fix fewer inputs to constants.")
    return inputs, [
        Port(x, name, x.shape) for x, name in zip(main.outputs, output_names, strict=True)
    ]


def is_resized(inputs: Sequence[Port]) -> bool:
    return any(port.shape != port.tensor.shape for port in inputs)


def _fits(tensor: FileTensor, example: Any) -> bool:
    if not is_tensor(example) or len(example.shape) != len(tensor.shape):
        return False
    sizes = enumerate(zip(tensor.shape, example.shape, strict=True))
    return all(own == given or axis in tensor.free_axes for axis, (own, given) in sizes)


def _match_examples(
    model: FileModel, tensors: Mapping[str, FileTensor], request: ImportRequest
) -> dict[str, Any]:
    """Examples are in the file's order, and may leave out state and constants."""
    if (given := request.examples) is None:
        return {}
    for omitted in ((), request.constants, request.state, (*request.constants, *request.state)):
        names = [name for name in tensors if name not in omitted]
        if len(names) == len(given) and all(map(_fits, (tensors[name] for name in names), given)):
            return dict(zip(names, given, strict=True))
    wanted = ", ".join(f"'{name}' {list(tensor.shape)}" for name, tensor in tensors.items())
    found = ", ".join(str(list(x.shape)) if is_tensor(x) else type(x).__name__ for x in given)
    raise ModelError(
        f"{model.name} takes {wanted}, but the example has {found or 'nothing'}. Leave the "
        "example out, or give an array of that shape for each input."
    )


def _input(name: str, tensor: FileTensor, example: Any, request: ImportRequest) -> Port:
    try:
        shape = checked_shape(tensor.shape if example is None else example.shape)
    except UnsupportedError as error:
        raise ModelError(f"The input '{name}' is too large: {error}.") from None
    if 0 in shape:
        raise ModelError(f"The input '{name}' has no values. Give an example with its shape.")
    if name not in request.constants:
        return Port(tensor, name, shape)
    try:
        value = np.broadcast_to(request.constants[name], shape)
        fixed = value.astype(tensor.dtype)
        if not tensor.is_float and not np.array_equal(fixed, value):
            raise ValueError
    except (TypeError, ValueError, OverflowError):
        raise ModelError(f"The constant '{name}' must fit {tensor.dtype} {list(shape)}.") from None
    return Port(tensor, name, shape, fixed)
