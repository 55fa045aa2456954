"""The quantizer's options. This module does not import torch."""

from dataclasses import dataclass
from typing import Literal

from mcu_core.base.options import option

CalibrationMethod = Literal["minmax", "percentile", "mse"]


@dataclass(frozen=True)
class QuantizeOptions:
    calibration_method: Literal["minmax", "percentile", "mse"] = option(
        "minmax",
        "How a range is chosen: all values seen, with a margin for small tensors (minmax), "
        "all but the outer 0.01% (percentile), or the least squared error (mse).",
    )
    per_channel_linear: bool = option(
        False, "Give each output of a linear layer its own weight scale, as convolutions have."
    )
