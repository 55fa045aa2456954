"""Pairs of operators that one kernel may run. Only C generation makes them."""

from dataclasses import dataclass

from mcu_core.base.arrays import Array
from mcu_core.ir.ops.base import Op
from mcu_core.ir.ops.elementwise import Add
from mcu_core.ir.ops.weighted import Conv2d


@dataclass(frozen=True, eq=False, kw_only=True)
class ConvAdd(Op):
    """A convolution and its residual add, with the bytes that the two give apart.

    The inputs are the convolution's, and the int8 residual of the output's shape. The
    convolution's output is the add's first input.
    """

    conv: Conv2d
    add: Add

    @property
    def macs(self) -> int:
        return self.conv.macs

    def check(self) -> None:
        self.require_tensors(2)
        self.conv.check()
        self.add.check()
        self.require_type((*self.inputs, self.output), "int8")
        self.require(self.add.input is self.conv.output, "its add must read its convolution")
        self.require_output_shape(self.inputs[1].shape)

    def compute(self, *inputs: Array) -> Array:
        return self.add.compute(self.conv.compute(inputs[0]), inputs[1])
