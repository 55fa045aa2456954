"""Trial compiles, which show whether other precisions would meet a budget of RAM or flash."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mcu_core.base.arrays import Calibration
from mcu_core.base.errors import BudgetError, McuError
from mcu_core.stages.backend import Backend
from mcu_core.stages.context import Context, Diagnostics

if TYPE_CHECKING:
    from mcu_core.stages.programs import FloatProgram, QuantizedProgram


def ram_error(
    backend: Backend[Any], context: Context, program: QuantizedProgram
) -> BudgetError | None:
    """The error that serializing would raise, if the program needs more RAM than it may have."""
    trial = _leaving_no_trace(context)
    try:
        with warnings.catch_warnings(action="ignore"):
            backend.serialize(backend.passes(program, trial), trial)
    except BudgetError as error:
        return error if error.memory == "RAM" else None
    return None


def four_bit_advice(
    backend: Backend[Any], program: FloatProgram, calibration: Calibration, context: Context
) -> str:
    """Compiles again, since only that shows which layers are too sensitive for 4 bits."""
    if getattr(context.options, "weight_bits", 4) == 4:
        return ""
    trial = replace(_leaving_no_trace(context), options=replace(context.options, weight_bits=4))
    try:
        with warnings.catch_warnings(action="ignore"):
            quantized = backend.quantize(program, calibration, trial)
            backend.serialize(backend.passes(quantized, trial), trial)
    except BudgetError as error:
        if error.memory != "flash":
            return ""
        return f" The option weight_bits=4 would not meet it either, with {error.needed:,} bytes."
    except McuError:  # this model cannot have 4-bit weights
        return ""
    return " The option weight_bits=4 would meet it."


def _leaving_no_trace(context: Context) -> Context:
    return replace(
        context,
        diagnostics=Diagnostics(on_progress=context.diagnostics.on_progress),
        compile_options=replace(context.compile_options, dump_graphs=None),
    )
