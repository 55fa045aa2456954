import ctypes
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

import mcu_core as mcu
from mcu_core.base.errors import DataError, ModelError
from mcu_core.codegen.layout import BundleLayout
from tests.support.stages import Model, distance, draw, trial

pytestmark = pytest.mark.filterwarnings("ignore")


def place(count):
    return lambda rng: torch.randint(count, (1,), generator=rng)


def two_caches(m, x, first, second):
    m.keys[first] = x
    m.values.index_copy_(0, second, m.keys[first] * 2)
    return m.values[second] + m.keys[first - 1]


def cache_model(rows):
    return Model(two_caches, keys=torch.zeros(rows, 16), values=torch.zeros(rows, 16))


@pytest.fixture(scope="module")
def cache(compiled):
    return compiled(cache_model(8), (1, 16), place(8), place(8))


@pytest.mark.slow
def test_a_write_costs_the_same_for_any_length_of_cache(cache, compiled):
    short, long = cache.profile(), compiled(cache_model(2048), (1, 16), *[place(8)] * 2).profile()
    assert long.state_bytes > 60_000
    assert long.arena_bytes == short.arena_bytes
    assert long.instructions < short.instructions + 50


def test_the_cache_follows_the_model_also_from_the_end(cache):
    model = cache_model(8)
    with cache.runner("qemu") as runner:
        for x, first, second in draw([(1, 16), place(8), place(8)], 24, 1):
            first -= 7 * (second % 2)
            assert distance(runner.run(x, first, second), model(x, first, second)) < 0.15


def test_a_bad_index_leaves_every_byte_of_the_state(cache, tmp_path):
    """The second index is the bad one, so the first write must not have happened."""
    sources = sorted((cache.save(tmp_path / "build") / "c").glob("*.c"))
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "model.so", *sources], check=True)
    model, layout = ctypes.CDLL(str(tmp_path / "model.so")), BundleLayout.of(cache.artifact("c"))
    arena, state = map(ctypes.create_string_buffer, (layout.arena_bytes, layout.state_bytes))
    model.model_input.restype = ctypes.c_void_p
    model.model_init(state)

    def invoke(*values):
        for index, x in enumerate((np.full(16, values[0], np.int8), *map(np.int32, values[1:]))):
            ctypes.memmove(model.model_input(arena, index), x.tobytes(), x.nbytes)
        return model.model_invoke(arena, state)

    initial = state.raw
    assert invoke(90, 1, 2) == 0
    before = state.raw
    assert before != initial
    for bad in ((3, 8), (3, -1), (8, 3), (-8, 3), (2**31 - 1, 0)):
        assert invoke(-70, *bad) == 2
        assert state.raw == before


@pytest.mark.parametrize("simulator", ["reference", "qemu"])
def test_a_bad_index_is_named(cache, simulator):
    with pytest.raises(DataError, match="index outside"):
        cache.run(torch.zeros(1, 16), torch.tensor([0]), torch.tensor([8]), simulator=simulator)


def attend(m, x, position):
    m.keys[:, :, position], m.values[:, :, position] = x, -x
    return (x @ m.keys.mT).softmax(-1) @ m.values


def test_attention_reads_both_caches_where_they_lie():
    model = Model(attend, keys=torch.zeros(1, 2, 9, 4), values=torch.zeros(1, 2, 9, 4))
    result = trial(model, (1, 2, 1, 4), place(9), calibration=24)
    assert "transpose" not in result.counts
    assert max(result.errors()) < 0.05


def count(m, step):
    m.wide += step
    m.short += step.short()
    m.byte += 100
    return m.wide.clone(), m.short.clone(), m.byte.clone()


@pytest.mark.parametrize("simulator", ["reference", "qemu"])
def test_counters_wrap_as_in_torch_and_fail_rather_than_pass_32_bits(compiled, simulator):
    types = {"wide": torch.int64, "short": torch.int16, "byte": torch.uint8}
    model = Model(count, **{name: torch.zeros(1, dtype=dtype) for name, dtype in types.items()})
    step = torch.tensor([500_020_000])
    with compiled(model, place(5), count=4).runner(simulator) as runner:
        for _ in range(4):
            assert runner.run(step) == model(step)
        with pytest.raises(DataError, match="does not fit"):
            runner.run(step)
        assert runner.run(-step) == model(-step)


def test_a_counter_may_not_pass_through_floats(compiled):
    model = Model(lambda m, x: x * m.n.copy_(m.n * 1.5 + 1), n=torch.tensor([1]))
    with pytest.raises(ModelError, match="integer buffer 'n', through floats"):
        compiled(model, (3,), count=4)


def scale_weights(factor):
    def forward(m, x):
        m.layer.weight.data = (m.layer.weight * factor).clamp(-0.2, 0.2)
        return m.layer(x)

    return Model(forward, layer=nn.Linear(4, 3))


def first_call(m, x):
    y = x * m.started
    m.started.fill_(1)
    return y


@pytest.mark.parametrize(
    ("model", "states"),
    [
        (lambda: scale_weights(1), []),
        (lambda: scale_weights(1 - 1e-6), ["layer.weight"]),
        (lambda: Model(first_call, started=torch.zeros(1)), ["started"]),
    ],
)
def test_an_update_is_state_only_if_later_calls_see_other_values(model, states):
    prepared = mcu.Pipeline(model(), (torch.ones(1, 4),)).prepared
    assert [state.name for state in prepared.states] == states


def test_a_counter_beyond_its_calibrated_range_saturates_as_a_float(compiled):
    build = compiled(Model(lambda _, n: n.float()), place(4))
    for n in (2**20, 2**27, 2**30, 2**31 - 1):
        assert build.run(torch.tensor([n]), simulator="host") >= 3
