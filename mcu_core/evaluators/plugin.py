"""Registers the built-in evaluators, as any plugin would."""

from mcu_core.evaluators.compression import Compression
from mcu_core.evaluators.footprint import Footprint
from mcu_core.evaluators.numerical import Numerical
from mcu_core.evaluators.topk import TopKAccuracy
from mcu_core.stages.evaluator import Evaluator
from mcu_core.stages.hooks import hookimpl


@hookimpl
def mcu_evaluators() -> list[Evaluator]:
    return [Numerical(), TopKAccuracy(), Compression(), Footprint()]
