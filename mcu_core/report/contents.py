"""Measures what the report shows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mcu_core.base.options import share_options
from mcu_core.data.dataset import Dataset
from mcu_core.evaluators.run import default_evaluators, evaluate, simulator_options_of
from mcu_core.runtime.build import Build
from mcu_core.stages.evaluator import Evaluation
from mcu_core.stages.registry import registry
from mcu_core.stages.simulation import Profile

if TYPE_CHECKING:
    from mcu_core.debug.result import DebugResult


@dataclass(frozen=True)
class Report:
    build: Build
    profile: Profile
    evaluations: Mapping[str, Evaluation]
    layers: DebugResult | None

    @property
    def ran_on_hardware(self) -> bool:
        return registry().simulators[self.profile.simulator].is_hardware

    @property
    def failures(self) -> list[str]:
        found = [failure for each in self.evaluations.values() for failure in each.failures]
        # Marks are judged on all the data. The traced samples add only the compiler's own faults.
        finding = self.layers.finding if self.layers else None
        return [*found, str(finding)] if finding and finding.cause != "quantization" else found

    @property
    def verdict(self) -> str:
        if self.failures:
            return "FAIL"
        return "PASS" if "numerical" in self.evaluations else "NOT CHECKED"

    @property
    def headline(self) -> str:
        if self.failures:
            return "; ".join(self.failures)
        if "numerical" not in self.evaluations:
            return "no data was given, so only cost is shown. Pass --data to check the outputs."
        samples = self.evaluations["numerical"].figures["samples"]
        return (
            f"every output meets its marks on {samples:,} samples, run on {self.profile.simulator}"
        )


def gather(
    build: Build,
    dataset: Dataset | None,
    simulator: str | None = None,
    options: Mapping[str, Any] | None = None,
    jobs: int = 1,
    on_sample: Callable[[], None] | None = None,
    executor: Executor | None = None,
) -> Report:
    """`options` are those of the numerical, topk and footprint evaluators, and the simulator's."""
    names = default_evaluators(dataset)
    declared = {name: registry().evaluators[name].Options for name in names}
    shares, own = share_options(declared, options, simulator_options_of(build, simulator))
    evaluations = evaluate(build, dataset, names, simulator, options, jobs, executor, on_sample)
    layers = None
    # Only the windowed build has layers that match the float model's.
    if dataset is not None and not build.streaming:
        from mcu_core.debug.run import debug_build

        layers = debug_build(build, dataset, simulator, shares["numerical"] | own)
    by_name = {each.evaluator: each for each in evaluations}
    return Report(build, build.profile(simulator, own), by_name, layers)
