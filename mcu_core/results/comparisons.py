"""Ways to compare an output with its reference. Each is a measurement and a threshold on it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import Any

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.base.errors import DataError, McuError, unknown_name
from mcu_core.results import metrics

Values = Mapping[str, Any]


def _passing(value: float, up: bool = True) -> str:
    """Four digits, rounded to the side on which the value still passes."""
    if not math.isfinite(value):
        return str(value)
    rounded = Context(4, ROUND_CEILING if up else ROUND_FLOOR).create_decimal(repr(value))
    return f"{float(rounded):g}"


class Comparison(ABC):
    @property
    @abstractmethod
    def name(self) -> str:
        """What is measured. Comparisons with one name differ only in their thresholds."""

    @abstractmethod
    def measure(self, output: Array, reference: Array, scale: float | None) -> Values:
        """Figures of two finite float64 arrays of one shape. `scale` is a quantization step."""

    @abstractmethod
    def miss(self, values: Values) -> str | None:
        """Why these figures fail, and what would have passed. None if they pass."""

    @abstractmethod
    def worst(self, measured: Sequence[Values]) -> Values:
        """Figures that pass only if all of these do."""

    def average(self, measured: Sequence[Values]) -> Values:
        numbers = [key for key, value in measured[0].items() if isinstance(value, float)]
        return {key: sum(values[key] for values in measured) / len(measured) for key in numbers}


@dataclass(frozen=True)
class Tolerance(Comparison):
    """An element fails only when it exceeds both the absolute and the relative tolerance."""

    atol: float = 1e-5
    rtol: float = 1e-5

    @property
    def name(self) -> str:
        return "tolerance"

    def measure(self, output: Array, reference: Array, scale: float | None) -> Values:
        absolute = np.abs(output - reference).ravel()
        with np.errstate(all="ignore"):
            relative = np.where(absolute == 0, 0, absolute / np.abs(reference).ravel())
        # The errors that no other exceeds in both ways decide every possible tolerance.
        order = np.lexsort((-relative, -absolute))
        highest = np.maximum.accumulate(relative[order])
        front = order[np.diff(np.minimum(highest, np.finfo(float).max), prepend=0) > 0]
        return {
            "max_absolute_error": float(absolute.max()),
            "max_relative_error": float(relative.max()),
            "front": tuple(zip(absolute[front].tolist(), relative[front].tolist(), strict=True)),
        }

    def worst(self, measured: Sequence[Values]) -> Values:
        return {**measured[0], "front": [pair for values in measured for pair in values["front"]]}

    def miss(self, values: Values) -> str | None:
        front = values.get("front", [(values["max_absolute_error"], values["max_relative_error"])])
        failing = [pair for pair in front if not (pair[0] <= self.atol or pair[1] <= self.rtol)]
        if not failing:
            return None
        absolute, relative = (max(errors) for errors in zip(*failing, strict=True))
        alternative = f", or rtol={_passing(relative)}" if math.isfinite(relative) else ""
        return (
            f"errors exceed atol={self.atol:g} and rtol={self.rtol:g}; "
            f"would pass with atol={_passing(absolute)}{alternative}"
        )


@dataclass(frozen=True)
class Steps(Comparison):
    """The largest error, in quantization steps."""

    limit: float = 0

    @property
    def name(self) -> str:
        return "steps"

    def measure(self, output: Array, reference: Array, scale: float | None) -> Values:
        if scale is None:
            raise DataError("Comparing in steps needs the outputs' scales. Name the build.")
        # Dequantized float32 values are whole steps apart only up to rounding.
        steps = float(np.abs(output - reference).max() / scale)
        return {"steps": float(round(steps)) if abs(steps - round(steps)) < 1e-3 else steps}

    def worst(self, measured: Sequence[Values]) -> Values:
        return max(measured, key=lambda values: values["steps"])

    def miss(self, values: Values) -> str | None:
        steps = values["steps"]
        if steps <= self.limit:
            return None
        return f"off by more than {self.limit:g} step(s); would pass with steps={_passing(steps)}"


@dataclass(frozen=True)
class Metric(Comparison):
    """`mark` is the lowest cosine similarity or SNR, or the highest value of another metric."""

    metric: str
    mark: float

    def __post_init__(self) -> None:
        if self.metric not in metrics.NAMES:
            raise McuError(unknown_name("metric", self.metric, metrics.NAMES))

    @property
    def name(self) -> str:
        return self.metric

    def measure(self, output: Array, reference: Array, scale: float | None) -> Values:
        figures = metrics.metrics(output, reference)
        wanted = (self.metric, "reason") if math.isnan(figures[self.metric]) else (self.metric,)
        return {key: figures[key] for key in wanted if key in figures}

    def worst(self, measured: Sequence[Values]) -> Values:
        sign = -1 if self.metric in metrics.HIGHER_IS_BETTER else 1
        return max(measured, key=lambda v: (math.isnan(v[self.metric]), sign * v[self.metric]))

    def miss(self, values: Values) -> str | None:
        value, higher = values[self.metric], self.metric in metrics.HIGHER_IS_BETTER
        if math.isnan(value):
            return f"{self.metric} is NaN: {values.get('reason', 'it is NaN for some sample')}"
        if value >= self.mark if higher else value <= self.mark:
            return None
        return (
            f"{self.metric} is {'below' if higher else 'above'} the mark {self.mark:g}; "
            f"would pass with {self.metric}={_passing(value, up=not higher)}"
        )


def top_indices(scores: Array, k: int) -> Array:
    """The k best indices along the last axis. The first of equal scores wins."""
    return np.argsort(-scores.astype(np.float64), axis=-1, kind="stable")[..., :k]


@dataclass(frozen=True)
class TopK(Comparison):
    """The share of rows whose k best indices, along the last axis, match in order."""

    k: int = 1
    share: float = 1.0

    def __post_init__(self) -> None:
        if self.k < 1:
            raise McuError(f"Top-k needs a k of at least 1, not {self.k}.")

    @property
    def name(self) -> str:
        return f"top{self.k}"

    def measure(self, output: Array, reference: Array, scale: float | None) -> Values:
        if output.ndim == 0 or output.shape[-1] == 1:  # There is nothing to rank.
            output, reference = output.reshape(-1), reference.reshape(-1)
        if output.size == 1:
            return {"share": float(output[0] == reference[0])}
        same = (top_indices(output, self.k) == top_indices(reference, self.k)).all(axis=-1)
        return {"share": float(np.mean(same))}

    def worst(self, measured: Sequence[Values]) -> Values:
        return min(measured, key=lambda values: values["share"])

    def miss(self, values: Values) -> str | None:
        share = values["share"]
        if share >= self.share:
            return None
        return f"top-{self.k} indices differ; would pass with share={_passing(share, up=False)}"


KINDS: dict[str, type[Comparison]] = {
    kind.__name__: kind for kind in (Tolerance, Steps, Metric, TopK)
}
