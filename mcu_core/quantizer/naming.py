"""The names by which users know layers, and the option `precision`, which picks layers by name."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from torch.fx import Node

from mcu_core.base.errors import McuError, unknown_name
from mcu_core.base.origin import read_origin
from mcu_core.fx.builder import arguments_of, name_of
from mcu_core.fx.structure import RECURRENT, WEIGHTED, Structure
from mcu_core.stages.programs import TorchProgram


class Names:
    """A layer is known by the node that holds its result."""

    def __init__(self, program: TorchProgram, structure: Structure) -> None:
        self._structure = structure
        signature, graph = program.signature, structure.graph
        given = [spec.name for spec in signature.inputs] + [state.name for state in program.states]
        self._inputs = dict(zip(graph.find_nodes(op="placeholder"), given, strict=True))
        results = arguments_of(graph.output_node())[0]
        self.outputs = {spec.name: x for spec, x in zip(signature.outputs, results, strict=False)}

    def __getitem__(self, node: Node) -> str:
        """A module's path, with the float graph's node unless the module is that one layer."""
        if node in self._inputs:
            return self._inputs[node]
        if node.op == "get_attr":
            return f"{self[self._structure.readers[node][0]]}.constant"
        layer = self._structure.producer(node)
        module = "".join(read_origin(layer.meta).modules[:1])
        if module and self._structure.kind(node) in WEIGHTED | RECURRENT:
            return module
        return _within(module, read_origin(node.meta).node or name_of(node))

    def aliases(self, node: Node) -> set[str]:
        """The layer's name, and each module that has a part in it or holds one that has."""
        chain = self._structure.chains.get(node)
        parts = chain.members if chain else (self._structure.producer(node), node)
        paths = [path.split(".") for x in parts for path in read_origin(x.meta).modules]
        # The quantized graph, from which `debug` takes its names, has not kept every source.
        module = "".join(read_origin(self._structure.producer(node).meta).modules[:1])
        own = {self[node], _within(module, name_of(node))}
        return own | {".".join(path[: n + 1]) for path in paths for n in range(len(path))}

    def matching(self, by_pattern: Mapping[str, str]) -> dict[Node, str]:
        """The precision of each layer that a pattern picks. A later pattern wins."""
        if not by_pattern:
            return {}
        structure = self._structure
        known = {x: self.aliases(x) for x in structure.stored if x.op != "get_attr"}
        for name, node in self.outputs.items():
            known.get(structure.before_moves(node), set()).add(name)
        chosen: dict[Node, str] = {}
        for pattern, precision in by_pattern.items():
            found = [
                node
                for node, names in known.items()
                if pattern in names or any(fnmatchcase(name, pattern) for name in names)
            ]
            if not found:
                choices = {name for names in known.values() for name in names if name}
                message = unknown_name("layer", pattern, choices).partition(" Choices:")[0]
                raise McuError(f"The option precision matches nothing. {message}")
            chosen |= dict.fromkeys(found, precision)
        return chosen


def _within(module: str, name: str) -> str:
    return f"{module}.{name.rpartition('::')[2]}".lstrip(".")
