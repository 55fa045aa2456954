"""`mcu run`, `mcu profile` and `mcu disassemble`."""

from __future__ import annotations

from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mcu_core.base.errors import McuError
from mcu_core.cli import arguments as args
from mcu_core.cli import output

if TYPE_CHECKING:
    from mcu_core.runtime.build import Build
    from mcu_core.stages.simulation import Profile

_SHOWN_SAMPLES = 5


def run(
    folder: args.Folder,
    inputs: args.Inputs,
    simulator: Annotated[
        list[str] | None,
        typer.Option(help="Repeat it to check that they agree. `float` is the float model."),
    ] = None,
    save: Annotated[
        str | None, typer.Option(help="results.json, or FOLDER/ for a file an iteration.")
    ] = None,
    option: args.Options = None,
    preprocess: args.Preprocess = None,
    subset: args.Subset = None,
    seed: args.Seed = 0,
    jobs: args.Jobs = 1,
    as_json: args.Json = False,
    verbose: args.Verbose = False,
    scheduler: args.Scheduler = None,
) -> None:
    """Run samples on one or more simulators."""
    import numpy as np

    from mcu_core import ResultWriter, RunResults, load
    from mcu_core.runtime.cluster import cluster_executor
    from mcu_core.runtime.execution import GRAPHS, promised_equal, run_samples

    build = load(folder)
    dataset = args.open_data(inputs, build, preprocess, subset, seed)
    options = _simulators_with_options(build, simulator, args.key_values(option))
    simulated = [name for name in options if name not in GRAPHS]
    equal = promised_equal(build, simulated)
    shown, differing = [], dict.fromkeys(equal[1:], 0)
    with ExitStack() as stack:
        cluster = stack.enter_context(cluster_executor(scheduler))
        writer = stack.enter_context(ResultWriter(save)) if save else None
        advance = stack.enter_context(output.progress("Running", len(dataset)))
        runs = [
            stack.enter_context(closing(run_samples(build, dataset, name, own, jobs, cluster)))
            for name, own in options.items()
        ]
        for index, row in enumerate(zip(*runs, strict=True)):
            results = dict(zip(options, row, strict=True))
            if writer:
                writer.append(RunResults({name: [each] for name, each in results.items()}))
            if index < _SHOWN_SAMPLES:
                shown.append({name: dict(each) for name, each in results.items()})
            for name in differing:
                pairs = zip(results[name].values(), results[equal[0]].values(), strict=True)
                differing[name] += not all(np.array_equal(*pair) for pair in pairs)
            advance()
    if as_json:
        summary = {"simulators": list(options), "samples": len(dataset), "saved": save}
        output.print_json(summary | {"differing_samples": differing, "first_outputs": shown})
    else:
        output.say(f"Ran {len(dataset):,} sample(s) on {', '.join(options)}", "bold")
        output.table(
            ("sample", "simulator", "output", "values"),
            (
                (index, name, key, _preview(values))
                for index, results in enumerate(shown)
                for name, each in results.items()
                for key, values in each.items()
            ),
        )
        for name, count in differing.items():
            how = f"differs on {count:,} sample(s) from" if count else "gives the same bytes as"
            output.verdict(not count, f"{name} {how} {equal[0]}")
        output.say(f"Saved to {save}" if save else "Pass --save to keep every output.")
    raise typer.Exit(int(any(differing.values())))


def _preview(values: Any) -> str:
    numbers = " ".join(f"{value:.4g}" for value in values.ravel()[:10].tolist())
    return f"{numbers} ... shape {values.shape}" if values.size > 10 else numbers


def _simulators_with_options(
    build: Build, names: list[str] | None, given: dict[str, str]
) -> dict[str, dict[str, Any]]:
    from mcu_core.base.options import NoOptions, share_options
    from mcu_core.runtime.execution import GRAPHS
    from mcu_core.stages.registry import registry

    known = registry().simulators
    chosen = names or [build.choose_simulator(None, given)]
    declared = {name: NoOptions if name in GRAPHS else known[name].Options for name in chosen}
    return share_options(declared, given)[0]


def profile(
    folder: args.Folder,
    simulator: args.SimulatorName = None,
    option: args.Options = None,
    as_json: args.Json = False,
    verbose: args.Verbose = False,
) -> None:
    """Measure instructions, RAM and flash, in total and for each layer."""
    from mcu_core import load
    from mcu_core.base.strict_json import json_ready

    build = load(folder)
    with output.progress("Profiling", None):
        measured = build.profile(simulator, args.key_values(option))
    if as_json:
        more = {"ram_bytes": measured.ram_bytes, "findings": build.findings}
        output.print_json(json_ready(measured) | more)
        return
    output.table(
        ("layer", "type and shape", "operator", "kernel", "MACs", "instructions", "est. cycles",
         "cycles", "RAM", "flash"),
        (
            (x.name, build.describe_layer(x.name, x.modules), x.operator, x.kernel, x.macs or None,
             x.instructions, x.estimated_cycles, x.cycles, x.arena_bytes, x.flash_bytes)
            for x in measured.whole_layers
        ),
        f"{build.target.name}: the {measured.artifact} artifact on {measured.simulator}",
    )  # fmt: skip
    output.findings(build.described_findings())
    show_costs(measured)


def show_costs(measured: Profile) -> None:
    output.facts(measured.summary().items())
    for note in measured.notes:
        output.say(note, "dim")


def disassemble(
    folder: args.Folder, simulator: args.SimulatorName = None, verbose: args.Verbose = False
) -> None:
    """Print an NPU's command stream, or a core's machine code."""
    from mcu_core import load
    from mcu_core.stages.registry import registry

    build, known = load(folder), registry().simulators
    for candidate in [known[simulator]] if simulator else known.values():
        if not candidate.why_not(build) and (listing := candidate.disassemble(build)):
            print(listing)
            return
    raise McuError(
        f"{simulator or 'This machine'} cannot list this build's code. See `mcu doctor`."
    )
