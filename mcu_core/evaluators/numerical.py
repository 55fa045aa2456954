"""Elementwise error against the float model, or against the integer reference if there is none."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.evaluators.trial import Trial, baseline_note
from mcu_core.model.memory_format import TensorSpec
from mcu_core.results.metrics import ErrorSums
from mcu_core.results.thresholds import Thresholds
from mcu_core.runtime.execution import promised_equal
from mcu_core.runtime.saturation import saturated_share
from mcu_core.stages.evaluator import Evaluation, Evaluator

if TYPE_CHECKING:
    from mcu_core.runtime.build import Build


class OutputError:
    """One output's error, pooled over samples."""

    def __init__(self, spec: TensorSpec) -> None:
        self.spec = spec
        self._sums = ErrorSums()
        self._equal = self._count = 0
        self._worst = (-1.0, 0)
        self._saturated = 0.0

    def add(self, actual: Array, expected: Array) -> None:
        error = float(np.abs(actual.astype(np.float64) - expected).max())
        self._worst = max(self._worst, (error, self._sums.samples), key=lambda pair: pair[0])
        self._sums.add(actual, expected)
        self._equal += int((actual == expected).sum())
        self._count += actual.size
        self._saturated += saturated_share(self.spec, actual)

    def figures(self) -> dict[str, Any]:
        figures = self._sums.metrics() | {"worst_sample": self._worst[1]}
        if np.dtype(self.spec.dtype).kind != "f":
            figures["agreement"] = self._equal / self._count
        elif self.spec.scale:
            figures["max_error_steps"] = figures["max_absolute_error"] / self.spec.scale
            figures["saturated"] = self._saturated / self._sums.samples
        return figures


def headline(figures: Mapping[str, Any]) -> str:
    if "agreement" in figures:
        return f"{figures['agreement']:.1%} equal"
    return (
        f"relative distance {figures['relative_euclidean_distance']:.4f}, "
        f"cosine {figures['cosine_similarity']:.5f}, "
        f"largest error {figures['max_absolute_error']:.4g}"
        + (f", {figures['saturated']:.2%} saturated" if figures.get("saturated") else "")
    )


class Numerical(Evaluator):
    name = "numerical"
    description = "Error of each output against the float model"
    Options = Thresholds

    def evaluate(self, build: Build, data: Trial, options: Thresholds) -> Evaluation:
        errors = {spec.name: OutputError(spec) for spec in build.outputs}
        for seen in data:
            for name, error in errors.items():
                error.add(seen.actual[name], seen.expected[name])
        outputs = {name: error.figures() for name, error in errors.items()}
        summary = {name: headline(figures) for name, figures in outputs.items()}
        failures = [f"{name}: {miss}" for name in outputs for miss in options.missed(outputs[name])]
        if data.baseline == "reference":
            summary["compared with"] = baseline_note(data.simulator)
            # Against the reference, one differing value is a fault, whatever the marks allow.
            exact = len(promised_equal(build, [data.simulator, "reference"])) == 2
            differing = [name for name in outputs if outputs[name]["max_absolute_error"]]
            if exact:
                failures = [
                    f"{name}: {data.simulator} differs from reference" for name in differing
                ]
        figures = {"samples": len(data.dataset), "compared_with": data.baseline, "outputs": outputs}
        return Evaluation(self.name, figures, summary, tuple(failures), data.simulator)
