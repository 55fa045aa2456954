"""The quantizer's options. This module does not import torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from mcu_core.base.errors import McuError, unknown_name
from mcu_core.base.options import option

CalibrationMethod = Literal["minmax", "percentile", "mse"]
PRECISIONS = ("int4", "int8", "int16")


@dataclass(frozen=True)
class QuantizeOptions:
    activations: Literal["auto", "int8", "int16"] = option(
        "auto",
        "The type of tensors between layers. auto is int8, and int16 where the outputs need it.",
    )
    weight_bits: int = option(
        8, "8, or 4 to halve the weights of all layers but small and sensitive ones."
    )
    weights: Literal["auto", "per-channel", "per-tensor"] = option(
        "auto",
        "Weight scales. auto is per channel for convolutions, and per tensor for linear layers "
        "unless that harms the outputs.",
    )
    precision: dict[str, str] | str | None = option(  # noqa: RUF009
        None,
        "Fixes layers, by name or pattern, at int16, int8 or int4 (int8 with 4-bit weights): "
        "'stem=int16,blocks.*=int8'.",
    )
    output_ranges: dict[str, tuple[float, float]] | str | None = option(  # noqa: RUF009
        None, "Values that outputs must be able to hold, beyond those calibrated: 'score=0:50'."
    )
    calibration_method: Literal["minmax", "percentile", "mse"] = option(
        "minmax",
        "How a range is chosen: all values seen, with a margin for small tensors (minmax), "
        "all but the outer 0.01% (percentile), or the least squared error (mse).",
    )
    per_channel_linear: bool = option(
        False, "Give each output of a linear layer its own weight scale, as convolutions have."
    )

    def __post_init__(self) -> None:
        if self.weight_bits not in (4, 8):
            raise McuError(f"The option weight_bits must be 4 or 8, not {self.weight_bits}.")
        if self.per_channel_linear and self.weights == "per-tensor":
            raise McuError(
                "The options per_channel_linear and weights=per-tensor contradict each other. "
                "Give only one."
            )
        self.precision_by_pattern()
        self.range_by_output()

    def precision_by_pattern(self) -> dict[str, str]:
        chosen = _pairs("precision", self.precision, "stem=int16")
        for precision in chosen.values():
            if precision not in PRECISIONS:
                raise McuError(unknown_name("precision", precision, PRECISIONS))
        return chosen

    def range_by_output(self) -> dict[str, tuple[float, float]]:
        given = _pairs("output_ranges", self.output_ranges, "score=0:50")
        return {name: _as_range(name, ends) for name, ends in given.items()}


def _pairs(name: str, given: Mapping[str, Any] | str | None, example: str) -> dict[str, Any]:
    """A dict, from itself or from its command-line spelling."""
    if not isinstance(given, str):
        return dict(given or {})
    entries = [entry.rpartition("=") for entry in given.split(",")]
    if not all(key.strip() and value.strip() for key, _, value in entries):
        raise McuError(
            f"The option {name} cannot be {given!r}. Write pairs such as {example}, with commas "
            "between them."
        )
    return {key.strip(): value.strip() for key, _, value in entries}


def _as_range(name: str, ends: Any) -> tuple[float, float]:
    try:
        low, high = map(float, ends.split(":") if isinstance(ends, str) else ends)
    except ValueError:
        low = high = math.nan
    if not -1e30 < low < high < 1e30:
        raise McuError(
            f"The range of the output '{name}' cannot be {ends!r}. Give two finite numbers, the "
            "lower first, such as 0:50."
        )
    return low, high
