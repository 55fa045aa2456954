"""The outcome of comparing runs. It keeps the figures, so thresholds can change afterwards."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from mcu_core.base import limits
from mcu_core.base.errors import DataError, McuError, unknown_name
from mcu_core.results.comparisons import KINDS, Comparison, Values
from mcu_core.results.runs import Location
from mcu_core.storage import atomic

Aggregation: TypeAlias = Literal["per_sample", "average"]
Pair: TypeAlias = tuple[str, str]  # the runner under test, and the reference
# One comparison for all outputs, or one for each by name, with "" as the default.
Thresholds: TypeAlias = Comparison | Mapping[str, Comparison]

FORMAT_VERSION = 1


def by_output(thresholds: Thresholds) -> Mapping[str, Comparison]:
    mapping = {"": thresholds} if isinstance(thresholds, Comparison) else thresholds
    if len({comparison.name for comparison in mapping.values()}) != 1:
        raise McuError("Thresholds for several outputs must all be of one comparison.")
    return mapping


def name_of(thresholds: Thresholds) -> str:
    return next(iter(by_output(thresholds).values())).name


def check_output_names(thresholds: Thresholds, names: Sequence[str]) -> None:
    for name in by_output(thresholds):
        if name and name not in names:
            raise McuError(unknown_name("output", name, names))


def check_aggregation(aggregation: str) -> None:
    if aggregation not in get_args(Aggregation):
        raise McuError(unknown_name("aggregation", aggregation, get_args(Aggregation)))


@dataclass(slots=True)
class OutputResult:
    """One output's figures and threshold, or the `reason` why it could not be compared."""

    values: Values
    threshold: Comparison
    reason: str | None = None

    @property
    def failure(self) -> str | None:
        return self.reason or self.threshold.miss(self.values)

    def __bool__(self) -> bool:
        return self.failure is None


class Stats(NamedTuple):
    matched: int
    mismatched: int
    total: int


@dataclass
class AccuracyResult:
    """One comparison: runner pairs to a list of iterations, each output names to results.

    Where a method takes a pair, the default is the first.
    """

    name: str
    pairs: dict[Pair, list[dict[str, OutputResult]]] = field(default_factory=dict)
    aggregation: Aggregation = "per_sample"

    def __getitem__(self, pair: Pair) -> list[dict[str, OutputResult]]:
        return self.pairs[pair]

    def __bool__(self) -> bool:
        """False also when nothing was compared."""
        return bool(self.output_names()) and not any(map(self.failures, self.pairs))

    def _iterations(self, pair: Pair | None) -> list[dict[str, OutputResult]]:
        return self.pairs[pair] if pair else next(iter(self.pairs.values()), [])

    def _columns(self, pair: Pair | None) -> dict[str, list[OutputResult]]:
        columns: dict[str, list[OutputResult]] = {}
        for iteration in self._iterations(pair):
            for name, result in iteration.items():
                columns.setdefault(name, []).append(result)
        return columns

    def stats(self, pair: Pair | None = None) -> Stats:
        """Counts iterations, whatever the aggregation."""
        iterations = self._iterations(pair)
        matched = sum(all(iteration.values()) for iteration in iterations)
        return Stats(matched, len(iterations) - matched, len(iterations))

    def output_names(self) -> list[str]:
        return list(dict.fromkeys(name for pair in self.pairs for name in self._columns(pair)))

    def average_results(self, pair: Pair | None = None) -> dict[str, OutputResult]:
        """Each output's mean figures. A NaN, or an iteration that was not compared, fails."""
        return {name: _merge(column, "average") for name, column in self._columns(pair).items()}

    def describe_average(self, pair: Pair | None = None) -> dict[str, tuple[str, bool]]:
        """For each output, a line of text and whether it passes."""
        described = {}
        for name, result in self.average_results(pair).items():
            figures = ", ".join(f"{key} {value:.4g}" for key, value in result.values.items())
            line = f"{figures or self.name}: {result.failure or 'passed'}"
            described[name] = (line, bool(result))
        return described

    def failures(self, pair: Pair | None = None) -> dict[str, str]:
        """For each failing output, why, and the threshold at which every iteration would pass."""
        how = "average" if self.aggregation == "average" else "worst"
        merged = {name: _merge(column, how) for name, column in self._columns(pair).items()}
        return {name: failure for name, result in merged.items() if (failure := result.failure)}

    def reevaluate(
        self, thresholds: Thresholds, aggregation: Aggregation | None = None
    ) -> AccuracyResult:
        """Applies new thresholds in place. An output that they do not name keeps its own."""
        if name_of(thresholds) != self.name:
            raise McuError(f"These results measure {self.name}, not {name_of(thresholds)}.")
        check_output_names(thresholds, self.output_names())
        check_aggregation(aggregation or self.aggregation)
        mapping = by_output(thresholds)
        for pair in self.pairs:
            for name, column in self._columns(pair).items():
                for result in column:
                    result.threshold = mapping.get(name) or mapping.get("") or result.threshold
        self.aggregation = aggregation or self.aggregation
        return self


