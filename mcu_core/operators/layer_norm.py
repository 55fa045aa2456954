"""Layer norm: its lowering, portable C and test cases. `ir.LayerNorm` has the arithmetic."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.codegen.portable.normalization import along_row, each_row
from mcu_core.codegen.portable.rescaling import Rescaler
from mcu_core.codegen.portable.sources import Code, kernel_from
from mcu_core.ir.random.draw import Draw
from mcu_core.ir.random.elementwise import input_scale, rows_of_any_length
from mcu_core.lowering.emitter import safe_rescale
from mcu_core.lowering.views import View
from mcu_core.stages.kernels import KernelContext
from mcu_core.stages.operator import Lowering, Operator, OperatorCase

if TYPE_CHECKING:
    from torch import nn

    from mcu_core.lowering.call import Call


def _lower(call: Call) -> View:
    count, epsilon = call.args[1][0], call.args[4]
    rows = call.out.rows(call.input, -1)
    x = rows.tensor
    gain, offset = (call.constant(index).astype(np.float64)[rows.places] for index in (2, 3))
    epsilon_steps = max(epsilon * (count / x.scale) ** 2 * 2**16, 1)
    # Where epsilon is far above any variance that the input can have, the normal values would
    # vanish in Q12. A smaller epsilon that still dwarfs the variance makes them larger by a known
    # factor, which the gain takes back.
    largest_spread = (count * 128) ** 2 * 2**16
    kept = min(epsilon_steps, 256 * largest_spread, 2**60)
    gain = gain * math.sqrt(kept / epsilon_steps)
    # The accumulator is in steps of `unit` / 256: normal values are in Q12, and shifted by 4.
    unit = max(np.abs(gain).max() / 32767, np.abs(offset).max() / 2**21, 1e-30)
    bound = (math.sqrt(count) * np.abs(gain).max() + np.abs(offset).max()) / unit * 256
    result = call.out.emit(
        ir.LayerNorm,
        [x],
        x.shape,
        call.grid,
        gain=np.rint(gain / unit).astype(np.int16),
        offset=np.rint(offset / unit * 256).astype(np.int32),
        epsilon=round(kept),
        rescale=safe_rescale(unit / 256 / call.grid.scale, bound),
        clamp=call.clamp,
    )
    return rows.same_layout(result)


def _portable(op: ir.LayerNorm, context: KernelContext) -> Code:
    length, rescaler = op.input.shape[-1], Rescaler()
    element = [
        f"const int32_t deviation = {length} * input0[i] - total;",
        "const int32_t normal = (int32_t)((deviation * scale + 0x800000) >> 24);",
        "const int32_t value = (int32_t)((((int64_t)normal * gain[i] + 8) >> 4) + offset[i]);",
        *rescaler.finish(op, "value", "i", "i"),
    ]
    body = [
        "int32_t total = 0, squares = 0;",
        *along_row(op, ["total += input0[i];", "squares += input0[i] * input0[i];"]),
        f"const int64_t spread = (int64_t){length} * squares - (int64_t)total * total;",
        f"const int64_t scale = mcu_inverse_root(((uint64_t)spread << 16) + {op.epsilon}ull);",
        *along_row(op, element),
    ]
    constants: dict[str, Array] = {
        "gain": np.broadcast_to(op.gain, length).astype(np.int16),
        "offset": np.broadcast_to(op.offset, length).astype(np.int32),
    }
    return each_row(op, body, constants | rescaler.tables)


def _draw(draw: Draw) -> ir.LayerNorm:
    x = rows_of_any_length(draw)
    y, count = draw.tensor(x.shape), x.shape[-1]
    return ir.LayerNorm(
        name="op",
        inputs=(x,),
        outputs=(y,),
        gain=(draw.integers((count,), "int16") // 2).astype(np.int16),
        offset=draw.arrays.integers(-(2**20), 2**20, count).astype(np.int32),
        epsilon=max(round(1e-5 * (count / input_scale(draw)) ** 2 * 2**16), 1),
        rescale=draw.rescale(2**21),
        clamp=draw.clamp(y),
    )


def _trained_layer() -> nn.Module:
    from torch import nn

    layer = nn.LayerNorm(37)
    nn.init.uniform_(layer.weight, 0.5, 1.5)
    nn.init.uniform_(layer.bias, -1, 1)
    return layer


OPERATORS = [
    Operator(
        ir.LayerNorm,
        portable=kernel_from(_portable),
        lowerings=lambda: [Lowering("layer_norm", _lower, parameters=(2, 3), clamps=True)],
        draw=_draw,
        cases=lambda: [OperatorCase("layer_norm", _trained_layer, ((2, 3, 37),), (-4, 4))],
    )
]
