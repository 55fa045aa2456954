"""Small models that break comparable tools. Each comment says what goes wrong there."""

import dataclasses
import itertools
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mcu_core.base.errors import McuError, McuWarning
from mcu_core.stages.registry import registry
from mcu_core.testing.cases.base import CHAIN, Group, Input, Net, filled, function, trained_norm
from mcu_core.testing.cases.formats import LAST, SHAPE, conv, to_channels_last
from mcu_core.testing.tester import Tester

case = Group("fault")
case.feature = "Faults of comparable tools"

# Batch norm is folded into a convolution whose own output is needed too.
case(
    "batch_norm_after_shared_output",
    lambda: Net(
        lambda m, x: (y := m.conv(x), m.norm(y)), conv=conv(), norm=trained_norm(nn.BatchNorm2d(4))
    ),
    SHAPE,
    tolerance=CHAIN,
)
# Batch norm is folded twice.
case(
    "batch_norm_called_twice",
    lambda: Net(
        lambda m, a, b: (m.norm(m.conv(a)), m.norm(m.conv(b))),
        conv=nn.Conv2d(3, 4, 3, bias=False),
        norm=trained_norm(nn.BatchNorm2d(4)),
    ),
    SHAPE,
    SHAPE,
)
# A float convolution is left running on raw int8.
case(
    "cat_of_relu_and_plain",
    lambda: Net(lambda m, x: torch.cat([F.relu(m.a(x)), m.b(x)], 1), a=conv(), b=conv()),
    SHAPE,
)


def _remember(net: Any, x: Tensor) -> Any:
    result = net.linear(torch.cat([net.previous, x], 1))
    net.previous.copy_(x)
    return result


# The read of a buffer becomes a constant.
case(
    "updated_buffer",
    lambda: Net(_remember, linear=nn.Linear(12, 5), previous=torch.full((1, 6), 0.75)),
    (1, 6),
)

# Another memory format at run time gives wrong numbers, and no error.
case("run_channels_last", conv, SHAPE, vary=to_channels_last)
case("run_contiguous", conv, Input(SHAPE, order=LAST), vary=Tensor.contiguous)
# The output comes back channels-last, unannounced.
case("channels_last_weights", lambda: conv().to(memory_format=torch.channels_last), SHAPE)  # type: ignore[call-overload]
# With one channel, strides do not tell the format.
for name, order in (("contiguous", None), ("channels_last", LAST)):
    case(
        f"one_channel_{name}",
        lambda: nn.Conv2d(1, 4, (10, 4), 2),
        Input((1, 1, 49, 10), order=order),
        vary=Tensor.contiguous if order else to_channels_last,
    )
# The wrong axes are padded.
case("unequal_pads", function(lambda x: F.pad(x, (1, 2, 3, 0))), Input(SHAPE, order=LAST))
# torch's int8 kernel refuses more than 127 pixels.
case("max_pool_144_pixels", lambda: nn.MaxPool2d(2), Input((1, 1, 12, 12), order=LAST))
# Some Helium transposes are wrong.
case(
    "every_permutation",
    function(lambda x: [x.permute(p).contiguous() for p in itertools.permutations(range(4))]),
    (2, 3, 5, 7),
)

