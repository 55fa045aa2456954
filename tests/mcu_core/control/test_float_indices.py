"""Indices that arrive in a float input are exact, and the numbers beside them stay fine."""

import numpy as np
import pytest
import torch
from torch import nn

import mcu_core as mcu
from mcu_core.base.errors import DataError
from mcu_core.quantizer.qat import prepare_qat
from tests.support.stages import Model, distance, draw, trial

CATEGORIES = 20_000


def row(rng):
    """A category, and three small numbers."""
    category = torch.randint(CATEGORIES, (2, 1), generator=rng)
    return torch.cat([category, 0.1 * torch.randn(2, 3, generator=rng)], 1)


def tabular():
    def body(m, x):
        category, numbers = x.split([1, 3], 1)
        return m.table(category[:, 0].long()), m.dense(numbers)

    torch.manual_seed(0)
    return Model(body, table=nn.Embedding(CATEGORIES, 2), dense=nn.Linear(3, 4, bias=False))


@pytest.mark.parametrize("activations", ["auto", "int16"])
def test_a_category_beside_small_numbers(activations):
    assert max(trial(tabular(), row, activations=activations).errors()) < 0.03


def test_each_way_of_rounding_is_exact():
    def body(m, x):
        columns = torch.stack([x.T[1], x[:, 5]]).int() % 7
        return x.long(), x.floor().long(), x.ceil().int(), x.round().long(), columns

    def quarters(rng):
        return torch.randint(-4000, 4000, (3, 8), generator=rng) / 4

    assert trial(Model(body), quarters).errors() == [0] * 5


@pytest.mark.parametrize(
    ("backend", "simulator"), [("cortex-m", "qemu"), ("cmsis-nn", "pte"), ("cortex-m", "host")]
)
def test_an_index_beyond_the_calibration_data_is_right_or_fails(backend, simulator, qemu):
    model = Model(lambda m, x: m.table(x.long()), table=nn.Embedding(5000, 2))
    samples = draw([lambda rng: torch.randint(9, (4,), generator=rng).float()], 32, 0)
    build = mcu.compile(model, samples[0], "cortex-m4", samples, backend=backend)
    tokens = torch.tensor([0.0, 8, 1234, 4999])
    with build.runner(simulator) as runner:
        assert distance(runner.run(tokens), model(tokens).detach()) < 0.03
    with pytest.raises(DataError, match="index outside"):
        build.run(tokens + 1, simulator="reference")


def test_training_keeps_them_exact():
    model, samples = tabular(), draw([row], 32, 0)
    trained = prepare_qat(model, samples[0])
    for sample in samples:
        trained(*sample)
    build = mcu.compile(trained.eval(), samples[0], "cortex-m4")
    got = build.run(*samples[1], simulator="reference")
    assert (
        np.max([distance(a, b.detach()) for a, b in zip(got, model(*samples[1]), strict=True)])
        < 0.03
    )


def test_a_calibration_sample_with_a_bad_index_is_named():
    samples = draw([row], 40, 0)
    samples[33][0][0, 0] = CATEGORIES
    with pytest.raises(DataError, match="sample 33 holds an index"):
        mcu.compile(tabular(), samples[0], "cortex-m4", samples)
