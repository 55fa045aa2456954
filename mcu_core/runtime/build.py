"""A compiled model: its artifacts, and the ways to run them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mcu_core.model.build_data import BuildData
from mcu_core.runtime.session import Session
from mcu_core.runtime.simulator_choice import choose_simulator
from mcu_core.runtime.worst_branch import worst_profile
from mcu_core.stages.simulation import Profile
from mcu_core.storage.builds import load_build, save_build


@dataclass(frozen=True)
class Build(BuildData):
    """A build's data, with the ways to save, run and profile it."""

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Writes the build atomically. Only an empty folder or another build is replaced."""
        return save_build(self, Path(folder))

    def runner(
        self, simulator: str | None = None, options: Mapping[str, Any] | None = None
    ) -> Session:
        """Starts a simulator. Use the result in a `with` block."""
        chosen, parsed = choose_simulator(self, simulator, options)
        return Session(self.signature, chosen.name, chosen.open(self, parsed))

    def run(
        self, *inputs: Any, simulator: str | None = None, options: Mapping[str, Any] | None = None
    ) -> Any:
        """One inference from the initial state. Takes and returns what the model does."""
        self.signature.physical_inputs(self.signature.logical_inputs(inputs))  # fail early
        with self.runner(simulator, options) as session:
            return session.run(*inputs)

    def profile(
        self, simulator: str | None = None, options: Mapping[str, Any] | None = None
    ) -> Profile:
        """The cost of one inference. With branches, that of the costliest path."""

        def measure(build: Build) -> Profile:
            with build.runner(simulator, options) as session:
                return session.profile()

        profile, chip = worst_profile(self, measure), self.target.chip
        if chip is None or profile.ram_bytes is None:
            return profile
        return replace(profile, memories=chip.use(profile.ram_bytes, profile.flash_bytes))

    def choose_simulator(
        self, simulator: str | None = None, options: Mapping[str, Any] | None = None
    ) -> str:
        """The name of the simulator that `run` would use. Raises if it cannot run here."""
        return choose_simulator(self, simulator, options)[0].name


def load(folder: str | os.PathLike[str]) -> Build:
    """Reads a saved build, and checks every file against the manifest."""
    return Build(**vars(load_build(Path(folder))))
