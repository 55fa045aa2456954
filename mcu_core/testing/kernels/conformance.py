"""The kernel rows of the conformance matrix."""

import hypothesis

from mcu_core.ir import Op
from mcu_core.stages.registry import registry
from mcu_core.testing.kernels.check import PortableKernels, check_kernels
from mcu_core.testing.kernels.strategies import operators, sample_operators

_SAMPLED, _SEARCHED = 16, 8


def searched_operators(kind: str, count: int) -> list[Op]:
    """What a seeded Hypothesis run tries, starting from the very smallest operator."""
    found: list[Op] = []

    @hypothesis.seed(0)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(operators(kind))
    def collect(op: Op) -> None:
        found.append(op)

    collect()
    return found


def check_kind(kind: str, target: str, simulator: str) -> None:
    """Checks each of the target's kernel libraries, and portable C, on one kind of operator."""
    ops = [*sample_operators(kind, _SAMPLED), *searched_operators(kind, _SEARCHED)]
    core = registry().targets[target]
    for library in (*registry().kernel_libraries_for(core), PortableKernels()):
        check_kernels(ops, core, library, simulator=simulator)
