"""A row of the layer report, and the sums that it is made from."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mcu_core.base.arrays import Array, Shape
from mcu_core.model.memory_format import dequantize
from mcu_core.results.metrics import ErrorSums
from mcu_core.results.thresholds import Thresholds

NO_FLOAT_VALUE = "no float value matches: an inner step, or clipped on purpose"
_DISTANCE = "relative_euclidean_distance"


@dataclass
class LayerRow:
    """One output of one operator. A figure that could not be measured is None."""

    operator: str
    name: str
    modules: tuple[str, ...] = ()
    line: str = ""
    source: str = ""  # the node of the float graph
    dtype: str = "int8"
    reference_dtype: str = ""
    address: int | None = None  # in the arena
    output_index: int = 0
    shape: Shape = ()
    overflow: float | None = None
    range_used: float | None = None  # the share of the integer range that float values span
    metrics: dict[str, Any] = field(default_factory=dict)  # against float, accumulated
    isolated_distance: float | None = None  # against float, when fed float's input
    lowering_steps: float | None = None  # against the quantized graph, when fed its input
    lowering_distance: float | None = None
    quantized_distance: float | None = None  # quantized against float, if it spans many layers
    kernel_mismatches: int | None = None  # values unlike the oracle's, from the same input
    reason: str = ""
    target_only: bool = False
    is_output: bool = False
    missed_marks: list[str] = field(default_factory=list)

    @property
    def distance(self) -> float | None:
        return self.metrics.get(_DISTANCE)


@dataclass(frozen=True)
class Cause:
    """A rounding, and the distance from float that it alone puts between the outputs."""

    layer: str
    modules: tuple[str, ...]
    line: str
    what: str
    distance: float  # against the outputs' variation
    share: float  # of the sum of all causes' squared distances
    advice: str


class Probe:
    """Gathers one row over samples. `tensors` keeps each side's values on the first."""

    def __init__(self, row: LayerRow, scale: float | None, zero_point: int) -> None:
        self.row = row
        self.scale, self.zero_point = scale, zero_point
        self.tensors: dict[str, Array] = {}
        self._accumulated, self._isolated, self._lowering = ErrorSums(), ErrorSums(), ErrorSums()
        self._quantized = ErrorSums()
        self._saturated: list[float] = []
        self._span = (np.inf, -np.inf)

    def real(self, stored: Array) -> Array:
        if self.scale is None or stored.dtype.kind == "f":
            return stored
        return dequantize(stored, self.scale, self.zero_point)

    def add_float(self, actual: Array, expected: Array | None, isolated: Array | None) -> None:
        """`actual` is as stored; the others are real values."""
        self.row.shape = actual.shape
        self.tensors.setdefault("target", actual)
        if self.scale is not None and np.dtype(self.row.dtype).kind != "f":
            self._add_saturation(actual, expected)
        if expected is None:
            return
        self.row.reference_dtype = expected.dtype.name
        self.tensors.setdefault("float", expected)
        self._accumulated.add(self.real(actual), expected)
        if isolated is not None:
            self._isolated.add(isolated, expected)

    def _add_saturation(self, actual: Array, expected: Array | None) -> None:
        assert self.scale is not None
        limits = np.iinfo(self.row.dtype)
        if expected is None:  # A ReLU's zeros sit at the limit without having overflowed.
            at_limit = (actual == limits.max) | (actual == limits.min)
            self._saturated.append(float((at_limit & (actual != self.zero_point)).mean()))
            return
        steps = expected / self.scale + self.zero_point
        self._saturated.append(float(((steps > limits.max + 1) | (steps < limits.min - 1)).mean()))
        low, high = min(self._span[0], steps.min()), max(self._span[1], steps.max())
        self._span = (low, high)
        self.row.range_used = min(1.0, float(high - low) / (limits.max - limits.min))

    def add_lowering(self, lowered: Array, quantized: Array, floating: Array | None = None) -> None:
        """Give `floating` where `lowered` was not fed the quantized graph's input."""
        if floating is not None:
            self._quantized.add(quantized, floating)
        self.tensors.setdefault("quantized", quantized)
        self._lowering.add(self.real(lowered), quantized)

    def add_kernel(self, actual: Array, expected: Array) -> int:
        self.tensors.setdefault("oracle", expected)
        wrong = int((actual != expected).sum())
        self.row.kernel_mismatches = (self.row.kernel_mismatches or 0) + wrong
        return wrong

    def finish(self, thresholds: Thresholds) -> LayerRow:
        row = self.row
        if self._saturated:
            row.overflow = float(np.mean(self._saturated))
        if self._accumulated.samples:
            row.metrics = self._accumulated.metrics()
            row.reason = row.reason or row.metrics.get("reason", "")
            row.missed_marks = thresholds.missed(row.metrics)
        elif not row.reason:
            row.reason = NO_FLOAT_VALUE
        if self._isolated.samples:
            row.isolated_distance = self._isolated.metrics()[_DISTANCE]
        if self._quantized.samples:
            row.quantized_distance = self._quantized.metrics()[_DISTANCE]
        if self._lowering.samples:
            figures = self._lowering.metrics()
            row.lowering_distance = figures[_DISTANCE]
            row.lowering_steps = round(figures["max_absolute_error"] / (self.scale or 1), 2)
        return row
