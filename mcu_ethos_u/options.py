"""The options of the `ethos-u` backend."""

from dataclasses import dataclass
from typing import Literal

from mcu_core.base.options import option
from mcu_core.quantizer.options import CalibrationMethod


@dataclass(frozen=True)
class EthosUOptions:
    system_config: str | None = option(
        None, "A System_Config of the Vela file. The default depends on the NPU's family."
    )
    memory_mode: str | None = option(
        None, "A Memory_Mode of the Vela file. The default depends on the NPU's family."
    )
    vela_config: str | None = option(None, "A Vela .ini file to use in place of Arm's.")
    optimize: Literal["speed", "size"] = option("speed", "Fewest cycles, or least SRAM.")
    weights: Literal["auto", "per-channel", "per-tensor"] = option(
        "auto",
        "Weight scales. auto is per channel for convolutions, and per tensor for linear layers "
        "unless that harms the outputs.",
    )
    activations: Literal["int8", "int16"] = option("int8", "The type of tensors between layers.")
    io: Literal["int8", "float"] = option(
        "int8", "Whether model.pte takes and returns quantized integers, or converts on the CPU."
    )
    calibration_method: CalibrationMethod = option(  # noqa: RUF009
        "minmax", "How a range is chosen: minmax, percentile or mse, as for Cortex-M."
    )
