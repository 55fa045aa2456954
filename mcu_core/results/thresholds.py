"""Pass marks on the metrics."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mcu_core.base.options import option
from mcu_core.results.comparisons import Metric


@dataclass(frozen=True)
class Thresholds:
    """Any mark can be switched off with `none`. Integer outputs answer only to `agreement`."""

    cosine_similarity: float | None = option(0.99, "lowest cosine similarity")
    relative_euclidean_distance: float | None = option(0.05, "highest relative distance")
    kl_divergence: float | None = option(0.005, "highest KL divergence")
    root_mean_square_error: float | None = option(1.0, "highest root mean square error")
    mean_relative_error: float | None = option(1.0, "highest mean relative error")
    max_absolute_error: float | None = option(None, "highest error of any element")
    snr_db: float | None = option(None, "lowest signal to noise ratio")
    agreement: float | None = option(0.9, "lowest share of an integer output that equals float's")

    def missed(self, figures: Mapping[str, Any]) -> list[str]:
        marks = {name: mark for name, mark in dataclasses.asdict(self).items() if mark is not None}
        least = marks.pop("agreement", 0)
        if "agreement" in figures:
            share = figures["agreement"]
            return [f"agreement is {share:.4g}, below the mark {least:g}"] if share < least else []
        misses = (Metric(name, mark).miss(figures) for name, mark in marks.items())
        return [miss for miss in misses if miss]
