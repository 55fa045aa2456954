"""The interface of quantizers, which choose the integers of a float graph."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from mcu_core.base.arrays import Calibration
from mcu_core.base.options import NoOptions
from mcu_core.stages.context import Context

if TYPE_CHECKING:
    from mcu_core.stages.programs import FloatProgram, QuantizedProgram


class Quantizer(ABC):
    """`context.quantizer_options[name]` is an instance of `Options`."""

    name: str
    description: str = ""
    Options: type[Any] = NoOptions
    # Without the option `quantizer`, the highest that accepts the program is used.
    priority: int = 0

    def accepts(self, program: FloatProgram) -> bool:
        """Whether to use this quantizer when the user names none."""
        return False

    @abstractmethod
    def quantize(
        self, program: FloatProgram, calibration: Calibration, context: Context
    ) -> QuantizedProgram: ...
