"""The `details` of a "c" artifact: where each tensor lives, and which kernel runs each layer.

Compiled with `-DMCUFLOW_TRACE`, `<name>_invoke` calls `void mcuflow_trace(int layer)` after each
layer, with its index in `layers`. `-DMCUFLOW_PORTABLE` selects the portable kernels, which use the
same arena plan.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from pydantic import TypeAdapter

from mcu_core.model.artifacts import Artifact


@dataclass(frozen=True)
class Placement:
    """A tensor of the integer graph, or a band of it that starts `start` bytes in."""

    tensor: str
    region: Literal["arena", "state"]
    offset: int
    nbytes: int
    start: int = 0


@dataclass(frozen=True)
class Layer:
    name: str
    operator: str
    kernel: str
    library: str  # "portable" for the core's own C
    modules: tuple[str, ...]
    macs: int
    outputs: tuple[Placement, ...]
    arena_bytes: int  # in use while the layer runs
    constant_bytes: int


@dataclass(frozen=True)
class Buffer:
    """A block of the arena, live from layer `first` to layer `last`."""

    name: str
    offset: int
    nbytes: int
    first: int
    last: int


@dataclass(frozen=True)
class Branch:
    """A condition that decides which layers run. `within` has the sides of outer branches."""

    within: tuple[tuple[int, bool], ...] = ()


@dataclass(frozen=True)
class BundleLayout:
    name: str
    arena_bytes: int
    state_bytes: int
    constant_bytes: int
    layers: tuple[Layer, ...]
    buffers: tuple[Buffer, ...]
    requires: tuple[str, ...] = ()  # libraries that the user links, such as "cmsis-nn"
    branches: tuple[Branch, ...] = ()
    identity: int = 0  # `<NAME>_ID`: a hash of the code and constants, by which a board is checked

    @staticmethod
    def of(artifact: Artifact) -> "BundleLayout":
        return _adapter().validate_python(artifact.details)

    def as_details(self) -> dict[str, Any]:
        return dict(_adapter().dump_python(self, mode="json"))


@cache
def _adapter() -> TypeAdapter[BundleLayout]:
    return TypeAdapter(BundleLayout)
