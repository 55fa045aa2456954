"""`mcu compare`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mcu_core.base.errors import McuError, unknown_name
from mcu_core.cli import arguments as args
from mcu_core.cli import output

if TYPE_CHECKING:
    from mcu_core.model.memory_format import TensorSpec
    from mcu_core.results.accuracy import AccuracyResults, Aggregation, Thresholds

_FILES = "results, a .npy, a .npz, or a .bin dump"


def _limit(help: str) -> Any:
    return typer.Option(metavar="[OUTPUT:]VALUE", help=help)


def compare(
    first: Annotated[Path, typer.Argument(metavar="A", help=f"Under test: {_FILES}.")],
    second: Annotated[
        Path | None, typer.Argument(metavar="B", help="The reference. By default A's last runner.")
    ] = None,
    atol: Annotated[list[str] | None, _limit("Absolute tolerance; 1e-5 by default.")] = None,
    rtol: Annotated[list[str] | None, _limit("Relative tolerance; 1e-5 by default.")] = None,
    steps: Annotated[list[str] | None, _limit("Quantization steps; needs --build.")] = None,
    metric: Annotated[
        list[str] | None, typer.Option(metavar="[OUTPUT:]NAME=MARK", help="A metric's pass mark.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(min=1, help="The k best indices must match.")] = None,
    average: Annotated[
        bool, typer.Option("--average", help="Judge the mean over samples, not each.")
    ] = False,
    build: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The build that decodes dumps.")
    ] = None,
    artifact: Annotated[
        str | None, typer.Option(help="The artifact that a dump came from.")
    ] = None,
    save: Annotated[Path | None, typer.Option(help="Keep the figures, for --reevaluate.")] = None,
    reevaluate: Annotated[
        bool, typer.Option("--reevaluate", help="A holds saved figures: apply new thresholds.")
    ] = False,
    as_json: args.Json = False,
    verbose: args.Verbose = False,
) -> None:
    """Compare two sets of outputs."""
    import mcu_core as mcu
    from mcu_core.results.dumps import open_runs

    thresholds = _thresholds(atol or [], rtol or [], steps or [], metric or [], top_k)
    aggregation: Aggregation = "average" if average else "per_sample"
    if save and save.exists():
        _check_replaceable(save)
    if reevaluate:
        results = mcu.AccuracyResults.load(first)
        if thresholds:
            results.reevaluate(thresholds)
        for result in results:
            result.aggregation = aggregation
    else:
        specs = _outputs(build, artifact) if build else None
        tested, *references = open_runs([first, *filter(None, [second])], specs)
        scales = {spec.name: spec.scale for spec in specs or ()}
        reference = references[0] if references else None
        results = mcu.compare(tested, reference, thresholds, aggregation, scales)
    if save:
        results.save(save)
    _show(results, as_json)
    raise typer.Exit(int(not results))


def _check_replaceable(path: Path) -> None:
    from mcu_core import AccuracyResults

    try:
        AccuracyResults.load(path)
    except McuError:
        raise McuError(f"{path} exists and holds something else. Choose another name.") from None


def _outputs(folder: Path, kind: str | None) -> tuple[TensorSpec, ...]:
    from mcu_core import load

    build = load(folder)
    runnable = {each.kind: each.outputs for each in build.artifacts if each.outputs}
    if kind and kind not in runnable:
        raise McuError(unknown_name("artifact", kind, runnable))
    return runnable[kind] if kind else build.outputs


def _by_output(texts: list[str]) -> dict[str, float]:
    numbers = {}
    for text in texts:
        name, _, number = text.rpartition(":")
        try:
            numbers[name] = float(number)
        except ValueError:
            raise McuError(f"'{number}' is not a number. Write VALUE or OUTPUT:VALUE.") from None
    return numbers


def _thresholds(
    atol: list[str], rtol: list[str], steps: list[str], metrics: list[str], top_k: int | None
) -> list[Thresholds]:
    from mcu_core import Metric, Steps, Tolerance, TopK

    def each(texts: list[str], make: Callable[[float], Any]) -> Thresholds:
        return {name: make(value) for name, value in _by_output(texts).items()}

    found: list[Thresholds] = []
    if atol or rtol:
        default = Tolerance()
        absolute, relative = (
            {"": default.atol} | _by_output(atol),
            {"": default.rtol} | _by_output(rtol),
        )
        found.append(
            {
                name: Tolerance(absolute.get(name, absolute[""]), relative.get(name, relative[""]))
                for name in absolute | relative
            }
        )
    if steps:
        found.append(each(steps, Steps))
    marks: dict[str, list[str]] = {}
    for key, mark in args.key_values(metrics).items():
        name, _, metric = key.rpartition(":")
        marks.setdefault(metric, []).append(f"{name}:{mark}")
    found += [each(texts, partial(Metric, metric)) for metric, texts in marks.items()]
    return [*found, TopK(top_k)] if top_k else found


def _show(results: AccuracyResults, as_json: bool) -> None:
    rows: list[dict[str, Any]] = [
        {
            "comparison": result.name,
            "runner": pair[0],
            "reference": pair[1],
            "aggregation": result.aggregation,
            **result.stats(pair)._asdict(),
            "average": {name: each.values for name, each in result.average_results(pair).items()},
            "failures": result.failures(pair),
        }
        for result in results
        for pair in result.pairs
    ]
    if as_json:
        output.print_json({"passed": bool(results), "comparisons": rows})
        return
    for row in rows:
        line = (
            "{runner} against {reference}, by {comparison}: {matched:,} of {total:,} samples match"
        )
        output.verdict(not row["failures"], line.format(**row))
        for name, values in row["average"].items():
            means = ", ".join(f"mean {key} {value:.4g}" for key, value in values.items())
            output.say(f"  {name}: {row['failures'].get(name, means)}")
