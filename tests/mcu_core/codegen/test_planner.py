import dataclasses
import random
from collections import Counter

import pytest

from mcu_core import ir
from mcu_core.codegen.plan import placement
from mcu_core.codegen.plan.moves import with_moves
from mcu_core.codegen.plan.placement import place_intervals
from mcu_core.codegen.plan.planner import Plan, Planner
from mcu_core.stages.kernels import Kernel, KernelLibrary
from tests.mcu_core.codegen.graphs import Net, bottlenecks, chain, random_graph, selector
from tests.mcu_core.codegen.liveness import check_plan


class Demanding(KernelLibrary):
    """Asks for scratch, leads and room to read past its inputs, all at random."""

    name = "demanding"

    def __init__(self, seed):
        self.draw = random.Random(seed)

    def supports(self, target):
        return True

    def select(self, op, context):
        pick = self.draw.choice
        leads = {i: pick((0, 0, 5, 70)) for i in range(len(op.inputs)) if pick((0, 1, 1, 1))}
        scratch, overread = pick((0, 0, 7, 100)), pick((0, 0, 3, 40))
        return Kernel("demanding", "", scratch_bytes=scratch, overlap=leads, overread=overread)


def planned(graph, ram=None, libraries=()):
    planner = Planner(graph, selector(libraries))
    plan = planner.plan(ram)
    check_plan(planner.graph, plan)
    return plan


def features(plan):
    for call in plan.schedule.calls:
        yield call.operator
        yield from ["band"] * bool(call.start)
        yield from ["staged"] * bool(call.after)
        yield from [f"free {call.operator}"] * (call.choice is None and not call.before)


@pytest.mark.parametrize(
    "seeds", [range(150), pytest.param(range(150, 2500), marks=pytest.mark.slow)]
)
def test_plans_of_random_graphs_pass_an_independent_liveness_check(seeds):
    seen = Counter()
    for seed in seeds:
        planner = Planner(random_graph(seed), selector([Demanding(seed)] if seed % 2 else []))
        usual, smallest = planner.plan(), planner.plan(ram=0)
        moved = Plan.of(with_moves(usual.schedule, usual.schedule.peak))
        for plan in (usual, smallest, moved):
            check_plan(planner.graph, plan)
            seen.update(set(features(plan)))
        assert smallest.ram_bytes <= usual.ram_bytes
    wanted = ("band", "staged", "move", "store", "copy", "conv_add", "free slice", "free concat")
    assert all(seen[feature] >= 3 for feature in wanted), seen


def test_the_liveness_check_notices_a_block_that_is_four_bytes_off():
    planner = Planner(chain(2), selector())
    plan = planner.plan()
    check_plan(planner.graph, plan)
    source = plan.schedule.inputs[0].block
    shifted = dataclasses.replace(plan, offsets=plan.offsets | {source: plan.offsets[source] - 4})
    with pytest.raises(AssertionError):
        check_plan(planner.graph, shifted)


def test_the_liveness_check_notices_a_tensor_that_is_overwritten_early():
    net = Net()
    x = net.input(1, 64)
    planner = Planner(net.graph(net.add(net.lookup(net.lookup(x)), x)), selector())
    plan = planner.plan()
    with pytest.raises(AssertionError, match="add"):
        check_plan(planner.graph, dataclasses.replace(plan, offsets=dict.fromkeys(plan.offsets, 0)))


def test_elementwise_layers_and_reshapes_run_in_place():
    net = Net()
    x = net.reshape(net.lookup(net.input(1, 4096)), 64, 64)
    assert planned(net.graph(net.lookup(net.add(x, x)))).arena_bytes == 4096


def test_contiguous_slices_and_concat_parts_are_not_copied():
    net = Net()
    x = net.input(1, 64)
    parts = [net.lookup(net.slice(x, 1, start, start + 32)) for start in (0, 32)]
    calls = planned(net.graph(net.concat(parts, 1))).schedule.calls
    assert [call.operator for call in calls if call.choice or call.before] == ["lookup"] * 2


