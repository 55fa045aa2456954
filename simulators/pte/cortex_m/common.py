"""Checks and arithmetic that the `cortex_m` operators share."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir import Rescale
from mcu_simulators.pte import upstream
from mcu_simulators.pte.program import Slot, require

# The schema's arguments as attributes, with `instruction_set` and `nhwc`.
Arguments: TypeAlias = Any
# Gives a tensor's physical array, with integers widened to int64.
Read: TypeAlias = Callable[[Slot], Array]
Compute: TypeAlias = Callable[[Read], Array]


def require_int8(*slots: Slot) -> None:
    for slot in slots:
        require(slot.dtype == "int8", f"tensor {slot.index} must be int8, not {slot.dtype}")


def is_channels_last(slot: Slot) -> bool:
    """The runtime's test, which also passes shapes whose bytes are the same either way."""
    if len(slot.sizes) != 4:
        return False
    return slot.sizes[1] == 1 or slot.sizes[2:] == (1, 1) or slot.dim_order == (0, 2, 3, 1)


def require_scratch(scratch: Slot, function: str, args: Arguments, **sizes: Any) -> None:
    needed = upstream.cmsis_buffer_bytes(function, args.instruction_set, **sizes)
    require(
        scratch.nbytes == needed,
        f"its scratch has {scratch.nbytes} bytes, but CMSIS-NN needs exactly {needed} "
        f"on {args.instruction_set} cores",
    )
    require(scratch.place or not needed, "its scratch is not in planned memory")


def clamp_of(args: Arguments) -> tuple[int, int]:
    return getattr(args, "activation_min", -128), getattr(args, "activation_max", 127)


def finish(total: Array, rescale: Rescale, zero_point: int, args: Arguments) -> Array:
    return np.asarray(np.clip(rescale.apply(total) + zero_point, *clamp_of(args)))
