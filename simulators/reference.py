"""The `reference` simulator: the integer graph in NumPy, which every kernel must match."""

from collections.abc import Sequence
from typing import Any

from mcu_core import Artifact, LayerProfile, Profile, Runner, Simulator, hookimpl
from mcu_core.base.arrays import Array
from mcu_core.ir import Interpreter
from mcu_core.ir.storage import KIND, load_graph
from mcu_core.model.build_data import BuildData


class ReferenceRunner(Runner):
    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact
        self._interpreter = Interpreter(load_graph(artifact))

    def invoke(self, inputs: Sequence[Array]) -> list[Array]:
        return self._interpreter.run(inputs)

    def reset(self) -> None:
        self._interpreter.reset()

    def trace(self, inputs: Sequence[Array]) -> dict[str, Array]:
        return {tensor.name: value for tensor, value in self._interpreter.trace(inputs).items()}

    def profile(self, inputs: Sequence[Array]) -> Profile:
        self.invoke(inputs)
        layers = tuple(
            LayerProfile(op.name, op.kind, modules=op.origin.modules, macs=op.macs)
            for op in self._interpreter.graph.ops
        )
        note = "The reference runs no target code, so it measures no cost."
        return Profile("reference", KIND, layers=layers, notes=(note,))


class Reference(Simulator):
    name = "reference"
    description = "The integer graph in NumPy: the oracle"

    def why_not(self, build: BuildData) -> str | None:
        return None if build.artifact(KIND) else "it has no integer graph"

    def open(self, build: BuildData, options: Any) -> Runner:
        artifact = build.artifact(KIND)
        assert artifact is not None
        return ReferenceRunner(artifact)


@hookimpl
def mcu_simulators() -> list[Simulator]:
    return [Reference()]
