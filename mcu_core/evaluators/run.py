"""Runs evaluators by name."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

from mcu_core.base.options import parse_options, share_options
from mcu_core.data.dataset import Dataset
from mcu_core.data.recordings import samples_for
from mcu_core.evaluators.trial import Trial
from mcu_core.runtime.build import Build
from mcu_core.stages.evaluator import Evaluation
from mcu_core.stages.registry import registry


def evaluate(
    build: Build,
    data: Any = None,
    evaluators: str | Sequence[str] = (),
    simulator: str | None = None,
    options: Mapping[str, Any] | None = None,
    jobs: int = 1,
    executor: Executor | None = None,
    on_sample: Callable[[], None] | None = None,
) -> list[Evaluation]:
    """By default: `numerical` if there is data, `topk` if it has labels, and `footprint`.

    An option goes to each evaluator, and to the simulator, that declares it.
    """
    dataset = None if data is None else samples_for(build, data)
    names = [evaluators] if isinstance(evaluators, str) else list(evaluators)
    chosen = [registry().evaluators[name] for name in names or default_evaluators(dataset)]
    declared = {evaluator.name: evaluator.Options for evaluator in chosen}
    shares, simulator_options = share_options(
        declared, options, simulator_options_of(build, simulator)
    )
    parsed = [parse_options(each.Options, shares[each.name], each.name) for each in chosen]
    trial = Trial(build, dataset, simulator, simulator_options, jobs, executor, on_sample)
    return [each.evaluate(build, trial, own) for each, own in zip(chosen, parsed, strict=True)]


def default_evaluators(dataset: Dataset | None) -> list[str]:
    if dataset is None:
        return ["footprint"]
    return ["numerical", *(["topk"] if dataset.labels is not None else []), "footprint"]


def simulator_options_of(build: Build, simulator: str | None) -> list[type[Any]]:
    """The option classes of the simulators that might run."""
    known = registry().simulators
    names = [simulator] if simulator else [name for name in build.simulators if name in known]
    return [known[name].Options for name in names]
