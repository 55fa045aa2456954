"""A quantizer: the core's, with room for inputs louder than the calibration data."""

from dataclasses import dataclass

import mcu_core as mcu
from mcu_core.quantizer import quantize


@dataclass(frozen=True)
class HeadroomOptions:
    headroom: float = mcu.option(2.0, "How many times louder than calibration inputs may be.")


class HeadroomQuantizer(mcu.Quantizer):
    """It accepts no model by itself, so it runs only with the option quantizer=headroom."""

    name = "headroom"
    description = "Calibrates on louder copies of the samples too"
    Options = HeadroomOptions

    def quantize(self, program, calibration, context):
        gain = context.quantizer_options[self.name].headroom
        louder = [
            tuple(x * gain if x.dtype.kind == "f" else x for x in sample) for sample in calibration
        ]
        return quantize(program, [*calibration, *louder], context)


@mcu.hookimpl
def mcu_quantizers():
    return [HeadroomQuantizer()]