def test_a_small_slice_is_copied_where_it_would_keep_a_large_tensor_alive():
    net = Net()
    row = net.slice(net.input(1, 512, 16), 1, 3, 4)
    assert planned(net.graph(net.linear(row, 8192), row)).arena_bytes < 8192 + 64


def test_a_convolution_writes_over_the_input_that_it_has_consumed():
    net = Net()
    plan = planned(net.graph(net.conv(net.input(1, 32, 32, 16), 16)))
    assert plan.arena_bytes == 32 * 32 * 16 + (32 + 2) * 16


def test_branches_run_one_after_the_other():
    net = Net()
    x = net.input(1, 8)
    wide = [net.linear(x, 1000) for _ in range(6)]
    narrow = [net.linear(each, 4) for each in wide]
    assert planned(net.graph(net.concat(narrow, 1))).arena_bytes < 1100


def test_a_long_chain_does_not_drift_through_the_arena():
    graph = chain(60, (1, 12, 12, 128))
    size = graph.inputs[0].nbytes
    assert planned(graph).arena_bytes <= 2 * size
    assert planned(graph, ram=int(1.12 * size)).arena_bytes <= 1.12 * size


def test_wide_inner_tensors_exist_only_as_a_few_rows():
    graph = bottlenecks()
    whole = Planner(graph, selector(optimize="size")).plan()
    usual, smallest = planned(graph), planned(graph, ram=0)
    assert whole.arena_bytes > 32 * 32 * (48 + 8)
    assert smallest.arena_bytes < 32 * 32 * 8 + 5 * 32 * 48
    assert smallest.arena_bytes <= usual.arena_bytes <= whole.arena_bytes


def test_a_sequence_runs_in_bands_along_its_length():
    net = Net()
    x = net.conv(net.input(1, 1, 1001, 3), 32, (1, 5), padding=(0, 0, 2, 2))
    plan = planned(net.graph(net.pool(x, ir.Window((1, 8), (1, 8)))), ram=8000)
    assert plan.arena_bytes <= 8000


def test_bands_that_a_library_declines_are_not_used():
    class WholeOnly(Demanding):
        def select(self, op, context):
            return Kernel("whole", "") if op.output.shape[1] == 32 else None

    calls = planned(bottlenecks(), ram=0, libraries=[WholeOnly(0)]).schedule.calls
    assert {call.choice.preferred.name for call in calls} == {"whole"}


def test_a_new_state_does_not_stay_in_the_arena():
    net = Net()
    x = net.input(1, 512)
    for _ in range(8):
        memory = net.tensor((1, 512))
        x = net.add(x, memory)
        net.keep(memory, x)
    plan = planned(net.graph(x))
    assert (plan.arena_bytes, plan.state_bytes) == (512, 8 * 512)


@pytest.mark.parametrize("make", [chain, lambda layers: bottlenecks(layers // 4, (1, 16, 16, 8))])
def test_the_search_grows_about_linearly(make, monkeypatch):
    free_ranges, efforts = placement._free_ranges, []

    def counted(*arguments):
        efforts[-1] += 1
        return free_ranges(*arguments)

    monkeypatch.setattr(placement, "_free_ranges", counted)
    for layers in (100, 300):
        efforts.append(0)
        planned(make(layers))
    assert 0 < efforts[1] < 4.5 * efforts[0]


def test_plain_intervals_never_share_bytes_while_both_live():
    draw = random.Random(0)
    for _ in range(30):
        firsts = [draw.randrange(12) for _ in range(20)]
        blocks = [(draw.randint(1, 300), first, first + draw.randrange(4)) for first in firsts]
        offsets, size = place_intervals(blocks)
        for time in range(16):
            live = [
                (at, b[0]) for at, b in zip(offsets, blocks, strict=True) if b[1] <= time <= b[2]
            ]
            taken = [byte for at, nbytes in live for byte in range(at, at + nbytes)]
            assert len(set(taken)) == len(taken) and max(taken, default=0) < size
        assert all(offset % 16 == 0 for offset in offsets)
