"""Compares two runs, one iteration at a time."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.base.errors import DataError
from mcu_core.results.accuracy import (
    AccuracyResult,
    AccuracyResults,
    Aggregation,
    OutputResult,
    Pair,
    Thresholds,
    by_output,
    check_aggregation,
    check_output_names,
    name_of,
)
from mcu_core.results.comparisons import Comparison, Tolerance
from mcu_core.results.iteration import IterationResult
from mcu_core.results.runs import RunResults

Run = RunResults | Iterable[RunResults]
_Runners = dict[str, IterationResult]


def compare(
    outputs: Run,
    references: Run | None = None,
    comparisons: Thresholds | Sequence[Thresholds] = (),
    aggregation: Aggregation = "per_sample",
    scales: Mapping[str, float | None] | None = None,
) -> AccuracyResults:
    """Compares each runner in `outputs` with its namesake in `references`, or else their first.

    Without `references`, the last runner is the reference for the others. A run is RunResults,
    or a stream of them. `scales` gives each output's quantization step.
    """
    check_aggregation(aggregation)
    wanted = list(comparisons) if isinstance(comparisons, Sequence) else [comparisons]
    wanted = wanted or [Tolerance()]
    results = AccuracyResults(AccuracyResult(name_of(each), {}, aggregation) for each in wanted)
    pairs: list[Pair] = []
    names: dict[str, None] = {}
    for tested, expected in _side_by_side(outputs, references):
        pairs = pairs or _pair_up(tested, expected, references is None)
        for pair in pairs:
            if pair[0] not in tested and pair[1] not in expected:
                continue
            matched = _match_outputs(tested.get(pair[0]), expected.get(pair[1]))
            names.update(dict.fromkeys(matched))
            for result, thresholds in zip(results, map(by_output, wanted), strict=True):
                iteration = {
                    name: _check(arrays, comparison, (scales or {}).get(name))
                    for name, arrays in matched.items()
                    if (comparison := thresholds.get(name) or thresholds.get(""))
                }
                result.pairs.setdefault(pair, []).append(iteration)
    if not names:
        raise DataError("There are no outputs to compare. Give results with at least one.")
    for each in wanted:
        check_output_names(each, list(names))
    return results


def _iterations(run: Run) -> Iterator[_Runners]:
    for results in [run] if isinstance(run, RunResults) else run:
        for single in results.split():
            runners: _Runners = {}
            for position, (name, iterations) in enumerate(single):
                repeats = single.keys()[:position].count(name)
                for iteration in iterations:
                    runners[f"{name} ({repeats + 1})" if repeats else name] = iteration
            yield runners


def _side_by_side(outputs: Run, references: Run | None) -> Iterator[tuple[_Runners, _Runners]]:
    if references is None:
        return ((runners, runners) for runners in _iterations(outputs))
    ended: _Runners = {}
    return itertools.zip_longest(_iterations(outputs), _iterations(references), fillvalue=ended)


def _pair_up(tested: _Runners, expected: _Runners, within_one_run: bool) -> list[Pair]:
    if within_one_run:
        *others, reference = tested
        if not others:
            raise DataError("These results hold one runner. Give others to compare them with.")
        return [(name, reference) for name in others]
    if not tested or not expected:
        raise DataError("One of the runs has no iterations, so there is nothing to compare.")
    return [(name, name if name in expected else next(iter(expected))) for name in tested]


def _match_outputs(
    tested: IterationResult | None, expected: IterationResult | None
) -> dict[str, tuple[Array, Array] | str]:
    """Both arrays of each output, or why there are not two. Lone outputs match by any name."""
    if tested is None or expected is None:
        side = "run under test" if tested is None else "reference"
        return dict.fromkeys(tested or expected or (), f"the {side} has fewer iterations")
    if len(tested) == len(expected) == 1:
        return {next(iter(tested)): (*tested.values(), *expected.values())}  # type: ignore[dict-item]
    return {
        name: (tested[name], expected[name])
        if name in tested and name in expected
        else f"only the {'run under test' if name in tested else 'reference'} has this output"
        for name in dict.fromkeys([*tested, *expected])
    }


def _obstacle(output: Array, reference: Array) -> str | None:
    if output.shape != reference.shape:
        return f"shape {output.shape} differs from the reference's {reference.shape}"
    for side, values in (("output", output), ("reference", reference)):
        if values.dtype.kind not in "fiub" or not values.size:
            return f"the {side} holds no real numbers"
        if not np.isfinite(values).all():
            return f"the {side} holds {'NaN' if np.isnan(values).any() else 'infinity'}"
    return None


def _check(
    arrays: tuple[Array, Array] | str, comparison: Comparison, scale: float | None
) -> OutputResult:
    if isinstance(arrays, str):
        return OutputResult({}, comparison, arrays)
    if reason := _obstacle(*arrays):
        return OutputResult({}, comparison, reason)
    if all(array.dtype.kind != "f" for array in arrays):
        scale = 1.0
    output, reference = (array.astype(np.float64) for array in arrays)
    return OutputResult(comparison.measure(output, reference, scale), comparison)
