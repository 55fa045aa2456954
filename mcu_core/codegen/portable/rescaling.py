"""Rescales and output ranges, as C."""

from dataclasses import dataclass, field

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.codegen.c_text import Fields, integer, plus
from mcu_core.ir import Rescale, Rescaling, Tensor, Window


def pairs(rescale: Rescale) -> Array:
    """Rows of multiplier and shift."""
    return np.stack([rescale.multiplier, rescale.shift], axis=-1).astype(np.int32)


def range_fields(op: Rescaling) -> Fields:
    return {"zero_point": op.output.zero_point, "low": op.clamp[0], "high": op.clamp[1]}


def window_fields(source: Tensor, output: Tensor, window: Window) -> Fields:
    """The `y` and `x` of a kernel's parameters."""
    return {
        name: {
            "input": source.shape[axis + 1],
            "output": output.shape[axis + 1],
            "size": window.size[axis],
            "stride": window.stride[axis],
            "dilation": window.dilation[axis],
            "padding": window.padding[2 * axis],
        }
        for axis, name in enumerate("yx")
    }


def centred(tensor: Tensor, element: str) -> str:
    return f"({element}{plus(-tensor.zero_point)})" if tensor.zero_point else element


@dataclass
class Rescaler:
    """Writes rescales as expressions, and collects the tables of those that vary by channel."""

    tables: dict[str, Array] = field(default_factory=dict)

    def rescale(self, value: str, rescale: Rescale, channel: str, table: str) -> str:
        if not rescale.per_channel:
            return f"mcu_rescale({value}, {integer(rescale.multiplier[0])}, {rescale.shift[0]})"
        self.tables[table] = pairs(rescale)
        index = f"2 * {channel}" if channel.isalnum() else f"2 * ({channel})"
        return f"mcu_rescale({value}, {table}[{index}], {table}[{index} + 1])"

    def finish(self, op: Rescaling, value: str, index: str, channel: str) -> list[str]:
        """Statements that rescale an int32 and store it."""
        scaled = self.rescale(value, op.rescale, channel, "rescales")
        return [f"const int32_t scaled = {scaled};", store(op, "scaled", index)]


def store(op: Rescaling, scaled: str, index: str) -> str:
    limits = f"{op.output.zero_point}, {integer(op.clamp[0])}, {op.clamp[1]}"
    return f"output0[{index}] = ({op.output.dtype}_t)mcu_stored({scaled}, {limits});"
