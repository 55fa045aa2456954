"""What a backend's Serialize stage produces."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mcu_core.model.memory_format import TensorSpec


@dataclass(frozen=True)
class Fallback:
    """An operator that runs in float or off the NPU. `source` is the line in the user's model."""

    artifact: str
    operator: str
    reason: str
    source: str = ""


@dataclass(frozen=True)
class Artifact:
    """Files of one kind ("c", "pte", "tosa", "integer-graph"), by their path in the build.

    `inputs` and `outputs` say how this artifact stores the model's tensors. `details` is JSON
    data that the kind defines, for simulators and reports.
    """

    kind: str
    files: Mapping[str, bytes] = field(repr=False)
    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    details: Mapping[str, Any] = field(default_factory=dict, repr=False)
    fallbacks: tuple[Fallback, ...] = ()
