"""An operator: the largest value so far along the last axis, falling by `decay` at each step.

This one file has its torch operator, reference, lowering, portable C and test cases.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

import mcu_core as mcu
from mcu_core import ir


def _hold(values, decay):
    """For NumPy arrays. Adding the decay first turns the rule into a running maximum."""
    ramp = decay * np.arange(values.shape[-1])
    return np.maximum.accumulate(values + ramp, -1) - ramp


@cache
def torch_operator():
    """What models call, as in `torch_operator()(x, 0.1)`. Torch loads only when it is needed."""
    import torch

    @torch.library.custom_op("example::peak_hold", mutates_args=())
    def peak_hold(x: torch.Tensor, decay: float) -> torch.Tensor:
        return torch.from_numpy(_hold(x.detach().numpy(), decay)).to(x.dtype).contiguous()

    peak_hold.register_fake(lambda x, decay: x.new_empty(x.shape))
    return peak_hold


@dataclass(frozen=True, eq=False, kw_only=True)
class PeakHold(ir.Op):
    """The largest value so far, on the input's grid."""

    decay: int  # in 256ths of a step

    def check(self):
        self.require_tensors(1)
        self.require_type((self.input, self.output), "int8")
        self.require_output_shape(self.input.shape)
        self.require(0 <= self.decay < 2**16, "its decay must be within 0..65535")

    def compute(self, *inputs):
        return (_hold(inputs[0] << 8, self.decay) + 128) >> 8


def lower(call):
    rows = call.out.rows(call.input, -1)  # This brings the last axis innermost in memory.
    if (rows.places != np.arange(len(rows.places))).any() or call.args[1] < 0:
        raise mcu.ModelError("peak_hold needs a plain last axis, and a decay of at least 0.")
    decay = min(round(call.args[1] / rows.tensor.scale * 256), 2**16 - 1)
    return rows.same_layout(call.out.emit(PeakHold, [rows.tensor], rows.tensor.shape, decay=decay))


def lowerings():
    torch_operator()
    return [mcu.Lowering("example::peak_hold", lower)]


def portable(op, context):
    length = op.input.shape[-1]
    call = f"""\
for (int32_t start = 0; start < {op.input.size}; start += {length}) {{
    int32_t peak = -128 * 256;
    for (int32_t i = start; i < start + {length}; ++i) {{
        const int32_t value = input0[i] * 256, held = peak - {op.decay};
        peak = value > held ? value : held;
        output0[i] = (int8_t)((peak + 128) >> 8);
    }}
}}"""
    return mcu.Kernel("peak_hold", call, overlap={0: 0})


def draw(draw):
    x = draw.tensor(draw.shape())
    y, decay = draw.like(x, x.shape), draw.between(0, 8000)
    return PeakHold(name="op", inputs=(x,), outputs=(y,), decay=decay)


def model():
    import torch

    class Envelope(torch.nn.Module):
        def forward(self, x):
            return torch_operator()(x, 0.1)

    return Envelope()


@mcu.hookimpl
def mcu_operators():
    case = mcu.OperatorCase("peak_hold", model, inputs=((2, 40),))
    return [mcu.Operator(PeakHold, portable, lowerings, draw=draw, cases=lambda: [case])]
