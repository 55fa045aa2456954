import io

import pytest
import torch
from torch import nn

import mcu_core as mcu
from mcu_core.base.errors import DataError
from mcu_core.codegen.layout import BundleLayout
from tests.support.stages import Model, distance, draw


def level(rng):
    return torch.randn(1, 64, generator=rng) * (0.05 if torch.rand((), generator=rng) < 0.5 else 1)


def guarded(m, x):
    def costly(v):
        hidden = m.large(v)
        return hidden[:, :4] * 2, hidden.mean()

    return torch.cond(x.abs().mean() > 0.3, costly, lambda v: (m.small(v * 20), v.amax()), (x,))


def guarded_model():
    torch.manual_seed(0)
    large = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64))
    return Model(guarded, large=large, small=nn.Linear(64, 4))


QUIET, LOUD = (torch.linspace(-1, 1, 64)[None] * size for size in (0.08, 1.5))


@pytest.fixture(scope="module")
def trigger(compiled):
    return compiled(guarded_model(), level)


def test_only_the_side_that_is_taken_runs(trigger):
    with trigger.runner("qemu") as runner:
        quiet, loud = runner.profile(QUIET), runner.profile(LOUD)
    assert quiet.instructions < loud.instructions / 5
    for profile, idle in ((quiet, "large"), (loud, "small")):
        skipped = [x.instructions for x in profile.layers if "".join(x.modules).startswith(idle)]
        assert skipped and max(skipped) < 12


def test_both_sides_give_the_references_bytes(trigger):
    with trigger.runner("qemu") as chip, trigger.runner("reference") as reference:
        for x in (QUIET, LOUD, QUIET):
            assert all(map(torch.equal, chip.run(x), reference.run(x)))
            assert distance(chip.run(x)[0], guarded_model()(x)[0].detach()) < 0.25


def test_a_side_is_calibrated_only_on_the_samples_that_take_it(capfd):
    samples = draw([level], 48, 0)
    graph = mcu.Pipeline(guarded_model(), samples[0], "cortex-m4", samples).lowered
    (small,) = (op for op in graph.ops if op.name == "small")
    # Loud samples would reach 20 times further.
    assert small.input.scale * small.input.reach < 8
    assert capfd.readouterr() == ("", "")


def lookups(m, x, way):
    def far(v, way):
        return torch.cond(way > 5, lambda u: m.net(u * m.table[way - 6]), torch.neg, (v,))

    return torch.cond(way > 2, far, lambda v, way: v * m.table[way], (x, way))


@pytest.fixture(scope="module")
def nested(compiled):
    model = Model(lookups, table=torch.rand(3, 64), net=nn.Linear(64, 64))
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (LOUD, torch.tensor([0]))), file)
    return compiled(torch.export.load(file), (1, 64), lambda g: torch.randint(9, (1,), generator=g))


@pytest.mark.parametrize("simulator", ["reference", "qemu"])
def test_an_index_fails_only_on_the_side_that_is_taken(nested, simulator):
    with nested.runner(simulator) as runner:
        for way in range(9):
            runner.run(LOUD, torch.tensor([way]))
        with pytest.raises(DataError, match="index outside"):
            runner.run(LOUD, torch.tensor([9]))


def test_the_profile_is_that_of_the_costliest_path(compiled):
    def rare(m, x, way):
        inner = lambda v, way: torch.cond(way < 7, torch.neg, m.net, (v,))  # noqa: E731
        return torch.cond(way < 3, lambda v, _: v.tanh(), inner, (x, way))

    ways = lambda rng: torch.randint(9, (1,), generator=rng)  # noqa: E731
    build = compiled(Model(rare, net=nn.Linear(64, 64)), (1, 64), ways)
    with build.runner("qemu") as runner:
        costs = [runner.profile(LOUD, torch.tensor([way])).instructions for way in (0, 4, 8)]
    worst = build.profile("qemu")
    assert max(costs[:2]) < costs[2] / 2
    assert worst.instructions == pytest.approx(costs[2], abs=30)
    assert "costliest" in worst.notes[-1]


def test_a_side_that_no_sample_takes_is_reported():
    samples = [(LOUD * size,) for size in (1, 2)]
    with pytest.warns(mcu.McuWarning, match="false side of the branch at stages.py"):
        _ = mcu.Pipeline(guarded_model(), samples[0], calibration=samples).prepared


@pytest.mark.parametrize(
    ("side", "message"),
    [
        (lambda m, v: m.total.add_(v) + 1, "copy it into the buffer after the branch"),
        (lambda m, v: v * torch.tensor([2.0] * 64), "Make that tensor before the branch"),
    ],
)
def test_a_side_that_torch_cannot_export_is_told_the_way_round(side, message):
    def forward(m, x):
        return torch.cond(x.sum() > 0, lambda v: side(m, v), torch.neg, (x,))

    with pytest.raises(mcu.ModelError, match=message):
        _ = mcu.Pipeline(Model(forward, total=torch.zeros(1, 64)), (LOUD,)).prepared


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_sides_share_the_arena(compiled):
    def wide():
        return nn.Sequential(nn.Linear(64, 4000), nn.ReLU(), nn.Linear(4000, 64))

    model = Model(lambda m, x: torch.cond(x.amax() > 1, m.a, m.b, (x,)), a=wide(), b=wide())
    both, one = (
        compiled(x, level, count=16, options={"activations": "int8"}) for x in (model, model.a)
    )
    arenas = [BundleLayout.of(build.artifact("c")).arena_bytes for build in (both, one)]
    assert arenas[0] <= arenas[1] + 2 * 64 + 32
