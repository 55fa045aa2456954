"""Settles the shape of each input, or its fixed value, from the file and the user's example."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from onnx import ValueInfoProto
from torch import Tensor

from mcu_core.base.arrays import Shape
from mcu_core.base.errors import ModelError, unknown_name
from mcu_core.frontend.importers.onnx.call import UnsupportedNodeError, require_small
from mcu_core.frontend.importers.onnx.reading import DTYPES, ModelFile, type_name
from mcu_core.model.memory_format import TensorSpec, channels_last, dim_order_of, keeps_byte_order
from mcu_core.model.signature import Structure, as_array, is_tensor
from mcu_core.stages.importer import ImportRequest, OpenShapesError

_NUMBERS = (bool, int, float, np.generic)


@dataclass(frozen=True)
class _Declared:
    """A size is a number, or a symbol, which is "" if it has no name. No rank is None."""

    name: str
    dtype: torch.dtype
    sizes: list[int | str] | None

    def __str__(self) -> str:
        sizes = ["..."] if self.sizes is None else [str(size or "?") for size in self.sizes]
        return f"{self.name!r} [{', '.join(sizes)}]"

    def fits(self, example: Any) -> bool:
        if isinstance(example, _NUMBERS):
            return all(size == 1 or isinstance(size, str) for size in self.sizes or ())
        if self.sizes is None:
            return True
        pairs = zip(self.sizes, example.shape, strict=False)
        same = all(isinstance(size, str) or size == given for size, given in pairs)
        return same and len(self.sizes) == len(example.shape)


@dataclass(frozen=True)
class Inputs:
    """`specs` are the inputs that remain. `arguments` is what a call of the build takes."""

    specs: list[TensorSpec]
    fixed: dict[str, Tensor]
    arguments: Structure


def settle_inputs(file: ModelFile, request: ImportRequest) -> Inputs:
    graph = file.model.graph
    # Old files list their weights among the inputs.
    stored = {tensor.name for tensor in graph.initializer}
    stored |= {sparse.values.name for sparse in graph.sparse_initializer}
    wanted = [x for x in graph.input if x.name not in stored or x.name in request.constants]
    declared = [_declared(file, value) for value in wanted]
    names = [each.name for each in declared]
    if len(set(names)) < len(names):
        raise file.damaged("two inputs have one name")
    for name in (*request.constants, *request.state):
        if name not in names:
            raise ModelError(f"In {file.name}: {unknown_name('input', name, names)}")
    examples = _match_examples(file, declared, request)
    symbols = _symbols(declared, examples, request)

    specs, fixed, arguments = [], {}, []
    for each in declared:
        example = examples.get(each.name)
        if each.name in request.constants:
            fixed[each.name] = _fixed_value(each, request.constants[each.name])
        elif isinstance(example, _NUMBERS):
            fixed[each.name] = _fixed_value(each, example)
            arguments.append(Structure("constant", value=np.asarray(example).item()))
        elif example is None and _shape_without_example(each, symbols) is None:
            raise _open_shapes(each, declared, request)
        else:
            specs.append(_spec(each, example, symbols, request))
            arguments.append(Structure("tensor"))
    if not specs:
        raise ModelError(f"{file.name} is left with no input. Give an array as its example.")
    return Inputs(specs, fixed, Structure("tuple", tuple(arguments)))


def _declared(file: ModelFile, value: ValueInfoProto) -> _Declared:
    kind = value.type.tensor_type
    if not isinstance(value.name, str) or not value.name or not value.type.WhichOneof("value"):
        raise file.damaged("an input has no name or no type")
    if kind.elem_type not in DTYPES:
        found = type_name(kind.elem_type) if kind.elem_type else "no tensor"
        raise ModelError(
            f"The input {value.name!r} of {file.name} is {found}. Only tensors of floats, integers "
            "and booleans can be compiled."
        )
    sizes = [dim.dim_value if dim.dim_value > 0 else str(dim.dim_param) for dim in kind.shape.dim]
    return _Declared(value.name, DTYPES[kind.elem_type], sizes if kind.HasField("shape") else None)


def _match_examples(
    file: ModelFile, declared: Sequence[_Declared], request: ImportRequest
) -> dict[str, Any]:
    """Examples are in the file's order, or in one dict. They may leave out state and constants."""
    given = request.examples
    if given is None:
        return {}
    if len(given) == 1 and isinstance(given[0], Mapping):
        by_name = {each.name: each for each in declared}
        if unknown := [name for name in given[0] if name not in by_name]:
            raise ModelError(f"In the example: {unknown_name('input', unknown[0], by_name)}")
        choices, given = [[by_name[name] for name in given[0]]], tuple(given[0].values())
    else:
        omissions = ((), request.constants, request.state, (*request.constants, *request.state))
        choices = [[each for each in declared if each.name not in left] for left in omissions]
    for example in given:
        if not is_tensor(example) and not isinstance(example, _NUMBERS):
            raise ModelError(
                f"An example input is a {type(example).__name__}. Use a NumPy array or a tensor."
            )
    for choice in choices:
        if len(choice) == len(given) and all(map(_Declared.fits, choice, given)):
            return {each.name: example for each, example in zip(choice, given, strict=True)}
    shapes = ", ".join(str(list(x.shape)) if is_tensor(x) else repr(x) for x in given)
    raise ModelError(
        f"{file.name} takes {', '.join(map(str, declared))}, but the example has "
        f"{shapes or 'nothing'}. Give an array of that shape for each input, in that order."
    )


