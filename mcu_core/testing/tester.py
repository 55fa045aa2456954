"""Takes a model through a backend's stages, and checks it after any of them."""

import copy
import itertools
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from mcu_core.base.arrays import Array
from mcu_core.compiler.graph_passes import shared_passes
from mcu_core.compiler.integer_backend import IntegerBackend
from mcu_core.compiler.pipeline import Pipeline
from mcu_core.frontend.eager import eval_copy
from mcu_core.ir import Graph
from mcu_core.lowering import lower
from mcu_core.model.artifacts import Artifact
from mcu_core.model.memory_format import dim_order_of
from mcu_core.model.signature import Structure, as_array
from mcu_core.model.targets import Target
from mcu_core.runtime.build import Build, load
from mcu_core.stages.backend import Backend, Program
from mcu_core.stages.registry import registry
from mcu_core.testing import comparison
from mcu_core.testing.comparison import StageTolerance
from mcu_core.testing.passes import check_exact_passes
from mcu_core.testing.placement import undeclared_float, unused_kernels

Sample = tuple[Any, ...]
_DEFAULT_SAMPLES = 8
_FLOAT, _QUANTIZED, _LOWERED = "the float model", "the quantized model", "the lowered model"


class UninformativeCase(AssertionError):
    """The expected output is such that a wrong backend could match it."""


class FallsBack(AssertionError):
    """The build lists operators that run in float or off the accelerator."""


def _as_sample(value: Any) -> Sample:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


