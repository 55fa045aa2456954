"""A transpose is spent only where a boundary's byte order differs from the NPU's."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import mcu_core as mcu
from mcu_core.testing.models import Input
from tests.support.ethos_u import (
    U55,
    U85,
    mobilenet_v2,
    partitions,
    pipeline,
    tosa_counts,
    worst_error,
)
from tests.support.stages import Model, draw

FIRST, LAST = torch.contiguous_format, torch.channels_last
NCHW, NHWC = (0, 1, 2, 3), (0, 2, 3, 1)
PLAIN, INTERLEAVED = Input((1, 3, 6, 8)), Input((1, 3, 6, 8), channels_last=True)


def conv(channels=3, out=4):
    return nn.Conv2d(channels, out, 3, padding=1)


def giving(memory_format):
    return Model(lambda m, x: m.conv(x).contiguous(memory_format=memory_format), conv=conv())


def _changes_inside(m, x):
    return m.second(m.first(x).contiguous()).contiguous(memory_format=LAST)


def _views(m, x):
    return m.linear(m.conv(x).relu().view(1, -1))


def _causal_residual(m, x):
    x = m.stem(x)
    return (x + m.conv(nn.functional.pad(x, (2, 0))).relu())[:, :, -1]


CASES = {
    "neither": (lambda: giving(FIRST), PLAIN, NCHW, NCHW, 2),
    "input": (lambda: giving(FIRST), INTERLEAVED, NHWC, NCHW, 1),
    "output": (lambda: giving(LAST), PLAIN, NCHW, NHWC, 1),
    "both": (lambda: giving(LAST), INTERLEAVED, NHWC, NHWC, 0),
    "change_inside": (
        lambda: Model(_changes_inside, first=conv(), second=conv(4)), INTERLEAVED, NHWC, NHWC, 0,
    ),
    "weights": (lambda: conv().to(memory_format=LAST), PLAIN, NCHW, NHWC, 1),
    "view": (
        lambda: Model(_views, conv=conv(), linear=nn.Linear(192, 5)), INTERLEAVED, NHWC, (0, 1), 0,
    ),
    "one_channel": (lambda: conv(1, 1), Input((1, 1, 6, 8), channels_last=True), NCHW, NCHW, 0),
    "one_pixel": (conv, Input((1, 3, 1, 1), channels_last=True), NCHW, NCHW, 0),
    # As many channels as samples, so that a wrong permute would still have the right shape.
    "square_signal": (
        lambda: Model(_causal_residual, stem=nn.Conv1d(3, 8, 1), conv=nn.Conv1d(8, 8, 3)),
        Input((1, 3, 8)), (0, 1, 2), (0, 1), 1,
    ),
}  # fmt: skip


@pytest.mark.parametrize("target", [U55, pytest.param(U85, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_dim_orders_and_transposes(name, target):
    factory, example, before, after, transposes = CASES[name]
    compiled = pipeline(factory(), example, target=target)
    build = compiled.build
    assert (build.inputs[0].dim_order, build.outputs[0].dim_order) == (before, after)
    assert (len(partitions(build)), build.fallbacks) == (1, [])
    assert tosa_counts(build)["TRANSPOSE"] == transposes
    (x,) = draw([example], 1, 1)[0]
    with torch.no_grad():
        wanted = compiled.model(x.contiguous())
    assert (build.run(x) - wanted).norm() < 0.04 * wanted.norm()
    if x.dim() == 4:
        given = [build.run(x.clone(memory_format=other)) for other in (FIRST, LAST)]
        assert torch.equal(*given)


@pytest.mark.parametrize("target", [U55, pytest.param(U85, marks=pytest.mark.slow)])
def test_mobilenet_v2_gives_the_same_values_in_both_formats(target):
    model = mobilenet_v2([(1, 8, 1, 1), (3, 8, 2, 2)], last=16, classes=5)
    samples = draw([(1, 3, 16, 16)], 32, 1)
    model(torch.cat([x for (x,) in samples]))  # moves the batch norms off the identity
    results = []
    for memory_format, transposes in ((FIRST, 1), (LAST, 0)):
        example = samples[0][0].clone(memory_format=memory_format)
        compiled = mcu.Pipeline(model.eval(), (example,), target, samples)
        assert tosa_counts(compiled.build)["TRANSPOSE"] == transposes
        assert worst_error(compiled) < 0.05
        with compiled.build.runner("tosa") as runner:
            results.append(torch.cat([runner.run(*sample) for sample in samples[:8]]))
    assert torch.equal(*results)
    assert len(results[0].unique(dim=0)) > 1


def test_the_manuals_example_runs():
    page = (Path(__file__).parents[2] / "docs" / "memory-formats.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(example, {})