def _symbols(
    declared: Sequence[_Declared], examples: Mapping[str, Any], request: ImportRequest
) -> dict[str, int]:
    """The size of each named axis. One that comes first is a batch, and is 1 by default."""
    symbols: dict[str, int] = {}
    for each in declared:
        if each.sizes and is_tensor(examples.get(each.name)):
            for size, given in zip(each.sizes, examples[each.name].shape, strict=True):
                if isinstance(size, str) and size:
                    symbols.setdefault(size, given)
    for each in declared:
        if each.sizes and len(each.sizes) > 1 and isinstance(each.sizes[0], str) and each.sizes[0]:
            symbols.setdefault(each.sizes[0], 1)
    return symbols


def _spec(
    declared: _Declared, example: Any, symbols: Mapping[str, int], request: ImportRequest
) -> TensorSpec:
    shape = _shape_without_example(declared, symbols) if example is None else tuple(example.shape)
    assert shape is not None
    try:
        require_small(shape)
    except UnsupportedNodeError as error:
        raise ModelError(f"The input {declared} is too large: {error}.") from None
    if 0 in shape:
        raise ModelError(f"The example for {declared} is empty, with shape {list(shape)}.")
    is_last = request.channels_last and declared.name not in request.state
    if example is not None:
        strides = example.strides if isinstance(example, np.ndarray) else example.stride()
        is_last |= dim_order_of(shape, strides) == channels_last(4)
    # With one channel, or one pixel, the two orders are the same.
    is_last = is_last and len(shape) == 4 and not keeps_byte_order(shape, channels_last(4))
    dim_order = channels_last(4) if is_last else tuple(range(len(shape)))
    dtype = str(declared.dtype).removeprefix("torch.")
    return TensorSpec(declared.name, shape, dtype, dim_order, dtype)


def _shape_without_example(declared: _Declared, symbols: Mapping[str, int]) -> Shape | None:
    sizes = [symbols.get(x, x) if isinstance(x, str) else x for x in declared.sizes or ()]
    if len(sizes) > 1 and sizes[0] == "":
        sizes[0] = 1
    is_open = declared.sizes is None or any(isinstance(size, str) for size in sizes)
    return None if is_open else tuple(map(int, sizes))


def _open_shapes(
    first: _Declared, declared: Sequence[_Declared], request: ImportRequest
) -> ModelError:
    shapes = {
        each.name: None
        if each.sizes is None
        else [x if isinstance(x, int) else None for x in each.sizes]
        for each in declared
        if each.name not in (*request.state, *request.constants)
    }
    return OpenShapesError(
        f"The file leaves the shape of the input {first} open, and a compiled model has fixed "
        "shapes. Give an example input, or calibration data, of the shape to compile for.",
        shapes,
    )


def _fixed_value(declared: _Declared, given: Any) -> Tensor:
    values = as_array(given)
    if values.ndim == 0 and all(
        size == 1 or isinstance(size, str) for size in declared.sizes or ()
    ):
        values = values.reshape((1,) * len(declared.sizes or ()))
    if values.dtype.kind in "biuf" and declared.fits(values):
        fixed = torch.tensor(values.tolist(), dtype=torch.float64).to(declared.dtype)
        if declared.dtype.is_floating_point or np.array_equal(fixed.numpy(), values):
            return fixed
    kind = str(declared.dtype).removeprefix("torch.")
    raise ModelError(f"The input {declared} takes {kind}, and cannot be fixed to {given!r}.")
