"""The hooks that a plugin may implement.

Each takes no arguments, is called once, when the registry is first used, and returns named
objects. Two objects of one kind and name are an error. The order in which plugins load decides
nothing: where order matters, the objects carry a priority, and equal priorities go by name.
"""

from collections.abc import Iterable
from typing import Any

import pluggy

from mcu_core.model.chips import Chip
from mcu_core.model.targets import Target
from mcu_core.stages.backend import Backend
from mcu_core.stages.evaluator import Evaluator
from mcu_core.stages.importer import Importer
from mcu_core.stages.kernels import KernelLibrary
from mcu_core.stages.operator import Operator
from mcu_core.stages.passes import Pass
from mcu_core.stages.quantizer import Quantizer
from mcu_core.stages.simulation import Simulator
from mcu_core.stages.timing import TimingModel

GROUP = "mcuflow"

hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)


@hookspec
def mcu_importers() -> Iterable[Importer]:
    """Returns `Importer` objects, which read the model that `compile` is given.

    They are asked in order of falling priority, and the first that accepts the model loads it.
    """
    return ()


@hookspec
def mcu_quantizers() -> Iterable[Quantizer]:
    """Returns `Quantizer` objects, for backends on the integer graph.

    The option `quantizer` names one. Without it they are asked in order of falling priority, and
    the first that accepts the float graph quantizes it.
    """
    return ()


@hookspec
def mcu_operators() -> Iterable[Operator]:
    """Returns `Operator` objects, each with all that is known of one integer operator.

    Only one operator may lower each torch operator. Rules and rewrites are tried in order of the
    operators' names, and before the core's own rules.
    """
    return ()


@hookspec
def mcu_passes() -> Iterable[Pass]:
    """Returns `Pass` objects, which every backend on the integer graph runs if they support it.

    They run in order of falling priority, and before the backend's own `graph_passes`.
    """
    return ()


@hookspec
def mcu_backends() -> Iterable[Backend[Any]]:
    """Returns `Backend` objects. The user names one, or else the target does."""
    return ()


@hookspec
def mcu_targets() -> Iterable[Target]:
    """Returns `Target` objects, for `compile(target=...)`. Each names its default backend."""
    return ()


@hookspec
def mcu_chips() -> Iterable[Chip]:
    """Returns `Chip` objects, whose names serve as targets too. A target of the same name wins."""
    return ()


@hookspec
def mcu_kernel_libraries() -> Iterable[KernelLibrary]:
    """Returns `KernelLibrary` objects.

    For each operator, those that support the target are asked in order of falling priority, and
    the first kernel offered is used.
    """
    return ()


@hookspec
def mcu_simulators() -> Iterable[Simulator]:
    """Returns `Simulator` objects. The user names one, or else the backend lists them in order."""
    return ()


@hookspec
def mcu_timing_models() -> Iterable[TimingModel]:
    """Returns `TimingModel` objects. Of those that support a target, the first by name is used."""
    return ()


@hookspec
def mcu_evaluators() -> Iterable[Evaluator]:
    """Returns `Evaluator` objects, which run in the order that `--evaluator` names them."""
    return ()
