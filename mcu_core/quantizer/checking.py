"""Compares a quantized graph with the float graph that it came from."""

import numpy as np

from mcu_core.base.arrays import Array, Calibration
from mcu_core.base.errors import ModelError
from mcu_core.frontend.checking import agree
from mcu_core.stages.context import Context
from mcu_core.stages.programs import FloatProgram, QuantizedProgram, TorchProgram

_CHECKED_SAMPLES = 16
_LARGEST_DISTANCE = 0.15
_LOWEST_AGREEMENT = 0.7


def _results(program: TorchProgram, samples: Calibration) -> list[Array]:
    step = program.start()
    return [np.stack(column) for column in zip(*map(step, samples), strict=True)]


def check_quantized(
    program: FloatProgram,
    decomposed: FloatProgram,
    quantized: QuantizedProgram,
    samples: Calibration,
    context: Context,
) -> None:
    """Stops if decomposition changed a result, and warns if quantization spoilt one."""
    results = [
        _results(each, samples[:_CHECKED_SAMPLES]) for each in (program, decomposed, quantized)
    ]
    for spec, wanted, rewritten, got in zip(program.signature.outputs, *results, strict=False):
        if not np.isfinite(wanted).all() or not agree(rewritten, wanted):
            raise ModelError(
                f"The output '{spec.name}' cannot be computed in integers: it depends on "
                "infinite, undefined or extreme values. Mask values only before a softmax, and "
                "keep divisors and the arguments of logarithms away from zero."
            )
        if wanted.dtype.kind == "f":
            error, size = (float(np.linalg.norm(x.astype(float))) for x in (got - wanted, wanted))
            spoilt = error > _LARGEST_DISTANCE * size
            finding = f"is off by {error / max(size, 1e-30):.0%}"
        else:
            spoilt = float(np.mean(got == wanted)) < _LOWEST_AGREEMENT
            finding = f"differs in {np.mean(got != wanted):.0%} of its values"
        if spoilt:
            context.diagnostics.warn(
                f"After quantization, the output '{spec.name}' {finding} on calibration samples. "
                "Find the layer with `mcu debug`. Inputs on one scale, another calibration_method "
                "or quantization-aware training may help."
            )
