"""The integer graph as JSON plus arrays. Class and field names are part of the build format."""

import dataclasses
import importlib
import inspect
import json
import pkgutil
import typing
import zipfile
from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.base.array_packs import ArrayPack, unpack_arrays
from mcu_core.base.errors import BuildError, ModelError, warn
from mcu_core.base.origin import module_descriptions
from mcu_core.base.strict_json import json_ready
from mcu_core.ir import ops
from mcu_core.model.artifacts import Artifact

KIND = "integer-graph"
_JSON, _ARRAYS = "graphs/integer.json", "graphs/integer.npz"
_CLASSES: dict[str, type] = {}


def allow_in_graphs(hint: Any) -> None:
    """Lets a dataclass, and those in its fields, be saved and loaded. No other class can be."""
    for argument in typing.get_args(hint):
        allow_in_graphs(argument)
    if not (isinstance(hint, type) and dataclasses.is_dataclass(hint)):
        return
    known = _CLASSES.get(hint.__name__)
    if known is not None and known.__module__ != hint.__module__:
        raise TypeError(f"{known.__module__} already has a class named {hint.__name__}")
    if known is not hint:
        _CLASSES[hint.__name__] = hint
        for field_hint in typing.get_type_hints(hint).values():
            allow_in_graphs(field_hint)


def _allow_built_in_classes() -> None:
    allow_in_graphs(ir.Graph)
    for found in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}."):
        for value in vars(importlib.import_module(found.name)).values():
            allow_in_graphs(value)


_allow_built_in_classes()


def _saved_name(value: Any) -> str:
    """A subclass that no plugin registers is saved as the class that it extends."""
    known = (c for c in type(value).__mro__ if _CLASSES.get(c.__name__) is c)
    saved_as = next((c for c in known if not inspect.isabstract(c)), None)
    if saved_as is None:
        name = type(value).__name__
        raise ModelError(f"{name} cannot be saved. Register it with the hook mcu_operators.")
    return saved_as.__name__


def graph_artifact(graph: ir.Graph) -> Artifact:
    arrays = ArrayPack()
    tensors: dict[str, Any] = {}

    def fields(value: Any) -> dict[str, Any]:
        return {f.name: encode(getattr(value, f.name)) for f in dataclasses.fields(value)}

    def encode(value: Any) -> Any:
        if isinstance(value, ir.Tensor):
            if value.name not in tensors:
                tensors[value.name] = fields(value)
            return {"tensor": value.name}
        if isinstance(value, np.ndarray):
            return {"array": arrays.add(value)}
        if dataclasses.is_dataclass(value):
            return {"class": _saved_name(value), **fields(value)}
        if isinstance(value, tuple | list):
            return [encode(item) for item in value]
        return value.item() if isinstance(value, np.generic) else value

    document = {"graph": encode(graph), "tensors": list(tensors.values()), "verified": True}
    files = {_JSON: json.dumps(document).encode(), _ARRAYS: arrays.to_bytes()}
    details: dict[str, Any] = {"states": [state.read.name for state in graph.states]}
    details["modules"] = module_descriptions((op.origin, op.outputs[0].shape) for op in graph.ops)
    if graph.streaming:
        details["streaming"] = json_ready(graph.streaming)
    return Artifact(KIND, files, graph.input_specs, graph.output_specs, details)


def load_graph(artifact: Artifact) -> ir.Graph:
    def fields(record: dict[str, Any]) -> dict[str, Any]:
        return {key: decode(value) for key, value in record.items() if key != "class"}

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(decode, value))
        if not isinstance(value, dict):
            return value
        if "class" in value:
            if value["class"] not in _CLASSES:
                raise BuildError(
                    f"This build has the operator {value['class']}, which is not installed. "
                    "Install the plugin that it was compiled with, or replace a damaged build."
                )
            return _CLASSES[value["class"]](**fields(value))
        return tensors[value["tensor"]] if "tensor" in value else arrays[value["array"]]

    try:
        document = json.loads(artifact.files[_JSON])
        arrays = unpack_arrays(artifact.files[_ARRAYS])
        tensors = {record["name"]: ir.Tensor(**fields(record)) for record in document["tensors"]}
        graph: ir.Graph = decode(document["graph"])
        if document.get("verified"):
            graph.verify()
        else:
            _verify_first_format(graph)
    except (AttributeError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise BuildError(f"{_JSON} is damaged ({error!r}). Compile the model again.") from None
    return graph


def _verify_first_format(graph: ir.Graph) -> None:
    """Format 1 did not check operators. Its builds must open, so a fault there only warns."""
    graph.verify_wiring()
    try:
        graph.verify()
    except ir.GraphError as error:
        warn(f"This build may give wrong results. {error} Compile the model again.")
