"""The hooks that a plugin may implement. Each is called once, when the registry is first used."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from mcu_core.model.targets import Target
    from mcu_core.stages.backend import Backend
    from mcu_core.stages.evaluator import Evaluator
    from mcu_core.stages.kernels import KernelLibrary
    from mcu_core.stages.simulation import Simulator

GROUP = "mcuflow"

hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)


@hookspec
def mcu_backends() -> Iterable[Backend[Any]]:
    """Backends, for `compile(backend=...)`."""
    return ()


@hookspec
def mcu_targets() -> Iterable[Target]:
    """Targets, for `compile(target=...)`. Each names its default backend."""
    return ()


@hookspec
def mcu_kernel_libraries() -> Iterable[KernelLibrary]:
    """Kernel libraries, which C generation asks for each operator on the targets they support."""
    return ()


@hookspec
def mcu_simulators() -> Iterable[Simulator]:
    """Simulators, for `run(simulator=...)`."""
    return ()


@hookspec
def mcu_evaluators() -> Iterable[Evaluator]:
    """Evaluators, for `mcu evaluate --evaluator`."""
    return ()
