"""What the Cortex-M benchmarks share: one integer graph, profiled on each core and backend."""

import argparse
import os
import statistics
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from mcu_core.compiler.pipeline import build_graph
from mcu_core.ir.storage import KIND, graph_artifact, load_graph
from mcu_core.model.artifacts import Artifact

CORES = ("cortex-m55", "cortex-m4", "cortex-m3")


def parser(description, names, cores=CORES):
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--model", nargs="+", choices=names, default=names, metavar="NAME")
    result.add_argument("--target", nargs="+", choices=cores, default=cores)
    result.add_argument("--optimize", choices=("speed", "size"), default="speed")
    result.add_argument("--layers", action="store_true", help="also print every layer")
    result.add_argument("--no-cycles", action="store_true", help="skip the slow cycle estimates")
    result.add_argument(
        "--graphs", type=Path, help="keep integer graphs here, and reuse them without quantizing"
    )
    return result


def has_cmsis_nn():
    return bool(os.environ.get("MCU_CMSIS_NN"))


def integer_graph(name, lower, folder):
    """The result of `lower(name)`, which is the same for every core and for both backends."""
    if folder is None:
        return lower(name)
    home = folder / name
    if not home.is_dir():
        for path, data in graph_artifact(lower(name)).files.items():
            (home / path).parent.mkdir(parents=True, exist_ok=True)
            (home / path).write_bytes(data)
    files = {path.relative_to(home).as_posix(): path.read_bytes() for path in home.glob("*/*")}
    return load_graph(Artifact(KIND, files, (), ()))


def profile(graph, target, arguments, backend=None):
    build = build_graph(graph, target, backend, options={"optimize": arguments.optimize})
    return build.profile("qemu", {"cycles": not arguments.no_cycles})


class Ratio(float):
    def __str__(self):
        return f"{self:.2f}"


def ratio(numerator, denominator):
    return Ratio(numerator / denominator) if numerator and denominator else None


def print_table(title, headings, rows, *, means=False):
    """As Markdown. `means` adds the geometric mean of each column of ratios."""
    columns = list(zip(*rows, strict=True))
    if means:
        ratios = [[x for x in column if isinstance(x, Ratio)] for column in columns[1:]]
        last = [Ratio(statistics.geometric_mean(each)) if each else None for each in ratios]
        rows = [*rows, ["geometric mean", *last]]
    table = Table(box=box.MARKDOWN)
    shown = [i for i, column in enumerate(columns) if any(x is not None for x in column)]
    for index in shown:
        text = any(isinstance(x, str) for x in columns[index])
        table.add_column(headings[index], justify="left" if text else "right")
    for row in rows:
        table.add_row(*(_cell(row[index]) for index in shown))
    console = Console(width=200, markup=False, highlight=False)
    console.print(title, table)


def _cell(value):
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def print_layers(title, measured):
    headings = [
        "layer",
        "kernel",
        "MACs",
        "instructions",
        "per MAC",
        "est. cycles",
        "arena",
        "flash",
    ]
    rows = [
        [
            *(layer.name, layer.kernel, layer.macs or None, layer.instructions),
            ratio(layer.instructions, layer.macs),
            *(layer.estimated_cycles, layer.arena_bytes, layer.flash_bytes),
        ]
        for layer in measured.layers
    ]
    print_table(title, headings, rows)
