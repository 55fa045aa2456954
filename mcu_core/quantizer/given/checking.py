"""A check for a compile without data, so that no gross error goes unnoticed."""

from collections.abc import Sequence

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.base.errors import AccuracyError
from mcu_core.ir.grids import Grid
from mcu_core.model.memory_format import TensorSpec
from mcu_core.stages.context import Context
from mcu_core.stages.programs import TorchProgram

_CALLS = 4
_LARGEST_DISTANCE = 0.1


def check_on_noise(
    model: TorchProgram, quantized: TorchProgram, grids: Sequence[Grid | None], context: Context
) -> None:
    """Runs both on random values within the `grids` of the inputs, and warns if they differ."""
    random, signature = np.random.default_rng(0), model.signature
    samples = [
        [_noise(spec, grid, random) for spec, grid in zip(signature.inputs, grids, strict=False)]
        for _ in range(_CALLS)
    ]
    runs = (zip(*map(each.start(), samples), strict=True) for each in (model, quantized))
    for spec, wanted, got in zip(signature.outputs, *runs, strict=True):
        size = float(np.linalg.norm(np.float64(wanted)))
        error = float(np.linalg.norm(np.float64(got) - wanted))
        if spec.dtype.startswith("float") and not error <= _LARGEST_DISTANCE * size:
            problem = (
                f"On random inputs, the output '{spec.name}' is {error / max(size, 1e-30):.0%} "
                "away from the quantized model's own. Pass real samples as calibration data to "
                "measure that, and find the layer with `mcu debug`."
            )
            if context.compile_options.strict:
                raise AccuracyError(problem)
            context.diagnostics.warn(problem)


def _noise(spec: TensorSpec, grid: Grid | None, random: np.random.Generator) -> Array:
    """Most values lie near the middle. Wide integers may be indices, and so stay 0."""
    if grid is not None:
        low, high = grid.range
    elif spec.dtype in ("int8", "uint8"):
        low, high = np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max
    else:
        low = high = 0
    return np.asarray(low + (high - low) * random.beta(4, 4, spec.physical_shape), spec.dtype)
