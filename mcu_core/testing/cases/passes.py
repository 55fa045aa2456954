"""Models on which the shared passes have work to do."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mcu_core.compiler.pipeline import Pipeline
from mcu_core.model.stream import Stream
from mcu_core.testing.cases.base import CHAIN, Group, Net
from mcu_core.testing.tester import Tester

case = Group("pass")


def _pruned(layer: nn.Conv2d, every: int) -> nn.Conv2d:
    """Only one filter in `every` has weights. The others are constant, above or below zero."""
    dead = torch.arange(layer.out_channels) % every > 0
    layer.weight.data[dead] = 0
    return layer


def _pruned_network() -> nn.Module:
    def forward(m: Any, x: Tensor) -> Tensor:
        first = m.first(x).relu()
        joined = torch.cat([first + m.second(first), m.depthwise(first).relu()], 1)
        result: Tensor = m.last(nn.functional.max_pool2d(joined, 2))
        return result

    return Net(
        forward,
        first=_pruned(nn.Conv2d(3, 16, 3), 4),
        second=_pruned(nn.Conv2d(16, 16, 1), 4),
        depthwise=nn.Conv2d(16, 16, 1, groups=16),
        last=nn.Conv2d(32, 6, 1),
    )


case.feature = "Dead channels"
case("dead_channels", _pruned_network, (1, 3, 8, 10), tolerance=CHAIN)


def _streams_the_same_bytes(stream: Stream, tester: Tester, simulator: str) -> None:
    """Feeds a recording a hop at a time, beside the windowed build on each latest window."""
    windowed = tester.pipeline
    samples = [tuple(map(torch.from_numpy, sample)) for sample in windowed.calibration]
    arguments = (windowed.model, windowed.example_inputs, windowed.context.target, samples)
    build = Pipeline(*arguments, windowed.backend, stream=stream).build
    recording = torch.cat([x for (x,) in tester.inputs[:2]], stream.axis)
    window = recording.shape[stream.axis] // 2
    with build.runner(simulator) as streamed, windowed.build.runner(simulator) as whole:
        for end in range(stream.hop, 2 * window + 1, stream.hop):
            found = streamed.run(recording.narrow(stream.axis, end - stream.hop, stream.hop))
            if end >= window:
                expected = whole.run(recording.narrow(stream.axis, end - window, window))
                if not torch.equal(found, expected):
                    raise AssertionError(f"After {end} frames, the stream differs from the window.")


def _keyword_network(padding: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, 2, (padding, 1)), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3, 1, (padding, 1), groups=8), nn.Conv2d(8, 8, 1), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)),
    )


def _causal_network() -> nn.Module:
    def forward(m: Any, x: Tensor) -> Tensor:
        x = m.first(nn.functional.pad(x, (2, 0))).relu()
        x = x + m.second(nn.functional.pad(x, (6, 0))).relu()
        result: Tensor = m.last(x[..., -1])
        return result

    layers = {"first": nn.Conv1d(3, 8, 3), "second": nn.Conv1d(8, 8, 3, dilation=3)}
    return Net(forward, **layers, last=nn.Linear(8, 5))


case.feature = "Streaming"
for _name, _factory, _shape, _stream in (
    ("stream_mean", partial(_keyword_network, 0), (1, 1, 15, 6), Stream(2, 2)),
    ("stream_padded", partial(_keyword_network, 1), (1, 1, 20, 6), Stream(2, 4)),
    ("stream_causal", _causal_network, (1, 3, 12), Stream(2, 1)),
):
    case(_name, _factory, _shape, scenario=partial(_streams_the_same_bytes, _stream))
