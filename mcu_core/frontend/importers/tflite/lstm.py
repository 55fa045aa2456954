"""The inputs of UNIDIRECTIONAL_SEQUENCE_LSTM. Gates are in torch's order."""

from mcu_core.frontend.importers.tflite.call import Call, require
from mcu_core.frontend.importers.tflite.windows import TANH_ACTIVATION

INPUT_WEIGHTS, HIDDEN_WEIGHTS, BIASES = range(1, 5), range(5, 9), range(12, 16)
HIDDEN, CELL = 18, 19
_EXTRAS = {"peepholes": range(9, 12), "a projection": range(16, 18), "layer norm": range(20, 24)}


def require_plain_lstm(call: Call) -> None:
    """TFLite Micro has the same limits."""
    for extra, inputs in _EXTRAS.items():
        require(not any(map(call.has, inputs)), f"it has {extra}")
    require(call.has(INPUT_WEIGHTS[0]), "it has no input gate")
    require(call["fused_activation_function"] == TANH_ACTIVATION, "its activation is not tanh")
