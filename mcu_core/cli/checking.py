"""`mcu evaluate`, `mcu debug` and `mcu report`."""

from pathlib import Path
from typing import Annotated

import typer

from mcu_core.cli import arguments as args
from mcu_core.cli import output


def evaluate(
    folder: args.Folder,
    more_evaluators: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    data: args.Data = None,
    evaluator: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME...", help="By default numerical, topk and footprint, if they apply."
        ),
    ] = None,
    simulator: args.SimulatorName = None,
    option: args.Options = None,
    preprocess: args.Preprocess = None,
    subset: args.Subset = None,
    seed: args.Seed = 0,
    jobs: args.Jobs = 1,
    as_json: args.Json = False,
    verbose: args.Verbose = False,
    scheduler: args.Scheduler = None,
) -> None:
    """Say whether a build is right and fits, with evaluators chosen by name."""
    import mcu_core as mcu
    from mcu_core.base.strict_json import json_ready
    from mcu_core.runtime.cluster import cluster_executor

    build = mcu.load(folder)
    dataset = args.open_data(data, build, preprocess, subset, seed) if data else None
    names = [*(evaluator or ()), *(more_evaluators or ())]
    options = args.key_values(option)
    with (
        cluster_executor(scheduler) as cluster,
        output.progress("Evaluating", len(dataset) if dataset else None) as advance,
    ):
        evaluations = mcu.evaluate(
            build, dataset, names, simulator, options, jobs, cluster, advance
        )
    passed = all(evaluations)
    if as_json:
        results = {
            each.evaluator: json_ready(each) | {"passed": each.passed} for each in evaluations
        }
        output.print_json({"passed": passed, "evaluations": results})
    else:
        for each in evaluations:
            output.verdict(
                each.passed, each.evaluator + (f" on {each.simulator}" * bool(each.simulator))
            )
            output.facts(each.summary.items())
            for failure in each.failures:
                output.say(f"  {failure}", "red")
    raise typer.Exit(int(not passed))


def debug(
    folder: args.Folder,
    inputs: args.Inputs,
    simulator: args.SimulatorName = None,
    samples: Annotated[int, typer.Option(min=1, help="How many of the first samples to use.")] = 16,
    out: Annotated[
        Path | None, typer.Option("-o", "--output", help="Where reports go. By default DIR/debug.")
    ] = None,
    option: args.Options = None,
    preprocess: args.Preprocess = None,
    as_json: args.Json = False,
    verbose: args.Verbose = False,
) -> None:
    """Compare every layer with the float model, and name the first at fault."""
    import mcu_core as mcu
    from mcu_core.evaluators.trial import baseline_note

    build = mcu.load(folder)
    dataset = args.open_data(inputs, build, preprocess)
    with output.progress("Tracing layers", None):
        result = mcu.debug_build(build, dataset, simulator, args.key_values(option), samples)
        written = result.save(out or folder / "debug")
    if as_json:
        output.print_json(result.summary() | {"folder": written, "layers": result.rows})
    else:
        output.table(
            ("layer", "type and shape", "operator", "error", "alone", "saturated", "lowering",
             "kernel", "note"),
            (
                (row.name, build.describe_layer(row.name, row.modules), row.operator, row.distance,
                 row.isolated_distance, row.overflow, row.lowering_steps, row.kernel_mismatches,
                 row.reason)
                for row in result.rows
            ),
            f"{result.samples} sample(s) on {result.simulator}",
        )  # fmt: skip
        output.say(
            "error, alone: relative distance from float, accumulated and in isolation. lowering: "
            "steps from the quantized graph. kernel: values unlike the reference's.",
            "dim",
        )
        output.table(
            ("layer", "type and shape", "cause", "distance", "share"),
            (
                (x.layer, build.describe_layer(x.layer, x.modules), x.what, x.distance,
                 f"{x.share:.0%}")
                for x in result.causes[:8]
            ),
            "What costs the outputs most",
        )  # fmt: skip
        if result.compared_with == "reference":
            output.say(f"Compared with {baseline_note(result.simulator)}.")
        for line in result.failures or ["the outputs meet every mark"]:
            output.verdict(result.passed, line)
        if result.finding:
            output.say(str(result.finding))
        output.say(f"Wrote {written}")
        if (written / "reproducer").is_dir():
            output.say(f"The failing kernel as a test: pytest '{written / 'reproducer'}'")
    raise typer.Exit(int(not result.passed))


def report(
    folder: args.Folder,
    data: args.Data = None,
    out: Annotated[
        Path | None, typer.Option("-o", "--output", help="By default DIR/report.html.")
    ] = None,
    simulator: args.SimulatorName = None,
    option: args.Options = None,
    preprocess: args.Preprocess = None,
    subset: args.Subset = None,
    seed: args.Seed = 0,
    jobs: args.Jobs = 1,
    as_json: args.Json = False,
    verbose: args.Verbose = False,
    scheduler: args.Scheduler = None,
) -> None:
    """Write one HTML page: verdict, accuracy, error and cost by layer, arena and fallbacks."""
    import mcu_core as mcu
    from mcu_core.report import gather, write_page
    from mcu_core.runtime.cluster import cluster_executor

    build = mcu.load(folder)
    dataset = args.open_data(data, build, preprocess, subset, seed) if data else None
    with (
        cluster_executor(scheduler) as cluster,
        output.progress("Measuring", len(dataset) if dataset else None) as advance,
    ):
        found = gather(build, dataset, simulator, args.key_values(option), jobs, advance, cluster)
    page = out or folder / "report.html"
    write_page(found, page)
    if as_json:
        output.print_json({"page": page, "verdict": found.verdict, "failures": found.failures})
    else:
        output.tell(found.verdict, found.headline, stderr=False)
        output.say(f"Wrote {page}")
    raise typer.Exit(int(bool(found.failures)))
