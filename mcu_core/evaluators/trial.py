"""The data of one evaluation, and its outputs on the simulator and on what it is compared with."""

import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.base.errors import DataError
from mcu_core.data.dataset import Dataset, Sample
from mcu_core.runtime.build import Build
from mcu_core.runtime.execution import run_samples


def baseline_of(build: Build) -> str:
    """What a build is compared with: "float", or "reference" if it has no float model."""
    return "float" if build.artifact("float-graph") else "reference"


def baseline_note(simulator: str) -> str:
    """Says what a build with no float model was compared with."""
    itself = ", which is also what ran: name another simulator" if simulator == "reference" else ""
    return f"the integer reference, as the build has no float model{itself}"


@dataclass(frozen=True)
class Observation:
    """One sample, and its outputs by name."""

    sample: Sample
    expected: dict[str, Array]  # the float model's, or else the integer reference's
    actual: dict[str, Array]  # the simulator's


@dataclass(eq=False)
class Trial:
    """Iterating gives Observations. The samples run once, however many evaluators read them."""

    build: Build
    samples: Dataset | None
    simulator_name: str | None = None
    simulator_options: Mapping[str, Any] | None = None
    jobs: int = 1
    executor: Executor | None = None
    on_sample: Callable[[], None] | None = None

    @cached_property
    def simulator(self) -> str:
        return self.build.choose_simulator(self.simulator_name, self.simulator_options)

    @property
    def baseline(self) -> str:
        return baseline_of(self.build)

    @property
    def dataset(self) -> Dataset:
        if self.samples is None:
            raise DataError("This evaluator needs samples. Pass them with --data.")
        return self.samples

    @cached_property
    def _spool(self) -> IO[bytes]:
        expected = run_samples(self.build, self.dataset, self.baseline)
        actual = run_samples(
            self.build,
            self.dataset,
            self.simulator,
            self.simulator_options,
            self.jobs,
            self.executor,
        )
        spool = tempfile.TemporaryFile()  # noqa: SIM115  It lives as long as the trial.
        weakref.finalize(self, spool.close)
        for first, second in zip(expected, actual, strict=True):
            for array in (*first.values(), *second.values()):
                np.save(spool, array, allow_pickle=False)
            if self.on_sample:
                self.on_sample()
        return spool

    def __iter__(self) -> Iterator[Observation]:
        spool, position = self._spool, 0
        for sample in self.dataset:
            spool.seek(position)
            expected, actual = (
                {spec.name: np.load(spool) for spec in self.build.outputs} for _ in range(2)
            )
            position = spool.tell()
            yield Observation(sample, expected, actual)
