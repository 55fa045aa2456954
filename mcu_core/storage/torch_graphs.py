"""The float and quantized graphs as JSON plus arrays."""

import json
import math
import operator
import zipfile
from typing import Any

import torch
from torch import fx

from mcu_core.base.array_packs import ArrayPack, unpack_arrays
from mcu_core.base.errors import BuildError, ModelError
from mcu_core.base.origin import Origin, module_descriptions, read_origin, write_origin
from mcu_core.model.artifacts import Artifact
from mcu_core.model.build_data import BuildData
from mcu_core.stages.programs import StateBuffer, TorchProgram
from mcu_core.stages.registry import registry

_NAMESPACES = ("aten", "prims", "quantized_decomposed")
_ENUMERATIONS = (torch.dtype, torch.layout, torch.memory_format)


def _encode(value: Any) -> Any:
    if isinstance(value, fx.Node):
        return {"node": value.name}
    if isinstance(value, tuple | list):
        return [_encode(item) for item in value]
    if isinstance(value, _ENUMERATIONS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return "cpu"
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if isinstance(value, complex):
        return {"complex": repr(value)}
    return value


def _decode(value: Any, nodes: dict[str, fx.Node]) -> Any:
    if isinstance(value, list):
        return [_decode(item, nodes) for item in value]
    if not isinstance(value, dict):
        return value
    if "node" in value:
        return nodes[value["node"]]
    if "float" in value:
        return float(value["float"])
    if "complex" in value:
        return complex(value["complex"])
    constant = getattr(torch, value["torch"])
    if not isinstance(constant, _ENUMERATIONS):
        raise ValueError(f"torch.{value['torch']} is not a constant")
    return constant


def _is_allowed(name: str) -> bool:
    """PyTorch's own operators that touch no file, and those that some plugin can compile."""
    namespace, packet, *_ = [*name.split("."), ""]
    if namespace in _NAMESPACES:
        return packet not in ("from_file", "save")
    custom, known = f"{namespace}::{packet}", registry()
    return custom in known.lowerings() or any(custom in x.rules() for x in known.operators.values())


def _operator_name(node: fx.Node) -> str:
    name = "getitem" if node.target is operator.getitem else str(node.target)
    if node.op != "call_function" or not (name == "getitem" or _is_allowed(name)):
        where = read_origin(node.meta).line or node.name
        raise ModelError(
            f"The operator {name} ({where}) is not a standard PyTorch one. Replace it."
        )
    return name


def _operator(name: str) -> Any:
    if name == "getitem":
        return operator.getitem
    if not _is_allowed(name):
        raise ValueError(f"{name} is neither PyTorch's nor an installed plugin's")
    namespace, packet, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload)


def program_artifact(stage: str, program: TorchProgram) -> Artifact:
    """`stage` is "float" or "quantized"."""
    arrays = ArrayPack()
    nodes = []
    for node in program.module.graph.nodes:
        record: dict[str, Any] = {"name": node.name}
        if node.op == "placeholder":
            record["input"] = True
        elif node.op == "get_attr":
            constant = operator.attrgetter(node.target)(program.module)
            record["array"] = arrays.add(constant.detach().numpy())
        elif node.op == "output":
            record["outputs"] = _encode(node.args[0])
        else:
            record["operator"] = _operator_name(node)
            record["args"] = _encode(node.args)
            record["kwargs"] = {key: _encode(value) for key, value in node.kwargs.items()}
        if (origin := read_origin(node.meta)) != Origin():
            record["origin"] = [origin.node, origin.modules, origin.line, origin.module_type]
        nodes.append(record)
    states = [{"name": state.name, "array": arrays.add(state.initial)} for state in program.states]
    files = {
        f"graphs/{stage}.json": json.dumps({"nodes": nodes, "states": states}).encode(),
        f"graphs/{stage}.npz": arrays.to_bytes(),
    }
    details: dict[str, Any] = {"states": [state.name for state in program.states]}
    if stage == "float":
        details["modules"] = module_descriptions(
            (read_origin(node.meta), node.meta["val"].shape)
            for node in program.module.graph.nodes
            if isinstance(node.meta.get("val"), torch.Tensor)
        )
    return Artifact(f"{stage}-graph", files, details=details)


def load_program(build: BuildData, stage: str) -> TorchProgram:
    """The saved "float" or "quantized" graph, ready to run."""
    import torch.ao.quantization.fx._decomposed  # noqa: F401  Registers quantized_decomposed.

    artifact = build.artifact(f"{stage}-graph")
    if artifact is None:
        raise BuildError(f"This build has no {stage} graph. Compile it from a PyTorch model.")
    try:
        document = json.loads(artifact.files[f"graphs/{stage}.json"])
        arrays = unpack_arrays(artifact.files[f"graphs/{stage}.npz"])
        states = tuple(StateBuffer(s["name"], arrays[s["array"]]) for s in document["states"])
        return TorchProgram(_rebuild(document["nodes"], arrays), build.signature, states)
    except (AttributeError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        message = f"graphs/{stage}.json is damaged ({error!r}). Compile the model again."
        raise BuildError(message) from None


def _rebuild(records: list[dict[str, Any]], arrays: dict[str, Any]) -> fx.GraphModule:
    # FX generates Python from a graph, so no name from the file is passed on unchecked.
    root, graph = torch.nn.Module(), fx.Graph()
    nodes: dict[str, fx.Node] = {}
    for index, record in enumerate(records):
        if "input" in record:
            node = graph.placeholder(f"input{index}")
        elif "array" in record:
            root.register_buffer(f"constant{index}", torch.from_numpy(arrays[record["array"]]))
            node = graph.get_attr(f"constant{index}")
        elif "outputs" in record:
            node = graph.output(tuple(_decode(record["outputs"], nodes)))
        else:
            if not all(key.isidentifier() for key in record["kwargs"]):
                raise ValueError(f"bad argument names in {record['name']!r}")
            kwargs = {key: _decode(value, nodes) for key, value in record["kwargs"].items()}
            args = tuple(_decode(record["args"], nodes))
            node = graph.call_function(_operator(record["operator"]), args, kwargs)
        if "origin" in record:
            write_origin(node.meta, Origin(*record["origin"]))
        nodes[record["name"]] = node
    return fx.GraphModule(root, graph)
