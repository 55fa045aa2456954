"""A compiled model as plain data: what is saved, and all that a simulator needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mcu_core.model.artifacts import Artifact, Fallback
from mcu_core.model.memory_format import TensorSpec
from mcu_core.model.signature import Signature
from mcu_core.model.stream import Streaming
from mcu_core.model.targets import Target


@dataclass(frozen=True)
class BuildData:
    """`simulators` are those to try, in order, when none is named."""

    name: str
    backend: str
    target: Target = field(repr=False)
    options: Mapping[str, Any]
    signature: Signature = field(repr=False)
    artifacts: tuple[Artifact, ...] = field(repr=False)
    simulators: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    # Tables of what the compile measured and decided, by title. Each row is a flat dict.
    findings: Mapping[str, list[dict[str, Any]]] = field(default_factory=dict, repr=False)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.signature.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.signature.outputs

    @property
    def fallbacks(self) -> list[Fallback]:
        """What runs in float or off the NPU."""
        return [fallback for artifact in self.artifacts for fallback in artifact.fallbacks]

    @property
    def stateful(self) -> bool:
        """Whether one inference leaves state for the next."""
        return any(a.details.get("states") for a in self.artifacts if a.kind.endswith("-graph"))

    @property
    def streaming(self) -> Streaming | None:
        """Set if the build was compiled with `stream`."""
        graph = self.artifact("integer-graph")
        found = graph.details.get("streaming") if graph else None
        return Streaming(**{**found, "inputs": tuple(found["inputs"])}) if found else None

    def describe_layer(self, name: str, modules: Sequence[str] = ()) -> str:
        """The type and output shape of the module that a layer comes from, if they are known.

        A layer's name starts with its module's, which serves where `modules` is not at hand.
        """
        graph = self.artifact("float-graph") or self.artifact("integer-graph")
        known: dict[str, str] = graph.details.get("modules", {}) if graph else {}
        candidates = (*modules, name, name.rpartition(".")[0])
        return next((known[module] for module in candidates if module in known), "")

    def described_findings(self) -> dict[str, list[dict[str, Any]]]:
        """`findings`, with the type and shape beside each layer that a row names."""

        def described(row: dict[str, Any]) -> dict[str, Any]:
            key = next((key for key in ("layer", "tensor") if key in row), None)
            if key is None:
                return row
            return {key: row[key], "type and shape": self.describe_layer(str(row[key])), **row}

        return {title: list(map(described, rows)) for title, rows in self.findings.items()}

    def artifact(self, kind: str) -> Artifact | None:
        return next((artifact for artifact in self.artifacts if artifact.kind == kind), None)
