"""Which generator writes each kind of operator. A generator may decline, by returning None."""

from collections.abc import Callable
from typing import Any

from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.helium.convolution import convolution
from mcu_cortex_m.kernels.helium.depthwise import depthwise
from mcu_cortex_m.kernels.helium.elementwise import elementwise, lookup, prelu
from mcu_cortex_m.kernels.helium.matmul import matmul
from mcu_cortex_m.kernels.helium.pooling import pooling
from mcu_cortex_m.kernels.helium.recurrent import recurrent
from mcu_cortex_m.kernels.helium.resample import resample
from mcu_cortex_m.kernels.helium.transpose import transpose
from mcu_cortex_m.kernels.helium.transposed_convolution import transposed_convolution
from mcu_cortex_m.kernels.sound import helium as sound

GENERATORS: dict[str, Callable[[Any, KernelContext], Kernel | None]] = {
    **dict.fromkeys(("conv2d", "conv_add", "linear"), convolution),
    **dict.fromkeys(("add", "mul", "minimum", "maximum", "requantize"), elementwise),
    **dict.fromkeys(("avg_pool", "max_pool", "reduce_max", "reduce_sum"), pooling),
    **dict.fromkeys(("gru", "lstm"), recurrent),
    "depthwise_conv2d": depthwise,
    "lookup": lookup,
    "matmul": matmul,
    "power": sound.power,
    **dict.fromkeys(("spectrogram", "stft"), sound.transform),
    "prelu": prelu,
    "resample": resample,
    "transpose": transpose,
    "transpose_conv2d": transposed_convolution,
}