class Tester:
    """Every method returns the tester, so that calls chain. A failed check is an AssertionError.

    Outputs are compared on `inputs`, by default the first calibration samples, in order and with
    model state carried over. `stress` inputs follow them: they may saturate, so they count only
    between quantized stages.
    """

    __test__ = False

    def __init__(
        self,
        model: torch.nn.Module,
        example_inputs: Any,
        target: str | Target,
        calibration: Iterable[Any],
        backend: str | Backend[Any] | None = None,
        options: Mapping[str, Any] | None = None,
        *,
        inputs: Iterable[Any] | None = None,
        stress: Iterable[Any] = (),
        tolerance: StageTolerance = StageTolerance(),  # noqa: B008
    ) -> None:
        samples = list(calibration)
        self.pipeline = Pipeline(model, example_inputs, target, samples, backend, options=options)
        chosen = itertools.islice(samples, _DEFAULT_SAMPLES) if inputs is None else inputs
        self.inputs = [_as_sample(sample) for sample in chosen]
        self.stress = [_as_sample(sample) for sample in stress]
        self.tolerance = tolerance
        self._stage = ""
        self._program: Program | None = None
        self._results: dict[str, list[Array]] = {}
        self._artifacts: dict[str, Artifact] = {}

    def quantize(self) -> Self:
        self._stage, self._program = _QUANTIZED, self.pipeline.quantized
        return self

    def run_passes(self) -> Self:
        self._stage, self._program = _LOWERED, self.pipeline.lowered
        return self

    def serialize(self) -> Self:
        """Also saves and loads the build, and checks each tensor's dim order against the model."""
        self.run_passes()
        tensors = [
            *self.pipeline.prepared.signature.logical_inputs(self.pipeline.example_inputs),
            *self._flatten(self._call(eval_copy(self.pipeline.model), None)),
        ]
        for spec, x in zip((*self.build.inputs, *self.build.outputs), tensors, strict=True):
            if spec.dim_order != (order := dim_order_of(x.shape, x.strides)):
                raise AssertionError(
                    f"The build gives '{spec.name}' the dim order {spec.dim_order}, "
                    f"but in the model it has {order}."
                )
        return self

    def simulate(
        self, simulator: str | None = None, options: Mapping[str, Any] | None = None
    ) -> Self:
        self.serialize()
        self._stage, self._program = self.build.choose_simulator(simulator, options), None
        if options is not None:
            self._results.pop(self._stage, None)
        self._outputs(self._stage, options)
        return self

    @cached_property
    def build(self) -> Build:
        """As loaded from its saved files."""
        with tempfile.TemporaryDirectory(prefix="mcuflow-") as folder:
            return load(self.pipeline.build.save(Path(folder, "build")))

    def check_count(self, expected: Mapping[str, int]) -> Self:
        """The last stage's program has so many of each named operator. Others are not counted."""
        if self._program is None:
            raise ValueError("Operators are counted after quantize, run_passes or serialize.")
        counts = self._program.operator_counts()
        if any(counts[name] != count for name, count in expected.items()):
            raise AssertionError(
                f"Expected {dict(expected)}, but {self._stage} has {dict(counts)}."
            )
        return self

    def check_passes(self) -> Self:
        """Each pass on the integer graph that says it is exact keeps every byte of the outputs."""
        backend, context = self.pipeline.backend, self.pipeline.context
        if isinstance(backend, IntegerBackend):
            signature = self.pipeline.signature
            logical = map(signature.logical_inputs, (*self.inputs, *self.stress))
            samples = list(map(signature.physical_inputs, logical))
            passes = [*shared_passes(context), *backend.graph_passes]
            check_exact_passes(lower(self.pipeline.quantized, context), passes, context, samples)
        return self

    def check_honesty(self) -> Self:
        """Whatever runs in float is listed in `build.fallbacks`."""
        if signs := list(undeclared_float(self.pipeline)):
            raise AssertionError(f"No fallback is listed, but {'; '.join(signs)}.")
        return self

    def check_placement(self) -> Self:
        """Nothing falls back, openly or silently, and the target's tuned kernels are used."""
        self.check_honesty()
        if fallbacks := self.build.fallbacks:
            listed = dict.fromkeys(f"{x.operator} ({x.reason})" for x in fallbacks)
            raise FallsBack(f"These fall back: {'; '.join(listed)}")
        if problem := unused_kernels(self.pipeline):
            raise AssertionError(f"Nothing is accelerated: {problem}.")
        return self

    def compare(self) -> Self:
        """Compares the last stage with the stage before it, and with the user's float model."""
        if not self._stage:
            raise ValueError("There is nothing to compare before the first stage.")
        for spec, expected in zip(self._specs, self._outputs(_FLOAT), strict=True):
            if reason := comparison.why_uninformative(expected):
                raise UninformativeCase(f"The expected output '{spec.name}' {reason}.")
        if self._stage == _LOWERED:
            self._compare(_QUANTIZED, exact=False)
        elif self._stage != _QUANTIZED:
            artifact = self._artifacts[self._stage]
            if oracle := self._oracle():
                self._outputs(oracle)
                self._compare(oracle, artifact is self._artifacts[oracle] or not artifact.fallbacks)
            integer = isinstance(self.pipeline.lowered, Graph)
            self._compare(_LOWERED, exact=integer and not artifact.fallbacks)
        self._compare(_FLOAT, exact=False)
        return self

    @property
    def _specs(self) -> Sequence[Any]:
        return self.pipeline.prepared.signature.outputs

    def _oracle(self) -> str | None:
        simulators = registry().simulators
        oracle = simulators.get(simulators[self._stage].oracle or "")
        if oracle is None or oracle.why_not(self.build):
            return None
        return None if oracle.missing(self.build, oracle.Options()) else str(oracle.name)

    def _compare(self, other: str, exact: bool) -> None:
        columns = (self._outputs(name) for name in (self._stage, other, _FLOAT, _QUANTIZED))
        for spec, found, expected, floats, quantized in zip(self._specs, *columns, strict=True):
            step, found = comparison.step_of(floats, quantized), found[: len(expected)]
            problem = comparison.kind_difference(found, expected)
            if problem is None and exact:
                problem = comparison.exact_difference(found, expected, step)
            elif problem is None and other == _FLOAT:
                problem = comparison.float_difference(found, expected, step, self.tolerance)
            elif problem is None:
                problem = comparison.stage_difference(found, expected, step, self.tolerance)
            if problem:
                raise AssertionError(
                    f"Output '{spec.name}' of {self._stage} differs from {other}: {problem}."
                )

    def _outputs(self, stage: str, options: Mapping[str, Any] | None = None) -> list[Array]:
        """Each output, stacked over the samples."""
        if stage not in self._results:
            if stage == _FLOAT:
                model = eval_copy(self.pipeline.model)
                results = (self._flatten(self._call(model, sample)) for sample in self.inputs)
                # Copies, since a stateful model may return its own buffer.
                rows = [[x.copy() for x in result] for result in results]
            elif stage in (_QUANTIZED, _LOWERED):
                pipeline = self.pipeline
                rows = self._run(pipeline.quantized if stage == _QUANTIZED else pipeline.lowered)
            else:
                rows = self._simulate(stage, options)
            self._results[stage] = [np.stack(column) for column in zip(*rows, strict=True)]
        return self._results[stage]

    def _call(self, model: torch.nn.Module, sample: Sample | None) -> Any:
        with torch.no_grad():
            return model.eval()(*copy.deepcopy(sample or self.pipeline.example_inputs))

    @staticmethod
    def _flatten(result: Any) -> list[Array]:
        return [as_array(x) for x in Structure.of(result).flatten(result)]

    def _run(self, program: Program) -> list[list[Array]]:
        signature, step = self.pipeline.prepared.signature, program.start()
        rows = []
        for sample in (*self.inputs, *self.stress):
            outputs = step(signature.physical_inputs(signature.logical_inputs(sample)))
            rows.append([s.to_logical(x).copy() for s, x in zip(self._specs, outputs, strict=True)])
        return rows

    def _simulate(self, simulator: str, options: Mapping[str, Any] | None) -> list[list[Array]]:
        with self.build.runner(simulator, options) as session:
            self._artifacts[simulator] = session.runner.artifact
            rows = [self._flatten(session.run(*sample)) for sample in (*self.inputs, *self.stress)]
            session.reset()
            again = self._flatten(session.run(*self.inputs[0]))
        if not all(map(np.array_equal, again, rows[0])):
            raise AssertionError(f"After a reset, {simulator} answers the first input differently.")
        return rows
