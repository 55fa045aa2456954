"""The integer graph as JSON plus arrays. Class and field names are part of the build format."""

import dataclasses
import json
import zipfile
from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.base.array_packs import ArrayPack, unpack_arrays
from mcu_core.base.errors import BuildError
from mcu_core.base.origin import Origin
from mcu_core.model.artifacts import Artifact
from mcu_core.model.memory_format import TensorSpec

KIND = "integer-graph"
_JSON, _ARRAYS = "graphs/integer.json", "graphs/integer.npz"
_CLASSES = {name: getattr(ir, name) for name in ir.__all__} | {
    "Origin": Origin,
    "TensorSpec": TensorSpec,
}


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
            # A subclass is saved as the class of ours that it extends.
            name = next(c.__name__ for c in type(value).__mro__ if _CLASSES.get(c.__name__) is c)
            return {"class": name, **fields(value)}
        if isinstance(value, tuple | list):
            return [encode(item) for item in value]
        return value.item() if isinstance(value, np.generic) else value

    document = {"graph": encode(graph), "tensors": list(tensors.values())}
    files = {_JSON: json.dumps(document).encode(), _ARRAYS: arrays.to_bytes()}
    details = {"states": [state.read.name for state in graph.states]}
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
            return _CLASSES[value["class"]](**fields(value))
        return tensors[value["tensor"]] if "tensor" in value else arrays[value["array"]]

    try:
        document = json.loads(artifact.files[_JSON])
        arrays = unpack_arrays(artifact.files[_ARRAYS])
        tensors = {record["name"]: ir.Tensor(**fields(record)) for record in document["tensors"]}
        graph: ir.Graph = decode(document["graph"])
        graph.verify()
    except (AttributeError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise BuildError(f"{_JSON} is damaged ({error!r}). Compile the model again.") from None
    return graph
