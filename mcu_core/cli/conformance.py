"""`mcu conformance`."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mcu_core.base.errors import McuError
from mcu_core.cli import arguments as args
from mcu_core.cli import output

if TYPE_CHECKING:
    from mcu_core.testing.results import Results

_SHOWN_FAILURES = 20
Names = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this one. Repeatable.")]


def conformance(
    backend: Names = None,
    target: Names = None,
    simulator: Names = None,
    case: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="A glob, or part of a case's name. Repeatable."),
    ] = None,
    all_targets: Annotated[
        bool, typer.Option("--all", help="Every target, not one for each instruction set.")
    ] = False,
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", min=1, help="Processes. By default one a core.")
    ] = None,
    tx: Annotated[
        list[str] | None,
        typer.Option(metavar="SPEC", help="A pytest-xdist worker, such as ssh=host. Repeatable."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option("-o", "--output", help="Write JSON, JUnit XML and HTML there.")
    ] = None,
    as_json: args.Json = False,
    verbose: args.Verbose = False,
    option: args.Options = None,
) -> None:
    """Run the shared tests on every backend, and print the matrix of case by backend."""
    from mcu_core.stages.registry import registry
    from mcu_core.testing.matrix import Selection
    from mcu_core.testing.results import JSON, JUNIT, Results

    options = tuple(args.key_values(option).items())
    selection = Selection(
        backend or (), target or (), simulator or (), case or (), all_targets, options
    )
    selection.combinations()
    if any(registry().simulators[name].is_hardware for name in simulator or ()):
        jobs, tx = 1, None  # There is one board.
    # pytest runs in a folder of its own.
    target = [str(Path(x).absolute()) if x.endswith(".toml") else x for x in target or ()]
    # Starting a worker takes seconds, so none should be left without a case.
    jobs = min(jobs or os.cpu_count() or 1, len(selection.case_names()))
    filters = {
        "backend": backend,
        "target": target,
        "simulator": simulator,
        "case": case,
        "option": option,
    }
    flags = [f"--mcu-{kind}={name}" for kind, names in filters.items() for name in names or ()]
    flags += ["--mcu-all"] * all_targets
    if tx or jobs > 1:
        flags += ["--dist=loadgroup", *(f"--tx={spec}" for spec in tx or [f"{jobs}*popen"])]
    with tempfile.TemporaryDirectory(prefix="mcuflow-") as scratch:
        folder = (out or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / JSON).unlink(missing_ok=True)
        flags += [f"--mcu-report={folder}", f"--junitxml={folder / JUNIT}"]
        _run_pytest([*flags, *(["-v"] if verbose else ["-q", "--no-summary"])], Path(scratch))
        if not (folder / JSON).exists():
            raise McuError("pytest ended without results. Its own messages are above.")
        results = Results.load(folder)
    if not results.checks:
        raise McuError(_first_cause(results.errors))
    if as_json:
        output.print_json(results.as_json())
    else:
        _show(results)
        if out:
            output.say(f"Wrote {out}")
    raise typer.Exit(int(not results.passed))


def _run_pytest(flags: Sequence[str], scratch: Path) -> None:
    """In a process of its own, apart from the user's pytest settings and plugins."""
    (scratch / "pytest.ini").write_text("[pytest]\n")
    environment = {
        "OMP_NUM_THREADS": "1",
        **os.environ,
        "PYTEST_ADDOPTS": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HYPOTHESIS_STORAGE_DIRECTORY": str(scratch / "hypothesis"),
    }
    plugins = ("-p", "no:cacheprovider", "-p", "no:mcuflow", "-p", "mcu_core.testing.plugin")
    command = [sys.executable, "-P", "-m", "pytest", *plugins, "-p", "xdist", "--noconftest"]
    command += ["-c", str(scratch / "pytest.ini"), "--tb=short", "--disable-warnings", *flags]
    command += ["--pyargs", "mcu_core.testing.suite"]
    with subprocess.Popen(command, env=environment, stdout=sys.__stderr__) as process:
        try:
            process.wait()
        finally:
            process.send_signal(signal.SIGINT)  # lets pytest stop its workers and simulators


def _first_cause(errors: Sequence[str]) -> str:
    lines = [line for error in errors for line in error.splitlines()]
    causes = [line.partition("McuError: ")[2] for line in lines if "McuError: " in line]
    return causes[-1] if causes else "\n".join(["No check ran.", *lines])


def _show(results: Results) -> None:
    from mcu_core.testing.results import label

    matrix = results.matrix()
    # One table a backend keeps each within a terminal's width.
    for backend in dict.fromkeys(backend for backend, _ in results.columns):
        targets = {at: name for at, (owner, name) in enumerate(results.columns) if owner == backend}
        rows = [(case, *(label(row[at]) for at in targets)) for case, row in matrix.items()]
        output.table(("case", *targets.values()), [row for row in rows if any(row[1:])], backend)
    failures = [result for result in results.checks if result.outcome == "failed"]
    for failure in failures[:_SHOWN_FAILURES]:
        where = f"{failure.case}, {failure.backend} on {failure.target}, {failure.step}"
        output.verdict(False, f"{where}\n{failure.message}\n")
    if len(failures) > _SHOWN_FAILURES:
        output.say(f"{len(failures) - _SHOWN_FAILURES} more failures are in --json and --output.")
    for error in results.errors:
        output.tell("error", error, stderr=False)
    for reason, count in results.skips.items():
        output.tell(f"{count:,} skipped", reason, stderr=False)
    output.verdict(results.passed, results.headline)
