"""Runs one check. Neighbouring checks of a case share whatever they can of its compile."""

import dataclasses
from functools import lru_cache

import pytest

from mcu_core.base.errors import BudgetError, MissingToolError, ModelError
from mcu_core.compiler.integer_backend import IntegerBackend
from mcu_core.compiler.pipeline import Pipeline
from mcu_core.quantizer.options import QuantizeOptions
from mcu_core.stages.registry import registry
from mcu_core.testing.cases import CASES
from mcu_core.testing.kernels.conformance import check_kind
from mcu_core.testing.matrix import KERNEL, PLACEMENT, STAGES, Check
from mcu_core.testing.tester import FallsBack, Tester


def as_parameter(check: Check) -> object:
    """A pytest parameter with the check's skip or strict expected failure."""
    marks = [pytest.mark.xdist_group(check.case)]
    if check.missing:
        marks.append(pytest.mark.skip(reason=f"{check.step}: {check.missing}"))
    elif reason := check.known_fault:
        marks.append(pytest.mark.xfail(reason=reason, strict=True))
    elif check.step == PLACEMENT and (reason := check.unsupported):
        marks.append(pytest.mark.xfail(reason=reason, strict=True, raises=(ModelError, FallsBack)))
    return pytest.param(check, id=str(check), marks=marks)


def run_check(check: Check) -> None:
    """For use inside a pytest test. A failure carries a snippet that reproduces it."""
    try:
        _run(check)
    except (MissingToolError, BudgetError) as error:
        pytest.skip(f"{check.step}: {error}")
    except Exception as error:
        # A declared refusal leaves the other steps nothing to check.
        if isinstance(error, ModelError) and check.step != PLACEMENT and check.unsupported:
            pytest.xfail(check.unsupported)
        error.add_note(f"\nTo reproduce:\n{snippet(check)}")
        raise


def snippet(check: Check) -> str:
    if check.case.startswith(KERNEL):
        return (
            "from mcu_core.testing.kernels.conformance import check_kind\n"
            f"check_kind({check.case.removeprefix(KERNEL)!r}, {check.target!r}, {check.step!r})"
        )
    calls = {
        STAGES: "tester.quantize().compare().run_passes().compare().check_passes()"
        ".serialize().check_honesty()",
        PLACEMENT: "tester.serialize().check_placement()",
    }
    call = calls.get(check.step, f"tester.simulate({check.step!r}).compare()")
    if CASES[check.case].scenario:
        call = f"case.scenario(tester, {check.step!r})"
    return (
        "from mcu_core.testing.cases import CASES\n"
        f"case = CASES[{check.case!r}]\n"
        f"tester = case.tester({check.target!r}, {check.backend!r})\n{call}"
    )


def _run(check: Check) -> None:
    if check.case.startswith(KERNEL):
        check_kind(check.case.removeprefix(KERNEL), check.target, check.step)
    elif scenario := (case := CASES[check.case]).scenario:
        if registry().simulators[check.step].is_hardware:
            pytest.skip(f"{check.step}: this case runs several builds at once")
        scenario(case.tester(check.target, check.backend), check.step)
    else:
        tester = _tester(check)
        if check.step == STAGES:
            tester.quantize().compare().run_passes().compare().check_passes().serialize().check_honesty()
        elif check.step == PLACEMENT:
            tester.serialize().check_placement()
        else:
            tester.simulate(check.step, dict(check.options) or None).compare()


@lru_cache(maxsize=1)
def _testers(case: str, plugins: object) -> dict[tuple[str, str], Tester]:
    return {}


def _tester(check: Check) -> Tester:
    testers = _testers(check.case, registry())
    key = check.backend, check.target
    if key not in testers:
        tester = CASES[check.case].tester(check.target, check.backend)
        for earlier in testers.values():
            _share(earlier.pipeline, tester.pipeline)
        testers[key] = tester
    return testers[key]


def _share(source: Pipeline, destination: Pipeline) -> None:
    """Hands over the finished stages that cannot depend on the backend or target."""
    stages = ["prepared", "calibration"]
    if _core_stages(source) is not None and _core_stages(source) == _core_stages(destination):
        stages.append("quantized")
    vars(destination).update({name: vars(source)[name] for name in stages if name in vars(source)})


def _core_stages(pipeline: Pipeline) -> list[object] | None:
    """The options of the core's Quantize, if the backend uses that unchanged."""
    kind = type(pipeline.backend)
    if kind.quantize is not IntegerBackend.quantize:
        return None
    return [getattr(pipeline.context.options, x.name) for x in dataclasses.fields(QuantizeOptions)]
