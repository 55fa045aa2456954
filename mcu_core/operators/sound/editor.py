"""Changes a decomposed graph in place."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch import Tensor
from torch.fx import GraphModule, Node

from mcu_core.base.origin import Origin, read_origin
from mcu_core.frontend.decompose import elementwise, movement
from mcu_core.frontend.decompose.decomposer import Decomposer
from mcu_core.fx.builder import constant_of, set_source
from mcu_core.fx.structure import chain_roots


class Editor(Decomposer):
    """Most graphs have nothing to change, so this spares them the cost of being built again."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(movement.rules | elementwise.rules, elementwise.emit_elementwise)
        self.graph, self.roots = module.graph, chain_roots(module.graph)
        self._constants = {x: constant_of(x) for x in self.graph.find_nodes(op="get_attr")}
        self._module, self._is_changed = module, False

    @contextmanager
    def building_for(self, node: Node, origin: Origin | None = None) -> Iterator[None]:
        """New nodes go before `node`, and come from its place in the model."""
        self.origin = replace(origin or read_origin(node.meta), node="")
        with self.graph.inserting_before(node):
            yield

    def substitute(self, node: Node, new: Node) -> None:
        set_source(new, read_origin(node.meta).node)
        node.replace_all_uses_with(new)
        self._is_changed = True

    def finished(self) -> GraphModule:
        self.remove_dead_code()
        return self.finish() if self._is_changed else self._module

    def _node(self, constant: Tensor) -> Node:
        """Under a name that none of the graph's own constants has."""
        name = f"fused_constant_{len(self._constants)}"
        self._module.register_buffer(name, constant)
        node = self.graph.get_attr(name)
        node.meta["val"] = self._fake(constant)
        self._constants[node] = constant
        return node
