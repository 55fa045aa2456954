"""Which generator writes each kind of operator. A generator may decline, by returning None."""

from collections.abc import Callable
from typing import Any

from mcu_core.stages.kernels import Kernel, KernelContext
from mcu_cortex_m.kernels.helium import movement, sound
from mcu_cortex_m.kernels.helium.convolution import convolution
from mcu_cortex_m.kernels.helium.depthwise import depthwise
from mcu_cortex_m.kernels.helium.elementwise import elementwise, prelu
from mcu_cortex_m.kernels.helium.layer_norm import layer_norm
from mcu_cortex_m.kernels.helium.lookup import lookup
from mcu_cortex_m.kernels.helium.matmul import matmul
from mcu_cortex_m.kernels.helium.pooling import pooling
from mcu_cortex_m.kernels.helium.recurrent import recurrent
from mcu_cortex_m.kernels.helium.resample import resample
from mcu_cortex_m.kernels.helium.sequence_lstm import sequence_lstm
from mcu_cortex_m.kernels.helium.softmax import softmax, wide_softmax
from mcu_cortex_m.kernels.helium.svdf import svdf
from mcu_cortex_m.kernels.helium.transposed_convolution import transposed_convolution

GENERATORS: dict[str, Callable[[Any, KernelContext], Kernel | None]] = {
    **dict.fromkeys(("conv2d", "conv_add", "linear", "wide_conv2d", "wide_linear"), convolution),
    **dict.fromkeys(("add", "mul", "minimum", "maximum", "requantize"), elementwise),
    **dict.fromkeys(
        ("avg_pool", "max_pool", "reduce_max", "reduce_sum", "wide_avg_pool", "wide_max_pool"),
        pooling,
    ),
    **dict.fromkeys(("gru", "lstm"), recurrent),
    **dict.fromkeys(("depthwise_conv2d", "wide_depthwise_conv2d"), depthwise),
    "lookup": lookup,
    "power": sound.power,
    **dict.fromkeys(("spectrogram", "stft"), sound.transform),
    **dict.fromkeys(("matmul", "wide_matmul"), matmul),
    "softmax": softmax,
    "wide_softmax": wide_softmax,
    "prelu": prelu,
    "resample": resample,
    "sequence_lstm": sequence_lstm,
    "svdf": svdf,
    "layer_norm": layer_norm,
    "concat": movement.rearrangement,
    "gather": movement.gather,
    "pad": movement.rearrangement,
    **dict.fromkeys(("ring_push", "ring_read"), movement.ring),
    "slice": movement.rearrangement,
    "transpose": movement.transpose,
    **dict.fromkeys(("transpose_conv2d", "wide_transpose_conv2d"), transposed_convolution),
}
