"""Runs a backend's stages, one after another."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from mcu_core.base.arrays import Calibration
from mcu_core.base.errors import BudgetError, ModelError
from mcu_core.base.limits import check_weight_count
from mcu_core.base.memory import free_discarded_graphs, is_out_of_memory, too_large_for_memory
from mcu_core.base.upstream_logs import upstream_logs_hidden
from mcu_core.codegen.bundle.packaging import link_artifact
from mcu_core.compiler.accuracy_check import check_accuracy
from mcu_core.compiler.budget_trials import four_bit_advice
from mcu_core.compiler.configuration import configure
from mcu_core.compiler.graph_passes import run_passes
from mcu_core.compiler.integer_backend import IntegerBackend
from mcu_core.data.calibration import (
    CalibrationFiles,
    open_calibration,
    read_calibration,
    with_data_format,
)
from mcu_core.frontend.model_files import importer_for, open_model
from mcu_core.frontend.tied_state import tie_state
from mcu_core.ir import Graph
from mcu_core.model.artifacts import Artifact
from mcu_core.model.signature import Signature, is_tensor
from mcu_core.model.stream import Stream
from mcu_core.model.targets import Target
from mcu_core.runtime.build import Build
from mcu_core.stages.backend import Backend
from mcu_core.stages.context import Context
from mcu_core.stages.importer import ImportRequest, OpenShapesError

if TYPE_CHECKING:
    from mcu_core.stages.programs import FloatProgram, QuantizedProgram

T = TypeVar("T")

# How many calibration samples check the prepared graph against the user's model.
_CHECKED_SAMPLES = 4


class Pipeline:
    """The stages of one compile. Each runs when its result is first read.

    `prepared`, `quantized` and `lowered` can be printed, counted and run on the host. An integer
    file has only `lowered`.
    """

    def __init__(
        self,
        model: Any,
        example_inputs: Any = None,
        target: str | Target = "cortex-m55",
        calibration: Iterable[Any] | os.PathLike[str] | CalibrationFiles | None = None,
        backend: str | Backend[Any] | None = None,
        name: str = "model",
        options: Mapping[str, Any] | None = None,
        *,
        state: Mapping[str, str] | None = None,
        constants: Mapping[str, Any] | None = None,
        stream: Stream | None = None,
        channels_last: bool = False,
    ) -> None:
        self.backend, self.context = configure(target, backend, name, options, stream)
        if stream and not isinstance(self.backend, IntegerBackend):
            raise ModelError(f"The backend '{self.backend.name}' cannot stream. Leave out stream.")
        if not isinstance(state or {}, Mapping) or not isinstance(constants or {}, Mapping):
            raise ModelError('state and constants must each be a dict, as in {"h": "h_out"}.')
        self.model, examples = open_model(model, example_inputs)
        single = is_tensor(examples) or not isinstance(examples, tuple | list)
        given = None if examples is None else (examples,) if single else tuple(examples)
        self.example_inputs: tuple[Any, ...] = given or ()
        self._request = ImportRequest(given, state or {}, constants or {}, channels_last)
        self._importer = importer_for(self.model)
        self._samples = calibration

    @cached_property
    def _loaded(self) -> FloatProgram | Graph:
        self.context.diagnostics.progress("Importing", 0, 1)
        with upstream_logs_hidden():
            try:
                return self._importer.load(self.model, self._request)
            except OpenShapesError as error:
                from mcu_core.compiler.open_shapes import example_for

                if self._request.examples or not (example := example_for(error, self._samples)):
                    raise
            request = dataclasses.replace(self._request, examples=example)
            return self._importer.load(self.model, request)

    @cached_property
    def imported(self) -> FloatProgram | Graph:
        """What the importer made of the model, with its state tied."""
        check_weight_count(_weight_count(self._loaded))
        return tie_state(self._loaded, self._request.state)

    @property
    def signature(self) -> Signature:
        return self.imported.signature

    @cached_property
    def _data(self) -> Any:
        return open_calibration(self._samples, self.signature, bool(self.imported.states))

    @cached_property
    def calibration(self) -> Calibration:
        return read_calibration(self._data, self.signature, self.context.diagnostics)

    @cached_property
    def prepared(self) -> FloatProgram:
        """The float graph, checked against the user's model."""
        program, untied = self.imported, self._loaded
        if isinstance(program, Graph) or isinstance(untied, Graph):
            raise ModelError("This model is already in integers, and so has no float graph.")
        self._free_memory()
        with upstream_logs_hidden():
            self._importer.check(self.model, untied, self._samples_to_check(untied.signature))
            from mcu_core.frontend.branches import with_stand_ins

            return with_stand_ins(program, self.calibration, self.context.diagnostics.warn)

    def _samples_to_check(self, untied: Signature) -> Calibration:
        """A few samples for the model as it was given, with zeros for any input tied to state."""
        names = [spec.name for spec in self.signature.inputs]
        samples = []
        for sample in self.calibration[:_CHECKED_SAMPLES]:
            given = dict(zip(names, sample, strict=True))
            zeros = {s.name: np.zeros(s.physical_shape, s.dtype) for s in untied.inputs}
            samples.append(tuple((zeros | given).values()))
        if not samples and len(self.example_inputs) == len(untied.arguments.children):
            samples.append(untied.physical_inputs(untied.logical_inputs(self.example_inputs)))
        return samples

    @cached_property
    def quantized(self) -> QuantizedProgram:
        return self._run("Quantizing", self.backend.quantize, self.prepared, self.calibration)

    @cached_property
    def lowered(self) -> Any:
        if not isinstance(self.imported, Graph):
            return self._run("Lowering", self.backend.passes, self.quantized)
        if not isinstance(self.backend, IntegerBackend):
            raise ModelError(
                f"The backend '{self.backend.name}' has a quantizer of its own, and cannot take a "
                "model that is already in integers. Give it the float model."
            )
        self.context = dataclasses.replace(self.context, keep_bytes=True)
        return self._run("Optimising", self.backend.run_passes, self.imported)

    @cached_property
    def checked(self) -> Any:
        """`lowered`, once it has been compared with the float model, if there is one."""
        if not isinstance(self.imported, Graph):
            self._run("Checking", check_accuracy, self.prepared, self.lowered, self.calibration)
        return self.lowered

    @cached_property
    def artifacts(self) -> tuple[Artifact, ...]:
        lowered = self.lowered
        samples = () if self.context.stream else self.calibration[:_CHECKED_SAMPLES]
        self.context = dataclasses.replace(self.context, samples=samples)
        try:
            return tuple(self._run("Generating code", self.backend.serialize, lowered))
        except BudgetError as error:
            if error.memory != "flash" or isinstance(self.imported, Graph):
                raise
            arguments = (self.backend, self.prepared, self.calibration)
            advice = self._run("Trying 4-bit weights", four_bit_advice, *arguments)
            error.args = (f"{error}{advice}",)
            raise

    def _free_memory(self) -> None:
        free_discarded_graphs(_weight_count(self.imported))

    def _run(self, task: str, stage: Callable[..., T], *arguments: Any) -> T:
        self.context.diagnostics.progress(task, 0, 1)
        self._free_memory()
        with upstream_logs_hidden():
            return stage(*arguments, self.context)

    @cached_property
    def build(self) -> Build:
        try:
            return with_data_format(self._assembled(), self._data)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            shapes = [x.shape for x in self.example_inputs if is_tensor(x)]
            raise too_large_for_memory(shapes) from None

    def _assembled(self) -> Build:
        if isinstance(self.imported, Graph):
            return _assemble(self.backend, self.context, self.signature, self.artifacts)
        from mcu_core.storage.torch_graphs import program_artifact

        self.checked  # noqa: B018  It warns, or stops a strict compile, before code is generated.
        artifacts = list(self.artifacts)
        self._free_memory()
        artifacts += [
            program_artifact("float", self.prepared),
            program_artifact("quantized", self.quantized),
        ]
        return _assemble(self.backend, self.context, self.signature, artifacts)


