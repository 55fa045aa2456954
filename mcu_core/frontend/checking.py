"""Compares the prepared float graph with the user's model."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import nn
from torch.export import ExportedProgram

from mcu_core.base.arrays import Array, Calibration
from mcu_core.base.errors import McuError, ModelError
from mcu_core.frontend import eager
from mcu_core.frontend.blame import first_line, is_models_fault
from mcu_core.frontend.branches import TakenSides
from mcu_core.model.signature import as_array
from mcu_core.stages.programs import FloatProgram, ProgramModule

# Folding reorders float32 arithmetic. This is far above that noise, and below one int8 step.
_TOLERANCE = 2e-3
# In a model that came quantized, the same noise can tip a rounding, and so move whole steps.
_QUANTIZED_TOLERANCE = 5e-2
_CALLS_TO_EXPOSE_STATE = 256


def check_prepared(
    model: nn.Module | ExportedProgram, program: FloatProgram, samples: Calibration
) -> None:
    """Raises ModelError unless both give the same results on these samples, in sequence."""
    if isinstance(model, ProgramModule):
        return  # the program is the model's own graph
    signature = program.signature
    is_quantized = "quantize_per_tensor" in program.operator_counts()
    tolerance = _QUANTIZED_TOLERANCE if is_quantized else _TOLERANCE
    with eager.isolated():
        copy, step = eager.eval_copy(model), TakenSides(program).step
        attributes = eager.attribute_values(copy)
        for index, sample in enumerate(
            _calls(samples, lambda: eager.attribute_values(copy) != attributes)
        ):
            pairs = zip(signature.inputs, sample, strict=True)
            tensors = [torch.from_numpy(spec.to_logical(x.copy())) for spec, x in pairs]
            try:
                result = eager.run_in_any_format(copy, signature.arguments, tensors)
                expected = [as_array(x) for x in signature.result.flatten(result)]
            except Exception as error:
                if not isinstance(error, McuError) and not is_models_fault(error):
                    raise
                reason = str(error) if isinstance(error, McuError) else first_line(error)
                raise ModelError(
                    f"The model fails on sample {index}, or returns another structure than for "
                    f"its example ({reason}). Check that the sample is valid for the model."
                ) from error
            for spec, wanted, got in zip(signature.outputs, expected, step(sample), strict=True):
                if np.isnan(wanted).any():
                    raise ModelError(
                        f"The model's output '{spec.name}' is NaN for sample {index}. Check its "
                        "weights, and that the sample is valid for it."
                    )
                if not agree(spec.to_logical(got), wanted, tolerance):
                    raise eager.hidden_state_error(attributes, copy) or ModelError(
                        f"The exported graph differs from the model in '{spec.name}' on sample "
                        f"{index}. Check forward for randomness, and for Python or NumPy code "
                        "that depends on tensor values or on earlier calls."
                    )


def _calls(
    samples: Calibration, attributes_changed: Callable[[], bool]
) -> Iterator[tuple[Array, ...]]:
    """A model that writes to its attributes gets more calls, as a counter may matter only later."""
    yield from samples
    if attributes_changed():
        yield from itertools.islice(itertools.cycle(samples), _CALLS_TO_EXPOSE_STATE)


def agree(got: Array, wanted: Array, tolerance: float = _TOLERANCE) -> bool:
    if got.shape != wanted.shape:
        return False
    if wanted.dtype.kind != "f":
        # Rounding noise may tip a near tie in a large map of classes or pixels.
        return bool(np.mean(got != wanted) <= tolerance)
    size = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return bool(np.allclose(got, wanted, rtol=0, atol=tolerance * size + 1e-5))
