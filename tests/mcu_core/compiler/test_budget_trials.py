"""Precision gives way to a budget of RAM, and a missed budget of flash says what would meet it."""

import pytest
import torch
from torch import nn

import mcu_core as mcu
from mcu_core.base.errors import AccuracyError, BudgetError
from mcu_core.codegen.layout import BundleLayout
from tests.support.stages import Model, draw

pytestmark = pytest.mark.filterwarnings("error::mcu_core.base.errors.McuWarning")


def on_a_level(size):
    return lambda rng: 60 * torch.randn(1, generator=rng) + torch.randn(1, size, generator=rng)


def without_level(size):
    layer = nn.Linear(size, 4)
    layer.weight.data -= layer.weight.data.mean(1, keepdim=True)
    return layer


def two_signals(**options):
    """Both inputs need int16, and the first is most of the RAM."""
    torch.manual_seed(0)
    layers = {"first": without_level(2000), "second": without_level(16)}
    model = Model(lambda m, x, y: (m.first(x), m.second(y)), **layers)
    samples = draw([on_a_level(2000), on_a_level(16)], 64, 0)
    return mcu.compile(model, samples[0], "cortex-m4", samples, options=options)


def input_types(build):
    return [spec.storage for spec in build.artifact("c").inputs]


def test_int16_stays_where_the_ram_allows_it():
    assert input_types(two_signals(ram=8000)) == ["int16", "int16"]


def test_only_the_int16_that_does_not_fit_is_given_up_and_the_loss_is_told():
    with pytest.warns(mcu.McuWarning) as caught:
        build = two_signals(ram=3500)
    assert "To fit the RAM, tensors that need int16 stay in int8" in str(caught[0].message)
    assert input_types(build) == ["int8", "int16"]
    assert BundleLayout.of(build.artifact("c")).arena_bytes <= 3500
    assert "RAM" in build.findings["Accuracy methods kept"][-1]["method"]
    with pytest.raises(AccuracyError, match="To fit the RAM"):
        two_signals(ram=3500, strict=True)


@pytest.mark.parametrize("options", [{"activations": "int16"}, {"precision": "first=int16"}])
def test_int16_that_was_asked_for_is_never_given_up(options):
    with pytest.raises(BudgetError, match="does not fit ram=3500"):
        two_signals(ram=3500, **options)


def test_a_budget_that_nothing_meets_is_told_what_int8_needs():
    with pytest.raises(BudgetError) as caught:
        two_signals(ram=1000)
    assert 2000 < caught.value.needed < 3500


def large_layers(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 4))
    samples = draw([(1, 128)], 64, 0)
    return mcu.compile(model, samples[0], "cortex-m4", samples, options=options)


def test_a_missed_flash_budget_says_whether_4_bits_would_meet_it():
    with pytest.raises(BudgetError, match=r"weight_bits=4 would meet it\.$"):
        large_layers(flash=30_000)
    assert large_layers(flash=30_000, weight_bits=4).findings["4-bit weights"]
    with pytest.raises(BudgetError, match=r"would not meet it either, with \d\d,\d\d\d bytes"):
        large_layers(flash=10_000)
    with pytest.raises(BudgetError, match=r"use fewer weights\.$"):
        large_layers(flash=10_000, weight_bits=4)
