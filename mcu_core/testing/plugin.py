"""The pytest plugin. It loads in every pytest run where mcuflow is installed, so it imports
nothing until a test asks for `mcu_check` or `mcu_tester`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Generator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from mcu_core.testing.matrix import Selection
    from mcu_core.testing.tester import Tester

_FILTERS = ("backend", "target", "simulator", "case")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("mcuflow", "mcuflow conformance")
    for kind in _FILTERS:
        text = f"only this {kind}; may be repeated"
        group.addoption(f"--mcu-{kind}", action="append", default=[], metavar="NAME", help=text)
    text = "an option of the named simulator; may be repeated"
    group.addoption("--mcu-option", action="append", default=[], metavar="KEY=VALUE", help=text)
    group.addoption("--mcu-all", action="store_true", help="not just one target an instruction set")
    group.addoption("--mcu-report", metavar="DIR", help="write conformance.json and .html there")


def pytest_configure(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin("xdist"):
        config.addinivalue_line("markers", "xdist_group(name): tests that share a compile")
    folder = config.getoption("mcu_report")
    if folder and not hasattr(config, "workerinput"):
        from mcu_core.testing.recorder import Recorder

        config.pluginmanager.register(Recorder(config.invocation_params.dir / Path(folder)))


def _selection(config: pytest.Config) -> Selection:
    from mcu_core.testing.matrix import Selection

    backends, targets, simulators, cases = (config.getoption(f"mcu_{kind}") for kind in _FILTERS)
    options = tuple(pair.partition("=")[::2] for pair in config.getoption("mcu_option"))
    return Selection(backends, targets, simulators, cases, config.getoption("mcu_all"), options)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Parametrizes `mcu_check` and `mcu_tester`, unless the test does so itself."""
    wanted = {"mcu_check", "mcu_tester"}.intersection(metafunc.fixturenames)
    wanted -= {
        str(mark.args[0]) for mark in metafunc.definition.iter_markers("parametrize") if mark.args
    }
    if "mcu_check" in wanted:
        from mcu_core.testing.running import as_parameter

        checks = _selection(metafunc.config).checks()
        metafunc.parametrize("mcu_check", [as_parameter(check) for check in checks])
    if "mcu_tester" in wanted:
        pairs = _selection(metafunc.config).combinations()
        metafunc.parametrize("mcu_tester", pairs, indirect=True, ids="-".join)


@pytest.fixture
def mcu_tester(request: pytest.FixtureRequest) -> Callable[..., Tester]:
    """`Tester`, with each selected backend and target filled in."""
    from mcu_core.testing.tester import Tester

    backend, target = request.param
    return partial(Tester, target=target, backend=backend)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    """Labels reports with their check, in a form that travels back from xdist's workers."""
    report = yield
    check = getattr(getattr(item, "callspec", None), "params", {}).get("mcu_check")
    if check is not None:
        report.mcu_check = {k: v for k, v in dataclasses.asdict(check).items() if k != "options"}
    return report
