"""A transposed convolution, as one ordinary convolution for each phase of its strides."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from mcu_core.ir import Conv2d, TransposeConv2d, Window
from mcu_core.ir.analysis.geometry import Geometry, phases


@dataclass(frozen=True)
class Part:
    """`conv` has the values and `geometry` the shapes. The rest place its outputs, in bytes."""

    conv: Conv2d
    geometry: Geometry
    first: int
    pixel_step: int
    row_step: int
    image_step: int


def parts_of(op: TransposeConv2d) -> list[Part]:
    batch, height, width, filters = op.output.shape
    row_bytes, parts = width * filters, []
    for rows, columns in product(phases(op, 0), phases(op, 1)):
        size = (rows.axis.size, columns.axis.size)
        weights = np.zeros((filters, *size, op.weights.shape[-1]), np.int8)
        if rows.taps and columns.taps:
            weights = op.weights[:, rows.taps][:, :, columns.taps]
        conv = Conv2d(
            name=op.name,
            inputs=op.inputs,
            outputs=op.outputs,
            rescale=op.rescale,
            clamp=op.clamp,
            weights=weights,
            bias=op.bias,
            window=Window(size),
            groups=op.groups,
        )
        geometry = Geometry(batch, rows.axis, columns.axis, op.input.shape[-1], filters)
        first = rows.first * row_bytes + columns.first * filters
        steps = columns.step * filters, rows.step * row_bytes, height * row_bytes
        parts.append(Part(conv, geometry, first, *steps))
    return parts