def _weight_count(program: FloatProgram | Graph) -> int:
    if not isinstance(program, Graph):
        return sum(constant.numel() for constant in program.module.buffers())
    # Layers that share their weights have one array.
    fields = (x for holder in (*program.ops, *program.tensors()) for x in vars(holder).values())
    return sum({id(x): x.size for x in fields if isinstance(x, np.ndarray)}.values())


def compile(
    model: Any,
    example_inputs: Any = None,
    target: str | Target = "cortex-m55",
    calibration: Iterable[Any] | os.PathLike[str] | None = None,
    backend: str | Backend[Any] | None = None,
    name: str = "model",
    options: Mapping[str, Any] | None = None,
    *,
    state: Mapping[str, str] | None = None,
    constants: Mapping[str, Any] | None = None,
    stream: Stream | None = None,
) -> Build:
    """Compiles a module, an exported program or a model file, and leaves it untouched.

    `calibration` yields input tuples, or tensors for one input, or is the path of a data file. A
    model that is already quantized needs none, and a file with fixed shapes needs no example.

    `state` maps an input's name to the output that feeds it: both leave the interface. `constants`
    fixes inputs of a file to values. With `stream`, each call takes only the new frames.
    """
    arguments = (model, example_inputs, target, calibration, backend, name, options)
    return Pipeline(*arguments, state=state, constants=constants, stream=stream).build


def build_graph(
    graph: Graph,
    target: str | Target,
    backend: str | Backend[Any] | None = None,
    name: str = "model",
    options: Mapping[str, Any] | None = None,
    keep_bytes: bool = False,
) -> Build:
    """Serializes an integer graph as it is, after only the passes that the backend needs.

    With `keep_bytes`, those are only the exact ones, as for a model that came in integers.
    """
    stages, context = configure(target, backend, name, options)
    context = dataclasses.replace(context, keep_bytes=keep_bytes)
    needed = stages.graph_passes if isinstance(stages, IntegerBackend) else ()
    artifacts = stages.serialize(run_passes(graph, needed, context), context)
    signature = Signature.of_tensors(graph.input_specs, graph.output_specs, always_tuple=True)
    return _assemble(stages, context, signature, artifacts)


def _assemble(
    backend: Backend[Any], context: Context, signature: Signature, artifacts: Sequence[Artifact]
) -> Build:
    first = artifacts[0]
    if any(artifact.kind == "c" for artifact in artifacts):
        artifacts = [*artifacts, link_artifact(context.name)]
    return Build(
        name=context.name,
        backend=backend.name,
        target=context.target,
        options=dataclasses.asdict(context.options),
        signature=dataclasses.replace(signature, inputs=first.inputs, outputs=first.outputs),
        artifacts=tuple(artifacts),
        simulators=tuple(backend.simulators),
        warnings=tuple(context.diagnostics.warnings),
        findings=dict(context.diagnostics.findings),
    )
