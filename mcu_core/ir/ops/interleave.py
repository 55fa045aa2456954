"""A transposition of whole rows, which can run in place. Only the memory planner makes it."""

from dataclasses import dataclass

from mcu_core.base.arrays import Array
from mcu_core.ir.ops.base import Op


@dataclass(frozen=True, eq=False, kw_only=True)
class InterleaveRows(Op):
    """[1, planes, rows, width] to [1, rows, planes, width]."""

    def check(self) -> None:
        self.require_tensors(1, rank=4)
        self.require_type(self.inputs, self.output.dtype)
        batch, planes, rows, width = self.input.shape
        self.require(batch == 1 and planes * rows < 2**15, "it takes one image of under 2**15 rows")
        self.require_output_shape((1, rows, planes, width))

    def compute(self, *inputs: Array) -> Array:
        return inputs[0].transpose(0, 2, 1, 3)
