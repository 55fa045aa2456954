"""Finds out whether 4-bit weights would meet a `flash` budget that a compile has missed."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mcu_core.base.arrays import Calibration
from mcu_core.base.errors import BudgetError, McuError
from mcu_core.stages.backend import Backend
from mcu_core.stages.context import Context, Diagnostics

if TYPE_CHECKING:
    from mcu_core.stages.programs import FloatProgram


def four_bit_advice(
    backend: Backend[Any], program: FloatProgram, calibration: Calibration, context: Context
) -> str:
    """Compiles again, since only that shows which layers are too sensitive for 4 bits."""
    if getattr(context.options, "weight_bits", 4) == 4:
        return ""
    discarded = Diagnostics(on_progress=context.diagnostics.on_progress)
    trial = replace(context, options=replace(context.options, weight_bits=4), diagnostics=discarded)
    try:
        with warnings.catch_warnings(action="ignore"):
            quantized = backend.quantize(program, calibration, trial)
            backend.serialize(backend.passes(quantized, trial), trial)
    except BudgetError as error:
        return f" The option weight_bits=4 would not meet it either, with {error.needed:,} bytes."
    except McuError:  # this model cannot have 4-bit weights
        return ""
    return " The option weight_bits=4 would meet it."
