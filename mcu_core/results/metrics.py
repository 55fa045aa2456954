"""Error metrics between an output `x` and its reference `y`, in float64."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.base.errors import DataError
from mcu_core.model.signature import as_array

NAMES = (
    "cosine_similarity", "relative_euclidean_distance", "kl_divergence", "root_mean_square_error",
    "mean_relative_error", "max_relative_error", "accumulated_relative_error",
    "max_absolute_error", "mean_absolute_error", "max_error", "max_percentage_error",
    "output_mean", "output_std", "reference_mean", "reference_std", "snr_db",
)  # fmt: skip
HIGHER_IS_BETTER = ("cosine_similarity", "snr_db")
_FLOOR = 1.19e-7


def metrics(output: Any, reference: Any) -> dict[str, Any]:
    """Every metric, by name. Where one is NaN, the extra key "reason" says why."""
    sums = ErrorSums()
    sums.add(as_array(output), as_array(reference))
    return sums.metrics()


def _distribution(values: Array) -> Array:
    spread = np.ptp(values)
    scaled = (
        np.maximum((values - values.min()) / spread, _FLOOR) if spread else np.ones_like(values)
    )
    return np.asarray(scaled / scaled.sum())


@dataclass
class _Moments:
    count: int = 0
    mean: float = 0.0
    scatter: float = 0.0

    def add(self, values: Array) -> None:
        mean, total = values.mean(), self.count + values.size
        between = (mean - self.mean) ** 2 * self.count * values.size / total if self.count else 0.0
        self.scatter += ((values - mean) ** 2).sum() + between
        self.mean += (mean - self.mean) * (values.size / total)
        self.count = total


@dataclass
class ErrorSums:
    """Metrics over many samples as if they were one tensor, in constant memory.

    KL divergence needs each tensor's range, so it is the mean over samples.
    """

    samples: int = 0
    _finite: bool = True
    _output: _Moments = field(default_factory=_Moments)
    _reference: _Moments = field(default_factory=_Moments)
    _sums: Array = field(default_factory=lambda: np.zeros(7))
    _maxima: Array = field(default_factory=lambda: np.full(4, -np.inf))

    def add(self, output: Array, reference: Array) -> None:
        if output.shape != reference.shape:
            raise DataError(
                f"The output has shape {output.shape} and the reference {reference.shape}. "
                "Compare arrays of one shape."
            )
        if output.size == 0 or not {output.dtype.kind, reference.dtype.kind} <= set("fiub"):
            raise DataError("Metrics need arrays of at least one real number.")
        x, y = output.astype(np.float64).ravel(), reference.astype(np.float64).ravel()
        self.samples += 1
        self._finite &= bool(np.isfinite(x).all() and np.isfinite(y).all())
        with np.errstate(all="ignore"):
            error = y - x
            ratio = np.divide(error, y, out=np.zeros_like(y), where=y != 0)
            absolute, relative = np.abs(error), np.abs(ratio)
            p, q = _distribution(x), _distribution(y)
            divergence = (p * np.log(p / q)).sum()
            self._sums += (
                x @ y, x @ x, y @ y, error @ error, absolute.sum(), relative.sum(), divergence
            )  # fmt: skip
            maxima = (absolute.max(), relative.max(), error.max(), 100 * ratio.max())
            self._maxima = np.maximum(self._maxima, maxima)
            self._output.add(x)
            self._reference.add(y)

    def metrics(self) -> dict[str, Any]:
        if not self._finite:
            return dict.fromkeys(NAMES, math.nan) | {"reason": "a value is NaN or infinite"}
        xy, xx, yy, noise, absolute, relative, divergence = map(float, self._sums)
        count, maxima = self._output.count, [float(value) for value in self._maxima]
        result: dict[str, Any] = {
            "cosine_similarity": 1.0,
            "relative_euclidean_distance": math.sqrt(noise / yy) if yy else math.inf if xx else 0.0,
            "kl_divergence": divergence / self.samples,
            "root_mean_square_error": math.sqrt(noise / count),
            "mean_relative_error": relative / count,
            "max_relative_error": maxima[1],
            "accumulated_relative_error": relative,
            "max_absolute_error": maxima[0],
            "mean_absolute_error": absolute / count,
            "max_error": maxima[2],
            "max_percentage_error": maxima[3],
            "output_mean": float(self._output.mean),
            "output_std": math.sqrt(self._output.scatter / count),
            "reference_mean": float(self._reference.mean),
            "reference_std": math.sqrt(self._reference.scatter / count),
            "snr_db": math.inf if not noise else _decibels(yy) - _decibels(noise),
        }
        if xx and yy:
            result["cosine_similarity"] = xy / (math.sqrt(xx) * math.sqrt(yy))
        elif xx or yy:
            result["cosine_similarity"] = math.nan
            result["reason"] = f"only the {'reference' if xx else 'output'} is all zero"
        return result


def _decibels(power: float) -> float:
    return 10 * math.log10(power) if power else -math.inf
