"""Runs a backend's stages, one after another."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from mcu_core.base.arrays import Calibration
from mcu_core.base.errors import McuError
from mcu_core.base.options import parse_options
from mcu_core.base.upstream_logs import upstream_logs_hidden
from mcu_core.data.calibration import read_calibration
from mcu_core.model.artifacts import Artifact
from mcu_core.model.signature import Signature, Structure, is_tensor
from mcu_core.model.targets import Target
from mcu_core.runtime.build import Build
from mcu_core.stages.backend import Backend
from mcu_core.stages.context import Context
from mcu_core.stages.registry import registry

if TYPE_CHECKING:
    from mcu_core.ir import Graph
    from mcu_core.stages.programs import FloatProgram, QuantizedProgram

T = TypeVar("T")

# How many calibration samples check the prepared graph against the user's model.
_CHECKED_SAMPLES = 4


def configure(
    target: str | Target,
    backend: str | Backend[Any] | None,
    name: str,
    options: Mapping[str, Any] | None,
) -> tuple[Backend[Any], Context]:
    """Looks up and checks the arguments of a compile."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,47}", name):
        raise McuError(
            f"The name {name!r} cannot prefix C symbols. Start with a letter, and use at most "
            "48 ASCII letters, digits and underscores."
        )
    known = registry()
    core = target if isinstance(target, Target) else known.targets[target]
    stages = backend if isinstance(backend, Backend) else known.backend_for(core, backend)
    parsed = parse_options(stages.Options, options, stages.name)
    return stages, Context(core, parsed, name, known.kernel_libraries_for(core))


def _assemble(
    backend: Backend[Any], context: Context, signature: Signature, artifacts: Sequence[Artifact]
) -> Build:
    first = artifacts[0]
    return Build(
        name=context.name,
        backend=backend.name,
        target=context.target,
        options=dataclasses.asdict(context.options),
        signature=dataclasses.replace(signature, inputs=first.inputs, outputs=first.outputs),
        artifacts=tuple(artifacts),
        simulators=tuple(backend.simulators),
        warnings=tuple(context.diagnostics.warnings),
    )


class Pipeline:
    """The stages of one compile. Each runs when its result is first read.

    `prepared`, `quantized` and `lowered` can be printed, counted and run on the host.
    """

    def __init__(
        self,
        model: Any,
        example_inputs: Any,
        target: str | Target = "cortex-m55",
        calibration: Iterable[Any] | None = None,
        backend: str | Backend[Any] | None = None,
        name: str = "model",
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.backend, self.context = configure(target, backend, name, options)
        self.model = model
        single = is_tensor(example_inputs) or not isinstance(example_inputs, tuple | list)
        self.example_inputs = (example_inputs,) if single else tuple(example_inputs)
        self._samples = calibration

    @cached_property
    def _exported(self) -> FloatProgram:
        with upstream_logs_hidden():
            from mcu_core.frontend import prepare

            return prepare(self.model, self.example_inputs)

    @property
    def signature(self) -> Signature:
        return self._exported.signature

    @cached_property
    def calibration(self) -> Calibration:
        return read_calibration(self._samples, self.signature, self.context.diagnostics)

    @cached_property
    def prepared(self) -> FloatProgram:
        """The float graph, checked against the user's model."""
        program, signature = self._exported, self.signature
        samples = list(self.calibration[:_CHECKED_SAMPLES])
        if not samples:
            samples = [signature.physical_inputs(signature.logical_inputs(self.example_inputs))]
        with upstream_logs_hidden():
            from mcu_core.frontend import check_prepared

            check_prepared(self.model, program, samples)
        return program

    @cached_property
    def quantized(self) -> QuantizedProgram:
        return self._run(self.backend.quantize, self.prepared, self.calibration)

    @cached_property
    def lowered(self) -> Any:
        return self._run(self.backend.passes, self.quantized)

    @cached_property
    def artifacts(self) -> tuple[Artifact, ...]:
        return tuple(self._run(self.backend.serialize, self.lowered))

    def _run(self, stage: Callable[..., T], *arguments: Any) -> T:
        with upstream_logs_hidden():
            return stage(*arguments, self.context)

    @cached_property
    def build(self) -> Build:
        from mcu_core.storage.torch_graphs import program_artifact

        artifacts = [
            *self.artifacts,
            program_artifact("float", self.prepared),
            program_artifact("quantized", self.quantized),
        ]
        return _assemble(self.backend, self.context, self.prepared.signature, artifacts)


def compile(
    model: Any,
    example_inputs: Any,
    target: str | Target = "cortex-m55",
    calibration: Iterable[Any] | None = None,
    backend: str | Backend[Any] | None = None,
    name: str = "model",
    options: Mapping[str, Any] | None = None,
) -> Build:
    """Compiles a module or exported program, and leaves it untouched.

    `calibration` yields input tuples, or tensors for one input. Only a model from
    quantization-aware training can do without it.
    """
    return Pipeline(model, example_inputs, target, calibration, backend, name, options).build


def build_graph(
    graph: Graph,
    target: str | Target,
    backend: str | Backend[Any] | None = None,
    name: str = "model",
    options: Mapping[str, Any] | None = None,
) -> Build:
    """Serializes an integer graph directly, without the PyTorch front end."""
    stages, context = configure(target, backend, name, options)
    graph.verify()
    arguments, result = (
        Structure("tuple", (Structure("tensor"),) * len(tensors))
        for tensors in (graph.inputs, graph.outputs)
    )
    signature = Signature(graph.input_specs, graph.output_specs, arguments, result)
    return _assemble(stages, context, signature, stages.serialize(graph, context))
