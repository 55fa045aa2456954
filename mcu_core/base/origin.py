"""The map from compiled operators back to the user's model."""

from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Origin:
    """`node` names a node of the prepared float graph; `line` is "file.py:12: code"."""

    node: str = ""
    modules: tuple[str, ...] = ()
    line: str = ""


def read_origin(meta: MutableMapping[str, Any]) -> Origin:
    """The origin in an FX node's `meta`.

    When a rewrite replaces a node with several, all carry its origin and the last has its value.
    """
    node, modules, line = meta.get("custom", {}).get("mcuflow_origin", ("", (), ""))
    return Origin(node, tuple(modules), line)


def write_origin(meta: MutableMapping[str, Any], origin: Origin) -> None:
    # Export and ExecuTorch's passes carry the "custom" entry over to the nodes that they make.
    entry = [origin.node, list(origin.modules), origin.line]
    meta["custom"] = {**meta.get("custom", {}), "mcuflow_origin": entry}
