"""`mcu fit`."""

from pathlib import Path
from typing import Annotated

import typer

from mcu_core.cli import arguments as args
from mcu_core.cli import output
from mcu_core.cli.compiling import open_pipeline


def fit(
    model: args.Model,
    target: Annotated[
        list[str] | None, typer.Option(help="A chip, or its TOML file. Repeat it. By default, all.")
    ] = None,
    calibration: args.Calibration = None,
    channels_last: args.ChannelsLast = False,
    option: args.Options = None,
    preprocess: args.Preprocess = None,
    subset: args.Subset = None,
    seed: args.Seed = 0,
    state: args.State = None,
    constant: args.Constants = None,
    stream: args.StreamText = None,
    as_json: args.Json = False,
    verbose: args.Verbose = False,
) -> None:
    """Compare a model, or a build's folder, across chips: whether it fits, RAM, flash and time."""
    from mcu_core import load
    from mcu_core.base.errors import McuError
    from mcu_core.base.options import option_names
    from mcu_core.codegen.options import CodegenOptions
    from mcu_core.compiler.fit import fit as fit_graph
    from mcu_core.ir.storage import KIND, load_graph
    from mcu_core.stages.registry import registry

    known, options = registry(), args.key_values(option)
    targets = [known.targets[name] for name in target or known.chips]
    if cores := [each.name for each in targets if each.chip is None]:
        raise McuError(f"{cores[0]} is no chip, so it has no memories to fit. See `mcu list`.")
    if Path(model).is_dir():
        build = load(model)
        if (artifact := build.artifact(KIND)) is None or build.target.toolchain is None:
            raise McuError(f"{model} was not built for a CPU. Give the model itself.")
        graph, keep_bytes = load_graph(artifact), build.artifact("float-graph") is None
    else:
        # The integer graph is the same for every core, so any of them will do.
        core = next(each.chip.core for each in targets if each.chip)
        data = (calibration, preprocess, subset, seed)
        pipeline = open_pipeline(model, core, options, data, channels_last, state, constant, stream)
        with output.tasks() as show:
            pipeline.context.diagnostics.on_progress = show
            graph, keep_bytes = pipeline.checked, pipeline.context.keep_bytes
    own = {k: v for k, v in options.items() if k.replace("-", "_") in option_names(CodegenOptions)}
    rows = []
    with output.progress("Trying chips", len(targets)) as advance:
        for row in fit_graph(graph, targets, own, keep_bytes):
            rows.append(row)
            advance()
    if as_json:
        output.print_json(rows)
    else:
        output.table(
            ("chip", "core", "MHz", "fits", "RAM", "of", "flash", "of", "est. ms", ""),
            (
                (x.chip, chip.npu or chip.core, chip.clock_mhz, "yes" if x.fits else "no",
                 x.ram_bytes, chip.rams[0].nbytes, x.flash_bytes, chip.flash.nbytes,
                 x.estimated_milliseconds, x.note)
                for x, chip in zip(rows, (each.chip for each in targets), strict=True)
                if chip
            ),
        )  # fmt: skip
        output.say("Times are estimates from cycle models, with no memory stalls.", "dim")
    raise typer.Exit(0 if any(row.fits for row in rows) else 1)