def _merge(column: Sequence[OutputResult], how: str) -> OutputResult:
    threshold = column[0].threshold
    for index, result in enumerate(column):
        if result.reason:
            return OutputResult({}, threshold, f"iteration {index}: {result.reason}")
    return OutputResult(getattr(threshold, how)([result.values for result in column]), threshold)


class AccuracyResults(list[AccuracyResult]):
    """One result for each comparison. True only if all are."""

    def __bool__(self) -> bool:
        return len(self) > 0 and all(self)

    def output_names(self) -> list[str]:
        return list(dict.fromkeys(name for result in self for name in result.output_names()))

    def reevaluate(
        self, thresholds: Thresholds | Iterable[Thresholds], aggregation: Aggregation | None = None
    ) -> AccuracyResults:
        """Keeps, in place, the comparisons that the thresholds select, and checks them again."""
        each = [thresholds] if isinstance(thresholds, Comparison | Mapping) else list(thresholds)
        selected = {name_of(threshold): threshold for threshold in each}
        saved = [result.name for result in self]
        if missing := [name for name in selected if name not in saved]:
            raise McuError(f"These results hold {', '.join(saved)}, and no {missing[0]}.")
        kept = [result for result in self if result.name in selected]
        self[:] = [result.reevaluate(selected[result.name], aggregation) for result in kept]
        return self

    def save(self, path: Location) -> None:
        def plain(value: Any) -> Any:
            fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
            if isinstance(value, AccuracyResult):
                return fields | {"pairs": list(value.pairs.items())}
            return fields | (
                {"kind": type(value).__name__} if isinstance(value, Comparison) else {}
            )

        document = {"format": "mcuflow-accuracy", "format_version": FORMAT_VERSION, "results": self}
        atomic.write_text(Path(path), json.dumps(document, default=plain))

    @classmethod
    def load(cls, path: Location) -> AccuracyResults:
        try:
            size = Path(path).stat().st_size
            limits.check_size(str(path), size, limits.MAX_DATA_BYTES, DataError, "Split the run.")
            document = json.loads(Path(path).read_bytes())
            if document["format_version"] > FORMAT_VERSION:
                raise DataError(f"{path} has a newer format version. Upgrade mcuflow.")
            results = cls(map(_decode_result, document["results"]))
            for result in results:  # Figures of the wrong kind show here, and not later.
                if result.aggregation not in get_args(Aggregation):
                    raise ValueError(result.aggregation)
                bool(result)
        except OSError as error:
            raise DataError(f"Cannot read {path}: {error.strerror}.") from None
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            raise DataError(f"{path} does not hold accuracy results. Compare again.") from None
        return results


def _decode_result(record: dict[str, Any]) -> AccuracyResult:
    def output(entry: dict[str, Any]) -> OutputResult:
        threshold = KINDS[entry["threshold"].pop("kind")](**entry["threshold"])
        values = entry["values"]
        if "front" in values:
            values["front"] = tuple(map(tuple, values["front"]))
        return OutputResult(values, threshold, entry["reason"])

    pairs = {
        (first, second): [{name: output(e) for name, e in each.items()} for each in iterations]
        for (first, second), iterations in record["pairs"]
    }
    return AccuracyResult(record["name"], pairs, record["aggregation"])
