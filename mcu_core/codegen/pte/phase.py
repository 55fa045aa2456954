"""The angle of complex numbers, exactly, in ExecuTorch's portable int64 kernels."""

from collections.abc import Sequence

import numpy as np

from mcu_core.codegen.pte.builder import Builder, Value
from mcu_core.codegen.pte.integers import centred, finish
from mcu_core.ir.ops.sound import ARCTANGENTS, HALF_TURN, Phase


def emit_phase(builder: Builder, op: Phase, inputs: Sequence[Value], out: Value) -> None:
    binary, pairs = builder.binary, centred(builder, op, inputs)[0].reshape((out.size, 2))
    real, imaginary = (
        builder.take(pairs, 1, builder.constant([part], "int32")).flatten() for part in (0, 1)
    )
    across, up = (binary("maximum", x, binary("mul", x, -1)) for x in (real, imaginary))
    larger = binary("maximum", binary("maximum", across, up), 1)
    ratio = binary("floor_divide", binary("mul", binary("minimum", across, up), 2**15), larger)
    segment, table = binary("bitwise_right_shift", ratio, 9), ARCTANGENTS.astype(np.int64)
    base, slope = (builder.take(builder.constant(x), 0, segment) for x in (table, np.diff(table)))
    rise = binary("bitwise_right_shift", binary("mul", slope, binary("bitwise_and", ratio, 511)), 9)
    angle = binary("add", base, rise)
    # Where the first of each pair is negative, the angle becomes the second less the angle.
    for sign, whole in (
        (binary("sub", across, up), HALF_TURN // 2),
        (real, HALF_TURN),
        (imaginary, 0),
    ):
        change = binary("add", binary("mul", angle, -2), whole)
        all_ones_if_negative = binary("bitwise_right_shift", sign, 63)
        angle = binary("add", angle, binary("bitwise_and", change, all_ones_if_negative))
    finish(builder, op, angle, out)
