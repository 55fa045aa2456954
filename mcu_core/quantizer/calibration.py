"""Runs calibration samples through a graph with observers."""

import hashlib

from torch.fx import GraphModule

from mcu_core.base.arrays import Calibration
from mcu_core.base.errors import DataError
from mcu_core.stages.context import Context
from mcu_core.stages.programs import FloatProgram, TorchProgram

ENOUGH_SAMPLES = 16


def run_calibration(
    observed: GraphModule, program: FloatProgram, calibration: Calibration, context: Context
) -> None:
    if not calibration:
        raise DataError(
            "The calibration data is empty. Pass about 100 real samples, from which the range "
            "of each layer is measured."
        )
    _warn_if_thin(program, calibration, context)
    step = TorchProgram(observed, program.signature, program.states).start()
    for index, sample in enumerate(calibration):
        try:
            step(sample)
        except (IndexError, RuntimeError) as error:
            if "out of" not in str(error):
                raise
            raise DataError(
                f"Calibration sample {index} holds an index that is out of range for the model."
            ) from error


def _warn_if_thin(program: FloatProgram, calibration: Calibration, context: Context) -> None:
    distinct = set()
    for sample in calibration:
        distinct.add(hashlib.sha256(b"".join(x.tobytes() for x in sample)).digest())
        if len(distinct) >= ENOUGH_SAMPLES:
            return
    # The rows of a batch are samples too.
    rows = min(spec.shape[0] if len(spec.shape) > 1 else 1 for spec in program.signature.inputs)
    if len(distinct) == 1 or len(distinct) * rows < ENOUGH_SAMPLES:
        context.diagnostics.warn(
            f"The calibration data has only {len(distinct)} distinct sample(s), too few to trust: "
            "values outside their range will be clipped. Pass about 100 real samples."
        )
