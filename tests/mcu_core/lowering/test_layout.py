import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from mcu_core import ir
from mcu_core.ir.grids import Grid
from mcu_core.lowering.emitter import Emitter
from mcu_core.lowering.views import View
from mcu_core.testing.models import Input
from tests.support.stages import Model, trial

NHWC = Input((1, 4, 6, 5), channels_last=True)


@st.composite
def shapes(draw):
    """Shapes of 120 elements."""
    sizes = [1] * draw(st.integers(1, 5))
    for factor in (2, 2, 2, 3, 5):
        sizes[draw(st.integers(0, len(sizes) - 1))] *= factor
    return tuple(sizes)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.data())
def test_views_follow_numpy_through_reshapes_and_permutations(data):
    out, wanted = Emitter(), np.arange(120).reshape(data.draw(shapes()))
    source = out.tensor("x", wanted.shape, Grid(1.0))
    view = View.of(source, wanted.shape)
    for shape in data.draw(st.lists(shapes(), max_size=3)):
        order = data.draw(st.permutations(range(len(shape))))
        view, wanted = (
            out.transposed(view.reshaped(shape), order),
            wanted.reshape(shape).transpose(order),
        )
    axis = data.draw(st.integers(0, wanted.ndim - 1))
    rows = out.rows(view, axis)
    sums = out.emit(
        ir.Slice, [rows.tensor], (*rows.tensor.shape[:-1], 1),
        starts=(0,) * (len(rows.tensor.shape) - 1) + (len(rows.places) - 1,),
        steps=(1,) * len(rows.tensor.shape),
    )  # fmt: skip
    views = (view, rows.same_layout(rows.tensor), rows.new_axis(sums))
    outputs = [out.arrange(each, range(wanted.ndim)) for each in views]
    plain, again, last = ir.Interpreter(ir.Graph.of(out.ops, [source], outputs)).run(
        [np.arange(120)]
    )
    assert np.array_equal(plain, wanted)
    assert np.array_equal(again, wanted)
    assert np.array_equal(last, wanted.take(rows.places[-1:], axis))


def test_every_permutation_is_at_most_one_transpose():
    orders = list(itertools.permutations(range(4)))
    model = Model(lambda _, x: [x.permute(order).contiguous() for order in orders])
    result = trial(model, (2, 3, 5, 7), calibration=16, fresh=1)
    assert result.counts == {"transpose": len(orders) - 1}
    assert max(result.errors()) < 0.02


@pytest.mark.parametrize(
    ("forward", "given", "counts"),
    [
        (lambda m, x: m.conv(x), NHWC, {"conv2d": 1}),
        (lambda m, x: m.conv(x), NHWC.shape, {"conv2d": 1, "transpose": 2}),
        (lambda m, x: m.conv(x) + x, NHWC.shape, {"conv2d": 1, "add": 1, "transpose": 2}),
        (lambda m, x: m.conv(F.pad(x, (0, 1, 2, 3))).clamp(0, 1), NHWC, {"conv2d": 1}),
        (lambda m, x: F.max_pool2d(m.conv(x), 2).relu(), NHWC, {"conv2d": 1, "max_pool": 1}),
        (lambda m, x: m.fc(m.conv(x).flatten(1)), NHWC, {"conv2d": 1, "linear": 1}),
        (lambda m, x: m.fc(x.flatten(1).tanh()), NHWC, {"lookup": 1, "linear": 1}),
        (lambda m, x: m.conv(x / 255), NHWC, {"conv2d": 1}),
        (lambda m, x: x.softmax(1).argmax(1), NHWC, {"argmax": 1}),
        (lambda m, x: m.conv(F.channel_shuffle(x, 2)), NHWC, {"transpose": 1, "conv2d": 1}),
        (lambda m, x: (x * x.sigmoid() + 1).sqrt().abs(), NHWC, {"lookup": 1}),
        (
            lambda m, x: torch.cat([m.conv(x).relu(), m.conv(x)], 1),
            NHWC,
            {"conv2d": 2, "concat": 1},
        ),
    ],
)
def test_only_the_needed_operators_remain(forward, given, counts):
    torch.manual_seed(0)
    result = trial(Model(forward, conv=nn.Conv2d(4, 4, 3, padding=1), fc=nn.Linear(120, 8)), given)
    assert result.counts == counts
    assert max(result.errors()) < 0.04


def remember(m, x):
    m.last.copy_(m.conv(x + m.last).tanh())
    return m.last.mean((2, 3))


def test_state_takes_the_layout_of_its_layers():
    model = Model(remember, conv=nn.Conv2d(4, 4, 1), last=torch.rand(NHWC.shape))
    result = trial(model, NHWC)
    assert "transpose" not in result.counts
    assert max(result.errors()) < 0.04


def test_layers_are_named_after_modules_and_know_their_values():
    stem = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU())
    model = Model(lambda m, x: m.head(m.stem(x).flatten(1)), stem=stem, head=nn.Linear(120, 2))
    conv, _, linear = trial(model, NHWC).graph.ops
    assert (conv.name, linear.name) == ("stem.0", "head")
    assert conv.origin.modules == ("stem.0", "stem.1", "stem.2")
    assert (conv.output.source, conv.output.source_order) == ("relu", (0, 2, 3, 1))


def test_integers_are_stored_as_they_are():
    model = Model(lambda m, t, x: (m.table(t).argmax(2), x / 255), table=nn.Embedding(64, 4))
    graph = trial(model, Input((1, 3), "tokens"), Input((1, 4), "uint8")).graph
    specs = (*graph.input_specs, graph.output_specs[0])
    assert [(spec.storage, spec.scale) for spec in specs] == [
        ("int32", None),
        ("uint8", None),
        ("int32", None),
    ]
