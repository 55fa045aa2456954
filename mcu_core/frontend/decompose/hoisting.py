"""Moves a clamp up to the layer that can take it over."""

from dataclasses import replace

from torch.fx import Graph

from mcu_core.base.origin import read_origin, write_origin
from mcu_core.fx.builder import name_of, set_source
from mcu_core.fx.structure import clamp_limits, ends_by_clamping

_COMMUTING = ("reshape", "permute", "max_pool2d", "amax")


def hoist_clamps(graph: Graph) -> None:
    for clamp in list(graph.nodes):
        if clamp_limits(clamp) is None:
            continue
        passed, layer = [], clamp.all_input_nodes[0]
        while name_of(layer) in _COMMUTING and len(layer.users) == 1:
            passed.append(layer)
            layer = layer.all_input_nodes[0]
        if not passed or not ends_by_clamping(layer) or len(layer.users) > 1:
            continue
        origin = read_origin(clamp.meta)
        clamp.replace_all_uses_with(passed[0])
        passed[-1].replace_input_with(layer, clamp)
        clamp.replace_input_with(passed[0], layer)
        layer.append(clamp)
        clamp.meta["val"] = layer.meta["val"]
        write_origin(clamp.meta, replace(origin, node=""))
        for node in passed:
            set_source(node, origin.node if node is passed[0] else "")