# Ethos-U55 splits the model, and runs the pool in float.
case(
    "avg_pool_stride_4",
    lambda: nn.Sequential(conv(), nn.AvgPool2d(4), nn.Conv2d(4, 3, 1)),
    (1, 3, 8, 12),
    tolerance=CHAIN,
)
# The host model and the kernel round ties differently. A quarter of these sums are ties.
case("avg_pool_ties", lambda: nn.AvgPool2d(2), Input((1, 3, 8, 8), -1, 1))
# A DSP core gets no scratch memory.
case("avg_pool_scratch", lambda: nn.AvgPool2d(2), (1, 67, 4, 4))
# Cores without Helium lose the bias.
case("linear_large_bias", lambda: filled(nn.Linear(64, 10), bias=(-6, 6)), Input((1, 64), 0, 4))
# CMSIS-NN gets over half the values wrong, or writes past its scratch.
case("conv_transpose_4x4", lambda: nn.ConvTranspose2d(8, 4, 4, 2, 1), (1, 8, 4, 4))
case("conv_transpose_1x1", lambda: nn.ConvTranspose2d(4, 4, 1, (1, 2)), (2, 4, 1, 9))
# The scratch is too small.
case("grouped_1x1", lambda: nn.Conv2d(8, 8, 1, groups=2), (1, 8, 3, 5))
case("grouped_1xn", lambda: nn.Conv2d(8, 8, (1, 5), padding=(0, 2), groups=2), (1, 8, 1, 12))
# The compile for Ethos-U fails, instead of falling back with a reason.
case("conv_transpose_stride_3", lambda: nn.ConvTranspose2d(3, 1, 5, 3, 2), (1, 3, 4, 4))

# A delegate returns its outputs in another order.
case(
    "three_outputs",
    lambda: Net(lambda m, x: (m.a(x), m.b(x), m.c(x))[::-1], a=conv(), b=conv(), c=conv()),
    SHAPE,
)
# Outputs are padded or packed differently from their tensors.
case(
    "odd_output_sizes",
    lambda: Net(
        lambda m, x: (m.a(x), m.b(x), m.c(x)),
        a=nn.Linear(9, 1),
        b=nn.Linear(9, 17),
        c=nn.Linear(9, 3),
    ),
    (3, 9),
)
# Success is reported, and nothing was written. No layer computes two of these outputs.
case("unwritten_outputs", lambda: Net(lambda m, x: (x, y := m.conv(x), y), conv=conv()), SHAPE)
# An arena of exactly the reported size is too small. Simulators give no byte more.
case(
    "exact_arena",
    lambda: Net(
        lambda m, x: m.last(F.max_pool2d(m.wide(y := m.first(x)), 1)[:, :4] + y),
        first=conv(),
        wide=nn.Conv2d(4, 19, 3, padding=1),
        last=nn.Conv2d(4, 3, 3),
    ),
    SHAPE,
    tolerance=CHAIN,
)


def _is_refused_or_right_elsewhere(tester: Tester, simulator: str) -> None:
    build, backend = tester.serialize().build, tester.pipeline.backend
    targets = filter(backend.supports, registry().targets.values())
    expected = build.run(*tester.inputs[0], simulator=simulator)
    for other in {target.instruction_set: target for target in targets}.values():
        try:
            found = dataclasses.replace(build, target=other).run(
                *tester.inputs[0], simulator=simulator
            )
        except McuError:
            continue
        if not torch.equal(found, expected):
            raise AssertionError(f"Built for {build.target.name}, it is wrong on {other.name}.")


def _warns(tester: Tester, simulator: str) -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", McuWarning)
        recorded = tester.serialize().build.warnings
    for messages in (recorded, [str(warning.message) for warning in caught]):
        if not any("calibrat" in message.lower() for message in messages):
            raise AssertionError("Calibration on one sample gave no warning, or none was recorded.")


class _Determinant(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.det(x.relu()[..., :3, :3])


def _names_the_operator(tester: Tester, simulator: str) -> None:
    try:
        told = [f"{x.operator} {x.source}" for x in tester.serialize().build.fallbacks]
    except McuError as error:
        told = [str(error)]
    if not any("det" in text and "faults.py" in text for text in told):
        raise AssertionError(f"Nothing names the operator 'det' and its line: {told}")


# Linear layers built for one instruction set are silently wrong on another.
case(
    "built_for_another_core",
    lambda: filled(nn.Linear(64, 10), bias=(-2, 2)),
    Input((1, 64), 0, 4),
    scenario=_is_refused_or_right_elsewhere,
)
# Every image gets the same class, with no warning.
case("one_calibration_sample", conv, SHAPE, calibration_samples=1, scenario=_warns)
case("unsupported_operator", _Determinant, SHAPE, scenario=_names_the_operator)
