"""Compares a decomposed graph with the float graph that it came from."""

import numpy as np

from mcu_core.base.arrays import Array, Calibration
from mcu_core.base.errors import ModelError
from mcu_core.frontend.checking import agree
from mcu_core.stages.programs import FloatProgram, TorchProgram

_CHECKED_SAMPLES = 16


def _results(program: TorchProgram, samples: Calibration) -> list[Array]:
    step = program.start()
    return [np.stack(column) for column in zip(*map(step, samples), strict=True)]


def check_decomposed(program: FloatProgram, decomposed: FloatProgram, samples: Calibration) -> None:
    """Stops if decomposition changed a result."""
    results = [_results(each, samples[:_CHECKED_SAMPLES]) for each in (program, decomposed)]
    for spec, wanted, rewritten in zip(program.signature.outputs, *results, strict=False):
        if not np.isfinite(wanted).all() or not agree(rewritten, wanted):
            raise ModelError(
                f"The output '{spec.name}' cannot be computed in integers: it depends on "
                "infinite, undefined or extreme values. Mask values only before a softmax, and "
                "keep divisors and the arguments of logarithms away from zero."
            )
