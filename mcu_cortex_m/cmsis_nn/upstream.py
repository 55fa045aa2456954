"""Every private name of ExecuTorch that this backend uses."""

from typing import Any

from mcu_cortex_m.cmsis_nn.calls import InstructionSet


def buffer_bytes(function: str, instruction_set: InstructionSet, **sizes: Any) -> int:
    """Asks CMSIS-NN's own size function, which the executorch wheel holds."""
    from executorch.backends.cortex_m.library import cmsis_nn

    backend = getattr(cmsis_nn.Backend, instruction_set)
    size = getattr(cmsis_nn, f"{function}_buffer_size")
    return int(size(backend, cmsis_nn.DataType.A8W8, **sizes))
