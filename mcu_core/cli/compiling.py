"""`mcu compile`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mcu_core.base.upstream_logs import upstream_logs_hidden
from mcu_core.cli import arguments as args
from mcu_core.cli import output

if TYPE_CHECKING:
    from mcu_core.compiler.pipeline import Pipeline
    from mcu_core.runtime.build import Build


def compile_model(
    model: args.Model,
    target: Annotated[
        str, typer.Option(help="A core, an NPU or a chip (see `mcu list`), or a chip's TOML file.")
    ],
    out: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="The build's folder.")],
    calibration: args.Calibration = None,
    backend: Annotated[str | None, typer.Option(help="By default, the target's own.")] = None,
    channels_last: args.ChannelsLast = False,
    name: Annotated[str, typer.Option(help="The prefix of the C symbols.")] = "model",
    option: args.Options = None,
    preprocess: args.Preprocess = None,
    as_json: args.Json = False,
    verbose: args.Verbose = False,
    state: args.State = None,
    constant: args.Constants = None,
    stream: args.StreamText = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail if the build is inaccurate.")
    ] = False,
    dump_graphs: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the integer graph after each pass.")
    ] = None,
    subset: args.Subset = None,
    seed: args.Seed = 0,
) -> None:
    """Compile a model into a build's folder."""
    from mcu_core.storage.builds import check_destination

    flags = {"strict": strict, "dump_graphs": dump_graphs}
    options = args.key_values(option) | {key: value for key, value in flags.items() if value}
    check_destination(out)
    data = (calibration, preprocess, subset, seed)
    pipeline = open_pipeline(
        model, target, options, data, channels_last, state, constant, stream, backend, name
    )
    build = build_with_progress(pipeline)
    build.save(out)
    if as_json:
        output.print_json(_describe(build, out))
    else:
        _summarise(build, out)


def open_pipeline(
    model: str,
    target: str,
    options: Mapping[str, Any],
    data: tuple[Path | None, str | None, int | None, int],
    channels_last: bool,
    state: list[str] | None,
    constant: list[str] | None,
    stream: str | None,
    backend: str | None = None,
    name: str = "model",
) -> Pipeline:
    """From a command's arguments. `data` is --calibration, --preprocess, --subset and --seed."""
    from mcu_core.base.errors import McuError, warn
    from mcu_core.cli.model_files import load_model
    from mcu_core.compiler.configuration import configure
    from mcu_core.compiler.pipeline import Pipeline
    from mcu_core.data.calibration import CalibrationFiles
    from mcu_core.data.sources import open_source

    # Everything that can be refused without torch is refused first.
    window, constants = args.parse_stream(stream), args.parse_numbers(constant)
    configure(target, backend, name, options)
    calibration, preprocess, subset, seed = data
    source = open_source(calibration, warn) if calibration else None

    with output.progress("Loading the model", None), upstream_logs_hidden():
        module, example = load_model(model)
        if example is None and not isinstance(module, Path):
            if source is None:
                raise McuError("Pass --calibration DATA, with 100 or more typical inputs.")
            from mcu_core.data.example import example_from

            example = example_from(source, module, preprocess)
    if channels_last and example is not None:
        example = _channels_last(example)
    return Pipeline(
        module,
        example,
        target,
        CalibrationFiles(source, preprocess, subset, seed) if source else None,
        backend,
        name,
        options,
        state=args.key_values(state),
        constants=constants,
        stream=window,
        channels_last=channels_last,
    )


def _channels_last(example: Any) -> Any:
    import torch

    from mcu_core.model.signature import Structure

    structure = Structure.of(example)
    tensors = map(torch.as_tensor, structure.flatten(example))
    return structure.rebuild(
        x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x for x in tensors
    )


def build_with_progress(pipeline: Pipeline) -> Build:
    with output.tasks() as show:
        pipeline.context.diagnostics.on_progress = show
        return pipeline.build


def _describe(build: Build, folder: Path) -> dict[str, Any]:
    return {
        "folder": folder,
        "name": build.name,
        "target": build.target.name,
        "backend": build.backend,
        "options": build.options,
        "inputs": build.inputs,
        "outputs": build.outputs,
        "artifacts": {artifact.kind: list(artifact.files) for artifact in build.artifacts},
        "fallbacks": build.fallbacks,
        "warnings": build.warnings,
        "findings": build.findings,
    }


def _summarise(build: Build, folder: Path) -> None:
    output.say(f"Compiled '{build.name}' for {build.target.name} ({build.backend} backend)", "bold")
    output.table(
        ("", "name", "shape", "dim order", "stored as", "scale", "zero point"),
        (
            (
                side,
                s.name,
                s.shape,
                s.dim_order,
                s.storage,
                s.scale,
                s.zero_point if s.scale else None,
            )
            for side, specs in (("input", build.inputs), ("output", build.outputs))
            for s in specs
        ),
    )
    output.table(
        ("artifact", "operator", "reason", "source"),
        ((each.artifact, each.operator, each.reason, each.source) for each in build.fallbacks),
        "In float, or off the NPU",
    )
    output.findings(build.described_findings())
    paths = (path for artifact in build.artifacts for path in artifact.files)
    entries = dict.fromkeys("".join(path.partition("/")[:2]) for path in paths)
    output.facts([("fallbacks", len(build.fallbacks) or "none"), (str(folder), " ".join(entries))])
    output.say("Next: `mcu evaluate` says whether it is right, and `mcu profile` what it costs.")
