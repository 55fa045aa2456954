"""A pass: a change of scale in int8 becomes a table of its 256 results."""

from dataclasses import dataclass, replace

import numpy as np

import mcu_core as mcu
from mcu_core import ir


@dataclass(frozen=True)
class TabulateRequantize(mcu.Pass):
    """The fields of a pass are its options. It is exact, so conformance compares its bytes."""

    name = "tabulate"
    description = "Replaces int8 requantization by a lookup table"

    fewest_values: int = 256  # A smaller tensor does not pay for the table.

    def run(self, graph, context):
        return replace(graph, ops=tuple(map(self._tabulated, graph.ops)))

    def _tabulated(self, op):
        if not isinstance(op, ir.Requantize) or op.rescale.per_channel:
            return op
        if op.input.dtype != "int8" or op.input.size < self.fewest_values:
            return op
        table = op.compute(np.arange(-128, 128)).astype(op.output.dtype)
        return ir.Lookup(
            name=op.name, inputs=op.inputs, outputs=op.outputs, origin=op.origin, table=table
        )


@mcu.hookimpl
def mcu_passes():
    return [TabulateRequantize()]
