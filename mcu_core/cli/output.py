"""What the commands print. Results go to stdout, and everything else to stderr."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from mcu_core.base.errors import McuWarning
from mcu_core.base.upstream_logs import is_verbose

_SHOWN_ROWS = 20
_STYLES = {"error": "bold red", "FAIL": "bold red", "warning": "yellow", "PASS": "bold green"}


def _console(stderr: bool = False) -> Console:
    # Names from a user's model are text, never markup. A pipe has no width to wrap at.
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    return console


def say(text: str = "", style: str = "") -> None:
    _console().print(text, style=style, soft_wrap=True)


def tell(label: str, message: str, stderr: bool = True) -> None:
    line = Text.assemble((f"{label}: ", _STYLES.get(label, "bold")), message)
    _console(stderr).print(line, soft_wrap=True)


def verdict(passed: bool, message: str) -> None:
    tell("PASS" if passed else "FAIL", message, stderr=False)


def show_warning(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
    if issubclass(category, McuWarning) or is_verbose():
        tell("warning", str(message))


def print_json(value: Any) -> None:
    from mcu_core.base.strict_json import to_json

    print(to_json(value))


def cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]], title: str = "") -> None:
    """Numbers go to the right. A column with nothing in it is left out."""
    body = list(rows)
    if not body:
        return
    kept = [at for at in range(len(headers)) if any(row[at] not in (None, "") for row in body)]
    grid = Table(box=box.SIMPLE_HEAD, title=title or None, title_justify="left", title_style="bold")
    for at in kept:
        numeric = any(isinstance(row[at], int | float) for row in body)
        grid.add_column(headers[at], justify="right" if numeric else "left", overflow="fold")
    for row in body:
        grid.add_row(*(cell(row[at]) for at in kept))
    _console().print(grid)


def facts(rows: Iterable[tuple[str, Any]]) -> None:
    known = [(label, value) for label, value in rows if value is not None]
    width = max((len(label) for label, _ in known), default=0)
    for label, value in known:
        say(f"  {label:<{width}}  {cell(value)}")


def findings(tables: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
    for title, rows in tables.items():
        headers = list(dict.fromkeys(key for row in rows for key in row))
        table(headers, ([row.get(key) for key in headers] for row in rows[:_SHOWN_ROWS]), title)
        if len(rows) > _SHOWN_ROWS:
            say(f"  ... and {len(rows) - _SHOWN_ROWS:,} more: see --json, or `mcu report`.", "dim")


def _bar() -> Progress:
    console = _console(stderr=True)
    label = TextColumn("{task.description}", markup=False)
    columns = (label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


@contextmanager
def progress(description: str, total: int | None) -> Iterator[Callable[..., None]]:
    """A bar on a terminal. Call the result after each step, perhaps with the next one's name."""
    with _bar() as bar:
        task = bar.add_task(description, total=total)
        yield lambda name=None: bar.update(task, advance=1, description=name)


@contextmanager
def tasks() -> Iterator[Callable[[str, int, int], None]]:
    """One bar for several tasks in turn. Call the result with a name, a count and a total."""
    with _bar() as bar:
        task = bar.add_task("", total=None)
        yield lambda name, done, total: bar.update(
            task, description=name, completed=done, total=total
        )
