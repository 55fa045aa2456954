"""Notices outputs at the end of their range, where the model's value may be beyond it."""

from collections import Counter
from collections.abc import Sequence

from mcu_core.base.arrays import Array
from mcu_core.base.errors import warn
from mcu_core.model.memory_format import TensorSpec

# In a large output, a few values beyond calibration are usual.
_NOTABLE_SHARE = 0.01


def saturated_share(spec: TensorSpec, values: Array) -> float:
    """An end that the float model cannot pass either, such as a ReLU's zero, does not count."""
    if spec.value_range is None or spec.scale is None:
        return 0.0
    (low, high), half_step = spec.value_range, spec.scale / 2
    at_low, at_high = values < low + half_step, values > high - half_step
    return float(((at_low & spec.clips[0]) | (at_high & spec.clips[1])).mean())


class SaturationWatch:
    """Counts the samples on which more than `share` of an output's values saturate."""

    def __init__(self, specs: Sequence[TensorSpec], share: float = _NOTABLE_SHARE) -> None:
        self._specs, self._share = specs, share
        self._samples = 0
        self._saturated: Counter[TensorSpec] = Counter()
        self._reported: set[TensorSpec] = set()

    def add(self, outputs: Sequence[Array]) -> None:
        self._samples += 1
        for spec, values in zip(self._specs, outputs, strict=True):
            if any(spec.clips) and saturated_share(spec, values) > self._share:
                self._saturated[spec] += 1

    def report(self) -> None:
        """Warns once of each output."""
        for spec, count in self._saturated.items():
            if spec not in self._reported and spec.value_range:
                self._reported.add(spec)
                low, high = spec.value_range
                warn(
                    f"The output '{spec.name}' saturates on {count} of {self._samples} sample(s): "
                    f"it cannot go beyond {low:.4g}..{high:.4g}. Calibrate on such samples too, or "
                    f"compile with the option output_ranges={spec.name}=LOW:HIGH."
                )
