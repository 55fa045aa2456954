"""A recorder of ranges for graphs that PT2E has prepared."""

from torch import Tensor

from mcu_core.quantizer.options import CalibrationMethod
from mcu_core.quantizer.statistics import Recorder, Statistics


class RangeObserver:
    def __init__(self, calls: int, softmax_axes: tuple[int, ...]) -> None:
        self._recorder = Recorder(calls, softmax_axes, "percentile")

    def __call__(self, x: Tensor) -> None:
        self._recorder.add(x.detach()[None])

    def statistics(self, method: CalibrationMethod | None) -> Statistics:
        self._recorder.method = method
        return self._recorder.statistics()
