"""The map from compiled operators back to the user's model."""

from collections.abc import Iterable, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Origin:
    """`node` names a node of the prepared float graph; `line` is "file.py:12: code".

    `module_type` is the class of the first of `modules`, or its operator in a model file.
    """

    node: str = ""
    modules: tuple[str, ...] = ()
    line: str = ""
    module_type: str = ""

    def without_node(self) -> "Origin":
        """For an operator that comes from the same place, but holds another value."""
        return replace(self, node="")


def read_origin(meta: MutableMapping[str, Any]) -> Origin:
    """The origin in an FX node's `meta`.

    When a rewrite replaces a node with several, all carry its origin and the last has its value.
    """
    node, modules, *rest = meta.get("custom", {}).get("mcuflow_origin", ("", ()))
    return Origin(node, tuple(modules), *rest)


def write_origin(meta: MutableMapping[str, Any], origin: Origin) -> None:
    # Export and ExecuTorch's passes carry the "custom" entry over to the nodes that they make.
    entry = [origin.node, list(origin.modules), origin.line, origin.module_type]
    meta["custom"] = {**meta.get("custom", {}), "mcuflow_origin": entry}


def module_descriptions(values: Iterable[tuple[Origin, Sequence[int]]]) -> dict[str, str]:
    """Each module's type and output shape, as in "Conv2d 1x8x14x14", from its values in order."""
    return {
        origin.modules[0]: f"{origin.module_type} {'x'.join(map(str, shape))}".strip()
        for origin, shape in values
        if origin.modules
    }
