"""The shared cases, by name. Each runs on every backend, target and simulator."""

from mcu_core.stages.registry import registry
from mcu_core.testing.cases import control, faults, formats, networks, operators, passes
from mcu_core.testing.cases.base import Case, Group, Input


def _cases_of_operators() -> list[Case]:
    group = Group("operator")
    for operator in registry().operators.values():
        group.feature = operator.name.replace("_", " ").capitalize()
        for case in operator.cases():
            group(
                case.name, case.model, *(Input(shape, *case.value_range) for shape in case.inputs)
            )
    return group.cases


CASES: dict[str, Case] = {
    case.name: case
    for case in (
        *operators.case.cases,
        *_cases_of_operators(),
        *control.case.cases,
        *formats.case.cases,
        *faults.case.cases,
        *passes.case.cases,
        *networks.CASES,
    )
}

__all__ = ["CASES", "Case"]
