"""Integer operators on the NPU: exact ones to the byte, and the rest to within a few steps."""

from dataclasses import replace

import numpy as np
import pytest

from mcu_core import ir
from mcu_core.compiler.configuration import configure
from mcu_core.compiler.graph_passes import run_passes
from mcu_core.ir.ops.power import Bands, Curve, Power
from mcu_core.pipeline import build_graph
from mcu_core.testing.kernels import sample_operators
from mcu_ethos_u.backend import EthosUBackend
from mcu_ethos_u.passes import PASSES
from mcu_ethos_u.passes.rewrite import CHANGED_LAYERS
from tests.support.ethos_u import U55, U65, U85, partitions, random_inputs, side_by_side

EXACT_KINDS = """conv2d depthwise_conv2d transpose_conv2d linear matmul add mul minimum requantize
    prelu lookup max_pool avg_pool reduce_sum reduce_max argmax softmax transpose pad slice concat
    wide_conv2d wide_depthwise_conv2d wide_transpose_conv2d wide_linear wide_matmul wide_max_pool
    wide_avg_pool power""".split()  # noqa: SIM905
PTE_KINDS = "add mul requantize reduce_sum matmul wide_matmul power phase lstm gru".split()  # noqa: SIM905


class Exact(EthosUBackend):
    graph_passes = tuple(each for each in PASSES if each.exact)


def exact_build(graph, target, samples, **options):
    build = build_graph(graph, target, Exact(), options=options)
    for simulator in ("tosa", "npu"):
        with build.runner(simulator) as runner:
            for inputs in samples:
                np.testing.assert_equal(
                    runner.run_stored(inputs), ir.Interpreter(graph).run(inputs)
                )
    assert not [x.reason for x in build.fallbacks if "Vela" in x.reason or "simulation" in x.reason]
    return build


def drawn(kind, count):
    return [op for op in sample_operators(kind, count) if op.input.data is None]


@pytest.mark.parametrize("target", [U55, U85])
def test_one_operator_of_each_kind_gives_the_references_bytes(target):
    graph = side_by_side([op for kind in EXACT_KINDS for op in drawn(kind, 1)])
    build = exact_build(graph, target, [random_inputs(graph)])
    assert len(build.fallbacks) <= 4


@pytest.mark.slow
@pytest.mark.parametrize("target", [U55, U65, U85])
@pytest.mark.parametrize("kind", EXACT_KINDS)
def test_random_operators_give_the_references_bytes(kind, target):
    graph = side_by_side(drawn(kind, 10))
    exact_build(graph, target, [random_inputs(graph)])


def add_of(scales, zero_points):
    """As TFLite and the core's lowering derive it."""
    x, y, z = (
        ir.Tensor(n, (256, 256), "int8", 1.0, int(p))
        for n, p in zip("xyz", zero_points, strict=True)
    )
    unit = 2 * np.abs(scales[:2]).max()
    return ir.Add(
        name="add",
        inputs=(x, y),
        outputs=(z,),
        input_rescales=tuple(ir.Rescale.of(scale / unit) for scale in scales[:2]),
        rescale=ir.Rescale.of(unit / 2**20 / scales[2]),
    )


def rounds_apart(op):
    """Whether rounding each scaled input once, as TOSA does, changes some result."""
    steps = np.arange(-128, 128)
    left, right = (
        np.floor((steps - tensor.zero_point) * 2**20 * rescale.factor + 0.5).astype(np.int64)
        for tensor, rescale in zip(op.inputs, op.input_rescales, strict=True)
    )
    return not np.array_equal(op.finish(left[:, None] + right), op.compute(steps[:, None], steps))


@pytest.mark.parametrize("target", [U55, pytest.param(U65, marks=pytest.mark.slow), U85])
def test_adds_are_one_operation_and_right_on_all_pairs(target):
    random = np.random.default_rng(0)
    adds = [add_of(random.uniform(0.2, 1, 3), random.integers(-128, 128, 3)) for _ in range(600)]
    hard = list(filter(rounds_apart, adds))[:4]
    assert len(hard) == 4
    equal_scales, subtraction = (
        add_of(np.array(x), (3, -128, 5)) for x in ([0.3, 0.3, 0.7], [0.3, -0.5, 0.7])
    )
    graph = side_by_side([*hard, equal_scales, subtraction])
    steps = np.arange(-128, 128, dtype=np.int8)
    build = exact_build(graph, target, [list(np.meshgrid(steps, steps)) * len(graph.ops)])
    (job,) = partitions(build)
    assert len(job["layers"]) == len(graph.ops)


def test_an_int16_table_that_the_npu_would_round_stays_exact_on_the_host():
    x, y = (ir.Tensor(name, (1, 64), "int16") for name in "xy")
    op = ir.Lookup(name="odd", inputs=(x,), outputs=(y,), table=np.arange(257, dtype=np.int16) * 3)
    graph = ir.Graph.of([op], [x], [y])
    assert len(exact_build(graph, U55, [random_inputs(graph)]).fallbacks) == 1
    assert not build_graph(graph, U55).fallbacks


