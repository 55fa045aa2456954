from pathlib import Path

import pytest

from mcu_core.base.errors import McuError
from mcu_core.stages.registry import registry
from mcu_core.testing import models
from mcu_core.testing.cases import CASES, control, faults, formats, networks, operators, passes
from mcu_core.testing.matrix import Check, Selection
from mcu_core.testing.support import support_table


def test_one_target_stands_for_each_instruction_set():
    def targets(**keywords):
        return [target for _, target in Selection(["cortex-m"], **keywords).combinations()]

    assert targets() == ["cortex-m0plus", "cortex-m3", "cortex-m4", "cortex-m55"]
    assert len(targets(all_targets=True)) == 7
    assert targets(targets=["cortex-m7", "cortex-m4"]) == ["cortex-m7", "cortex-m4"]


def test_a_case_meets_every_simulator_that_fits():
    checks = Selection(["cortex-m"], ["cortex-m55"], cases=["operator.linear"]).checks()
    assert [x.step for x in checks] == ["stages", "placement", "qemu", "host", "reference", "fvp"]


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        (Selection(backends=["cortexm"]), "Did you mean 'cortex-m'"),
        (Selection(simulators=["qemo"]), "Did you mean 'qemu'"),
        (Selection(cases=["operator.lineer"]), r"Did you mean 'operator\.linear'\?$"),
        (Selection(["ethos-u"], ["cortex-m4"]), "No chosen backend supports"),
        (Selection(["cortex-m"], ["cortex-m4"], ["tosa"]), "run none of these cases"),
    ],
)
def test_a_wrong_selection_is_explained(selection, message):
    with pytest.raises(McuError, match=message):
        selection.checks()


def test_expected_failures_match_by_case_target_and_step(monkeypatch):
    declared = {"a.*": "any", "b@cortex-m?": "small", "c@*/qemu": "wrong"}
    monkeypatch.setattr(registry().backends["cortex-m"], "expected_failures", declared)

    def reasons(case, target="cortex-m4", step="qemu"):
        check = Check(case, "cortex-m", target, step)
        return check.unsupported, check.known_fault

    assert reasons("a.x") == ("any", None)
    assert reasons("b") == ("small", None)
    assert reasons("c") == (None, "wrong")
    assert reasons("b", target="cortex-m55") == reasons("c", step="host") == (None, None)


def test_every_declared_failure_names_a_case():
    for backend in registry().backends.values():
        for key in backend.expected_failures:
            assert Selection(cases=[key.partition("@")[0]]).case_names()


def test_no_case_hides_another():
    written = sum(
        len(module.case.cases) for module in (control, faults, formats, operators, passes)
    )
    written += sum(len(operator.cases()) for operator in registry().operators.values())
    assert len(CASES) == written + len(models.CASES) + networks.RANDOM_NETWORKS


def test_the_support_table_in_the_docs_is_current():
    page = Path(__file__).parents[3] / "docs" / "operators.md"
    _, _, table = page.read_text().partition("<!-- generated from here on -->\n")
    assert table == support_table(), "Run: python -m mcu_core.testing.support docs/operators.md"
