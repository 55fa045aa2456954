"""Memory formats at the boundary and inside. The tester checks every dim order too."""

from functools import partial

import torch
from torch import Tensor, nn

from mcu_core.model.memory_format import channels_last
from mcu_core.testing.cases.base import CHAIN, Group, Input, Net, function, with_order

case = Group("format")
case.feature = "Memory formats"

LAST = channels_last(4)
SHAPE = (1, 3, 5, 7)


def to_channels_last(x: Tensor) -> Tensor:
    return with_order(x, LAST)


def conv() -> nn.Module:
    return nn.Conv2d(3, 4, 3, padding=1)


def _conv_giving(memory_format: torch.memory_format) -> nn.Module:
    return Net(lambda m, x: m.conv(x).contiguous(memory_format=memory_format), conv=conv())


for before, order in (("contiguous", None), ("channels_last", LAST)):
    for after, memory_format in (
        ("contiguous", torch.contiguous_format),
        ("channels_last", torch.channels_last),
    ):
        factory = partial(_conv_giving, memory_format)
        case(f"{before}_to_{after}", factory, Input(SHAPE, order=order))

case("channels_last_batch", conv, Input((2, 3, 5, 7), order=LAST))
case("channels_last_rank_3", lambda: nn.Conv1d(3, 4, 3), Input((1, 3, 9), order=(0, 2, 1)))
case("column_major_matrix", lambda: nn.Linear(5, 4), Input((3, 5), order=(1, 0)))
case("transposed_output", lambda: Net(lambda m, x: m.conv(x).transpose(2, 3), conv=conv()), SHAPE)
case("mixed_inputs", function(torch.add), Input(SHAPE, order=LAST), SHAPE)
case("one_pixel", lambda: nn.Conv2d(9, 5, 1), Input((1, 9, 1, 1), order=LAST))
case(
    "channels_last_flattened",
    lambda: nn.Sequential(conv(), nn.Flatten(), nn.Linear(140, 6)),
    Input(SHAPE, order=LAST),
    tolerance=CHAIN,
)
case(
    "change_inside",
    lambda: Net(
        lambda m, x: m.second(
            m.first(x).contiguous(memory_format=torch.channels_last)
        ).contiguous(),
        first=conv(),
        second=nn.Conv2d(4, 2, 1),
    ),
    SHAPE,
    tolerance=CHAIN,
)
case(
    "nhwc_by_permute",
    lambda: Net(lambda m, x: m.conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1), conv=conv()),
    (1, 5, 7, 3),
)