@pytest.mark.parametrize("kind", PTE_KINDS)
def test_what_stays_on_the_host_keeps_its_bytes_in_the_pte(kind):
    graph = side_by_side(drawn(kind, 6))
    build = exact_build(graph, U55, [random_inputs(graph)], on_host=kind)
    assert build.artifact("pte")
    assert {(x.operator, x.reason) for x in build.fallbacks} == {
        (kind, "the option on_host names it")
    }


@pytest.mark.parametrize(
    "kind", ["layer_norm", "log_softmax", "lstm", "gru", "resample", "power", "wide_matmul"]
)
def test_inexact_passes_stay_within_two_steps_of_int8(kind):
    graph = side_by_side(drawn(kind, 12))
    changed = run_passes(graph, PASSES, configure(U55, None, "model", None)[1])
    assert changed.operator_counts()[kind] < len(graph.ops)
    inputs = random_inputs(graph)
    for found, wanted in zip(
        *(ir.Interpreter(x).run(inputs) for x in (changed, graph)), strict=True
    ):
        step = 256 if wanted.dtype == "int16" else 1
        assert np.abs(found.astype(int) - wanted).max() <= 2 * step


def test_a_magnitude_keeps_quiet_values_beside_loud_ones():
    x, y, z = (ir.Tensor(name, (1, 256), "int16") for name in "xyz")
    powers = np.concatenate(
        [[0], np.outer(2.0 ** np.arange(31), 1 + np.arange(16) / 16).ravel(), [2**31]]
    )
    curve = Curve(np.rint(256 * np.sqrt(powers)).astype(np.int32), first=0, bits=4)
    fields = {"sizes": (1, 1), "hops": (1, 1), "gains": (1, 1), "curve": curve}
    graph = ir.Graph.of([Power(name="op", inputs=(x, y), outputs=(z,), **fields)], [x, y], [z])
    changed = run_passes(graph, PASSES, configure(U55, None, "model", None)[1])
    values = np.geomspace(1, 20_000, 256).round().astype(np.int16)
    (found,) = ir.Interpreter(changed).run([values, -values])
    np.testing.assert_allclose(found[0], values * 2**0.5, rtol=0.002, atol=3)


def test_a_filter_bank_keeps_quiet_bands_and_small_weights_beside_loud_bins():
    x, y = ir.Tensor("x", (200, 8), "int16"), ir.Tensor("y", (200, 2), "int16")
    weights = np.array([200, 9000, 32767, 9000, 30, 32767, 5000, 100], np.uint16)
    bands = Bands(*np.array([[0, 4], [4, 4]], np.uint16), weights, np.array([2**15, 2**20]))
    # A thousand steps for each doubling, from 2**15 on.
    exponents = np.concatenate(
        [[0], np.arange(32 * 16 + 1) // 16 + np.log2(1 + np.arange(513) % 16 / 16)]
    )
    curve = Curve(np.rint(256_000 * exponents).astype(np.int32), first=15, bits=4)
    fields = {"sizes": (1,), "hops": (1,), "gains": (1,), "bands": bands, "curve": curve}
    graph = ir.Graph.of([Power(name="op", inputs=(x,), outputs=(y,), **fields)], [x], [y])
    changed = run_passes(graph, PASSES, configure(U55, None, "model", None)[1])
    assert not changed.operator_counts()["power"]
    values = (2 ** np.random.default_rng(0).uniform(-1, 15, x.shape)).astype(np.int16)
    found, wanted = (ir.Interpreter(each).run([values])[0].astype(int) for each in (changed, graph))
    assert np.abs(found - wanted).max() <= 50  # 0.15 dB


def softmax_of(length, scale):
    x, y = (
        ir.Tensor("x", (40, length), scale=scale),
        ir.Tensor("y", (40, length), "int8", 1 / 256, -128),
    )
    return ir.Softmax(name="op", inputs=(x,), outputs=(y,), **ir.Softmax.parameters(scale))


@pytest.mark.parametrize("length", [1, 2, 12, 100, 1000])
@pytest.mark.parametrize("scale", [0.001, 0.05, 0.5])
def test_the_npus_softmax_is_within_a_step_and_is_listed(length, scale):
    graph = side_by_side([softmax_of(length, scale)])
    _, context = configure(U55, None, "model", None)
    changed = run_passes(graph, PASSES, context)
    assert [row["layer"] for row in context.diagnostics.findings[CHANGED_LAYERS]] == ["op0"]
    inputs = random_inputs(graph)
    found, wanted = (ir.Interpreter(each).run(inputs)[0].astype(int) for each in (changed, graph))
    assert np.abs(found - wanted).max() <= 1
    assert run_passes(graph, PASSES, replace(context, keep_bytes=True)) is graph
