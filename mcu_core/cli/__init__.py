"""The `mcu` command. Commands import what they need when they run, so `--help` is instant."""

import signal
import sys
import warnings
from collections.abc import Sequence

import typer

from mcu_core.base.errors import AccuracyError, McuError, McuWarning
from mcu_core.base.memory import is_out_of_memory, too_large_for_memory
from mcu_core.base.upstream_logs import is_verbose
from mcu_core.cli import about, checking, comparing, compiling, conformance, demo, fitting, running
from mcu_core.cli.arguments import Verbose
from mcu_core.cli.output import show_warning, tell

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _root(verbose: Verbose = False) -> None:
    """Neural networks as fast, verified integer code for Cortex-M and Ethos-U.

    Exit status: 0 fine, 1 a check failed, 2 bad input or a missing tool, 3 a fault in mcuflow.
    """


app.command()(demo.demo)
app.command("compile")(compiling.compile_model)
app.command()(fitting.fit)
app.command()(running.run)
app.command()(running.profile)
app.command()(checking.evaluate)
app.command()(comparing.compare)
app.command()(checking.debug)
app.command()(checking.report)
app.command()(running.disassemble)
app.command()(conformance.conformance)
app.command("list")(about.list_plugins)
app.command()(about.doctor)


def run_command(arguments: Sequence[str]) -> int:
    """Runs one command, and returns its exit status."""
    with warnings.catch_warnings():
        warnings.simplefilter("default", McuWarning)
        warnings.showwarning = show_warning
        try:
            app(list(arguments), prog_name="mcu")
        except SystemExit as ended:
            return int(ended.code or 0)
        except Exception as error:
            if is_verbose():
                import traceback

                traceback.print_exc()
            if isinstance(error, OSError) and error.filename and not isinstance(error, McuError):
                tell("error", f"Cannot use {error.filename}: {error.strerror}. Check the path.")
                return 2
            if isinstance(error, McuError | OSError):
                tell("error", str(error))
                return 1 if isinstance(error, AccuracyError) else 2
            if is_out_of_memory(error):
                tell("error", str(too_large_for_memory([])))
                return 2
            cause = f"{type(error).__name__}: {error}"
            tell("error", f"mcuflow itself failed ({cause}). Please report it, with --verbose.")
            return 3
    return 0


def main() -> None:
    # Unwinding stops simulators and removes half-written files.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    sys.exit(run_command(sys.argv[1:]))
