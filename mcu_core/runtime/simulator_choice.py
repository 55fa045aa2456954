"""Finds the simulator that can run a build on this machine."""

from collections.abc import Mapping
from typing import Any

from mcu_core.base.errors import MissingToolError, SimulationError
from mcu_core.base.options import parse_options
from mcu_core.model.build_data import BuildData
from mcu_core.stages.registry import registry
from mcu_core.stages.simulation import Simulator


def choose_simulator(
    build: BuildData, name: str | None, options: Mapping[str, Any] | None
) -> tuple[Simulator, Any]:
    """The named simulator, or else the first of the build's that can run, and its options."""
    known = registry().simulators
    reasons = []
    for candidate in [name] if name else [s for s in build.simulators if s in known]:
        simulator = known[candidate]
        if reason := simulator.why_not(build):
            if name:
                fitting = ", ".join(s.name for s in known.values() if not s.why_not(build))
                raise SimulationError(
                    f"The simulator '{name}' cannot run this build: {reason.rstrip('.')}. "
                    f"Use one of: {fitting}."
                )
        else:
            parsed = parse_options(simulator.Options, options, candidate)
            if not (reason := simulator.missing(build, parsed)):
                return simulator, parsed
        reasons.append(f"The simulator '{candidate}' cannot run here: {reason.rstrip('.')}.")
    wanted = ", ".join(build.simulators) or "a simulator for this backend"
    raise MissingToolError(" ".join(reasons) or f"Install the plugin that provides {wanted}.")
